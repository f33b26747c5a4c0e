"""Submits a minimal job through the same scheduler client, worker client and worker that a run uses."""

import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from msgspec import Struct

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.catalog.containers import add_container
from sitepilot_engine.core import events, thresholds
from sitepilot_engine.core.commands import CancelJobs
from sitepilot_engine.formatting import format_count, format_duration, get_last_line
from sitepilot_engine.model.batch_jobs import JobReport, JobRequest
from sitepilot_engine.model.job_names import format_job_name
from sitepilot_engine.model.plan import ResourceRequirements, TaskSpec
from sitepilot_engine.model.scheduler_registry import SCHEDULERS
from sitepilot_engine.model.site_layout import get_attempt_directory, get_job_directory
from sitepilot_engine.preflight import requirements
from sitepilot_engine.preflight.request_validation import RequestValidator, RunRequests
from sitepilot_engine.preflight.results import CheckOutcome, CheckStep, ReportStepCallback
from sitepilot_engine.site_io.cancel_client import CancelClient
from sitepilot_engine.site_io.messages import AssignmentMessage, SubmitRequest
from sitepilot_engine.site_io.scheduler_client import SchedulerClient
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.site_io.transfer_threads import open_replica_store
from sitepilot_engine.site_io.worker_client import WorkerClient
from sitepilot_engine.staging.run_files import RunFiles
from sitepilot_engine.staging.stage_in.uploader import InputUploader
from sitepilot_engine.staging.transfer_types import TransferError, TransferSpec
from sitepilot_engine.transport.interface import ConnectionFailure
from sitepilot_engine.worker import job_script, protocol

_WALLTIME_SECONDS = 300
_MEMORY_BYTES = 1 << 30
_GRACE_SECONDS = 3  # before a job is reported as waiting, or an exiting job is cancelled

_BLOCKED_STATE_TEXTS = {"held": "is held", "unschedulable": "can never start", "failed_held": "was stopped"}
_SUBMIT_FIX_HINTS = {
    "refused": "Fix the `queue`, `account` or `directives` that this message refers to.",
    "full": "You are at the scheduler's limit of queued jobs. Check again when some have ended.",
    "down": "Check again when the scheduler is up.",
    "indeterminate": "Check again. If the error persists, submit a job manually to see the scheduler's response.",
}


class CanaryJob(Struct):
    """The job for the groups that share a queue, account, directives, setup, environment, container and use of GPUs."""

    resource_requirements: ResourceRequirements
    node_requirements: list[requirements.NodeRequirement]
    group_names: list[str]
    base_directory: str = ""  # of a local container image
    scheduler_id: str = ""
    submitted_at: float = 0
    node: str = ""  # set when the worker starts
    missing_since: float | None = None
    report: JobReport | None = None
    is_complete: bool = False
    has_reported_waiting: bool = False


