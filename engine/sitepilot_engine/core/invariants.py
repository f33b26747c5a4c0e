"""Consistency checks of the core's indexes and counters. Tests and the simulator run them after every event."""

from collections import Counter

from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import Attempt, AttemptPhase, TaskGroup
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.task_table import QUEUED, RETRY_PENDING, RUNNING
from sitepilot_engine.model.states import JobPhase

_SLOT_PHASES = (AttemptPhase.ASSIGNED, AttemptPhase.RUNNING)


def check_invariants(state: CoreState) -> None:
    """Raise AssertionError if a derived value disagrees with the records. The cost is linear in the live records."""
    for attempt in state.attempts.values():
        _check_attempt(state, attempt)
    for job in state.jobs.values():
        _check_job(state, job)
    for site in state.sites.values():
        _check_site(state, site)
    for group in state.groups.values():
        _check_group(group)
    assert state.stopping_attempts.keys() <= state.attempts.keys(), "an ended attempt is being stopped"
    task_count = sum(group.table.counts[QUEUED] + group.table.counts[RUNNING] for group in state.groups.values())
    assert task_count == len(state.attempts), (
        f"{task_count} tasks are queued or running, with {len(state.attempts)} attempts"
    )


def _check_attempt(state: CoreState, attempt: Attempt) -> None:
    task, phase, job = attempt.task, attempt.phase, state.jobs.get(attempt.job_id)
    is_assigned = phase is AttemptPhase.ASSIGNED
    assert task.attempt is attempt, f"attempt {attempt.id} is not the one live attempt of {task.name}"
    assert task.group.table.states[task.index] == (QUEUED if is_assigned else RUNNING), f"{task.name} is not {phase}"
    assert not attempt.outcome, f"live attempt {attempt.id} has the outcome {attempt.outcome}"
    assert (attempt.started_at is None) == is_assigned, f"started_at of attempt {attempt.id} contradicts {phase}"
    assert bool(attempt.pending_outcome) == (phase is AttemptPhase.COLLECTING), f"attempt {attempt.id} is in {phase}"
    assert not job or (attempt.id in job.attempts) == (phase in _SLOT_PHASES), (
        f"job {attempt.job_id} has wrong attempts"
    )


def _check_job(state: CoreState, job: Job) -> None:
    is_terminating = job.phase in (JobPhase.TERMINATING, JobPhase.STUCK)
    assert job.phase is not JobPhase.FINISHED, f"finished job {job.id} is still indexed"
    assert bool(job.termination_step) == is_terminating, f"termination_step of job {job.id} contradicts {job.phase}"
    assert job.used_slots == job.count_used_slots(), f"used_slots of job {job.id} is stale"
    assert job.attempts.keys() <= state.attempts.keys(), f"job {job.id} holds an ended attempt"
    assert state.sites[job.site].jobs.get(job.id) is job, f"job {job.id} is missing from {job.site}"
    assert not job.successor or job.successor.predecessor_id == job.id, f"job {job.id} has a wrong successor"


def _check_site(state: CoreState, site: SiteModel) -> None:
    attempts = [attempt for attempt in state.attempts.values() if attempt.site == site.name]
    assigned_ids = {attempt.id for attempt in attempts if attempt.phase is AttemptPhase.ASSIGNED}
    running_ids = {attempt.id for attempt in attempts if attempt.phase is AttemptPhase.RUNNING}
    assert site.assigned_attempts.keys() == assigned_ids, f"assigned_attempts of {site.name} is stale"
    assert site.domain.running_attempts.keys() == running_ids, f"running_attempts of {site.name} is stale"
    assert site.used_slots == sum(job.used_slots for job in site.jobs.values()), f"used_slots of {site.name} is stale"
    assert site.revoking_count == sum(each.is_revoking for each in attempts), f"revoking_count of {site.name} is stale"
    assert site.watched_jobs.keys() | site.paused_jobs.keys() <= site.jobs.keys(), f"{site.name} indexes a finished job"
    assert "" not in site.nodes, f"{site.name} has a node with no name"
    live_counts = Counter(domain for attempt in attempts for domain in attempt.domains)
    for domain in (site.domain, *site.group_domains, *site.nodes.values()):
        assert domain.live_count == live_counts[domain], f"live_count of {domain.name} is stale"
        assert domain.state == "candidate" or domain.incident, f"{domain.name} is {domain.state} with no incident"


def _check_group(group: TaskGroup) -> None:
    table = group.table
    flags = (table.table_index.ready[table.position], table.table_index.unfinished[table.position])
    assert flags == (table.ready_count > 0, table.unfinished_count > 0), f"the flags of {group.name} are stale"
    queued_indexes = [index for indexes in table.retry_queues.values() for index in indexes]
    assert sum(table.counts) == len(table.states), f"the task counts of {group.name} are stale"
    assert len(queued_indexes) == table.counts[RETRY_PENDING], f"the retry queues of {group.name} are stale"
    assert group.active_tasks.keys() >= set(queued_indexes) or group.config.site_inputs, (
        f"a retry of {group.name} has lost its failures"
    )
