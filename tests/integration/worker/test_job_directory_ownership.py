"""Only one worker uses a job's directory, whatever the scheduler restarts or duplicates."""

import signal
import subprocess

import pytest

from sitepilot_engine.model.plan import Site
from sitepilot_engine.schedulers.registry import create_adapter
from sitepilot_engine.worker import job_script
from tests.support.waiting import wait_until
from tests.support.worker import INFINITE_LOOP_COMMAND, JOB_ID, is_process_alive

LONG_TASK = f'echo $$ >>"$SHARED/pids"; {INFINITE_LOOP_COMMAND}'


def start_job_script(worker, scheduler_name, job_id):
    """Run the real job script with the environment in which the scheduler would start job `job_id`."""
    job_ad = worker.home / f"{job_id}.ad"
    job_ad.write_text(f'ClusterId = {job_id}\nGlobalJobId = "submit#{job_id}.0#1700000000"\n')
    variables = {
        "slurm": {"SLURM_JOB_ID": str(job_id)},
        "pbs": {"PBS_JOBID": f"{job_id}.server"},
        "htcondor": {"_CONDOR_JOB_AD": job_ad},
        "local": {},
    }
    site, settings = (
        Site(name="here", scheduler=scheduler_name),
        job_script.WorkerSettings(first_job_id=JOB_ID, job_name=worker.job_name),
    )
    script = job_script.build_job_script(site, create_adapter(scheduler_name), str(worker.root), settings)
    environment = worker.env | variables[scheduler_name]
    return subprocess.Popen(
        [worker.shell_path, "-c", script], env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    )


def list_record_types(worker):
    """Usage samples are omitted, since their number depends on timing."""
    lines = (worker.job_directory / "journal").read_text().splitlines()
    return [line.split()[0] for line in lines if line and not line.startswith("usage ")]


@pytest.mark.parametrize("shell", ["bash"])
@pytest.mark.parametrize("scheduler_name", ["slurm", "pbs", "htcondor", "local"])
def test_duplicate_submission_exits_on_every_scheduler(worker, scheduler_name):
    worker.prepare_job()
    original = start_job_script(worker, scheduler_name, 11)
    worker.assign_attempt(LONG_TASK)
    [task_pid] = worker.wait_for_words("pids")
    duplicate = start_job_script(worker, scheduler_name, 12)
    assert "duplicates job" in duplicate.communicate(timeout=30)[1]
    worker.wait_for_event_loop()
    assert worker.start_count == 1
    assert is_process_alive(task_pid)
    original.terminate()
    original.communicate(timeout=30)


@pytest.mark.parametrize("shell", ["bash", "busybox"])
@pytest.mark.parametrize("scheduler_name", ["slurm", "htcondor"])
def test_restart_is_announced_after_previous_worker_has_stopped_its_tasks(worker, scheduler_name):
    worker.prepare_job(overrides="sp_file_grace=20000000")
    previous = start_job_script(worker, scheduler_name, 11)
    worker.assign_attempt(LONG_TASK)
    [task_pid] = worker.wait_for_words("pids")
    restarted = start_job_script(worker, scheduler_name, 11)
    wait_until(lambda: worker.start_count == 2)
    assert not is_process_alive(task_pid)
    assert list_record_types(worker) == ["up", "start", "signalled", "exited", "up"]
    previous.communicate(timeout=30)
    assert worker.run_command("echo next") == (0, "next\n")
    restarted.terminate()
    restarted.communicate(timeout=30)


def test_worker_that_resumes_after_its_replacement_stops_without_ending_the_job(worker):
    worker.start(overrides="sp_file_grace=500000")
    previous = worker.process
    interrupted_id = worker.assign_attempt(LONG_TASK)
    [task_pid] = worker.wait_for_words("pids")
    previous.send_signal(signal.SIGSTOP)
    worker.launch_process(SITEPILOT_JOB=f"{worker.job_name}:restarted:")
    wait_until(lambda: worker.start_count == 2)
    previous.send_signal(signal.SIGCONT)
    previous.wait(30)
    assert not is_process_alive(task_pid)
    assert worker.end_records[interrupted_id].cause == "lost"
    assert not worker.reports
    assert worker.run_command("true") == (0, "")


def test_empty_owner_file_is_taken_over_after_file_grace(worker):
    worker.prepare_job(overrides="sp_file_grace=1")
    (worker.job_directory / "owner").touch()
    worker.launch_process()
    assert worker.run_command("true") == (0, "")
