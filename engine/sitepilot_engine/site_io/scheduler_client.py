"""Runs a site's submit and status commands in a dedicated shell, so that one that hangs delays no poll or cancel."""

import logging
import threading

from msgspec.structs import replace

from sitepilot_engine import clock
from sitepilot_engine.core import events
from sitepilot_engine.model.batch_jobs import JobReport, SchedulerLimits, SubmitError
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.model.site_layout import get_job_directory
from sitepilot_engine.schedulers.adapter import AcceptedSubmission, Submission
from sitepilot_engine.schedulers.registry import create_adapter
from sitepilot_engine.site_io.messages import SubmitRequest
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.transport.interface import ConnectionFailure, ShellTimeoutError
from sitepilot_engine.worker import job_script

COMMAND_TIMEOUT_SECONDS = 45
SUBMIT_TIMEOUT_SECONDS = 150  # sbatch retries for two minutes if the controller's job table is full

logger = logging.getLogger(__name__)


class SchedulerClient:
    """Blocks on I/O. Any thread may call `get_capabilities`; only one calls the other methods."""

    def __init__(self, session: SiteSession, job_prefix: str) -> None:
        self.scheduler = create_adapter(session.site.scheduler)
        self._session, self._site, self._job_prefix = session, session.site, job_prefix
        self._limits_lock = threading.RLock()  # guards the three fields below
        self._limits = SchedulerLimits()
        self._has_limits = not (session.site.is_batch or session.site.has_default_slots)
        self._reported_capabilities = events.SchedulerCapabilities()
        self._release_error = ""  # of the latest `release_jobs`

    def query_limits(self) -> SchedulerLimits:
        with self._limits_lock:
            result = self._run_script(self.scheduler.build_describe_command(self._site.queue))
            self._limits = self.scheduler.parse_description(result, self._site.queue)
            self._has_limits = bool(self._limits.dialect)
            return self._limits

    def get_capabilities(self) -> events.SchedulerCapabilities:
        """Return the scheduler's capabilities, after querying its limits if they are unknown."""
        with self._limits_lock:
            self._query_limits_if_unknown()
            self._refresh_capabilities()
            return self._reported_capabilities

    def submit_jobs(
        self, request: SubmitRequest, *, needs_release: bool = False
    ) -> events.JobsSubmitted | events.SubmissionFailed:
        """With `needs_release`, a job that uses file transfer starts only after `release_jobs`."""
        result = self._write_job_files(request) or self._run_submit_command(request, needs_release=needs_release)
        if isinstance(result, AcceptedSubmission):
            scheduler_ids = result.scheduler_ids * request.settings.worker_count
            return events.JobsSubmitted(request.job_ids, scheduler_ids, request.excluded_nodes, result.warning)
        logger.warning("submission of job %d to %s failed: %r", request.job_ids[0], self._site.name, result)
        return events.SubmissionFailed(request.job_ids, result, request.excluded_nodes)

    def release_jobs(self, scheduler_ids: tuple[str, ...]) -> None:
        try:
            result = self._run_script(self.scheduler.build_release_command(scheduler_ids))
        except ConnectionFailure as error:
            result = CommandResult(1, stderr=str(error).encode())
        self._release_error = result.error_output if result.exit_code else ""
        if result.exit_code:
            logger.warning("release of %s on %s failed: %s", scheduler_ids, self._site.name, result.error_output)

    def query_job_status(
        self, history_scheduler_ids: tuple[str, ...]
    ) -> events.StatusQueryCompleted | events.StatusQueryFailed:
        """List the run's jobs, and the history of those of `history_scheduler_ids` that have left the queue."""
        requested_at = clock.get_time()
        self.scheduler.track_jobs(history_scheduler_ids)
        try:
            self._query_limits_if_unknown()
            result = self._run_script(self.scheduler.build_status_command(self._job_prefix))
        except ConnectionFailure as error:
            return events.StatusQueryFailed(self._site.name, str(error))
        reports = self.scheduler.parse_status(result, self._job_prefix)
        if reports is None:
            logger.warning("status query on %s exited %d: %s", self._site.name, result.exit_code, result.error_output)
            reason = result.error_output[-200:] or "an empty or truncated reply"
            return events.StatusQueryFailed(self._site.name, reason)
        if self._release_error:
            reason = f"its release from hold failed: {self._release_error}"
            reports = [replace(each, reason=reason) if each.awaits_release else each for each in reports]
        history = self._query_history(set(history_scheduler_ids) - {report.scheduler_id for report in reports})
        with self._limits_lock:
            self._has_limits = True  # the scheduler is up, so another query would return nothing more
            capabilities = self._reported_capabilities if self._refresh_capabilities() else None
        return events.StatusQueryCompleted(self._site.name, requested_at, reports + history, capabilities)

    def _query_limits_if_unknown(self) -> None:
        """The limits are unknown after a login during which the scheduler was down."""
        with self._limits_lock:
            try:
                if not self._has_limits:
                    self.query_limits()
            except ShellTimeoutError as error:  # a scheduler that hangs must not prevent the journal polls
                logger.warning("limits query on %s failed: %s", self._site.name, error)

    def _refresh_capabilities(self) -> bool:
        """Recompute `_reported_capabilities`, and return whether they changed."""
        scheduler, queues = self.scheduler, self._limits.queues
        max_walltimes = {queue.name: queue.max_walltime for queue in queues if queue.max_walltime}
        if default_max_walltime := next((queue.max_walltime for queue in queues if queue.default), None):
            max_walltimes[""] = default_max_walltime
        max_array_size = min(scheduler.max_array_size, self._site.max_array_size or scheduler.max_array_size)
        previous_capabilities = self._reported_capabilities
        self._reported_capabilities = events.SchedulerCapabilities(
            max_array_size=1 if self._site.ahead and not scheduler.can_depend_on_element else max_array_size,
            can_exclude=scheduler.can_exclude,
            can_depend=scheduler.can_depend,
            max_walltimes=max_walltimes,
            node_types=self._limits.node_types,
            allocation=self._limits.allocation,
            arrays_always_restart=scheduler.arrays_always_restart,
        )
        return self._reported_capabilities != previous_capabilities

    def _query_history(self, scheduler_ids: set[str]) -> list[JobReport]:
        if not scheduler_ids:
            return []
        try:
            result = self._run_script(self.scheduler.build_history_command(sorted(scheduler_ids)))
        except ConnectionFailure as error:  # the history only adds detail, so the status query still succeeds
            logger.warning("history query on %s failed: %s", self._site.name, error)
            return []
        return [report for report in self.scheduler.parse_history(result) if report.scheduler_id in scheduler_ids]

    def _write_job_files(self, request: SubmitRequest) -> SubmitError | None:
        root_directory = self._session.root_directory
        script = job_script.build_job_preparation_command(
            self._site, self.scheduler, root_directory, request.settings, len(request.job_ids)
        )
        if not self._site.shared_files:
            script += f" && {job_script.build_input_archive_command(request.job_ids[0], request.archive_paths)}"
        # The script's paths are relative, and this shell may have been opened while the root did not exist.
        script = f'if cd "$sp_root" 2>/dev/null; then\n{script}\nelse echo root_missing; fi'
        try:
            self._query_limits_if_unknown()
            result = self._run_script(script, SUBMIT_TIMEOUT_SECONDS)
        except ConnectionFailure as error:
            return SubmitError("down", str(error))
        if result.stdout == b"root_missing\n":
            return SubmitError("down", f"{root_directory} does not exist, or cannot be read")
        if result.exit_code:
            return SubmitError("refused", f"the job script could not be written: {result.error_output}")
        return None

    def _run_submit_command(self, request: SubmitRequest, *, needs_release: bool) -> AcceptedSubmission | SubmitError:
        job_directory = f"{self._session.root_directory}/{get_job_directory(request.job_ids[0])}"
        uses_file_transfer = not self._site.shared_files
        submission = Submission(
            name=request.settings.job_name,
            script_path=f"{job_directory}/job.sh",
            job_directory=job_directory,
            request=request.request.omit_resources(self._site.omit_requests),
            array_size=len(request.job_ids) // request.settings.worker_count,
            assigned_nodes=request.assigned_nodes,
            excluded_nodes=request.excluded_nodes,
            predecessor_id=request.predecessor_scheduler_id,
            input_files=(f"{job_directory}/{job_script.INPUT_ARCHIVE_NAME}",) if uses_file_transfer else (),
            output_files=(job_script.RESULTS_ARCHIVE_NAME,) if uses_file_transfer else (),
            is_held=uses_file_transfer and needs_release,
        )
        command = self.scheduler.build_submit_command(submission)
        result = self._try_submit_command(command, submission)
        if not isinstance(result, SubmitError) or result.kind != "refused":
            return result
        next_command = self.scheduler.build_submit_command(submission)  # a refusal can change the adapter's dialect
        return result if next_command == command else self._try_submit_command(next_command, submission)

    def _try_submit_command(self, command: str, submission: Submission) -> AcceptedSubmission | SubmitError:
        try:
            return self.scheduler.parse_submit(self._run_script(command, SUBMIT_TIMEOUT_SECONDS), submission)
        except ConnectionFailure as error:
            return SubmitError("indeterminate", str(error))

    def _run_script(self, script: str, timeout_seconds: float = COMMAND_TIMEOUT_SECONDS) -> CommandResult:
        if not self._site.is_batch:  # a plain host has no command that can hang, and another shell costs round trips
            return self._session.run_script("files", script, timeout_seconds)
        return self._session.run_script("scheduler", script, timeout_seconds, self.scheduler.required_programs)
