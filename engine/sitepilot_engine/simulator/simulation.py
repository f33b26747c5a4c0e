"""Runs a scenario through the core, with an event loop like the engine's."""

import time
from collections import deque
from collections.abc import Iterable
from math import inf

from msgspec import Struct

from sitepilot_engine.core import events, thresholds
from sitepilot_engine.core.invariants import check_invariants
from sitepilot_engine.core.run.recovery import create_state, reconcile_task_states
from sitepilot_engine.core.run.shutdown import is_shutdown_complete
from sitepilot_engine.core.state.records import Attempt
from sitepilot_engine.core.state.run import Changes, LogEntry
from sitepilot_engine.core.state_machine import handle_action, handle_event, take_commands
from sitepilot_engine.model.actions import Action, OperatorSettings
from sitepilot_engine.model.reasons import Reason
from sitepilot_engine.simulator.engine_restart import restart_engine
from sitepilot_engine.simulator.environment import SimulationEnvironment, needs_iteration
from sitepilot_engine.simulator.scenario import Scenario
from sitepilot_engine.simulator.site_model import SimulatedSite


class SimulationResult(Struct, frozen=True, kw_only=True):
    """Computed from the environment's record, never from the core's state."""

    makespan: float
    lost_task_count: int  # tasks that a healthy site would have finished within their retries
    duplicate_success_count: int
    attempt_count: int
    wasted_attempt_count: int
    orphaned_job_count: int
    has_stalled: bool  # the engine stopped with unfinished tasks


class Simulation:
    def __init__(self, scenario: Scenario, *, should_check_invariants: bool = True) -> None:
        """Benchmarks switch off `should_check_invariants`, whose cost for each event grows with the live records."""
        self.scenario = scenario
        self.environment = SimulationEnvironment(scenario)
        self.sites = {name: SimulatedSite(self.environment, name, spec) for name, spec in scenario.clusters.items()}
        self.state = create_state(scenario, 0, "sp-", OperatorSettings(), {})
        reconcile_task_states(self.state, scenario)
        self.log_entries: list[LogEntry] = []
        self.event_count = 0
        self.core_seconds = 0.0
        self._should_check_invariants = should_check_invariants
        self.attempts: dict[int, Attempt] = {}  # every attempt that the engine has stored, by id
        self._engine_crashes = deque(scenario.engine_crashes)
        # Polls follow the task duration, as in the engine.
        self._poll_interval = min(2, max(0.02, scenario.median_task_duration / 100))
        self._last_event_at = 0.0

    @property
    def is_finished(self) -> bool:
        return is_shutdown_complete(self.state)

    def apply_action(self, action: Action) -> Reason:
        return handle_action(self.state, action, self.scenario.find_task, self.environment.now)

    def run_iteration(self) -> None:
        environment = self.environment
        site_events, environment.pending_events = environment.pending_events, []
        poll_events = [
            events.PollCompleted(name, environment.now) for name, site in self.sites.items() if site.is_connected
        ]
        self._handle_events((*site_events, *poll_events, events.Tick()))
        self.event_count += len(site_events)
        if any(map(needs_iteration, site_events)):
            self._last_event_at = environment.now
        if self._engine_crashes and environment.now >= self._engine_crashes[0][0]:
            self._crash_engine(self._engine_crashes.popleft()[1])
            return
        for command in take_commands(self.state):
            self.sites[command.site].execute_command(command)
        environment.advance_clock(environment.now + self._get_idle_interval(), self._poll_interval)

    def run(self) -> SimulationResult:
        while not self.is_finished:
            self.run_iteration()
        return self.get_result()

    def get_result(self) -> SimulationResult:
        scenario, environment = self.scenario, self.environment
        return SimulationResult(
            makespan=environment.last_ended_at,
            lost_task_count=sum(
                scenario.can_succeed(group, index)
                and not environment.success_counts[scenario.format_task_id(group, index + 1)]
                for group, tasks in scenario.groups.items()
                for index in range(len(tasks))
            ),
            duplicate_success_count=sum(count > 1 for count in environment.success_counts.values()),
            attempt_count=environment.start_counts.total(),
            wasted_attempt_count=environment.wasted_attempt_count,
            orphaned_job_count=sum(len(site.jobs) for site in self.sites.values()),
            has_stalled=self.state.shutdown_reason == "stalled",
        )

    def _handle_events(self, batch: Iterable[events.Event]) -> None:
        state, cpu_time_before = self.state, time.process_time()
        for event in batch:
            handle_event(state, event, self.environment.now)
            if self._should_check_invariants and not isinstance(event, events.PollCompleted):  # which sets one time
                check_invariants(state)
        self.core_seconds += time.process_time() - cpu_time_before
        self.log_entries += state.changes.log_entries
        self.attempts |= state.changes.attempts
        state.changes = Changes()

    def _get_idle_interval(self) -> float:
        """Return the seconds until the next iteration if no event occurs. A timer is late by at most that."""
        state, task_seconds = self.state, self.scenario.median_task_duration
        idle_seconds = self.environment.now - self._last_event_at
        interval = max(task_seconds, idle_seconds) / 8
        has_short_timers = (
            state.shutdown_reason
            or any(job.attempts for site in state.sites.values() for job in site.watched_jobs.values())
            or any(domain.probe or domain.is_throttled for domain in state.suspect_domains)
        )
        # A ping's reply is valid for HEARTBEAT_SECONDS only, so the timers must run before it expires.
        if any(job.heartbeat and job.heartbeat.replied_at > state.timers_checked_at for job in state.jobs.values()):
            interval = 0
        elif has_short_timers:
            interval = min(interval, max(task_seconds / 200, idle_seconds))
        return max(thresholds.TIMER_INTERVAL_SECONDS, interval)

    def _crash_engine(self, resumed_at: float) -> None:
        """Lose the commands of the latest commit, and resume at `resumed_at` with the journals' unread records."""
        environment = self.environment
        for site in self.sites.values():
            site.handle_engine_crash()
        environment.advance_clock(max(environment.now, resumed_at), inf)
        attempts = [self.attempts[attempt_id] for attempt_id in sorted(self.attempts)]
        self.state = restart_engine(self.scenario, self.state, attempts, environment.now)
        journal_events, environment.pending_events = environment.pending_events, []
        for site in self.sites.values():
            site.connect()
        environment.pending_events += journal_events
