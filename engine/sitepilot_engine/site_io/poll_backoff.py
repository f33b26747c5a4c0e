"""Keeps the journals of queued jobs from being polled, since each poll is a request to the file server."""

from collections.abc import Iterable

MAX_INTERVAL_SECONDS = 10  # well below the time for which an idle worker waits for an assignment
_QUEUE_TIME_FRACTION = 0.1


class QueuedJobBackoff:
    """One listing of the started jobs serves all queued jobs. Its interval grows while none is queued or starts."""

    def __init__(self) -> None:
        self._queued_job_ids: set[int] = set()
        self._started_job_ids: set[int] = set()  # the core may still report them as queued
        self._changed_at = self._listed_at = 0.0

    def set_queued(self, job_id: int, now: float, *, is_queued: bool) -> None:
        if is_queued:
            self._queued_job_ids.add(job_id)
            self._changed_at = now
        else:
            self.forget_job(job_id)

    def forget_job(self, job_id: int) -> None:
        self._queued_job_ids.discard(job_id)
        self._started_job_ids.discard(job_id)

    def is_listing_due(self, now: float) -> bool:
        interval = min(MAX_INTERVAL_SECONDS, (now - self._changed_at) * _QUEUE_TIME_FRACTION)
        return bool(self._queued_job_ids) and now - self._listed_at >= interval

    def record_listing(self, started_job_ids: list[int], now: float) -> None:
        self._listed_at = now
        if started_job_ids:
            self._started_job_ids.update(started_job_ids)
            self._changed_at = now

    def select_due_jobs(self, job_ids: Iterable[int]) -> list[int]:
        return [job_id for job_id in job_ids if job_id not in self._queued_job_ids or job_id in self._started_job_ids]
