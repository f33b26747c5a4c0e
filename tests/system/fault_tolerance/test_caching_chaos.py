"""Chaos runs on real Slurm behind sshd, with a separate NFS-like mount for the login node and each node."""

import time
from collections import Counter

import pytest

from tests.support.chaos import FaultInjector, count_violations, write_chaos_workload


def find_interruption_cause(attempt, injector):
    """Return the injected fault that explains why a started `attempt` did not succeed, or None."""
    if attempt["started"] is None or attempt["outcome"] == "done":
        return None
    if "quota" in attempt["reason"].lower() or attempt["exit_code"] == 1:  # `cat` reports the error from close()
        return "quota"
    return "slurmd" if attempt["job"] in injector.interrupted_job_ids else None


def run_chaos(harness, task_count, staged_fraction, cache_seconds, slot_count, fault_counts):
    site = harness.add_site("slurm", caching={"cache_seconds": cache_seconds}, nodes=("n1", "n2"))
    site.config |= {"slots": slot_count, "node_cores": 4, "file_grace": f"{2 * cache_seconds}s"}
    expected_outputs = write_chaos_workload(harness, task_count, staged_fraction)
    started_at = time.monotonic()
    harness.start_engine()
    harness.wait_for_starts(1)
    injector = FaultInjector(harness, 1, task_count, max_suspend_seconds=1)
    injector.inject_faults(fault_counts)
    exit_code = harness.engine.wait(900)

    interruptions = [
        (task, cause)
        for task, attempts in harness.get_attempts().items()
        for attempt in attempts
        if (cause := find_interruption_cause(attempt, injector))
    ]
    violations = count_violations(harness, task_count, expected_outputs, Counter(task for task, _ in interruptions))
    causes = Counter(cause for _, cause in interruptions)
    print(
        f"{violations}, faults {dict(injector.injected_counts)}, {harness.start_counts.total()} starts, "
        f"interrupted attempts {dict(causes)}, {time.monotonic() - started_at:.0f} s"
    )
    assert not any(violations.values())
    assert exit_code == 0
    assert "Traceback" not in harness.engine_output
    return injector.injected_counts


def test_short_chaos_run_with_quota_errors(harness):
    fault_counts = {
        "kill_engine": 3,
        "drop_connections": 1,
        "suspend_processes": 1,
        "kill_sessions": 1,
        "exceed_quota": 2,
    }
    injected_counts = run_chaos(harness, 150, 0.3, cache_seconds=3, slot_count=8, fault_counts=fault_counts)
    assert injected_counts["exceed_quota"] >= 1
    assert injected_counts["kill_engine"] >= 1


@pytest.mark.long
def test_full_chaos_run_with_quota_errors_and_a_killed_slurmd(harness):
    fault_counts = {
        "kill_engine": 15,
        "drop_connections": 4,
        "suspend_processes": 2,
        "kill_sessions": 2,
        "exceed_quota": 6,
        "kill_slurmd": 1,
    }
    injected_counts = run_chaos(harness, 2001, 0.5, cache_seconds=10, slot_count=12, fault_counts=fault_counts)
    assert injected_counts["exceed_quota"] >= 5
    assert injected_counts["kill_engine"] >= 10
    assert injected_counts["kill_slurmd"] == 1
