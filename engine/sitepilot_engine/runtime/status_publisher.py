"""Builds what readers see of a run: its status, and samples of each site over time."""

from collections import deque
from functools import cache

from sitepilot_engine.core.state.records import TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.task_table import DONE, FAILED
from sitepilot_engine.core.status.estimates import estimate_queued_work, estimate_remaining_time
from sitepilot_engine.core.status.exit_codes import get_exit_code
from sitepilot_engine.core.status.run_diagnosis import RunDiagnosis, diagnose_run
from sitepilot_engine.core.status.site_diagnosis import describe_node
from sitepilot_engine.model.reasons import render_message
from sitepilot_engine.model.states import TASK_STATES, JobPhase, RunState
from sitepilot_engine.model.status import GroupStatus, NodeStatus, SiteStatus, Status
from sitepilot_engine.store.writer import SampleRow

_MIN_SAMPLE_INTERVAL_SECONDS = 0.5
_SAMPLES_PER_RUN_AGE = 300  # the interval grows with the run's age
_MIN_THROUGHPUT_WINDOW_SECONDS = 20


class StatusPublisher:
    def __init__(self, state: CoreState, started_at: float) -> None:
        self._state, self._started_at = state, started_at
        self._ended_counts: deque[tuple[float, int]] = deque()  # the number of ended tasks, over time
        self._sampled_at = 0.0
        self._site_states: dict[str, str] = {}

    def build_status(self, *, is_final: bool) -> Status:
        """Return the current status. Only an engine's final status may say that the run has ended."""
        state, throughput = self._state, self._measure_throughput()
        diagnosis = diagnose_run(state, is_engine_exiting=is_final)
        render_once = cache(render_message)
        groups = {
            name: _build_group_status(state.groups[name], render_once(reason))
            for name, reason in diagnosis.groups.items()
        }
        is_interrupted = is_final and not state.shutdown_reason
        return Status(
            state=_get_run_state(state, is_final=is_final),
            policy=state.policy,
            tasks={name: sum(group.tasks[name] for group in groups.values()) for name in TASK_STATES},
            sites={name: _build_site_status(state, site, diagnosis) for name, site in state.sites.items()},
            groups=groups,
            reason=render_message(diagnosis.run.reason),
            advice=render_message(diagnosis.run.advice),
            diagnosis=diagnosis.run,
            started=self._started_at,
            updated=state.now,
            rate=throughput,
            exit_code=get_exit_code(state) if is_final else None,
            remaining=None if is_interrupted else estimate_remaining_time(state, throughput),
            stuck_job_count=sum(
                job.phase is JobPhase.STUCK for site in state.sites.values() for job in site.watched_jobs.values()
            ),
        )

    def collect_samples(self, status: Status, *, is_final: bool) -> list[SampleRow]:
        """Return a sample of every site if one is due, and otherwise of each site whose state has changed."""
        now, previous_states = self._state.now, self._site_states
        self._site_states = {name: site.state for name, site in status.sites.items()}
        interval = max(_MIN_SAMPLE_INTERVAL_SECONDS, (now - self._started_at) / _SAMPLES_PER_RUN_AGE)
        if is_due := is_final or now - self._sampled_at >= interval:
            self._sampled_at = now
        return [
            (name, now, site.state, site.score, site.queued, site.running, site.done, site.failed)
            for name, site in status.sites.items()
            if is_due or previous_states.get(name) != site.state
        ]

    def _measure_throughput(self) -> float:
        """Return the tasks ended per second, over a window of at least three task durations."""
        state, counts = self._state, self._ended_counts
        ended_count = sum(group.table.counts[DONE] + group.table.counts[FAILED] for group in state.groups.values())
        counts.append((state.now, ended_count))
        task_duration = max(map(state.estimate_task_duration, state.comparison_groups), default=0)
        window_seconds = max(_MIN_THROUGHPUT_WINDOW_SECONDS, 3 * task_duration)
        while counts[0][0] < state.now - window_seconds:
            counts.popleft()
        first_time, first_count = counts[0]
        if len(counts) > 2 and state.now - counts[-3][0] < window_seconds / 100:  # bounds the number of entries
            del counts[-2]
        return max(0, ended_count - first_count) / (state.now - first_time) if state.now > first_time else 0


def _get_run_state(state: CoreState, *, is_final: bool) -> RunState:
    if is_final:
        return "finished" if state.shutdown_reason == "finished" else "stopped"
    return "paused" if state.settings.paused else "running"


def _build_group_status(group: TaskGroup, reason: str) -> GroupStatus:
    comparison_group = group.comparison_group
    durations = comparison_group.durations
    return GroupStatus(
        tasks=group.table.count_by_state(),
        reason=reason,
        median_duration=durations.median,
        overdue_threshold=durations.overdue_threshold if comparison_group.has_similar_durations else None,
    )


def _build_site_status(state: CoreState, site: SiteModel, run_diagnosis: RunDiagnosis) -> SiteStatus:
    connection, diagnosis = site.connection, run_diagnosis.sites[site.name]
    return SiteStatus(
        state=run_diagnosis.site_states[site.name],
        score=round(site.score, 3),
        reason=render_message(diagnosis.reason),
        advice=render_message(diagnosis.advice),
        diagnosis=diagnosis,
        queued=len(site.assigned_attempts),
        running=len(site.domain.running_attempts),
        done=site.domain.done_count,
        failed=site.domain.failed_count,
        slots=site.slot_limit,
        scheduler=site.config.scheduler,
        host=site.config.host,
        connected=connection.is_up,
        stale_since=connection.last_polled_at if connection.is_unreachable else None,
        needs_login=connection.state == "needs login",
        queued_work_seconds=estimate_queued_work(state, site),
        root_directory=connection.root_directory,
        nodes={name: _build_node_status(state, site, name) for name in site.nodes},
    )


def _build_node_status(state: CoreState, site: SiteModel, name: str) -> NodeStatus:
    node = site.nodes[name]
    domain = site.domain if site.is_only_node(name) else node
    return NodeStatus(
        state=domain.effective_state,
        reason=render_message(describe_node(state, domain)),
        running=len(node.running_attempts),
        done=node.done_count,
        failed=node.failed_count,
    )
