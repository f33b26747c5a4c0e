"""ConnectionMonitor's handling of its messages, over a real local session."""

import pytest

from sitepilot_engine.core import events
from sitepilot_engine.model.batch_jobs import JobRequest
from sitepilot_engine.model.login_prompts import decline_prompt
from sitepilot_engine.model.plan import Site
from sitepilot_engine.model.site_layout import get_assignments_path, get_attempt_directory, get_job_directory
from sitepilot_engine.site_io.connection_monitor import ConnectionMonitor
from sitepilot_engine.site_io.fencing import FencingToken
from sitepilot_engine.site_io.messages import AssignmentMessage, ForgetJob, SubmitRequest, TrackJob
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.worker.job_script import WorkerSettings
from tests.support.staging import write_files
from tests.support.waiting import wait_until

SUBMIT_REQUEST = SubmitRequest((1,), WorkerSettings(first_job_id=1, job_name="sp-1"), JobRequest())


class MonitorFixture:
    def __init__(self, run_path):
        self.root_path = run_path / "sites" / "a"
        self.events, self.submissions = [], []
        self.session = SiteSession(Site(name="a", shared_files=False), "run", run_path)
        self.thread = ConnectionMonitor(
            self.session,
            FencingToken(),
            self.events.extend,
            decline_prompt,
            events.SchedulerCapabilities,
            self.submissions.extend,
        )

    def find_events(self, event_type):
        return [event for event in self.events if isinstance(event, event_type)]


@pytest.fixture
def monitor(tmp_path):
    monitor = MonitorFixture(tmp_path)
    monitor.thread.start()
    assert monitor.thread.connected_event.wait(60)
    yield monitor
    monitor.thread.close()
    monitor.session.close()
    assert monitor.thread.join(30)


def test_only_tracked_journals_are_polled_from_their_offsets(monitor):
    write_files(monitor.root_path, {f"{get_job_directory(job_id)}/journal": "one\ntwo\n" for job_id in (1, 2, 3, 4)})
    monitor.thread.put_messages([TrackJob(1, 4), TrackJob(2), TrackJob(3, 8), ForgetJob(2)], wakes_thread=False)
    assert wait_until(lambda: monitor.find_events(events.JournalRead)) == [events.JournalRead(1, 8)]


def test_submission_is_forwarded_with_paths_of_written_assignments(monitor):
    monitor.thread.put_messages([AssignmentMessage(1, 7, "line", ("inputs/data",)), SUBMIT_REQUEST])
    [submission] = wait_until(lambda: monitor.submissions)
    assert submission.archive_paths == (get_attempt_directory(7), "inputs/data")
    assert (monitor.root_path / get_assignments_path(1)).read_text() == "\nline\n"


def test_submission_is_withheld_if_another_engine_replaced_fencing_token(monitor):
    (monitor.root_path / "stamp").write_text("other 000000000001\n")
    monitor.thread.put_messages([SUBMIT_REQUEST])
    assert "another engine" in wait_until(lambda: monitor.find_events(events.SiteDisconnected))[0].reason
    assert not monitor.submissions
