"""Runs an engine in the foreground, and shows its progress until it exits or the user detaches."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal
lazy import sqlite3

from sitepilot.cli.progress import LiveProgressDisplay, ProgressLog
from sitepilot.cli.summary import print_detach_summary, print_final_summary, print_start_summary
from sitepilot.cli.terminal import is_interactive, print_error, print_line, prompt_user, read_line
from sitepilot_engine.api import launch
from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.api.runs import open_run
from sitepilot_engine.errors import UsageError
from sitepilot_engine.model.actions import Cancel
from sitepilot_engine.model.status import ExitCode
lazy from sitepilot.tui.app import open_console

type _ExitChoice = Literal["detach", "cancel", "closed", "resumed"]

_ENGINE_POLL_INTERVAL_SECONDS = 0.03

_logger = logging.getLogger(__name__)


def run_in_foreground(run: RunHandle, *, is_headless: bool) -> int:
    """Run the engine of `run`, and return the exit code of the command."""
    if is_interactive():
        exit_code = _run_in_subprocess(run, uses_console=not is_headless and sys.stdout.isatty())
    else:
        exit_code = _run_in_process(run)
    try:
        sys.stdout.flush()
    except OSError:  # Python would flush again at exit, and replace the exit code with 120
        _discard_stdout()
    return exit_code


def _discard_stdout() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _suppress_display_errors() -> Iterator[None]:
    """Keep a closed pipe, a full disk or a deleted run directory from affecting the engine or the exit code."""
    try:
        yield
    except BrokenPipeError:
        _discard_stdout()
    except (OSError, UsageError, sqlite3.DatabaseError) as error:
        _logger.info("progress output failed: %r", error)


def _run_in_process(run: RunHandle) -> int:
    with _suppress_display_errors():
        print_start_summary(run)
    with _refresh_in_background(ProgressLog(run)):
        exit_code = launch.run_engine(run)
    with _suppress_display_errors():
        print_final_summary(run)
    return exit_code


@contextmanager
def _refresh_in_background(display: ProgressLog) -> Iterator[None]:
    stop_event = threading.Event()

    def refresh_until_stopped() -> None:
        while not stop_event.wait(display.refresh_interval_seconds):
            with _suppress_display_errors():
                display.refresh()
        with _suppress_display_errors():
            display.suspend()

    thread = threading.Thread(target=refresh_until_stopped, name="display", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _run_in_subprocess(run: RunHandle, *, uses_console: bool) -> int:
    """Run the engine in a child process, from which the user can detach."""
    # SystemExit unwinds the stack, which restores the terminal. The engine then stops without cancelling its jobs.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: sys.exit(ExitCode.WORK_REMAINING))
    with _suppress_display_errors():
        print_start_summary(run)
    supervisor = _EngineSupervisor(run, uses_console=uses_console)
    try:
        return supervisor.wait_for_exit()
    except Exception as error:  # exit code 2 would mean that nothing was started
        print_error(
            f"sitepilot: {type(error).__name__}: {error}. The jobs keep running; `sitepilot resume` adopts them."
        )
        return ExitCode.WORK_REMAINING


class _EngineSupervisor:
    """Starts an engine process, and connects it to the terminal."""

    def __init__(self, run: RunHandle, *, uses_console: bool) -> None:
        self._run = run
        self._uses_console = uses_console
        self._display = LiveProgressDisplay(run) if sys.stdout.isatty() else ProgressLog(run)
        self._started_at = time.time()
        self._engine = launch.EngineProcess(run, "console" if uses_console else "headless")

    def wait_for_exit(self) -> int:
        """Show the run until the engine exits or the user detaches, and return the exit code of the command."""
        choice = self._wait_for_exit_choice()
        if choice == "resumed":
            return self._report_resumed_run()
        if choice == "detach" and self._is_engine_alive():
            self._engine.detach()
            with _suppress_display_errors():
                print_detach_summary(self._run)
            return ExitCode.WORK_REMAINING
        if choice == "cancel" and self._is_engine_alive():
            _cancel_run(self._run)
        engine_exit_code = self._engine.wait()
        with _suppress_display_errors():
            print_final_summary(self._run)
        return self._report_engine_exit(engine_exit_code)

    def _report_resumed_run(self) -> int:
        """Return the exit code of a run that the console has resumed with a detached engine."""
        self._engine.wait()
        exit_code = self._run.get_status().exit_code
        with _suppress_display_errors():
            (print_detach_summary if exit_code is None else print_final_summary)(self._run)
        return ExitCode.WORK_REMAINING if exit_code is None else exit_code

    def _is_engine_alive(self) -> bool:
        return self._engine.poll() is None

    def _wait_for_exit_choice(self) -> _ExitChoice:
        while True:
            try:
                while self._is_engine_alive() and self._run.get_status().updated < self._started_at:
                    time.sleep(_ENGINE_POLL_INTERVAL_SECONDS)
                if self._uses_console:
                    # The console has its own login dialogs, so its handle must not prompt on the terminal.
                    return open_console(open_run(self._run.path), owner=True)
                self._show_progress_until_exit()
                return "closed"
            except KeyboardInterrupt:
                if choice := _prompt_exit_choice() if self._is_engine_alive() else "closed":
                    return choice

    def _show_progress_until_exit(self) -> None:
        next_refresh_at = 0.0
        try:
            while self._is_engine_alive():
                if time.monotonic() >= next_refresh_at:
                    with _suppress_display_errors():
                        self._display.refresh()
                    self._relay_login_prompts()
                    next_refresh_at = time.monotonic() + self._display.refresh_interval_seconds
                time.sleep(_ENGINE_POLL_INTERVAL_SECONDS)
        finally:
            with _suppress_display_errors():
                self._display.suspend()

    def _relay_login_prompts(self) -> None:
        with suppress(UsageError):  # the engine may exit during a request
            for site_name, login_prompt in self._run.list_login_prompts().items():
                self._display.suspend()
                print_error(f"Login to {site_name}:")
                self._run.answer_login_prompt(site_name, prompt_user(login_prompt))

    def _report_engine_exit(self, exit_code: int) -> int:
        """Name engine.log if the engine failed, and return the exit code of the command."""
        log_path = self._run.engine_log_path
        if exit_code < 0 or (exit_code == 1 and self._run.get_status().state != "finished" and log_path.stat().st_size):
            print_error(f"sitepilot: The engine was killed or has crashed: see {log_path}")
            return ExitCode.WORK_REMAINING
        if exit_code == ExitCode.WORK_REMAINING:
            log_stat = log_path.stat()
            if log_stat.st_size and log_stat.st_mtime >= self._started_at:
                print_error(f"sitepilot: The engine reported an error: see {log_path}")
        return exit_code


def _prompt_exit_choice() -> _ExitChoice | None:
    """Return the user's choice after Ctrl-C, or None to stay attached."""
    choices_by_key: dict[str, _ExitChoice | None] = {"d": "detach", "c": "cancel", "s": None, "": None}
    prompt = "\n[d]etach from the run, [c]ancel its jobs, or [s]tay? Ctrl-C again cancels. "
    try:
        while (line := read_line(prompt)) is not None:
            if (key := line.strip().lower()[:1]) in choices_by_key:
                return choices_by_key[key]
    except KeyboardInterrupt:
        print_error("")
        return "cancel"
    return None


def _cancel_run(run: RunHandle) -> None:
    print_error("Cancelling the run's jobs, and verifying that they have ended...")
    try:
        response = run.apply_action(Cancel())
        with _suppress_display_errors():
            print_line(response)
    except KeyboardInterrupt:
        print_error(f"\nSome jobs may still be active. `sitepilot cancel{run.get_run_option()}` removes them.")
        sys.exit(ExitCode.WORK_REMAINING)
