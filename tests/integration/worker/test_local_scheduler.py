"""The local scheduler adapter, with real workers."""

import shutil

import pytest

from sitepilot_engine.model.batch_jobs import JobRequest
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.schedulers.adapter import Submission
from sitepilot_engine.schedulers.local.adapter import LocalAdapter
from tests.support.servers import require_or_skip
from tests.support.waiting import wait_until
from tests.support.worker import INFINITE_LOOP_COMMAND


def submit_job(worker, prefix_script=""):
    worker.prepare_job()
    directory = worker.job_directory
    submission = Submission(
        name=worker.job_name, script_path=f"{directory}/job.sh", job_directory=str(directory), request=JobRequest()
    )
    assert worker.run_script(f"{prefix_script}\n{LocalAdapter().build_submit_command(submission)}; echo $?") == "0\n"
    wait_until(lambda: worker.start_count)


def list_jobs(worker, prefix_script=""):
    stdout = worker.run_script(f"{prefix_script}\n{LocalAdapter().build_status_command(worker.job_name)}")
    return LocalAdapter().parse_status(CommandResult(0, stdout.encode(), b""), worker.job_name)


@pytest.mark.parametrize("termination_step", ["cancel", "signal"])
def test_job_is_listed_until_cancelled(worker, termination_step):
    worker.allows_log_output = True
    submit_job(worker)
    worker.assign_attempt(f'echo started >"$SHARED/starts"; {INFINITE_LOOP_COMMAND}')
    worker.wait_for_words("starts")
    [report] = list_jobs(worker)
    assert (report.name, report.array_index, report.state) == (worker.job_name, 0, "running")
    worker.run_script(LocalAdapter().build_cancel_command([report.scheduler_id], termination_step))
    wait_until(lambda: list_jobs(worker) == [])
    assert not worker.end_records


def test_cancel_command_without_jobs_signals_no_process(worker):
    submit_job(worker)
    fake_kill = 'kill() { shift 2; echo "$#"; }'
    assert worker.run_script(f"{fake_kill}\n{LocalAdapter().build_cancel_command([], 'signal')}") == "0\n"
    assert (
        worker.run_script(f"{fake_kill}\n{LocalAdapter().build_cancel_command([f'{worker.job_name}_0'], 'signal')}")
        != "0\n"
    )


@pytest.mark.parametrize("shell", ["bash", "dash"])
@pytest.mark.parametrize("detach_program", ["setsid", "perl"])
def test_job_has_own_session_and_inherits_no_ignored_signal(worker, detach_program):
    require_or_skip(shutil.which(detach_program), detach_program)
    hide_setsid = 'command() { [ "$2" != setsid ]; }' if detach_program == "perl" else ""
    submit_job(worker, f"trap '' INT HUP; {hide_setsid}")
    _, stdout = worker.run_command("grep SigIgn /proc/self/status; cut -d ' ' -f 6 /proc/self/stat")
    _, ignored, session = stdout.split()
    assert int(ignored, 16) == 0
    assert int(session) in worker.list_pids()


@pytest.mark.parametrize("shell", ["dash"])
def test_job_on_another_login_host_is_listed_until_its_worker_exits(worker):
    submit_job(worker, "SSH_CONNECTION=1")
    on_other_host = "SSH_CONNECTION=1; uname() { echo login2; }"
    [report] = [report for report in list_jobs(worker, on_other_host) if report.state == "other"]
    assert "name that one in `host`" in report.reason
    worker.send_control_message("drain")
    wait_until(lambda: list_jobs(worker, on_other_host) == [])


def test_parse_status_rejects_truncated_output():
    assert LocalAdapter().parse_status(CommandResult(0, b"SITEPILOT_JOB=sp1:0:\n", b""), "sp") is None
