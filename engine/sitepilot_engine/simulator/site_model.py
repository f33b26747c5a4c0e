"""A model of one site's scheduler and nodes. It executes the core's commands, as SiteDriver does on a real site."""

from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Literal

from sitepilot_engine.core import commands, events
from sitepilot_engine.model.batch_jobs import JobReport, SubmitError
from sitepilot_engine.simulator.environment import SimulationEnvironment
from sitepilot_engine.simulator.scenario import ClusterSpec
from sitepilot_engine.simulator.worker_model import SimulatedWorker, format_node_name

_PROCESS_START_SECONDS = 0.03


@dataclass(slots=True, eq=False)
class _SimulatedJob:
    id: int
    array_index: int
    submission: commands.SubmitJobs
    worker: SimulatedWorker
    state: Literal["queued", "running"] = "queued"
    node: int = 0
    start_count: int = 0

    def to_report(self) -> JobReport:
        return JobReport(
            scheduler_id=str(self.id),
            name=self.submission.name,
            array_index=self.array_index,
            state=self.state,
            start_count=self.start_count,
        )


class SimulatedSite:
    def __init__(self, environment: SimulationEnvironment, name: str, cluster: ClusterSpec) -> None:
        self.environment, self.name, self.cluster = environment, name, cluster
        self.jobs: dict[int, _SimulatedJob] = {}
        self._eligible_jobs: dict[_SimulatedJob, None] = {}  # their queue wait is over, and they need only a node
        self._free_slots = [cluster.slots_per_node] * cluster.node_count
        self._claimed_ids: set[int] = set()
        self._revoked_ids: set[int] = set()
        self._unsubmitted_attempts: dict[int, list[commands.AttemptRef]] = {}  # assignments precede the submission
        self._excluded_nodes: tuple[str, ...] = ()
        self.is_connected = False
        self._unread_events: list[events.Event] = []  # both accumulate while the site is disconnected
        self._unsent_commands: list[commands.Command] = []
        self.connect()
        for fault in cluster.faults:
            if fault.kind == "disconnect":
                environment.schedule_callback(fault.start_time, self._disconnect)
                environment.schedule_callback(fault.end_time, self.connect)
            elif fault.kind == "crash":
                environment.schedule_callback(fault.start_time, partial(self._crash_node, fault.node))
                environment.schedule_callback(fault.end_time, self._dispatch_jobs)

    def connect(self) -> None:
        """Connect to the engine, unless a fault prevents it, and deliver what has accumulated."""
        if self._has_fault("disconnect", None):
            self._disconnect()
            return
        self.is_connected = True
        capabilities = events.SchedulerCapabilities(max_array_size=1000, can_exclude=self.cluster.can_exclude)
        self.environment.pending_events += (events.SiteConnected(self.name, "", capabilities), *self._unread_events)
        self._unread_events.clear()
        unsent_commands, self._unsent_commands = self._unsent_commands, []
        for command in unsent_commands:
            self.execute_command(command)

    def handle_engine_crash(self) -> None:
        """Lose what only the engine held in memory: its unsent commands."""
        self._unsent_commands.clear()

    @property
    def running_attempt_count(self) -> int:
        return sum(len(job.worker.running_attempts) for job in self.jobs.values())

    def execute_command(self, command: commands.Command) -> None:
        report_event = self._report_event
        match command:
            case _ if not self.is_connected:
                self._unsent_commands.append(command)
            case commands.AssignAttempt(attempt=attempt) if job := self.jobs.get(attempt.job_id):
                job.worker.assignments.append(attempt)
                job.worker.process_assignments()
            case commands.AssignAttempt(attempt=attempt):
                self._unsubmitted_attempts.setdefault(attempt.job_id, []).append(attempt)
            case commands.SubmitJobs():
                report_event(self._submit_jobs(command))
            case commands.RevokeAssignment(attempt_id=attempt_id):
                if attempt_id not in self._claimed_ids:
                    self._claimed_ids.add(attempt_id)
                    self._revoked_ids.add(attempt_id)
                report_event(
                    events.RevocationCompleted(attempt_id, attempt_id in self._revoked_ids, command.is_job_finished)
                )
            case commands.ControlWorker() if job := self.jobs.get(command.job_id):
                job.worker.apply_control_message(command)
            case commands.SetExcludedNodes():
                self._excluded_nodes = command.nodes
            case commands.QueryJobStatus():
                reports = [job.to_report() for job in self.jobs.values()]
                report_event(events.StatusQueryCompleted(self.name, self.environment.now, reports))
            case commands.CancelJobs():
                for job_id in map(int, command.scheduler_ids):
                    if job := self.jobs.get(job_id):
                        job.worker.interrupt()
                        self._remove_job(job_id)
                report_event(events.CancelCompleted(self.name, command.job_ids, command.method))

    def _report_event(self, event: events.Event) -> None:
        (self.environment.pending_events if self.is_connected else self._unread_events).append(event)

    def _disconnect(self) -> None:
        self.is_connected = False
        self.environment.pending_events.append(events.SiteDisconnected(self.name, "connection timed out"))

    def _crash_node(self, node: int | None) -> None:
        for job in [job for job in self.jobs.values() if job.state == "running" and job.node == node]:
            job.worker.crash()
            self._remove_job(job.id)

    def _submit_jobs(self, submission: commands.SubmitJobs) -> events.Event:
        job_ids = submission.job_ids
        if self._has_fault("refuse", None):
            return events.SubmissionFailed(job_ids, SubmitError("refused", "invalid account"))
        if self._has_fault("down", None):
            return events.SubmissionFailed(job_ids, SubmitError("down", "cannot connect to server"))
        for array_index, job_id in enumerate(job_ids):
            on_exit = partial(self._remove_job, job_id)
            worker = SimulatedWorker(
                self.environment, self.cluster, self._claimed_ids, job_id, submission, on_exit, self._report_event
            )
            worker.assignments += self._unsubmitted_attempts.pop(job_id, ())
            self.jobs[job_id] = job = _SimulatedJob(job_id, array_index, submission, worker)
            self._enqueue_job(job)
        return events.JobsSubmitted(job_ids, tuple(map(str, job_ids)), excluded_nodes=submission.excluded_nodes)

    def _enqueue_job(self, job: _SimulatedJob) -> None:
        def mark_eligible() -> None:
            if job.id in self.jobs:
                self._eligible_jobs[job] = None
                self._dispatch_jobs()

        max_wait = self.cluster.queue_wait_seconds
        wait = _PROCESS_START_SECONDS if max_wait is None else max_wait * self.environment.random.uniform(0.5, 1)
        self.environment.schedule_callback(wait, mark_eligible)

    def _dispatch_jobs(self) -> None:
        """Use the first node with a free slot, so that a node on which everything fails attracts many jobs."""
        for job in list(self._eligible_jobs):
            free_nodes = (
                node
                for node, free_slots in enumerate(self._free_slots)
                if free_slots > 0 and not self._has_fault("crash", node)
            )
            usable_nodes = (node for node in free_nodes if format_node_name(node) not in job.submission.excluded_nodes)
            if job in self._eligible_jobs and (node := next(usable_nodes, None)) is not None:
                del self._eligible_jobs[job]
                self._start_job(job, node)

    def _start_job(self, job: _SimulatedJob, node: int) -> None:
        if self._has_fault("vanish", node):
            del self.jobs[job.id]
            return
        self._free_slots[node] -= 1
        job.state, job.node, job.start_count = "running", node, job.start_count + 1
        if self.cluster.eviction_age_seconds < inf:
            self.environment.schedule_callback(self.cluster.eviction_age_seconds, partial(self._evict_job, job))
        job.worker.start(node, is_node_excluded=format_node_name(node) in self._excluded_nodes)

    def _evict_job(self, job: _SimulatedJob) -> None:
        if job.id in self.jobs:
            job.worker.interrupt()
            self._release_node(job)
            self._enqueue_job(job)

    def _remove_job(self, job_id: int) -> None:
        job = self.jobs.pop(job_id)
        self._eligible_jobs.pop(job, None)
        self._release_node(job)

    def _release_node(self, job: _SimulatedJob) -> None:
        if job.state == "running":
            job.state = "queued"
            self._free_slots[job.node] += 1
            self.environment.schedule_callback(0, self._dispatch_jobs)

    def _has_fault(self, kind: str, node: int | None) -> bool:
        return any(fault.kind == kind and fault.applies_to(self.environment.now, node) for fault in self.cluster.faults)
