"""No task is lost or run twice under random faults, on a site without a scheduler and a batch site, over sshd."""

import time
from collections import Counter

import pytest

from tests.support.chaos import FaultInjector, count_violations, write_chaos_workload


def run_chaos(harness, seed, scheduler, transport, task_count, fault_counts, max_suspend_seconds=12, site_config=()):
    """Assert that the run violates no guarantee, and return the counts of the injected faults."""
    harness.add_site("local", "plain").config["transport"] = transport
    batch_site = harness.add_site(scheduler)
    batch_site.config |= {"node_cores": 2, "status_interval": "30s", "file_grace": "60s"}  # the default intervals
    batch_site.config.update(site_config)
    expected_outputs = write_chaos_workload(harness, task_count)
    started_at = time.monotonic()
    harness.start_engine()
    harness.wait_for_starts(1)
    injector = FaultInjector(harness, seed, task_count, max_suspend_seconds)
    injector.inject_faults(fault_counts)
    exit_code = harness.engine.wait(600)

    violations = count_violations(harness, task_count, expected_outputs)
    starts_by_site = Counter(site_name for _, site_name in harness.execution_log)
    print(
        f"seed {seed}: {violations}, faults {dict(injector.injected_counts)}, "
        f"starts {dict(starts_by_site)}, {time.monotonic() - started_at:.0f} s"
    )
    assert not any(violations.values())
    assert exit_code == 0
    assert "Traceback" not in harness.engine_output
    assert len(starts_by_site) == 2
    return injector.injected_counts


@pytest.mark.parametrize("scheduler", ["pbs", "gridengine"])
def test_short_chaos_run_violates_no_guarantee(harness, scheduler):
    fault_counts = {"kill_engine": 5, "drop_connections": 2, "suspend_processes": 2, "kill_sessions": 1}
    injected_counts = run_chaos(harness, 1, scheduler, "paramiko", 200, fault_counts, max_suspend_seconds=2)
    assert injected_counts["kill_engine"] >= 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("seed", "scheduler", "transport"),
    [(1, "slurm", "paramiko"), (2, "pbs", "openssh"), (3, "slurm", "openssh"), (4, "htcondor", "paramiko")],
)
def test_full_chaos_run_violates_no_guarantee(harness, seed, scheduler, transport):
    fault_counts = {"kill_engine": 55, "drop_connections": 25, "suspend_processes": 15, "kill_sessions": 10}
    injected_counts = run_chaos(harness, seed, scheduler, transport, 2000, fault_counts)
    assert injected_counts["kill_engine"] >= 50
    assert injected_counts["drop_connections"] >= 20


@pytest.mark.long
@pytest.mark.parametrize(
    ("seed", "scheduler", "site_config"),
    [(5, "slurm", {"pack": False}), (6, "unshared", {"status_interval": "2s"}), (7, "pbs", {"ahead": "20s"})],
    ids=["one job per task", "no shared files", "queued work"],
)
def test_chaos_run_with_other_job_types_violates_no_guarantee(harness, seed, scheduler, site_config):
    fault_counts = {"kill_engine": 30, "drop_connections": 12, "suspend_processes": 8, "kill_sessions": 5}
    injected_counts = run_chaos(harness, seed, scheduler, "paramiko", 600, fault_counts, site_config=site_config)
    assert injected_counts["kill_engine"] >= 20
