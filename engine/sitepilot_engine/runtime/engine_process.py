"""Runs an engine as a process: its lock, control socket, signals, diagnostic log and exit status."""

import gc
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal, cast
lazy import traceback

from sitepilot_engine.core.status.exit_codes import get_exit_code
from sitepilot_engine.errors import UsageError
from sitepilot_engine.model.actions import Cancel
from sitepilot_engine.model.rpc_messages import CONTROL_PROTOCOL_VERSION
from sitepilot_engine.model.status import ExitCode
from sitepilot_engine.runtime.diagnostic_log import enable_diagnostic_log
from sitepilot_engine.runtime.event_loop import Engine
from sitepilot_engine.runtime.rpc_server import serve_requests
from sitepilot_engine.store.run_directory import RunDirectory, open_owner_only

# "console" has no stall timeout. "open" waits for more tasks, until its parent detaches or exits.
type EngineMode = Literal["headless", "console", "open"]

_GC_THRESHOLD = 100_000  # allocations; at the default, the collector rescans the live attempts of every large batch

_logger = logging.getLogger(__spec__.name)  # `__name__` is "__main__" in a child process


def run_engine(
    run_directory: RunDirectory, *, is_interactive: bool = False, on_start: Callable[[Engine], None] | None = None
) -> int:
    """Run the engine on this process's main thread, and return the exit status. Raise UsageError if it cannot start."""
    gc.set_threshold(_GC_THRESHOLD)
    pending_signals: list[int] = []  # those that arrive while the run is loading
    _set_signal_handlers(pending_signals.append)
    with (
        _create_listener() as listener,
        run_directory.acquire_lock(listener.getsockname(), CONTROL_PROTOCOL_VERSION),
        enable_diagnostic_log(run_directory),
    ):
        _logger.info("engine started: pid=%d python=%s platform=%s", os.getpid(), sys.version.split()[0], sys.platform)
        engine = Engine(run_directory, is_interactive=is_interactive)
        _set_signal_handlers(partial(_handle_signal, engine))
        for signal_number in pending_signals:
            _handle_signal(engine, signal_number)
        with serve_requests(listener, engine):
            if on_start:
                on_start(engine)
            gc.freeze()
            exit_status = _run_event_loop(run_directory, engine)
        _logger.info("engine exited: shutdown_reason=%r exit_status=%d", engine.state.shutdown_reason, exit_status)
        return exit_status


@contextmanager
def _create_listener() -> Iterator[socket.socket]:
    """Listen on a socket in /tmp, because the run directory's path may exceed the length limit of a socket address."""
    with (
        tempfile.TemporaryDirectory(prefix="sitepilot-", dir="/tmp") as directory,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(socket_path := f"{directory}/control")
        os.chmod(socket_path, 0o600)
        listener.listen()
        yield listener


def _run_event_loop(run_directory: RunDirectory, engine: Engine) -> int:
    try:
        engine.run()
    except UsageError as error:
        _logger.error("engine stopped: %s", error)
        _print_error(str(error))
        return ExitCode.WORK_REMAINING
    except Exception as error:
        _logger.exception("engine crashed")
        _report_crash(run_directory, error)
        return ExitCode.WORK_REMAINING
    return get_exit_code(engine.state)


def _report_crash(run_directory: RunDirectory, error: Exception) -> None:
    with suppress(OSError), open(run_directory.engine_log_path, "a", opener=open_owner_only) as log_file:
        traceback.print_exception(error, file=log_file)
    _print_error(
        f"The engine stopped on an unexpected {type(error).__name__}: {error} (see {run_directory.engine_log_path}). "
        f"Its jobs keep running; `sitepilot resume --run {run_directory.path}` adopts them."
    )


def _print_error(message: str) -> None:
    with suppress(OSError):  # stderr may be closed, or a file on a full disk
        print(f"sitepilot: {message}", file=sys.stderr, flush=True)


def _set_signal_handlers(handle_signal: Callable[[int], None]) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal_number == signal.SIGINT or signal.getsignal(signal_number) != signal.SIG_IGN:  # respects nohup
            signal.signal(signal_number, lambda received_number, _: handle_signal(received_number))


def _handle_signal(engine: Engine, signal_number: int) -> None:
    """SIGINT cancels the run. Other signals stop the engine and leave its jobs running."""
    if signal_number == signal.SIGINT:
        engine.enqueue_call(partial(engine.apply_action, Cancel()), lambda _: None)
    else:
        engine.stop()


def _run_as_child(run_directory: RunDirectory, mode: EngineMode) -> int:
    """Serve `api.launch.EngineProcess`: print "ready" or an error on stdout, then wait for "detach" or EOF on stdin."""

    def wait_for_parent(engine: Engine) -> None:
        if os.read(0, 100).strip() == b"detach" or mode == "open":  # the calls of a script that has died still finish
            engine.detach()
        else:
            engine.stop()

    def report_ready(engine: Engine) -> None:
        engine.prompt_relay.is_interactive, engine.state.is_open = True, mode == "open"
        print("ready", flush=True)
        threading.Thread(target=wait_for_parent, args=(engine,), name="parent", daemon=True).start()

    try:
        return run_engine(run_directory, is_interactive=mode == "console", on_start=report_ready)
    except UsageError as error:
        print(error, file=sys.stderr)
        with suppress(OSError):
            print(error, flush=True)
        return ExitCode.NOT_STARTED


if __name__ == "__main__":
    sys.exit(_run_as_child(RunDirectory(Path(sys.argv[1])), cast(EngineMode, sys.argv[2])))
