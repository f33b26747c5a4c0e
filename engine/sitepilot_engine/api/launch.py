"""Starts a run's engine, in this process or in a child process."""

import sys
from contextlib import suppress
lazy import subprocess
lazy import warnings

from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.errors import RunStateError
from sitepilot_engine.store.run_directory import RunDirectory, open_owner_only
lazy from sitepilot_engine.runtime import engine_process


def run_engine(run: RunHandle) -> int:
    """Run the engine on this process's main thread, and return the exit status of `sitepilot run`."""
    return engine_process.run_engine(RunDirectory(run.path))


def start_detached_engine(run: RunHandle) -> None:
    """Start an engine that outlives this process."""
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):  # about a child that is still running
        EngineProcess(run, "headless").detach()


class EngineProcess:
    """An engine in a child process. If the parent exits without `detach`, it stops and leaves its jobs running."""

    def __init__(self, run: RunHandle, mode: engine_process.EngineMode) -> None:
        """Start the engine and wait until it is ready."""
        command = [sys.executable, "-P", "-m", "sitepilot_engine.runtime.engine_process"]
        with open(run.engine_log_path, "ab", opener=open_owner_only) as log_file:
            self._process = subprocess.Popen(
                [*command, str(run.path), mode],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                start_new_session=True,
                text=True,
            )
        assert self._process.stdout
        with self._process.stdout as stdout:
            if (first_line := stdout.readline().strip()) != "ready":
                self._process.wait()
                raise RunStateError(first_line or f"The engine did not start: see {run.engine_log_path}.")

    def detach(self) -> None:
        """Let the engine continue headless after this process exits."""
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as stdin:  # it may have exited
            print("detach", file=stdin)

    def poll(self) -> int | None:
        return self._process.poll()

    def wait(self) -> int:
        return self._process.wait()
