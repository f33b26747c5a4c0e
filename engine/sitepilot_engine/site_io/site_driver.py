"""Translates the core's commands for one site into messages for the site's threads, which do all blocking I/O."""

import threading
import time
from collections.abc import Callable, Sequence

from sitepilot_engine.core import commands, events
from sitepilot_engine.core.state.job import Job
from sitepilot_engine.model.directives import has_fixed_geometry
from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.model.plan import Site
from sitepilot_engine.model.states import JobPhase
from sitepilot_engine.site_io import messages
from sitepilot_engine.site_io.cancel_client import CancelClient
from sitepilot_engine.site_io.cleanup_thread import CleanupMessage, CleanupThread
from sitepilot_engine.site_io.connection_monitor import ConnectionMonitor
from sitepilot_engine.site_io.fencing import FencingToken
from sitepilot_engine.site_io.queue_thread import EventCallback
from sitepilot_engine.site_io.scheduler_client import SchedulerClient
from sitepilot_engine.site_io.scheduler_threads import CancelThread, SchedulerThread
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.site_io.site_input_thread import SiteInputThread
from sitepilot_engine.site_io.transfer_threads import DownloadThread, FilesGetter, SiteConnector, UploadThread
from sitepilot_engine.staging.transfer_types import TransferSpec
from sitepilot_engine.worker import job_script, protocol, protocol_1
lazy from sitepilot_engine.staging.stage_in import prestaging, uploader

MAX_PRESTAGED_TASK_SECONDS = 2  # beside a longer task, staging on its node takes no noticeable time
_JOIN_INTERVAL_SECONDS = 0.05


