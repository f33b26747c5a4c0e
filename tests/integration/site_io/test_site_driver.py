"""SiteDriver.close ends its threads, and SchedulerClient writes nothing outside the root directory."""

import threading
import time
from contextlib import closing

import pytest

from sitepilot_engine.core import commands, events
from sitepilot_engine.model.batch_jobs import JobRequest
from sitepilot_engine.model.plan import Site
from sitepilot_engine.site_io.fencing import FencingToken
from sitepilot_engine.site_io.messages import SubmitRequest
from sitepilot_engine.site_io.scheduler_client import SchedulerClient
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.site_io.site_driver import SiteDriver
from sitepilot_engine.transport.interface import ConnectionFailure, LoginRequiredError
from sitepilot_engine.worker.job_script import WorkerSettings
from tests.support.waiting import wait_until


@pytest.mark.parametrize("login_error", [None, LoginRequiredError("refused"), ConnectionFailure("unreachable")])
def test_no_thread_outlives_close(tmp_path, monkeypatch, login_error):
    def fail_login(_):
        raise login_error

    session, reported_events = SiteSession(Site(name="shutdown"), "id", tmp_path), []
    if login_error:
        monkeypatch.setattr(session.transport, "connect", fail_login)
    driver = SiteDriver(session, None, "sp-", FencingToken(), reported_events.extend, None, None, None)
    driver.start()
    driver.execute_commands([commands.CleanUpAttempt("shutdown", 1)])  # makes a thread wait for the connection
    wait_until(
        lambda: any(isinstance(event, events.SiteConnected | events.SiteDisconnected) for event in reported_events)
    )
    driver.close()
    driver.join(time.monotonic() + 30)
    assert not [thread.name for thread in threading.enumerate() if thread.name.startswith("shutdown")]


def test_submission_writes_nothing_in_login_directory_while_root_is_missing(tmp_path, monkeypatch):
    (login_directory := tmp_path / "login").mkdir()
    monkeypatch.chdir(login_directory)
    with closing(SiteSession(Site(name="a", workdir=str(tmp_path / "runs")), "id", tmp_path)) as session:
        client = SchedulerClient(session, "sp-")
        request = SubmitRequest((1,), WorkerSettings(first_job_id=1, job_name="sp-1"), JobRequest())
        assert client._write_job_files(request).kind == "down"
        (tmp_path / "runs/id-a").mkdir(parents=True)
        assert client._write_job_files(request) is None
    assert (tmp_path / "runs/id-a/jobs/0/1/job.sh").exists()
    assert not list(login_directory.iterdir())
