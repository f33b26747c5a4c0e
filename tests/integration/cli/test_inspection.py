"""`logs --all`, `logs --grep` and `shell`, on a local site and on one behind a real sshd."""

import os
import subprocess
from contextlib import closing
from types import SimpleNamespace

import pytest

from sitepilot_engine.api import log_search
from sitepilot_engine.api.runs import open_run
from sitepilot_engine.api.site_client import SiteClient
from sitepilot_engine.model.inspection import LogPattern
from sitepilot_engine.model.views import TaskQuery
from tests.support.cli_runner import CliRunner
from tests.support.servers import require_or_skip
from tests.support.servers.sshd import SshServer

SITE_KEYS = """
slots = 4
setup = "greet() { echo hello from setup; }"
env = { FIXED = "it's $fixed!" }
"""
GROUP_KEYS = """
command = "printf 'out {n}'; echo note {n} >&2; echo kept >file; [ {n} != 2 ] || { seq 20000 >&2; exit 3; }"
sweep = { n = [1, 2, 3] }
env = { SEED = "seed's {n}" }
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inspection")
    with SshServer(directory / "sshd") as sshd, closing(CliRunner(directory)) as cli:
        (cli.work_directory / "run.toml").write_text(f"""
            policy = {{ retries = 0 }}
            [sites.here]
            scheduler = "local"
            {SITE_KEYS}
            [sites.remote]
            {sshd.site_toml}
            workdir = "{sshd.home}/work directory"
            {SITE_KEYS}
            [[tasks]]
            name = "remote_fit"
            sites = ["remote"]
            {GROUP_KEYS}
            [[tasks]]
            name = "local_fit"
            sites = ["here"]
            {GROUP_KEYS}
        """)
        cli.run("run", "run.toml", "--run", "run", expected_exit_code=1)
        yield SimpleNamespace(cli=cli, sshd=sshd, run_path=cli.work_directory / "run")


def test_all_prints_exact_bytes_in_task_order(finished):
    assert finished.cli.run("logs", "--all", "--stdout").stdout == "out 1out 2out 3" * 2
    numbers = "".join(f"{number}\n" for number in range(1, 20001))
    assert finished.cli.run("logs", "--all", "--only", "remote_fit").stdout == f"note 1\nnote 2\n{numbers}note 3\n"


def test_grep_prints_matching_lines_of_selected_tasks(finished):
    assert finished.cli.run("logs", "--all", "--where", "n=2", "-i", "--grep", "NOTE|^19999$").stdout.splitlines() == [
        f"{group}.2: {line}" for group in ("remote_fit", "local_fit") for line in ("note 2", "19999")
    ]
    assert finished.cli.run("logs", "local_fit.1", "--grep", "'; echo \\$x", expected_exit_code=1).stdout == ""


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["logs", "--all", "--grep", "a("], "not a valid extended regular expression"),
        (["logs", "--all", "local_fit.1"], "either a TASK"),
        (["logs", "--all", "--follow"], "require a TASK"),
        (["shell", "local_fit.1", "--attempt", "2"], "no attempt 2"),
    ],
)
def test_invalid_arguments_are_rejected(finished, arguments, expected_text):
    assert expected_text in finished.cli.run(*arguments, expected_exit_code=2).stderr


def test_search_takes_one_round_trip_per_site_and_continues_truncated_responses(finished, monkeypatch):
    run, sites, original_run_script = open_run(finished.run_path), [], SiteClient.run_script
    monkeypatch.setattr(
        SiteClient,
        "run_script",
        lambda self, site, script: sites.append(site) or original_run_script(self, site, script),
    )

    def search_all_lines():
        return list(run.get_inspector().search_logs(run.iter_tasks(TaskQuery()), "err", LogPattern(""), pytest.fail))

    with closing(run):
        expected_matches = search_all_lines()
        assert len(expected_matches) == 40006
        assert sites.count("remote") == 1
        monkeypatch.setattr(log_search, "MAX_RESPONSE_BYTES", 200_000)
        assert search_all_lines() == expected_matches
        assert sites.count("remote") > 3


@pytest.mark.parametrize("group", ["remote_fit", "local_fit"])
def test_shell_has_directory_setup_and_env_of_attempt(finished, group):
    require_or_skip(group == "local_fit" or os.getuid() == 0, "root, for sshd to change the owner of a terminal")
    terminal = finished.cli.start_in_terminal("shell", f"{group}.2")
    terminal.wait_for_text(f"({group}.2) ")
    terminal.send_keys('echo "[$(cat file)|$(greet)|$FIXED|$SEED]"; exit 7\n')
    assert terminal.wait() == 7
    assert b"[kept|hello from setup|it's $fixed!|seed's 2]" in terminal.output


def test_shell_reads_commands_from_a_pipe(finished):
    process = finished.cli.start("shell", "remote_fit.2", stdin=subprocess.PIPE)
    assert process.communicate("cat file\n", timeout=60)[0].endswith("kept\n")


def test_shell_of_removed_directory_starts_in_root(cli):
    cli.write_config("true", task_count=1)
    cli.run("run", "run.toml", "--run", "run")
    stdout, stderr = cli.start("shell", "fit.1", stdin=subprocess.PIPE).communicate("pwd\n", timeout=60)
    assert stdout.endswith("/run/sites/here\n")
    assert "no longer exists" in stderr


def test_unreachable_site_is_reported_and_skipped(finished):
    finished.sshd.stop()
    try:
        result = finished.cli.run("logs", "--all", "--grep", "note 2", expected_exit_code=2)
    finally:
        finished.sshd.start()
    assert "local_fit.2: note 2\n" in result.stdout
    assert "The logs on remote were skipped: remote is unreachable" in result.stderr