class SiteDriver:
    """Belongs to the event loop.

    Other threads may use only `session`, `start`, `request_login` and `wait_until_connected`.
    """

    def __init__(
        self,
        session: SiteSession,
        get_files: FilesGetter,
        job_prefix: str,
        fencing_token: FencingToken,
        report_events: EventCallback,
        prompt_user: PromptCallback,
        build_transfer_spec: Callable[[commands.AttemptRef], TransferSpec],
        connect_site: SiteConnector,
    ) -> None:
        self.session = session
        self._report_events, self._build_transfer_spec = report_events, build_transfer_spec
        scheduler_client = SchedulerClient(session, job_prefix)
        cancel_client = CancelClient(session, scheduler_client.scheduler)
        self._scheduler_thread = SchedulerThread(session.site.name, scheduler_client, report_events)
        self._cancel_thread = CancelThread(session.site.name, cancel_client, report_events)
        self._monitor = monitor = ConnectionMonitor(
            session,
            fencing_token,
            report_events,
            prompt_user,
            scheduler_client.get_capabilities,
            self._scheduler_thread.put_messages,
        )
        self._upload_thread = UploadThread(
            session, get_files, report_events, monitor.connected_event, monitor.put_messages, connect_site
        )
        self._download_thread = DownloadThread(session, get_files, report_events, monitor.connected_event)
        self._cleanup_thread = CleanupThread(session, get_files, report_events, monitor.connected_event)
        self._site_input_thread = SiteInputThread(
            session, get_files, report_events, monitor.connected_event, self._forward_verified
        )
        self._threads = (
            monitor,
            self._scheduler_thread,
            self._cancel_thread,
            self._site_input_thread,
            self._upload_thread,
            self._download_thread,
            self._cleanup_thread,
        )
        self._start_lock = threading.Lock()  # acquired once, by the first `start` or by `close`
        self._protocol_1_job_ids: set[int] = set()
        self._queued_job_ids: set[int] = set()
        self._poll_hint = messages.SetPollHint()

    def flush_cleanup(self) -> bool:
        """Start the pending removals now, and return whether there is nothing left to wait for."""
        self._cleanup_thread.flush()
        is_idle = self._download_thread.is_idle and self._cleanup_thread.is_idle
        return is_idle or not self._monitor.connected_event.is_set()

    def start(self) -> None:
        """Start the threads, which connect to the site. Later calls have no effect."""
        if self._start_lock.acquire(blocking=False):
            for thread in self._threads:
                thread.start()

    def request_login(self) -> None:
        """Connect now, unless the site is connected."""
        if not self._monitor.connected_event.is_set():
            self._report_events([events.SiteConnecting(self.session.site.name)])
            self._monitor.request_reconnect()
            self.start()

    def wait_until_connected(self, timeout_seconds: float) -> bool:
        return self._monitor.connected_event.wait(timeout_seconds)

    def close(self) -> None:
        """Ask the threads to end, and interrupt their I/O. `join` waits for them."""
        self._start_lock.acquire(blocking=False)
        for thread in self._threads:
            thread.close()
        self.session.close()

    def join(self, deadline: float) -> None:
        """Wait for the threads after `close`, until the monotonic time `deadline`."""
        for thread in self._threads:
            while not thread.join(_JOIN_INTERVAL_SECONDS) and time.monotonic() < deadline:
                self.session.close()  # the thread may have logged in or opened a shell since
        self.session.close()

    def adopt_job(self, job: Job) -> None:
        """Resume polling `job`, which an earlier engine submitted."""
        if uses_protocol_1 := job.protocol_version == protocol_1.VERSION:
            self._protocol_1_job_ids.add(job.id)
        self._update_polling(messages.TrackJob(job.id, job.journal_offset, uses_protocol_1))
        self.update_job_polling(job)

    def update_job_polling(self, job: Job) -> None:
        """Do not poll `job` while it is queued and no decision needs its journal, nor once it has finished."""
        is_queued = (
            self.session.site.is_batch
            and job.phase in (JobPhase.QUEUED, JobPhase.HELD)
            and not (job.worker_state or job.is_draining)
            and job.missing_since is None
        )
        if is_queued != (job.id in self._queued_job_ids):
            self._queued_job_ids ^= {job.id}
            self._update_polling(messages.SetJobQueued(job.id, is_queued))
        if job.phase is JobPhase.FINISHED:
            self._update_polling(messages.ForgetJob(job.id))

    def set_poll_hint(self, task_duration_seconds: float, backlog_seconds: float) -> None:
        hint = messages.SetPollHint(task_duration_seconds, backlog_seconds)
        # A disconnected monitor does not read its queue, so hints would accumulate there.
        if hint != self._poll_hint and self._monitor.connected_event.is_set():
            self._poll_hint = hint
            self._update_polling(hint)

    def execute_commands(self, site_commands: Sequence[commands.Command]) -> None:
        monitor_messages: list[messages.MonitorMessage] = []
        uploads: list[messages.UploadMessage] = []
        downloads: list[messages.DownloadMessage] = []
        verifications: list[messages.SiteInputMessage] = []
        cleanups: list[CleanupMessage] = []
        for command in site_commands:
            match command:
                case commands.AssignAttempt():
                    transfer = self._build_transfer_spec(command.attempt)
                    assignment = self._build_assignment(command, transfer)
                    if transfer.task_spec.has_site_inputs:
                        verifications.append(messages.SiteInputRequest(command.attempt, assignment))
                    elif isinstance(assignment, messages.UploadRequest):
                        uploads.append(assignment)
                    else:
                        monitor_messages.append(assignment)
                case commands.PruneAttempt() | commands.CleanUpAttempt():
                    cleanups.append(command)
                case commands.SubmitJobs():
                    for job_id in command.job_ids:
                        self._update_polling(messages.TrackJob(job_id))
                    # Queued behind the uploads, so that the job never spends its allocation waiting for a transfer.
                    (verifications or uploads or monitor_messages).append(
                        _build_submit_request(self.session.site, command)
                    )
                case commands.RevokeAssignment():
                    uses_protocol_1 = command.job_id in self._protocol_1_job_ids
                    monitor_messages.append(
                        messages.RevocationMessage(command.attempt_id, command.is_job_finished, uses_protocol_1)
                    )
                case commands.ControlWorker():
                    monitor_messages.append(self._build_control_message(command))
                case commands.SetExcludedNodes():
                    monitor_messages.append(messages.ExcludedNodesMessage(command.nodes))
                case commands.CheckSiteInputs():
                    verifications.append(command)
                case commands.QueryJobStatus() | commands.ReleaseJobs():
                    self._scheduler_thread.put_messages([command])
                case commands.CancelJobs():
                    self._cancel_thread.put_messages([command])
                case commands.CollectCheckpoint():
                    transfer = self._build_transfer_spec(command.attempt)
                    downloads.append(messages.CollectCheckpointRequest(transfer, command.has_crashed))
                case commands.CollectOutputs():
                    downloads.append(self._build_collect_request(command))
        self._monitor.put_messages(monitor_messages)
        self._upload_thread.put_messages(uploads)
        self._download_thread.put_messages(downloads)
        self._cleanup_thread.put_messages(cleanups)
        self._site_input_thread.put_messages(verifications)

    def _forward_verified(self, verified: Sequence[messages.VerifiedMessage]) -> None:
        """Called by the site input thread. A submission stays behind the uploads of its attempts."""
        self._monitor.put_messages([each for each in verified if isinstance(each, messages.AssignmentMessage)])
        self._upload_thread.put_messages(
            [each for each in verified if not isinstance(each, messages.AssignmentMessage)]
        )

    def delete_consumed_outputs(self, done_tasks: Sequence[tuple[str, int]]) -> None:
        self._cleanup_thread.put_messages(list(map(messages.DeleteConsumedOutputsRequest, done_tasks)))

    def _update_polling(self, message: messages.PollingMessage) -> None:
        """Queue `message` without waking the monitor, which would cause an extra poll."""
        self._monitor.put_messages([message], wakes_thread=False)

    def _build_assignment(
        self, command: commands.AssignAttempt, transfer: TransferSpec
    ) -> messages.AssignmentMessage | messages.UploadRequest:
        task_spec = transfer.task_spec
        if not (task_spec.inputs or task_spec.outputs or task_spec.checkpoint):  # avoids importing `uploader`
            return messages.build_assignment_message(command, transfer, ":")
        site, duration = self.session.site, self._poll_hint.task_duration_seconds
        # With `ahead`, the copies for all the queued work would occupy the disk at once.
        allows_prestaging = 0 < duration < MAX_PRESTAGED_TASK_SECONDS and site.shared_files and not site.ahead
        if uploader.needs_upload(task_spec):
            return messages.UploadRequest(command, transfer, allows_prestaging)
        return messages.build_assignment_message(
            command,
            transfer,
            uploader.build_stage_in_command(transfer),
            prestaging=prestaging.plan_prestaging(task_spec) if allows_prestaging else None,
        )

    def _build_control_message(self, command: commands.ControlWorker) -> messages.WorkerMessage:
        if command.job_id in self._protocol_1_job_ids:
            script = protocol_1.build_control_script(command.job_id, command.message_type, command.argument)
            return messages.Protocol1Message(script)
        line = protocol.format_control_message(command.message_type, command.argument)
        return messages.ControlMessage(command.job_id, line)

    def _build_collect_request(self, command: commands.CollectOutputs) -> messages.CollectOutputsRequest:
        site = self.session.site
        grace_seconds = site.file_grace if site.is_batch and site.shared_files else 0
        transfer = self._build_transfer_spec(command.attempt)
        return messages.CollectOutputsRequest(transfer, command.trust_exit_code, time.monotonic() + grace_seconds)


def _build_submit_request(site: Site, command: commands.SubmitJobs) -> messages.SubmitRequest:
    template = command.template
    settings = job_script.WorkerSettings(
        first_job_id=command.job_ids[0],
        job_name=command.name,
        slot_count=command.slot_count,
        cores_per_rank=template.request.cores,
        rank_count=template.request.ranks,
        gpus_per_slot=template.request.gpus,
        has_fixed_geometry=has_fixed_geometry(site.scheduler, template.request.directives),
        fills_node=template.fills_node,
        binds_cpus=command.binds_cpus,
        worker_count=template.worker_count,
        is_shared=template.is_packed,
        walltime_limit=command.request.walltime,
        max_consecutive_failures=command.max_consecutive_failures,
        setup=template.setup,
        env=template.env,
    )
    return messages.SubmitRequest(
        command.job_ids,
        settings,
        command.request,
        command.excluded_nodes,
        command.predecessor_scheduler_id,
        command.assigned_nodes,
    )
