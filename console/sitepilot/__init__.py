"""sitepilot's Python API (see docs/python.md), and its user interfaces: the command line, console and report."""

lazy from sitepilot.executor import CommandResult, Executor, TaskFuture
lazy from sitepilot.run import Run, list_runs, open_run, start_run
lazy from sitepilot_engine.errors import TaskError, UsageError

__all__ = [
    "CommandResult",
    "Executor",
    "Run",
    "TaskError",
    "TaskFuture",
    "UsageError",
    "list_runs",
    "open_run",
    "start_run",
]
