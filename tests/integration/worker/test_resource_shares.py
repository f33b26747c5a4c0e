"""A slot sees only its share of the job, the login environment, and the scheduler's signals."""

import os
import signal

import pytest

from sitepilot_engine.model.plan import Site
from tests.support.waiting import wait_until
from tests.support.worker import INFINITE_LOOP_COMMAND

BATCH_SITE = Site(name="here", scheduler="slurm")
REMOTE_SITE = Site(name="here", scheduler="slurm", host="cluster")
only_bash = pytest.mark.parametrize("shell", ["bash"])


def collect_slot_values(worker, expression, slot_count=2):
    for _ in range(slot_count):
        worker.assign_attempt(f'echo "{expression}" >>"$SHARED/values"; sleep 600')
    return sorted(worker.wait_for_words("values", slot_count))


def test_variables_describe_one_slot_unless_the_user_sets_them(worker):
    worker.prepare_job(slot_count=4, cores_per_rank=2, env=(("MKL_NUM_THREADS", "7"),), setup="export A=$NCPUS")
    job_variables = dict.fromkeys(["OMP_NUM_THREADS", "NCPUS", "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"], "8")
    worker.launch_process(SLURM_JOB_ID="1", SLURM_MEM_PER_NODE="400", **job_variables)
    names = [*job_variables, "OPENBLAS_NUM_THREADS", "A", "MKL_NUM_THREADS", "SLURM_MEM_PER_NODE", "NSLOTS"]
    assert worker.run_command("echo " + " ".join(f"${name}" for name in names)) == (0, "2 2 2 2 2 2 7 100\n")


@only_bash
def test_fixed_geometry_keeps_the_scheduler_variables(worker):
    worker.prepare_job(has_fixed_geometry=True)
    worker.launch_process(SLURM_JOB_ID="1", SLURM_CPUS_PER_TASK="3", SLURM_CPUS_ON_NODE="6")
    assert worker.run_command("echo $SLURM_CPUS_PER_TASK $SLURM_CPUS_ON_NODE $OMP_NUM_THREADS") == (0, "3 6 3\n")


@only_bash
@pytest.mark.parametrize(
    ("names", "amd_device", "expected_values"),
    [
        (["ZE_AFFINITY_MASK"], "/missing", ["///4", "///5"]),
        (["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"], "/", ["0/4/0/", "0/5/0/"]),
        (["ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"], "/missing", ["4/4//", "5/5//"]),
    ],
)
def test_each_vendor_variable_is_divided_once(worker, names, amd_device, expected_values):
    worker.prepare_job(slot_count=2, gpus_per_slot=1, site=BATCH_SITE, overrides=f"sp_amd_device={amd_device}")
    worker.launch_process(**dict.fromkeys(names, "4,5"))
    expression = "$CUDA_VISIBLE_DEVICES/$ROCR_VISIBLE_DEVICES/$HIP_VISIBLE_DEVICES/$ZE_AFFINITY_MASK"
    assert collect_slot_values(worker, expression) == expected_values


@only_bash
@pytest.mark.parametrize(("slot_count", "expected_values"), [(1, ["unset"]), (2, ["unset"] * 2), (3, ["0", "1", "2"])])
def test_batch_job_enumerates_gpus_only_if_it_holds_all(worker, tmp_path, slot_count, expected_values):
    (fake_nvidia_smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU %s: Tesla T4\\n' 0 1 2\n")
    fake_nvidia_smi.chmod(0o755)
    worker.prepare_job(slot_count=slot_count, gpus_per_slot=1, site=BATCH_SITE)
    worker.launch_process(PATH=f"{tmp_path}:/usr/bin:/bin")
    assert collect_slot_values(worker, "${CUDA_VISIBLE_DEVICES-unset}", slot_count) == expected_values


@only_bash
@pytest.mark.parametrize("extra_slot_count", [0, 1])
def test_slots_are_bound_to_cpus_only_if_they_fit(worker, extra_slot_count):
    cpus = os.sched_getaffinity(0)
    worker.start(slot_count=len(cpus) + extra_slot_count, binds_cpus=True)
    values = collect_slot_values(worker, "$(grep Cpus_allowed_list /proc/self/status | cut -f 2)", len(cpus))
    assert len(set(values)) == 1 if extra_slot_count else set(map(int, values)) == cpus


def test_profile_is_read_without_setup_and_cannot_end_the_shell(worker):
    (worker.home / ".profile").write_text('export A=1; PATH="$HOME/bin"; exec /bin/sh -l\nexit\n')
    worker.start(site=REMOTE_SITE)
    assert worker.run_command("echo $A $PATH") == (0, f"1 {worker.home}/bin:{worker.env['PATH']}\n")


@only_bash
def test_exported_function_of_the_engine_reaches_tasks(worker, monkeypatch):
    monkeypatch.setenv("BASH_FUNC_module%%", '() {  echo "loaded $2"\n}')
    worker.start()
    assert worker.run_command("bash -c 'module load R'") == (0, "loaded R\n")


@pytest.mark.parametrize("suffix", ["", " # $$"])
def test_warning_signal_is_forwarded(worker, suffix):
    worker.start()
    attempt_id = worker.assign_attempt(f"trap 'exit 7' USR1; echo 1 >$SHARED/up; {INFINITE_LOOP_COMMAND}{suffix}")
    worker.wait_for_words("up")
    os.killpg(worker.process.pid, signal.SIGUSR1)
    assert worker.wait_for_end(attempt_id).exit_code == 7
    assert worker.run_command("echo ok") == (0, "ok\n")


@only_bash
def test_task_gets_the_whole_grace_period_of_the_scheduler(worker):
    worker.start(site=BATCH_SITE, overrides="sp_kill_grace=0")
    handler = "sleep 0.5; echo saved >$SHARED/state; exit"
    worker.assign_attempt(f"trap '{handler}' TERM; echo 1 >$SHARED/up; {INFINITE_LOOP_COMMAND}")
    worker.wait_for_words("up")
    worker.process.terminate()
    worker.wait_for_exit()
    assert (worker.shared_directory / "state").read_text() == "saved\n"


@only_bash
def test_task_without_a_visible_marker_is_killed_with_its_worker(worker):
    worker.start(overrides="; sp_create_process_tag() { sp_process_tag=; }")
    worker.assign_attempt("echo 1 >$SHARED/up; (env -i sleep 600 &); exec env -i sleep 600")
    worker.wait_for_words("up")
    worker.wait_for_event_loop()
    worker.process.kill()
    assert wait_until(lambda: not worker.list_pids())


@only_bash
def test_busy_worker_opens_one_file_in_each_interval(worker):
    log_open = 'echo "$sp_time" >>"$SHARED/opens"'
    overrides = (
        f"sp_quiet_after=0 sp_quiet_interval=300000 sp_tick_seconds=0.01; sp_is_superseded() {{ {log_open}; false; }};"
        f" sp_apply_new_control_messages() {{ [ $sp_busy_slot_count = 0 ] || {log_open}; }}"
    )
    worker.prepare_job(site=BATCH_SITE, overrides=overrides)
    worker.assign_attempt("sleep 600")
    worker.launch_process()
    *_, first_time, _, _, last_time = map(int, worker.wait_for_words("opens", 7))
    assert last_time - first_time >= 3 * 300_000
