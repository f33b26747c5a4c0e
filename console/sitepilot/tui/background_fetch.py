"""Runs blocking calls outside the UI thread.

Textual's thread workers share one small pool that is joined at exit, so a few calls to an unreachable site would block
all other calls and the exit. This pool uses daemon threads and grows on demand.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from textual.dom import DOMNode

from sitepilot_engine.errors import UsageError

_logger = logging.getLogger(__name__)

# The delay before a periodic fetch is this multiple of the previous fetch's CPU time.
BACKOFF_FACTOR = 40
MAX_BACKOFF_SECONDS = 15.0
STALE_SECONDS = 5.0  # data of this age or older is labelled with its age

_pending_calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
_idle_threads = threading.Semaphore(0)


def _run_pending_calls() -> None:
    while True:
        _pending_calls.get()()
        _idle_threads.release()


async def run_in_thread[Result](call: Callable[[], Result]) -> Result:
    """Return `call()`. Any exception is raised as a UsageError, which callers display instead of crashing."""
    future: Future[Result] = Future()

    def run_call() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except UsageError as error:
                future.set_exception(error)
            except Exception as error:
                _logger.info("background call %r failed", call, exc_info=True)
                future.set_exception(UsageError(f"Unexpected {type(error).__name__}: {error}"))

    if not _idle_threads.acquire(blocking=False):
        threading.Thread(target=_run_pending_calls, name="console", daemon=True).start()
    _pending_calls.put(run_call)
    return await asyncio.wrap_future(future)


type ApplyResult = Callable[[], None]
type FetchFunction = Callable[[], ApplyResult]  # runs in a thread; its result runs on the UI thread


class BackgroundFetcher:
    """Runs one fetch at a time. Of the fetches requested in the meantime, only the latest runs."""

    def __init__(self, owner: DOMNode, on_error: Callable[[str], None]) -> None:
        self._owner = owner
        self._on_error = on_error
        self._pending_fetch: FetchFunction | None = None
        self._is_fetching = False
        self._has_failed = False
        self._fetched_at: float | None = None
        self._backoff_deadline = 0.0

    @property
    def is_ready(self) -> bool:
        """Whether no fetch is running and the backoff has elapsed."""
        return not self._is_fetching and time.monotonic() >= self._backoff_deadline

    def get_stale_age(self, *, is_live: bool) -> float | None:
        """Return the seconds since the last successful fetch, or None if its result counts as current."""
        if self._fetched_at is None:
            return None
        age_seconds = time.monotonic() - self._fetched_at
        is_overdue = age_seconds >= STALE_SECONDS and (is_live or self._is_fetching)
        return age_seconds if self._has_failed or is_overdue else None

    def request_fetch(self, fetch: FetchFunction) -> None:
        self._pending_fetch = fetch
        if not self._is_fetching:
            # Textual starts tasks eagerly, so the coroutine can finish before `run_worker` returns.
            self._is_fetching = True
            _ = self._owner.run_worker(self._run_pending_fetches)

    async def _run_pending_fetches(self) -> None:
        try:
            while self._pending_fetch:
                try:
                    apply_result = await run_in_thread(self._take_timed_fetch(self._pending_fetch))
                    self._fetched_at, self._has_failed = time.monotonic(), False
                    apply_result()
                except UsageError as error:
                    self._has_failed = True
                    self._on_error(str(error))
        finally:
            self._is_fetching = False

    def _take_timed_fetch(self, fetch: FetchFunction) -> FetchFunction:
        self._pending_fetch = None

        def run_timed_fetch() -> ApplyResult:
            start_cpu_seconds = time.thread_time()
            apply_result = fetch()
            self._backoff_deadline = time.monotonic() + min(
                (time.thread_time() - start_cpu_seconds) * BACKOFF_FACTOR, MAX_BACKOFF_SECONDS
            )
            return apply_result

        return run_timed_fetch
