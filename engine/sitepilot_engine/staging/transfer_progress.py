"""Counts the bytes of a transfer that is under way."""

import time
from collections.abc import Callable

REPORT_INTERVAL_SECONDS = 1


class TransferProgress:
    """Calls `report(transferred_bytes, total_bytes)` once a transfer lasts, and with zeros when that transfer ends."""

    def __init__(self, report: Callable[[int, int], None] = lambda *_: None) -> None:
        self._report = report
        self._transferred_bytes = self._total_bytes = 0
        self._reported_at, self._is_reported = 0.0, False

    def begin_transfer(self, total_bytes: int = 0) -> None:
        """A `total_bytes` of 0 means that it is unknown."""
        self._transferred_bytes, self._total_bytes, self._reported_at = 0, total_bytes, time.monotonic()

    def add_bytes(self, byte_count: int) -> None:
        self._transferred_bytes += byte_count
        if (now := time.monotonic()) - self._reported_at >= REPORT_INTERVAL_SECONDS:
            self._reported_at, self._is_reported = now, True
            self._report(self._transferred_bytes, self._total_bytes)

    def end_transfer(self) -> None:
        if self._is_reported:
            self._is_reported = False
            self._report(0, 0)
