"""Isolation between tasks that share a job."""

import pytest

from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group
from tests.support.packing import configure_fake_gpus, get_tasks_by_job, list_allocations


def test_only_tasks_with_equal_requests_share_a_job(harness, slurm):
    slurm.config |= {"slots": 1}
    requests = {"a": {}, "b": {}, "wide": {"cores": 2}, "large": {"memory": "200M"}, "brief": {"walltime": "5m"}}
    harness.run_to_completion(*(make_task_group(":", 3, name, **config) for name, config in requests.items()))

    groups = [sorted({task.partition(".")[0] for task in tasks}) for tasks in get_tasks_by_job(harness).values()]
    assert sorted(groups) == [["a", "b"], ["brief"], ["large"], ["wide"]]


def test_tasks_in_shared_job_get_distinct_gpus(harness, monkeypatch):
    configure_fake_gpus(monkeypatch)
    slurm = harness.add_site("slurm")
    slurm.config |= {"node_cores": 16, "node_gpus": 2}
    lock_gpu_command = 'exec 9>"$SHARED_DIR/gpu-$CUDA_VISIBLE_DEVICES" && flock -n 9 || exit 7'
    harness.write_run_file(
        make_task_group(f"{lock_gpu_command}; {WAIT_FOR_RELEASE_COMMAND}", 12, gpus=1), no_retry_on=[7]
    )
    harness.start_engine()
    harness.wait_until(lambda: len(list(harness.shared_directory.glob("gpu-*"))) == 4)
    harness.release_tasks()
    harness.wait_for_exit()

    assert sorted(path.name for path in harness.shared_directory.glob("gpu-*")) == ["gpu-0", "gpu-1", "gpu-2", "gpu-3"]
    assert [job.cores for job in list_allocations(slurm).values()] == [2, 2]


def test_walltime_exit_code_and_stderr_are_per_task(harness, slurm):
    slurm.config |= {"slots": 3, "node_cores": 3}
    command = "case {n} in 1) sleep 300;; 2) echo 'bad seed' >&2; exit 4;; esac"
    harness.run_to_completion(make_task_group(command, 9, walltime="3s"), expected_exit_code=1, no_retry_on=[4])

    harness.assert_each_ran_once(9)
    [timed_out_attempt], [failed_attempt], *other_attempts = harness.get_attempts().values()
    assert (timed_out_attempt["blame"], timed_out_attempt["reason"]) == ("task", "killed at its walltime limit of 3s")
    assert (failed_attempt["blame"], failed_attempt["exit_code"], failed_attempt["job"]) == (
        "task",
        4,
        timed_out_attempt["job"],
    )
    assert harness.run("logs", "t.2").stdout == "bad seed\n"
    assert {attempt["exit_code"] for [attempt] in other_attempts} == {0}


@pytest.mark.long
def test_shared_memory_kill_reruns_tasks_in_separate_jobs_without_blame(harness):
    memory_limit_settings = """
        SelectTypeParameters=CR_CPU_Memory
        JobAcctGatherType=jobacct_gather/linux
        JobAcctGatherFrequency=1
        JobAcctGatherParams=OverMemoryKill
    """
    slurm = harness.add_site("slurm", settings=memory_limit_settings)
    slurm.config |= {"slots": 2, "node_cores": 2, "node_memory": "1G"}
    allocate_100_mb = (
        """until grep -q t.2 "$SHARED_DIR/executions"; do sleep 0.1; done; perl -e '$x = "x" x 1e8; sleep 300'"""
    )
    harness.write_run_file(
        make_task_group(
            f"if [ {{n}} = 1 ]; then {allocate_100_mb}; else {WAIT_FOR_RELEASE_COMMAND}; fi", 2, memory="60M"
        )
    )
    harness.start_engine()
    harness.wait_for_starts(4)
    harness.release_tasks()
    harness.wait_for_exit(1)

    large_task_attempts, small_task_attempts = harness.get_attempts().values()
    assert [attempt["blame"] for attempt in large_task_attempts] == [None, "task"]
    assert large_task_attempts[1]["reason"].startswith("killed at its memory limit of 60")
    assert [(attempt["blame"], attempt["exit_code"] == 0) for attempt in small_task_attempts] == [
        (None, False),
        (None, True),
    ]
    assert get_tasks_by_job(harness)[small_task_attempts[1]["job"]] == ["t.2"]
    assert list_allocations(slurm)[small_task_attempts[1]["job"]][:2] == (1, 60)


@pytest.mark.long
def test_job_walltime_kill_reruns_task_in_separate_job_without_blame(harness, slurm):
    slurm.config |= {"slots": 1, "max_walltime": "1m"}
    harness.write_run_file(make_task_group('[ {n} != 3 ] || ! mkdir "$SHARED_DIR/once" || sleep 300', 5))
    harness.start_engine()
    harness.wait_for_exit(timeout_seconds=180)

    first_attempt, second_attempt = harness.get_attempts()["t.3"]
    assert (first_attempt["blame"], first_attempt["reason"]) == (
        None,
        "interrupted by the walltime limit of a job that it shared",
    )
    assert get_tasks_by_job(harness)[second_attempt["job"]] == ["t.3"]
    assert harness.start_counts.total() == 6


@pytest.mark.long
def test_worker_starts_no_task_that_exceeds_remaining_walltime(harness, slurm):
    slurm.config |= {"slots": 1, "max_walltime": "1m"}
    harness.write_run_file(make_task_group("sleep 14", 7))
    harness.start_engine()
    harness.wait_for_exit(timeout_seconds=180)

    harness.assert_each_ran_once(7)
    assert max(map(len, get_tasks_by_job(harness).values())) == 3


def test_retries_off_shares_job_only_sequentially_with_full_walltime(harness, slurm):
    slurm.config |= {"slots": 2, "node_cores": 16}
    harness.run_to_completion(
        make_task_group(":", 3, "unbounded"), make_task_group(":", 20, "bounded", walltime="10s"), retries=0
    )

    harness.assert_each_ran_once(23)
    jobs = get_tasks_by_job(harness).values()
    assert [len(tasks) for tasks in jobs if tasks[0].startswith("unbounded")] == [1, 1, 1]
    assert len(jobs) < 12
    assert {job.cores for job in list_allocations(slurm).values()} == {1}
