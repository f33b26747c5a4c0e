"""Queued jobs are not polled."""

from sitepilot_engine.site_io.poll_backoff import MAX_INTERVAL_SECONDS, QueuedJobBackoff


def test_queued_job_is_polled_only_after_it_has_started():
    backoff = QueuedJobBackoff()
    for job_id in (1, 2):
        backoff.set_queued(job_id, 0, is_queued=True)
    assert backoff.select_due_jobs([1, 2, 3]) == [3]
    backoff.record_listing([1], 5)
    backoff.set_queued(2, 5, is_queued=False)
    assert backoff.select_due_jobs([1, 2, 3]) == [1, 2, 3]


def test_start_that_precedes_the_submission_reply_is_remembered():
    backoff = QueuedJobBackoff()
    backoff.record_listing([1], 0)
    backoff.set_queued(1, 1, is_queued=True)
    assert backoff.select_due_jobs([1]) == [1]


def test_listing_interval_grows_to_its_maximum():
    backoff = QueuedJobBackoff()
    assert not backoff.is_listing_due(1000)
    backoff.set_queued(1, 0, is_queued=True)
    backoff.record_listing([], 1000)
    assert not backoff.is_listing_due(999 + MAX_INTERVAL_SECONDS)
    assert backoff.is_listing_due(1000 + MAX_INTERVAL_SECONDS)
