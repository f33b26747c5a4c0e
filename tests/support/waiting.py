"""Polling for a condition, so that no test waits for a fixed time."""

import time


def wait_until(predicate, timeout_seconds=30, interval_seconds=0.05):
    """Poll `predicate` and return its first truthy result. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"{predicate!r} returned {result!r} after {timeout_seconds=}"
        time.sleep(interval_seconds)
    return result
