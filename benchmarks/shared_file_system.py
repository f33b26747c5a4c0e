"""The load on a shared file system, and the cost of its latency, on real Slurm behind sshd.

The login node and the compute node each have their own NFS-like mount (tests/support/servers/caching_file_system.py).
"""

import contextlib
import tempfile
from pathlib import Path

import pytest

from benchmarks.measurement import print_result_row, print_skipped_row, scale_count
from tests.support.clusters import ClusterFixture

SLOT_COUNT = 16
FILE_KEYS = {"inputs": ["in/{n}"], "outputs": ["out/{n}"]}


@contextlib.contextmanager
def run_sweep(command, task_count, caching, **group_keys):
    """Yield the cluster on which the sweep has finished."""
    with tempfile.TemporaryDirectory(prefix="benchmark-") as directory, contextlib.ExitStack() as exit_stack:
        cluster = exit_stack.enter_context(contextlib.closing(ClusterFixture(Path(directory), exit_stack)))
        cluster.add_site("slurm", caching=caching).config |= {"slots": SLOT_COUNT, "node_cores": SLOT_COUNT}
        (cluster.work_directory / "in").mkdir()
        for number in range(1, task_count + 1):
            (cluster.work_directory / "in" / str(number)).write_text(f"{number}\n" * 100)
        cluster.write_run_file(
            {"name": "t", "command": command, "sweep": {"n": {"from": 1, "to": task_count}}, **group_keys}
        )
        cluster.start_engine()
        cluster.wait_for_exit(timeout_seconds=3600)
        yield cluster


def count_requests_per_task(task_count):
    """Return the requests for each task, by host."""
    with run_sweep("cat in/{n} >out/{n}", task_count, {}, **FILE_KEYS) as cluster:
        return {host: len(lines) / task_count for host, lines in cluster.sites[0].file_system.read_requests().items()}


def measure_slot_utilization(task_count, caching):
    with run_sweep("sleep 1; cat in/{n} >out/{n}", task_count, caching, **FILE_KEYS) as cluster:
        attempts = [attempt for attempts in cluster.get_attempts().values() for attempt in attempts]
    makespan = max(attempt["ended"] for attempt in attempts) - min(attempt["started"] for attempt in attempts)
    return task_count / SLOT_COUNT / makespan


def report_targets():
    label = "shared file system: requests for a task with two files"
    try:
        counts = count_requests_per_task(scale_count(2000))
    except pytest.skip.Exception as skip:
        print_skipped_row(label, skip.msg)
        return
    detail = ", ".join(f"{host} {count:.0f}" for host, count in sorted(counts.items()))
    print_result_row(label, sum(counts.values()), maximum=50, detail=detail)

    task_count = scale_count(640)
    local, shared = (measure_slot_utilization(task_count, caching) for caching in (None, {"latency_seconds": 0.001}))
    label = "1 s tasks at 1 ms a request: utilization against local"
    print_result_row(label, shared / local, "times", minimum=0.97, detail=f"{shared:.1%} against {local:.1%}")


main = report_targets
