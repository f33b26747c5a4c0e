"""The threads that run a site's scheduler commands. Cancels have their own, so that a slow submit never delays one."""

from sitepilot_engine.core.commands import CancelJobs, QueryJobStatus, ReleaseJobs
from sitepilot_engine.site_io.cancel_client import CancelClient
from sitepilot_engine.site_io.messages import SubmitRequest
from sitepilot_engine.site_io.queue_thread import EventCallback, QueueThread
from sitepilot_engine.site_io.scheduler_client import SchedulerClient


class SchedulerThread(QueueThread[SubmitRequest | ReleaseJobs | QueryJobStatus]):
    def __init__(self, site_name: str, client: SchedulerClient, report_events: EventCallback) -> None:
        super().__init__(f"{site_name} scheduler", report_events)
        self._client = client

    def _run_loop(self) -> None:
        while not self.is_closed:
            for message in self._take_messages(None):
                if self.is_closed:
                    return
                match message:
                    case SubmitRequest():
                        self._report_events([self._client.submit_jobs(message, needs_release=True)])
                    case ReleaseJobs():
                        self._client.release_jobs(message.scheduler_ids)
                    case QueryJobStatus():
                        self._report_events([self._client.query_job_status(message.history_scheduler_ids)])


class CancelThread(QueueThread[CancelJobs]):
    def __init__(self, site_name: str, client: CancelClient, report_events: EventCallback) -> None:
        super().__init__(f"{site_name} cancel", report_events)
        self._client = client

    def _run_loop(self) -> None:
        while not self.is_closed:
            for command in self._take_messages(None):
                self._client.cancel_jobs(command, self._report_events)
