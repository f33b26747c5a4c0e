"""The commands of docs/first-run.md, on real Slurm behind real sshd."""

import re
import subprocess
import sys

import pytest

from sitepilot_engine.transport.ssh.config import SshConfig
from tests.support.documentation import REPOSITORY_ROOT, extract_code_blocks

TUTORIAL_PAGE = REPOSITORY_ROOT / "docs/first-run.md"


def test_tutorial_commands_produce_results(harness, monkeypatch):
    site = harness.add_site("slurm")
    (ssh_directory := harness.home_directory / ".ssh").mkdir()
    (ssh_directory / "config").write_text(site.sshd.ssh_config.read_text().replace("Host cluster", "Host campus"))
    monkeypatch.setenv("HOME", harness.env["HOME"])
    assert SshConfig("campus", "").hostname == "127.0.0.1"  # otherwise the name would be resolved by DNS
    for name, text in re.findall(
        r"^`([\w.]+)` [^\n]*:\n\n```\w+\n(.*?)```", TUTORIAL_PAGE.read_text(), re.DOTALL | re.MULTILINE
    ):
        (harness.work_directory / name).write_text(text)

    script = "\n".join(['sitepilot() { "$0" -m sitepilot "$@"; }', *extract_code_blocks(TUTORIAL_PAGE, "sh")])
    options = {"cwd": harness.work_directory, "env": harness.env, "stdin": subprocess.DEVNULL, "timeout": 240}
    subprocess.run(["sh", "-ec", script, sys.executable], check=True, **options)

    for lot, item_count, defect_rate in (("007", 50, 0.01), ("012", 80, 0.02), ("113", 20, 0.05)):
        estimate = float((harness.work_directory / f"results/{lot}.txt").read_text())
        assert estimate == pytest.approx(1 - (1 - defect_rate) ** item_count, abs=0.02)
    assert harness.run_json("status")["sites"]["campus"]["done"] == 63
    assert "<svg" in (harness.work_directory / "report.html").read_text()
    assert not list(site.sshd.home.glob("sitepilot/*"))
    harness.assert_queues_empty()
