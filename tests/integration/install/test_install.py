"""Each installation method, outside the checkout, as an unprivileged user whose home path contains a space."""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.cli_runner import CliRunner
from tests.support.documentation import REPOSITORY_ROOT

pytestmark = pytest.mark.long

IGNORE_GENERATED_FILES = shutil.ignore_patterns(".git", ".venv", ".*_cache", ".hypothesis", "__pycache__", "dist")


class UnprivilegedCliRunner(CliRunner):
    def __init__(self, directory):
        super().__init__(directory)
        self.env = {name: value for name, value in self.env.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV"))}
        self.env |= {"PATH": os.defpath, "TMPDIR": str(self.home_directory), "PIP_NO_CACHE_DIR": "1"}
        self.command = [self.home_directory / "venv/bin/sitepilot"]
        shutil.copytree(REPOSITORY_ROOT, self.home_directory / "source", symlinks=True, ignore=IGNORE_GENERATED_FILES)
        if os.getuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self.account_options = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            subprocess.run(["chown", "-hR", f"{nobody.pw_uid}:{nobody.pw_gid}", directory], check=True)

    def run_shell(self, script):
        python = os.path.realpath(sys.executable)
        subprocess.run(
            ["sh", "-ec", script, python], cwd=self.home_directory, env=self.env, check=True, **self.account_options
        )


@pytest.fixture
def unprivileged_cli():
    # Other accounts cannot access pytest's temporary directories.
    with tempfile.TemporaryDirectory(prefix="install test ", dir="/tmp") as directory:
        runner = UnprivilegedCliRunner(Path(directory))
        yield runner
        runner.close()


BUILD_SCRIPT = """
    venv/bin/python -m pip install -q --target tools build
    PYTHONPATH=tools venv/bin/python -m build -q --{} source
    venv/bin/python -m pip install -q --no-compile source/dist/*
"""
GIT_SCRIPT = """
    git -C source init -q
    git -C source add .
    git -C source -c user.name=test -c user.email=test@localhost commit -qm source
    venv/bin/python -m pip install -q --no-compile "git+file://$(echo "$HOME" | sed 's/ /%20/g')/source"
"""


@pytest.mark.parametrize(
    "install_script",
    [BUILD_SCRIPT.format("wheel"), BUILD_SCRIPT.format("sdist"), GIT_SCRIPT],
    ids=["wheel", "sdist", "git"],
)
def test_installed_package_runs_demo_console_and_report(unprivileged_cli, install_script):
    unprivileged_cli.run_shell(f'"$0" -m venv venv\n{install_script}\nrm -rf source tools')

    assert "200 of 200 done" in unprivileged_cli.run("demo", "--headless").stdout
    (run,) = unprivileged_cli.run_json("runs")
    assert Path(run["run"]).is_relative_to(unprivileged_cli.home_directory)
    assert Path(run["run"]).stat().st_uid != 0

    console = unprivileged_cli.start_in_terminal("attach")
    console.wait_for_text("blackhole")
    console.send_keys("q")
    assert console.wait() == 0

    unprivileged_cli.run("report", "-o", "report.html")
    page = (unprivileged_cli.work_directory / "report.html").read_text()
    assert "<svg" in page and "blackhole" in page
    assert "Ready: local." in unprivileged_cli.run("check").stdout
