"""An unexpected error after the start exits 3, since jobs may be running."""

import sys

import pytest

from tests.support.cli_runner import SITEPILOT_COMMAND

CRASHING_CLI = """
import sqlite3
from sitepilot.cli.main import main
from sitepilot_engine.runtime.event_loop import Engine

run_iteration = Engine._run_iteration

def crash_once_running(engine, messages):
    if any(attempt.started_at for attempt in engine.state.attempts.values()):
        raise {error}
    run_iteration(engine, messages)

Engine._run_iteration = crash_once_running
main()
"""


@pytest.mark.parametrize(
    "error", ["OSError(5, 'injected')", "sqlite3.DatabaseError('injected')", "KeyError('injected')"]
)
def test_unexpected_error_exits_3_and_run_resumes(cli, error):
    cli.write_blocking_config(task_count=1)
    cli.command = [sys.executable, "-c", CRASHING_CLI.format(error=error)]
    stderr = cli.run("run", "run.toml", "--run", "run", expected_exit_code=3).stderr
    assert "injected" in stderr
    assert "sitepilot resume" in " ".join(stderr.split())
    assert "Traceback" in (cli.work_directory / "run/engine.log").read_text()
    cli.command = SITEPILOT_COMMAND
    cli.release_tasks()
    cli.run("resume", "--run", "run")
    assert [len(task["attempts"]) for task in cli.run_json("tasks", "--run", "run")] == [1]