class CanaryJobRunner:
    """Runs the canary jobs of one site. Each job's id is also the id of its only attempt."""

    def __init__(
        self,
        session: SiteSession,
        catalog: Catalog | None,
        prefix: str,
        canary_jobs: Sequence[CanaryJob],
        report_step: ReportStepCallback,
    ) -> None:
        self._catalog = catalog
        self._session, self._site, self._prefix, self._report_step = session, session.site, prefix, report_step
        self._jobs = dict(enumerate(canary_jobs, 1))
        self._scheduler_client = SchedulerClient(session, prefix)
        self._cancel_client = CancelClient(session, self._scheduler_client.scheduler)
        self._worker_client = WorkerClient(session)
        self.validator = RequestValidator(
            self._site, self._scheduler_client, self._cancel_client, prefix, len(self._jobs) + 1
        )
        self._has_submitted = False

    def get_capabilities(self) -> events.SchedulerCapabilities:
        return self._scheduler_client.get_capabilities()

    def run(self, run_requests: RunRequests, timeout_seconds: float, stop_event: threading.Event) -> None:
        max_walltimes = self._scheduler_client.get_capabilities().max_walltimes
        self._has_submitted = True
        # These come first, because a queue may accept only one job at a time.
        refused_steps = list(self.validator.iter_refusals(run_requests))
        for job_id, job in self._jobs.items():
            if not stop_event.is_set():
                self._submit_job(job_id, job, max_walltimes.get(job.resource_requirements.queue, _WALLTIME_SECONDS))
        refused_groups = {name for job in self._jobs.values() if not job.scheduler_id for name in job.group_names}
        for group_names, step in refused_steps:
            if refused_groups.isdisjoint(group_names or [""]):  # otherwise it repeats a canary job's error
                self._report_step(step)
        started_at = last_query_at = time.monotonic()
        while not all(job.is_complete for job in self._jobs.values()):
            if stop_event.wait(min(max((time.monotonic() - started_at) / 10, 0.05), 1)):
                return
            now = time.monotonic()
            is_timed_out = now - started_at >= timeout_seconds
            query_interval = min(max((now - started_at) / 2, 1), self._site.status_interval)
            if is_timed_out or now - last_query_at >= query_interval:
                last_query_at = now
                self._query_status()
            self._read_journals()
            for job_id, job in self._jobs.items():
                if not job.is_complete:
                    self._evaluate_job(job_id, job, is_timed_out=is_timed_out)

    def cancel_jobs(self) -> str:
        """Remove the jobs. Return an error message unless a status query confirms that they ended."""
        if not self._has_submitted:
            return ""
        remaining_ids = [job.scheduler_id for job in self._jobs.values() if job.scheduler_id]
        are_jobs_exiting = all(job.node and job.is_complete for job in self._jobs.values())
        for method in (None, "cancel", "signal"):
            if method:
                # The status query below confirms the result, so the acknowledgements are ignored.
                self._cancel_client.cancel_jobs(
                    CancelJobs(self._site.name, tuple(remaining_ids), method), lambda _: None
                )
            timeout_seconds = thresholds.TERMINATION_STEP_SECONDS if method else _GRACE_SECONDS * are_jobs_exiting
            started_at = time.monotonic()
            while True:
                query_result = self._scheduler_client.query_job_status(())
                if isinstance(query_result, events.StatusQueryCompleted):
                    remaining_ids = [report.scheduler_id for report in query_result.reports if report.state != "ended"]
                    if not remaining_ids:
                        return ""
                if (elapsed_seconds := time.monotonic() - started_at) >= timeout_seconds:
                    break
                time.sleep(max(elapsed_seconds / 2, 0.2))
        if isinstance(query_result, events.StatusQueryFailed):
            return f"the status query failed, so the job may still be in the queue: {query_result.reason}"
        return f"job {', '.join(remaining_ids)} could not be cancelled"

    def _submit_job(self, job_id: int, job: CanaryJob, max_walltime: float) -> None:
        resources, command = job.resource_requirements, requirements.build_check_command(job.node_requirements)
        spec = TaskSpec(command=command)
        if resources.container:
            spec = add_container(spec, resources, job.base_directory)
        staging = self._upload_image(job_id, spec) if spec.inputs else (":", [])
        if isinstance(staging, TransferError):
            outcome: CheckOutcome = "unknown" if staging.kind == "input" else "failed"
            self._complete_job(job, CheckStep("container", outcome, staging.reason, "Check again once it can be sent."))
            return
        stage_in_command, staged_paths = staging
        assignment = protocol.format_assignment(job_id, "check", spec, stage_in_command, None, 0)
        self._worker_client.track_job(job_id)
        self._worker_client.exchange_messages([AssignmentMessage(job_id, job_id, assignment)], polled_job_ids=())
        request = JobRequest(
            queue=resources.queue,
            account=resources.account,
            directives=resources.directives,
            nodes=self._site.job_nodes,
            gpus=resources.gpus,
            walltime=min(max_walltime, self._site.max_walltime or max_walltime, _WALLTIME_SECONDS),
            memory=min(*resources.memory, _MEMORY_BYTES) if resources.memory else None,
        )
        name = format_job_name(self._prefix, job_id)
        settings = job_script.WorkerSettings(
            first_job_id=job_id, job_name=name, setup=resources.setup, env=resources.env
        )
        result = self._scheduler_client.submit_jobs(
            SubmitRequest((job_id,), settings, request, archive_paths=(get_attempt_directory(job_id), *staged_paths))
        )
        if isinstance(result, events.SubmissionFailed):
            self._complete_job(
                job, CheckStep("submit", "failed", result.error.reason, _SUBMIT_FIX_HINTS[result.error.kind])
            )
        else:
            job.scheduler_id, job.submitted_at = result.scheduler_ids[0], time.monotonic()
            self._report_job_step(job, CheckStep("submit", "ok", f"job {job.scheduler_id}"))

    def _upload_image(self, job_id: int, spec: TaskSpec) -> tuple[str, list[str]] | TransferError:
        """Return the stage-in command of `spec`, and the uploaded paths that it reads."""
        assert self._catalog  # which declares the image
        with (
            tempfile.TemporaryDirectory() as run_path,
            closing(RunFiles(Path(run_path), "check", self._catalog, lambda *_: "unfinished")) as files,
        ):
            uploader = InputUploader(open_replica_store(self._session, files), files, lambda _: None)
            result = uploader.upload_inputs([TransferSpec(job_id, "check", spec, run_path)])[job_id]
            return (result, uploader.get_staged_paths(job_id)) if isinstance(result, str) else result

    def _query_status(self) -> None:
        incomplete_jobs = [job for job in self._jobs.values() if not job.is_complete]
        query_result = self._scheduler_client.query_job_status(tuple(job.scheduler_id for job in incomplete_jobs))
        if isinstance(query_result, events.StatusQueryFailed):
            return
        reports_by_id = {report.scheduler_id: report for report in query_result.reports}
        for job in incomplete_jobs:
            job.report = reports_by_id.get(job.scheduler_id)
            is_missing = not job.report or job.report.state == "ended"
            job.missing_since = (job.missing_since or time.monotonic()) if is_missing else None

    def _read_journals(self) -> None:
        for event in self._worker_client.exchange_messages([], self._worker_client.tracked_job_ids):
            match event:
                case events.WorkerStarted() if not (job := self._jobs[event.job_id]).node:
                    job.node = event.node
                    queue_time = format_duration(time.monotonic() - job.submitted_at)
                    access = "sees the work directory" if self._site.shared_files else "received and returned its files"
                    message = f"after {queue_time}, node {event.node} {access}"
                    self._report_job_step(job, CheckStep("shared files", "ok", message))
                case events.WorkerReported(message_type="error") if event.text.startswith("setup"):
                    fix_hint = "Fix `setup`. Its lines run on the node, in a login shell, and each must succeed."
                    self._complete_job(self._jobs[event.job_id], CheckStep("setup", "failed", event.text, fix_hint))
                case events.WorkerReported(message_type="error"):
                    fix_hint = "Free disk space on that node, or contact the site's administrators."
                    self._complete_job(self._jobs[event.job_id], CheckStep("job", "failed", event.text, fix_hint))
                case events.AttemptEnded():
                    self._complete_job(self._jobs[event.attempt_id], *self._iter_attempt_steps(event))
                case events.AssignmentFailed():
                    raise ConnectionFailure(event.reason)

    def _iter_attempt_steps(self, event: events.AttemptEnded) -> Iterator[CheckStep]:
        job = self._jobs[event.attempt_id]
        if event.cause == "container":
            fix_hint = "Fix `container`, or load Apptainer or Singularity in `setup`. The nodes pull a URL themselves."
            yield CheckStep("container", "failed", get_last_line(event.stderr), fix_hint)
            return
        if event.exit_code or event.cause:
            message = f"its command ended with exit {event.exit_code}: {get_last_line(event.stderr)}"
            yield CheckStep("job", "failed", message, "Check whether `setup` or `env` breaks the shell, or its PATH.")
            return
        line_count = len(job.resource_requirements.setup.strip().splitlines())
        yield CheckStep("setup", "ok", f"{format_count(line_count, 'line')} ran" if line_count else "there is none")
        if image := job.resource_requirements.container:
            yield CheckStep("container", "ok", f"{image} starts")
        stdout, _ = self._session.read_log(event.attempt_id, "out", 0, 1 << 16)
        yield from requirements.evaluate_check_output(job.node_requirements, stdout.decode(errors="replace"))

    def _evaluate_job(self, job_id: int, job: CanaryJob, *, is_timed_out: bool) -> None:
        now, report = time.monotonic(), job.report
        reason_suffix = f": {report.reason}" if report and report.reason else ""
        if report and report.state in _BLOCKED_STATE_TEXTS:
            message = f"{job.scheduler_id} {_BLOCKED_STATE_TEXTS[report.state]}{reason_suffix}"
            fix_hint = "Fix the `queue`, `account` or `directives`, or a `workdir` that the nodes do not mount."
            self._complete_job(job, CheckStep("job", "failed", message, fix_hint))
            return
        if job.missing_since:
            last_log_line = get_last_line(
                self._session.run_script("files", f"cat {get_job_directory(job_id)}/log* 2>/dev/null").text
            )
            # A visible log shows that the missing journal is not just file system latency.
            grace_seconds = min(self._site.file_grace, _GRACE_SECONDS) if last_log_line else self._site.file_grace
            if is_timed_out or now - job.missing_since >= grace_seconds:
                cause_suffix = f": {last_log_line}" if last_log_line else reason_suffix
                self._complete_job(job, self._build_missing_job_step(job, cause_suffix))
                return
        state_text = "has ended, but left no record yet" if job.missing_since else "is in the queue"
        if not job.missing_since and (job.node or (report and report.state == "running")):
            state_text = "is still running its setup" if job.node else "is running, but has left no record yet"
        elapsed_seconds = now - job.submitted_at
        if is_timed_out:
            message = f"after {format_duration(elapsed_seconds)}, {job.scheduler_id} {state_text}{reason_suffix}"
            self._complete_job(
                job, CheckStep("job", "unknown", message, "Raise the timeout: `sitepilot check --wait 30m`.")
            )
        elif elapsed_seconds >= _GRACE_SECONDS and not job.has_reported_waiting:
            job.has_reported_waiting = True
            self._report_job_step(job, CheckStep("job", "waiting", f"{job.scheduler_id} {state_text}{reason_suffix}"))

    def _build_missing_job_step(self, job: CanaryJob, reason_suffix: str) -> CheckStep:
        if job.node:
            fix_hint = "Check whether `setup` ends its shell, or needs more time or memory than a small job has."
            return CheckStep(
                "job", "failed", f"{job.scheduler_id} ended before its command finished{reason_suffix}", fix_hint
            )
        fix_hint = "Set `workdir` to a directory that the nodes share with the login node, such as one under $HOME."
        if SCHEDULERS[self._site.scheduler].supports_file_transfer:
            fix_hint += " If there is none, set shared_files = false."
        message = f"{job.scheduler_id} ended and wrote nothing in the work directory{reason_suffix}"
        return CheckStep("shared files", "failed", message, fix_hint)

    def _complete_job(self, job: CanaryJob, *steps: CheckStep) -> None:
        job.is_complete = True
        for step in steps:
            self._report_job_step(job, step)

    def _report_job_step(self, job: CanaryJob, step: CheckStep) -> None:
        group_prefix = f"for {', '.join(job.group_names)}: " * (len(self._jobs) > 1)
        self._report_step(CheckStep(step.name, step.outcome, group_prefix + step.message, step.fix_hint))
