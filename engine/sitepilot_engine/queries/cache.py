"""Caches expensive query results, so that a screen that refreshes continuously uses a bounded share of a core."""

import threading
import time
from collections.abc import Callable

_MIN_CACHED_CPU_SECONDS = 0.02  # a cheaper result is computed on every call
_LIFETIME_FACTOR = 10  # a result is valid for this multiple of the CPU time that it took


class TimedCache[Result]:
    """A thread-safe cache with one entry."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry: tuple[object, float, Result] | None = None  # key, monotonic expiry time, result

    def get_or_compute(self, key: object, compute_result: Callable[[], Result]) -> Result:
        with self._lock:
            if self._entry:
                cached_key, expires_at, result = self._entry
                if cached_key == key and time.monotonic() < expires_at:
                    return result
            cpu_seconds_before = time.thread_time()
            result = compute_result()
            cpu_seconds = time.thread_time() - cpu_seconds_before
            expires_at = time.monotonic() + _LIFETIME_FACTOR * cpu_seconds
            self._entry = (key, expires_at, result) if cpu_seconds > _MIN_CACHED_CPU_SECONDS else None
            return result
