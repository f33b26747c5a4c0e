"""A submission never overtakes the upload of its inputs."""

import threading
from types import SimpleNamespace

import pytest

from sitepilot_engine.core.commands import AssignAttempt, AttemptRef
from sitepilot_engine.model.batch_jobs import JobRequest
from sitepilot_engine.model.plan import TaskSpec
from sitepilot_engine.site_io import transfer_threads
from sitepilot_engine.site_io.messages import SubmitRequest, UploadRequest
from sitepilot_engine.staging.transfer_types import TransferError, TransferSpec
from sitepilot_engine.transport.interface import ConnectionFailure
from sitepilot_engine.worker.job_script import WorkerSettings
from tests.support.waiting import wait_until


def build_upload_request(attempt_id):
    command = AssignAttempt("a", AttemptRef(attempt_id, 1, "group", 1, None), None, 0)
    return UploadRequest(command, TransferSpec(attempt_id, "group.1", TaskSpec(command="true"), "/"))


@pytest.mark.parametrize("fault", ["connection", "disk"])
def test_later_batches_wait_for_failed_upload(monkeypatch, fault):
    monkeypatch.setattr(transfer_threads, "RETRY_INTERVAL_SECONDS", 0.01)
    forwarded, faults, connected = [], [fault], threading.Event()

    def upload_inputs(specs):
        current_fault = faults.pop() if faults else None
        if current_fault == "connection":
            raise ConnectionFailure("connection lost")
        return {spec.attempt_id: TransferError("disk", "full") if current_fault else ":" for spec in specs}

    session = SimpleNamespace(site=SimpleNamespace(name="a"))
    thread = transfer_threads.UploadThread(session, None, lambda _: None, connected, forwarded.extend, None)
    thread._uploader = SimpleNamespace(upload_inputs=upload_inputs, get_staged_paths=lambda _: [], edited_paths=[])
    submission = SubmitRequest((1,), WorkerSettings(first_job_id=1, job_name="sp-1"), JobRequest())
    thread.put_messages([*map(build_upload_request, range(1500)), submission])
    connected.set()
    thread.start()
    wait_until(lambda: len(forwarded) == 1501)
    thread.close()
    assert [assignment.attempt_id for assignment in forwarded[:-1]] == list(range(1500))
    assert forwarded[-1] is submission
    assert thread.join(30)
