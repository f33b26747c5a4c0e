"""The number, width and walltime of the jobs of a run."""

import time
from pathlib import Path

import pytest

from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group
from tests.support.packing import get_tasks_by_job, list_allocations, override_thresholds


def test_default_packing_uses_one_array_and_leaves_only_claims(harness, slurm):
    harness.run_to_completion(make_task_group("echo {n} >out/{n}", 1100, outputs=["out/{n}"]))

    harness.assert_each_ran_once(1100)
    assert slurm.server.count_submissions() == 1
    assert len(list_allocations(slurm)) == 4
    assert len(list((harness.work_directory / "out").iterdir())) == 1100
    shards = list(Path(slurm.config["workdir"]).glob("*/attempts/*"))
    assert len(shards) > 1
    assert {path.suffix for shard in shards for path in shard.rglob("*") if path.is_file()} == {".claim"}


def test_pack_false_submits_one_job_per_task_in_arrays(harness, slurm):
    slurm.config |= {"pack": False, "slots": 8, "node_cores": 16}
    harness.run_to_completion(make_task_group(":", 10))

    harness.assert_each_ran_once(10)
    assert sorted(map(len, get_tasks_by_job(harness).values())) == [1] * 10
    assert {job.cores for job in list_allocations(slurm).values()} == {1}
    assert slurm.server.count_submissions() <= 3


@pytest.mark.long
def test_long_tasks_get_one_job_each(harness, slurm):
    override_thresholds(harness, LONG_TASK_SECONDS=0.5, LONG_TASK_QUEUE_WAITS=0)
    harness.run_to_completion(make_task_group("sleep 1", 6))

    assert sorted(map(len, get_tasks_by_job(harness).values())) == [1] * 6


def test_job_width_is_limited_by_node_cores_and_memory(harness, slurm):
    slurm.config |= {"slots": 6, "node_cores": 8, "node_memory": "350M"}
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 30, cores=2, memory="100M"))
    harness.start_engine()
    harness.wait_for_starts(6)
    assert [job[:2] for job in list_allocations(slurm).values()] == [(6, 300)] * 2
    harness.release_tasks()
    harness.wait_for_exit()

    harness.assert_each_ran_once(30)


@pytest.mark.parametrize(
    ("task_seconds", "queue_wait_seconds", "site_config", "expected_minutes"),
    [
        pytest.param(0.1, 0, {}, range(2, 4), id="short tasks", marks=pytest.mark.long),
        pytest.param(2, 0, {}, range(5, 11), id="longer tasks"),
        pytest.param(0.1, 20, {}, range(5, 11), id="a slow queue", marks=pytest.mark.long),
        pytest.param(2, 0, {"max_walltime": "3m"}, [3], id="the site's limit", marks=pytest.mark.long),
    ],
)
def test_job_walltime_follows_task_duration_and_queue_wait(
    harness, slurm, task_seconds, queue_wait_seconds, site_config, expected_minutes
):
    slurm.config |= {"slots": 1, **site_config}
    slurm.server.run_shell("scontrol update partition=main state=down")
    harness.write_run_file(make_task_group(f"sleep {task_seconds}", 100_000, walltime="1m"))
    harness.start_engine()
    harness.wait_until(slurm.server.list_jobs)
    time.sleep(queue_wait_seconds)
    slurm.server.run_shell("scontrol update partition=main state=up")
    harness.wait_for_starts(2)
    harness.wait_until(lambda: harness.get_task_counts()["done"])
    harness.run("slots", "slurm", "2")
    harness.wait_until(lambda: len(list_allocations(slurm)) > 1)

    first_job, second_job, *_ = list_allocations(slurm).values()
    assert first_job.minutes == 1
    assert second_job.minutes in expected_minutes
