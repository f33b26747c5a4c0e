"""Prints each task's stdout in task order, for `run --keep-order`."""

import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from typing import BinaryIO

from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.model.states import UNFINISHED_STATES
from sitepilot_engine.model.views import TaskQuery

_POLL_INTERVAL_SECONDS = 0.1
_PAGE_SIZE = 200


@contextmanager
def print_output_in_order(run: RunHandle) -> Iterator[None]:
    """While the block runs the engine, stdout carries only the tasks' output, and messages go to stderr."""
    engine_exited = threading.Event()
    with (
        suppress(BrokenPipeError),  # as in `… | head`, which must not stop the run
        open(os.dup(1), "wb") as output,
        redirect_stdout(sys.stderr),
        ThreadPoolExecutor(1) as pool,
    ):
        printing = pool.submit(_print_logs, run, output, engine_exited)
        try:
            yield
        finally:
            engine_exited.set()
        printing.result()


def _print_logs(run: RunHandle, output: BinaryIO, engine_exited: threading.Event) -> None:
    printed_count = 0
    while True:
        has_exited = engine_exited.is_set()
        tasks = run.list_tasks(TaskQuery(), printed_count, _PAGE_SIZE).rows
        if not tasks:
            return
        for task in tasks:
            if task.state in UNFINISHED_STATES:
                if not has_exited:
                    engine_exited.wait(_POLL_INTERVAL_SECONDS)
                    break
            else:
                output.writelines(run.iter_log(task.id, "out"))
                output.flush()
            printed_count += 1
