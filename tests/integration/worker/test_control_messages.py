"""The engine's side of a worker's `control` file, over a real local session."""

from contextlib import closing

from sitepilot_engine.core import events
from sitepilot_engine.model.plan import Site
from sitepilot_engine.model.site_layout import get_control_path
from sitepilot_engine.site_io.messages import ControlMessage
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.site_io.worker_client import WorkerClient
from sitepilot_engine.worker import protocol


def test_control_message_that_was_not_stored_is_reported_and_written_again(tmp_path):
    with closing(SiteSession(Site(name="here"), "run", tmp_path)) as session:
        session.connect(lambda _: None)
        session.prepare_root_directory()
        control_path = tmp_path / "sites" / "here" / get_control_path(1)
        control_path.parent.mkdir(parents=True)
        control_path.symlink_to("/dev/null")  # accepts the write and stores nothing
        line = protocol.format_control_message("ping", 0)
        client = WorkerClient(session)
        client.track_job(1)
        reported_events = client.exchange_messages([ControlMessage(1, line)], [1])
        assert events.ControlWriteFailed(1) in reported_events
        control_path.unlink()
        for _ in range(2):
            client.exchange_messages([], [1])
        assert control_path.read_text() == f"\n{line}\n"
