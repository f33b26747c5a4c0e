"""`check`, against real sshd and each scheduler."""

import re
import signal

import pytest

from tests.support.cli_runner import CTRL_C
from tests.support.servers.sshd import generate_key_pair
from tests.support.waiting import wait_until

STEP_NAMES = ["login", "scheduler", "limits", "work directory", "storage", "submit", "shared files", "setup", "apps"]
FIT_GROUP = {"name": "fit", "command": "sort /dev/null"}
DEFERRED_START = {"directives": ["--begin=2099-01-01"]}


def parse_steps(output, *outcomes):
    """Return the name and the message, including the fix hint, of each step in `output` with one of `outcomes`."""
    steps = re.findall(r"^  (\w+) +(\S+(?: \w+)?)  +(.*(?:\n {20}.*)?)", output, re.MULTILINE)
    return [(name, " ".join(message.split())) for outcome, name, message in steps if outcome in outcomes]


def run_check(harness, *groups, expected_exit_code=0, queue_timeout="2m"):
    harness.write_run_file(*groups)
    output = harness.run("check", "run.toml", "--wait", queue_timeout, expected_exit_code=expected_exit_code).stdout
    print(output)
    assert_no_leftovers(harness)
    return output


def assert_no_leftovers(harness):
    harness.assert_queues_empty()
    for site in harness.sites:
        assert not list((site.server.workdir if site.server else site.sshd.home).iterdir())
    assert not list(harness.home_directory.iterdir())


@pytest.mark.parametrize(
    ("kind", "dialect"),
    [("local", "plain"), ("pbs", "PBS"), ("slurm", "Slurm"), ("htcondor", "HTCondor"), ("unshared", "HTCondor")],
)
def test_check_passes_every_step_on_healthy_site(harness, kind, dialect):
    site = harness.add_site(kind)
    site.config |= {"setup": "greet() { echo hello; }", "apps": {"order": "/usr/bin/sort"}}
    output = run_check(
        harness, {"name": "fit", "command": f"greet | order >{harness.shared_directory}/ran", "walltime": "30m"}
    )
    passed_steps = dict(parse_steps(output, "ok"))
    assert list(passed_steps) == STEP_NAMES
    assert dialect in passed_steps["scheduler"]
    assert "free" in passed_steps["work directory"]
    assert not (harness.shared_directory / "ran").exists()
    assert site.sshd.count_logins() == 1
    assert not site.server or site.server.count_submissions() == (1 if kind == "slurm" else 2)


def test_check_removes_work_directories_shared_by_local_sites(cli):
    sites = "".join(f'[sites.s{n}]\nworkdir = "deep/er/{n % 2}"\n' for n in range(4))
    (cli.work_directory / "sites.toml").write_text(f"[sites.plain]\n{sites}")
    output = cli.run("check", "sites.toml").stdout
    expected_names = [name for name in STEP_NAMES if name != "storage"]  # there are no tasks to estimate
    assert [name for name, _ in parse_steps(output, "ok")] == expected_names * 5
    assert [path.name for path in cli.work_directory.parent.glob("*/*")] == ["sites.toml"]
    assert "Ready: s2." in cli.run("check", "sites.toml", "--site", "s2").stdout


def test_check_exits_2_on_invalid_config_before_connecting(cli):
    cli.write_config("echo {m}")
    result = cli.run("check", "run.toml", expected_exit_code=2)
    assert "{m} is not a parameter" in result.stderr
    assert not result.stdout


def test_check_reports_step_and_fix_hint_of_each_failure(cli):
    (cli.work_directory / "file").touch()
    (cli.work_directory / "run.toml").write_text("""
        sites.healthy = {}
        sites.setup = { setup = "echo no such module >&2; false; true" }
        sites.apps = { apps = { blastn = "./file" } }
        sites.workdir = { workdir = "file/runs" }
        tasks = [
            { name = "any", command = "true" },
            { name = "missing", command = "Rscriptt x.R && maybe-made", directory = "nowhere", sites = ["apps"] },
        ]
    """)
    output = cli.run("check", "run.toml", expected_exit_code=1).stdout
    expected = [
        ("setup", "no such module Fix `setup`"),
        ("apps", "/file Fix sites.apps.apps.blastn"),
        ("directory", "/nowhere The group missing runs there"),
        ("apps", "Rscriptt The group missing runs it. Load it in `setup`"),
        ("work directory", "Set sites.workdir.workdir"),
    ]
    for (name, text), (expected_name, expected_text) in zip(parse_steps(output, "failed"), expected, strict=True):
        assert name == expected_name and expected_text in text
    assert "maybe-made" in dict(parse_steps(output, "warning"))["apps"]
    assert output.endswith("Not ready: setup, apps, workdir.\n")


def test_check_attempts_refused_login_once_and_checks_other_sites(harness):
    locked_site, _ = harness.add_site("local", "locked"), harness.add_site("local", "open")
    locked_site.sshd.refuse_key()
    output = run_check(harness, FIT_GROUP, expected_exit_code=1)
    assert "ssh -F" in dict(parse_steps(output, "failed"))["login"]
    assert [name for name, _ in parse_steps(output, "ok")] == STEP_NAMES
    assert locked_site.sshd.count_failed_logins() == 1


