"""`~USER` means the same directory in every key and every subcommand."""

import getpass
import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from sitepilot_engine.model.plan import Site
from sitepilot_engine.shell_quoting import anchor_at_home, quote_site_path
from sitepilot_engine.site_io.session import SiteSession, SiteUnusableError

ACCOUNT_PREFIX = f"~{getpass.getuser()}"
ACCOUNT_HOME = os.path.expanduser(ACCOUNT_PREFIX)


@pytest.mark.parametrize("shell", ["bash", "dash"])
@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("~", "/my home/"),
        ("~/a $b/*", "/my home/a $b/*"),
        (f"{ACCOUNT_PREFIX}/a b", f"{ACCOUNT_HOME}/a b"),
        ("~$(id)/a", "/my home/~$(id)/a"),
        ("~+", "/my home/~+"),
        ("/a/~", "/a/~"),
    ],
)
def test_only_home_prefix_is_expanded(shell, path, expected):
    script = f"printf '%s|' {quote_site_path(anchor_at_home(path))}"
    assert subprocess.check_output([shell, "-c", script], env={"HOME": "/my home"}, text=True) == f"{expected}|"


def test_run_logs_and_clean_agree_on_account_prefix(cli, tmp_path):
    prefix = f"{ACCOUNT_PREFIX}/{os.path.relpath(tmp_path, os.path.realpath(ACCOUNT_HOME))}"
    (tmp_path / "data").mkdir()
    (cli.work_directory / "run.toml").write_text(f"""
        [sites.here]
        scheduler = "local"
        workdir = "{prefix}/runs"
        [[tasks]]
        name = "print"
        command = "echo hello"
        [[tasks]]
        name = "write"
        command = "echo 1 >result"
        directory = "{prefix}/data"
        outputs = ["result"]
    """)
    cli.run("run", "run.toml")
    assert (tmp_path / "data/result").read_text() == "1\n"
    assert len(list((tmp_path / "runs").iterdir())) == 1
    assert "hello" in cli.run("logs", "print", "--stdout").stdout
    cli.run("clean")
    assert not [*(tmp_path / "runs").iterdir(), *cli.work_directory.glob("~*")]


def test_unknown_user_is_refused(tmp_path):
    site = Site(name="here", workdir="~no-such-user/runs")
    with (
        closing(SiteSession(site, "id", tmp_path)) as session,
        pytest.raises(SiteUnusableError, match='no user "no-such-user"'),
    ):
        session.connect(None)


def test_malformed_prefix_is_refused(cli):
    (cli.work_directory / "run.toml").write_text(
        '[sites.a]\nscheduler="local"\nworkdir="~a b"\n[[tasks]]\nname="t"\ncommand=":"'
    )
    assert "~USER/" in cli.run("run", "run.toml", expected_exit_code=2).stderr


def test_existing_root_under_literal_prefix_is_still_used(tmp_path, monkeypatch):
    literal_root = tmp_path / ACCOUNT_PREFIX / "runs/id-here"
    literal_root.mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with closing(SiteSession(Site(name="here", workdir=f"{ACCOUNT_PREFIX}/runs"), "id", tmp_path)) as session:
        session.connect(None)
        assert Path(session.run_script("files", 'printf %s "$sp_root"').text) == literal_root
