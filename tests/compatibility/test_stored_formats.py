"""Every released format can be opened and resumed, and a newer one is not modified."""

import sqlite3
from contextlib import closing

import pytest

from sitepilot_engine.store.records import FORMAT_VERSION
from tests.compatibility.samples import SAMPLES_DIRECTORY, unpack_sample
from tests.support.cli_runner import CliRunner

RUN_OPTION = ("--run", "run")


@pytest.fixture(params=[1], ids="format-{}".format)
def runner(request, tmp_path):
    runner = CliRunner(tmp_path)
    runner.env["LEDGER"] = str(tmp_path / "ledger")
    unpack_sample(SAMPLES_DIRECTORY / f"format-{request.param}", runner.work_directory)
    return runner


def test_stored_run_opens_in_current_version(runner):
    assert runner.run_json("status", *RUN_OPTION)["state"] == "stopped"
    tasks = {task["id"]: task for task in runner.run_json("tasks", *RUN_OPTION)}
    assert [task["state"] for task in tasks.values()] == ["done", "done", "failed", "running", "waiting"]
    assert tasks["fit.2"]["params"] == {"subject": "broken"}
    assert runner.run("logs", "prepare", *RUN_OPTION).stdout == "prepared\n"
    assert runner.run("logs", "fit.3", *RUN_OPTION).stdout == "fitting slow\n"
    assert "exit 3" in runner.run("why", "fit.2", *RUN_OPTION).stdout
    runner.run("report", "-o", "report.html", *RUN_OPTION)
    assert "fitting broken" in (runner.work_directory / "report.html").read_text()


def test_stored_run_resumes_and_collects_journal_results(runner, tmp_path):
    runner.run("resume", *RUN_OPTION, expected_exit_code=1)
    assert (tmp_path / "ledger").read_text() == "merge\n"
    assert (runner.work_directory / "merged").read_text() == "model quick\nmodel slow\n"

    file = runner.work_directory / "run.toml"
    file.write_text(file.read_text().replace("exit 3", "true"))
    runner.run("resume", "run.toml", "--failed", "--stale", "keep", *RUN_OPTION)
    assert (tmp_path / "ledger").read_text().split() == ["merge", "broken", "merge"]


def test_newer_format_is_rejected_and_not_modified(runner):
    with closing(sqlite3.connect(runner.work_directory / "run/run.db")) as database:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")

    def snapshot_files():
        return {
            path: (path.stat().st_mtime_ns, path.is_dir() or path.read_bytes())
            for path in runner.work_directory.rglob("*")
        }

    before = snapshot_files()
    for command in (
        "status",
        "resume",
        "resume run.toml --failed",
        "pause",
        "cancel",
        "clean",
        "logs prepare",
        "report",
    ):
        assert "stored by a newer sitepilot" in runner.run(*command.split(), *RUN_OPTION, expected_exit_code=2).stderr
    assert "holds a run already" in runner.run("run", "run.toml", *RUN_OPTION, expected_exit_code=2).stderr
    assert snapshot_files() == before
