"""The worker reads its job's out-of-memory counter. The cgroup files are ordinary files here."""

import pytest

from tests.support.worker import WAIT_FOR_RELEASE_COMMAND

SLURM = {"SLURM_JOB_ID": "42"}
SLURM_V2 = "/system.slice/slurmstepd.scope/job_42"
SLURM_V1 = "/slurm/uid_0/job_42/step_batch/task_0"
PBS_V1 = "/pbs_jobs.service/jobid/42[1].head"
CONDOR_V2 = "/system.slice/htcondor/condor_var_lib_condor_execute_slot1_2@n1"


def start_in_cgroup(worker, cgroup_list, counter_path, environment, **settings):
    """Start `worker`, and return a command that increments the counter."""
    counter = worker.shared_directory / counter_path.lstrip("/")
    counter.parent.mkdir(parents=True)
    counter.write_text("oom_kill_disable 0\noom 9\noom_kill 3\noom_group_kill 0\n")
    (worker.shared_directory / "cgroup").write_text(f"5:cpu:/\n{cgroup_list}\n")
    worker.prepare_job(
        overrides="sp_is_on_engine_host= sp_cgroup_list=$SHARED/cgroup sp_cgroup_mount=$SHARED", **settings
    )
    worker.launch_process(**environment)
    return f"printf 'oom 9\\noom_kill 4\\noom_group_kill 0\\n' 1<>'{counter}.new'; mv '{counter}.new' '{counter}'"


@pytest.mark.parametrize(
    ("cgroup_list", "counter_path", "environment", "expected_cause"),
    [
        (f"0::{SLURM_V2}/step_batch/user/task_0", f"{SLURM_V2}/memory.events", SLURM, "memory"),
        (f"4:memory:{SLURM_V1}\n0::/", f"memory{SLURM_V1}/memory.oom_control", SLURM, "memory"),
        (f"4:memory:{PBS_V1}", f"memory{PBS_V1}/memory.oom_control", {"PBS_JOBID": "42[1].head"}, "memory"),
        (f"0::{CONDOR_V2}", f"{CONDOR_V2}/memory.events", {"_CONDOR_SLOT": "slot1_2"}, "memory"),
        ("0::/system.slice/slurmd.service", "system.slice/slurmd.service/memory.events", SLURM, ""),
        ("4:memory:/slurm/job_421", "memory/slurm/job_421/memory.oom_control", SLURM, ""),
    ],
)
def test_only_kill_in_own_cgroup_during_attempt_counts(worker, cgroup_list, counter_path, environment, expected_cause):
    increment_command = start_in_cgroup(worker, cgroup_list, counter_path, environment)
    ends = [worker.wait_for_end(worker.assign_attempt(command)) for command in ("true", increment_command, "true")]
    assert [(end.exit_code, end.cause) for end in ends] == [(0, ""), (0, expected_cause), (0, "")]


def test_kill_marks_every_overlapping_attempt(worker):
    increment_command = start_in_cgroup(worker, f"0::{SLURM_V2}", f"{SLURM_V2}/memory.events", SLURM, slot_count=2)
    other_attempt_id = worker.assign_attempt(WAIT_FOR_RELEASE_COMMAND)
    assert worker.wait_for_end(worker.assign_attempt(increment_command)).cause == "memory"
    assert worker.wait_for_end(worker.assign_attempt("true")).cause == ""
    worker.release_tasks()
    assert worker.wait_for_end(other_attempt_id).cause == "memory"
