"""A model of the worker script of one job."""

from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Literal

from sitepilot_engine.core import events
from sitepilot_engine.core.commands import AttemptRef, ControlWorker, SubmitJobs
from sitepilot_engine.simulator.environment import SimulationEnvironment
from sitepilot_engine.simulator.scenario import ClusterSpec
from sitepilot_engine.worker.protocol import WORKER_IDLE_TIMEOUT_SECONDS

type _Result = Literal["success", "site_fault", "permanent_failure", "transient_failure", "hang"]

_FAULT_RESULTS: dict[str, _Result] = {"exit": "site_fault", "hang": "hang", "noop": "success"}
_IDLE_SAMPLE_SECONDS = 16
_IMMEDIATE_FAILURE_SECONDS = 0.01
_QUICK_FAILURE_SECONDS = 10  # only failures within this time count towards a pause


class SimulatedWorker:
    def __init__(
        self,
        environment: SimulationEnvironment,
        cluster: ClusterSpec,
        claimed_ids: set[int],
        job_id: int,
        submission: SubmitJobs,
        on_exit: Callable[[], None],
        report_event: Callable[[events.Event], None],
    ) -> None:
        self.assignments: deque[AttemptRef] = deque()
        self.running_attempts: dict[int, tuple[str, float]] = {}  # the task id and start time, by attempt id
        self._environment, self._cluster, self._claimed_ids = environment, cluster, claimed_ids
        self._job_id, self._submission, self._on_exit = job_id, submission, on_exit
        self._report_event = report_event
        self._node: int | None = None  # None while the worker is not running
        self._failure_count, self._max_failure_count = 0, submission.max_consecutive_failures
        self._idle_since, self._idle_timeout = 0.0, WORKER_IDLE_TIMEOUT_SECONDS
        self._is_draining = self._is_paused = False

    def start(self, node: int, *, is_node_excluded: bool) -> None:
        self._node, self._is_paused, self._failure_count = node, False, 0
        self._report_event(events.WorkerStarted(self._job_id, self._environment.now, format_node_name(node)))
        if is_node_excluded:
            self._pause()
        self._restart_idle_timer()
        self.process_assignments()

    def apply_control_message(self, message: ControlWorker) -> None:
        match message.message_type:
            case "resume":
                self._is_paused, self._failure_count, self._max_failure_count = False, 0, message.argument
            case "kill":
                self._kill_attempts([each for each in self.running_attempts if each == message.argument])
            case "stop":
                self._is_draining = True
                self._kill_attempts(list(self.running_attempts))
            case "keep_alive":
                self._idle_timeout = message.argument
                self._restart_idle_timer()
            case "drain":
                self._is_draining = True
            case "ping" if self._node is not None:
                self._report("alive")
        self.process_assignments()

    def interrupt(self) -> None:
        """Handle a signal from the scheduler."""
        if self._node is not None:
            self.crash()
            self._report("signalled")
            self._exit()

    def crash(self) -> None:
        """Die with the node, and write no record."""
        for attempt_id in list(self.running_attempts):
            self._discard_attempt(attempt_id)
        self._node = None

    def process_assignments(self) -> None:
        if self._node is None:
            return
        while self.assignments and len(self.running_attempts) < self._submission.slot_count:
            if self._is_draining or self._is_paused:
                break
            if (attempt := self.assignments.popleft()).id not in self._claimed_ids:
                self._claimed_ids.add(attempt.id)
                self._start_attempt(attempt)
                self._is_draining = not self._submission.template.is_packed
        has_timed_out = self._environment.now >= self._idle_since + self._idle_timeout
        if not self.running_attempts and (self._is_draining or has_timed_out):
            self._exit()
            self._on_exit()

    def _start_attempt(self, attempt: AttemptRef) -> None:
        environment = self._environment
        task_id = environment.scenario.format_task_id(attempt.group, attempt.task_number)
        assert task_id not in environment.running_task_ids, f"two copies of {task_id} are running"
        environment.running_task_ids.add(task_id)
        environment.start_counts[task_id] += 1
        self.running_attempts[attempt.id] = task_id, environment.now
        self._report_event(events.AttemptStarted(attempt.id, environment.now))
        duration, result = self._choose_result(attempt, task_id)
        if result == "hang":
            environment.schedule_callback(_IDLE_SAMPLE_SECONDS, partial(self._report_idle_attempt, attempt.id))
            duration = environment.scenario.policy.idle_timeout or inf
        if duration < inf:
            environment.schedule_callback(duration, partial(self._end_attempt, attempt.id, result))

    def _report_idle_attempt(self, attempt_id: int) -> None:
        """Of all usage samples, only the first that shows a hung attempt as idle is modelled."""
        if attempt_id in self.running_attempts:
            self._report_event(events.UsageSampled(attempt_id, self._environment.now, 0, 0, _IDLE_SAMPLE_SECONDS))

    def _choose_result(self, attempt: AttemptRef, task_id: str) -> tuple[float, _Result]:
        environment = self._environment
        task = environment.scenario.groups[attempt.group][attempt.task_number - 1]
        for fault in self._cluster.faults:
            is_active = fault.kind in _FAULT_RESULTS and fault.applies_to(environment.now, self._node, attempt.group)
            if is_active and environment.random.random() < fault.probability:
                return fault.seconds_to_failure + _IMMEDIATE_FAILURE_SECONDS, _FAULT_RESULTS[fault.kind]
        if environment.hang_counts[task_id] < task.hang_count:
            environment.hang_counts[task_id] += 1
            return 0, "hang"
        if task.always_fails:
            return _IMMEDIATE_FAILURE_SECONDS, "permanent_failure"
        will_fail = environment.transient_failure_counts[task_id] < task.transient_failure_count
        return task.duration_seconds * self._cluster.slowdown_factor, "transient_failure" if will_fail else "success"

    def _end_attempt(self, attempt_id: int, result: _Result) -> None:
        if attempt_id not in self.running_attempts:
            return
        environment, has_failed = self._environment, result != "success"
        task_id, started_at = self.running_attempts.pop(attempt_id)
        environment.running_task_ids.remove(task_id)
        environment.last_ended_at = environment.now
        environment.wasted_attempt_count += result in ("site_fault", "hang")
        environment.transient_failure_counts[task_id] += result == "transient_failure"
        environment.success_counts[task_id] += not has_failed
        self._report_event(
            events.AttemptEnded(attempt_id, environment.now, int(has_failed), "idle" if result == "hang" else "")
        )
        is_counted = environment.now - started_at <= _QUICK_FAILURE_SECONDS or self._max_failure_count == 1
        self._failure_count = self._failure_count + is_counted if has_failed else 0
        if self._failure_count >= self._max_failure_count:
            self._pause()
        self._restart_idle_timer()
        self.process_assignments()

    def _kill_attempts(self, attempt_ids: list[int]) -> None:
        for attempt_id in attempt_ids:
            self._discard_attempt(attempt_id)
            self._report_event(events.AttemptEnded(attempt_id, self._environment.now, 143, "kill"))
        self._restart_idle_timer()

    def _discard_attempt(self, attempt_id: int) -> None:
        task_id, _ = self.running_attempts.pop(attempt_id)
        self._environment.running_task_ids.remove(task_id)
        self._environment.wasted_attempt_count += 1

    def _restart_idle_timer(self) -> None:
        self._idle_since = self._environment.now
        if not self.running_attempts and (self._is_paused or not self.assignments):
            self._environment.schedule_callback(self._idle_timeout, self.process_assignments)

    def _pause(self) -> None:
        if not self._is_paused:
            self._is_paused = True
            self._report("paused")

    def _exit(self) -> None:
        self._node = None
        self._report("exited")

    def _report(self, message_type: events.WorkerReportType) -> None:
        self._report_event(events.WorkerReported(self._job_id, self._environment.now, message_type))


def format_node_name(node: int) -> str:
    return f"n{node}"
