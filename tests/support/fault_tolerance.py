"""Finding, signalling and checking the processes of a ClusterFixture's run."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from tests.support.waiting import wait_until


def find_worker_processes(harness):
    """Return the pids of each job of the runs of `harness`, identified by the run id in $SITEPILOT_JOB."""
    run_links = Path(harness.env["HOME"]).glob(".local/state/sitepilot/known/*")
    prefixes = tuple(f"SITEPILOT_JOB=sp{link.name.split('-')[1]}-".encode() for link in run_links)
    pids_by_job = {}
    for environ_path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            for variable in environ_path.read_bytes().split(b"\0"):
                if variable.startswith(prefixes):
                    pids_by_job.setdefault(variable, []).append(int(environ_path.parent.name))
    return pids_by_job


def send_signal_to_pids(pids, signal_number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


def kill_workers(harness):
    def kill_remaining_processes():
        pids = [pid for job_pids in find_worker_processes(harness).values() for pid in job_pids]
        send_signal_to_pids(pids, signal.SIGKILL)
        return pids

    wait_until(lambda: not kill_remaining_processes())


def assert_all_done_on_first_attempt(harness, task_count):
    """Also assert that no site's score dropped, and that no job or process of the run remains."""
    harness.assert_each_ran_once(task_count)
    tasks = harness.run_json("tasks")
    assert [(task["state"], len(task["attempts"])) for task in tasks] == [("done", 1)] * task_count, tasks
    assert {site["score"] for site in harness.run_json("status")["sites"].values()} == {1}
    assert not find_worker_processes(harness)


def start_and_kill_engine(harness, start_count, *groups, **policy):
    """Start a run of `groups`, and kill its engine after `start_count` tasks have started."""
    harness.write_run_file(*groups, **policy)
    harness.start_engine()
    harness.wait_for_starts(start_count)
    harness.kill_engine()