def test_check_prompts_for_passphrase_and_exits_on_ctrl_c(harness, tmp_path):
    sshd = harness.add_site("local").sshd
    sshd.authorized_keys.write_text(generate_key_pair(tmp_path / "key", passphrase="sesame"))
    sshd.configure_client(IdentityFile=tmp_path / "key")
    harness.write_run_file(FIT_GROUP)
    for keys, expected_exit_code in ((CTRL_C, 130), ("sesame\n", 0)):
        terminal = harness.start_in_terminal("check", "run.toml")
        terminal.wait_for_text("assphrase")
        terminal.send_keys(keys)
        assert terminal.wait() == expected_exit_code
    assert_no_leftovers(harness)


@pytest.mark.parametrize(("kind", "queue"), [("slurm", "main"), ("pbs", "short"), ("htcondor", "")])
def test_check_names_groups_that_exceed_site_limits(harness, kind, queue):
    harness.add_site(kind).config["queue"] = queue
    oversized_requests = {"slow": {"walltime": ["5m", "20h"]}, "wide": {"cores": 17}, "big": {"memory": "9T"}}
    output = run_check(
        harness,
        FIT_GROUP,
        *(FIT_GROUP | {"name": name} | keys for name, keys in oversized_requests.items()),
        expected_exit_code=1,
    )
    failed_steps = {text.split()[0]: text for name, text in parse_steps(output, "failed") if name == "limits"}
    assert "17 cores, but the largest node has 16 cores" in failed_steps.pop("wide")
    assert "9T" in failed_steps.pop("big")
    assert not queue or f"20h, but queue {queue} allows" in failed_steps.pop("slow")
    assert not failed_steps


def test_check_submits_one_job_per_queue(harness):
    harness.add_site("slurm")
    groups = [
        FIT_GROUP | {"name": name, "on": {"slurm": {"queue": name}}, "walltime": "5h"} for name in ("long", "lnog")
    ]
    output = run_check(harness, *groups, FIT_GROUP | {"directives": ["--hold"]}, expected_exit_code=1)
    assert 'Did you mean "long"?' in dict(parse_steps(output, "warning"))["limits"]
    failed_steps = dict(parse_steps(output, "failed"))
    assert re.match(r"for lnog: .*invalid partition.* Fix the `queue`", failed_steps.pop("submit"))
    assert re.match(r"for fit: \d+ is held", failed_steps.pop("job"))
    assert not failed_steps
    assert dict(parse_steps(output, "ok"))["apps"].startswith("for long:")


def test_check_cancels_queued_job_on_timeout_and_signal(harness):
    server = harness.add_site("slurm").server
    output = run_check(harness, FIT_GROUP | DEFERRED_START, queue_timeout="2s", expected_exit_code=3)
    assert re.search(r"is in the queue: .*--wait", dict(parse_steps(output, "unknown"))["job"])

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        process = harness.start("check", "run.toml")
        wait_until(server.list_jobs)
        process.send_signal(signal_number)
        assert "Removing" in process.stderr.readline() + process.stderr.readline()
        process.send_signal(signal_number)
        assert process.wait(60) == 128 + signal_number
        assert_no_leftovers(harness)


def test_check_cancels_job_after_indeterminate_submission(harness):
    site = harness.add_site("slurm")
    site.wrap_command("sbatch", 'real "$@" >/dev/null; echo "Socket timed out on send/recv operation" >&2; exit 1')
    assert (
        "timed out"
        in dict(parse_steps(run_check(harness, FIT_GROUP | DEFERRED_START, expected_exit_code=1), "failed"))["submit"]
    )
    assert site.server.count_submissions() == 1


def test_check_detects_work_directory_not_mounted_on_node(harness):
    site = harness.add_site("slurm")
    site.config["file_grace"] = "1s"
    site.wrap_command("sbatch", 'sed "s|exec /bin/sh |&/not-mounted|" | real "$@" --output=/dev/null')
    assert (
        "Set `workdir`"
        in dict(parse_steps(run_check(harness, FIT_GROUP, expected_exit_code=1), "failed"))["shared files"]
    )


def test_check_suggests_shared_files_false_for_unshared_pool(harness):
    harness.add_site("htcondor", settings="STARTD.FILESYSTEM_DOMAIN = elsewhere")
    assert (
        "shared_files = false"
        in dict(parse_steps(run_check(harness, FIT_GROUP, expected_exit_code=1), "failed"))["job"]
    )


def test_check_reconnects_to_cancel_job(harness):
    site = harness.add_site("slurm")
    harness.write_run_file(FIT_GROUP | DEFERRED_START)
    process = harness.start("check", "run.toml")
    wait_until(lambda: "submit" in process.stdout.readline())
    site.sshd.drop_connections()
    assert [name for name, _ in parse_steps(process.communicate(timeout=60)[0], "failed")] == ["job"]
    assert_no_leftovers(harness)


@pytest.mark.long
def test_check_names_job_that_cannot_be_cancelled(harness):
    site = harness.add_site("pbs", real=False)
    site.config["setup"] = "sleep 300"
    harness.write_run_file(FIT_GROUP)
    process = harness.start("check", "run.toml")
    wait_until(lambda: "shared files" in process.stdout.readline())
    (job,) = site.server.list_jobs()
    site.server.ignore_qdel(job)
    process.send_signal(signal.SIGINT)
    assert (
        f"job {job} could not be cancelled"
        in dict(parse_steps(process.communicate(timeout=120)[0], "failed"))["cleanup"]
    )


def test_check_reports_unreachable_scheduler(harness):
    site = harness.add_site("pbs", real=False)
    site.server.stop()
    harness.write_run_file(FIT_GROUP)
    assert (
        "cannot connect"
        in dict(parse_steps(harness.run("check", "run.toml", expected_exit_code=1).stdout, "failed"))["scheduler"]
    )
