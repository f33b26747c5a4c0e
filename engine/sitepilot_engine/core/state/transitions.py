"""The state machines of attempts and jobs. Each transition updates the indexes and marks the record for saving."""

from sitepilot_engine.core.state.job import Job
from sitepilot_engine.core.state.records import Attempt, AttemptPhase
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.task_table import QUEUED, RUNNING
from sitepilot_engine.errors import IllegalTransitionError
from sitepilot_engine.model.states import JobPhase

ATTEMPT_TRANSITIONS: dict[AttemptPhase, set[AttemptPhase]] = {
    AttemptPhase.CREATED: {AttemptPhase.ASSIGNED},
    AttemptPhase.ASSIGNED: {AttemptPhase.RUNNING, AttemptPhase.ENDED, AttemptPhase.REVOKED},
    AttemptPhase.RUNNING: {AttemptPhase.COLLECTING, AttemptPhase.ENDED},
    AttemptPhase.COLLECTING: {AttemptPhase.ENDED},
    AttemptPhase.ENDED: set(),
    AttemptPhase.REVOKED: set(),
}

# A scheduler may hold, release and requeue a job, and a worker may report before the submission's reply arrives.
_ACTIVE_PHASES = {JobPhase.QUEUED, JobPhase.HELD, JobPhase.RUNNING}
JOB_TRANSITIONS: dict[JobPhase, set[JobPhase]] = {
    **{phase: {*_ACTIVE_PHASES, JobPhase.TERMINATING, JobPhase.FINISHED} for phase in _ACTIVE_PHASES},
    JobPhase.SUBMITTING: {*_ACTIVE_PHASES, JobPhase.TERMINATING, JobPhase.FINISHED},
    JobPhase.TERMINATING: {JobPhase.TERMINATING, JobPhase.STUCK, JobPhase.FINISHED},
    JobPhase.STUCK: {JobPhase.TERMINATING, JobPhase.FINISHED},
    JobPhase.FINISHED: set(),
}


def transition_attempt(state: CoreState, attempt: Attempt, phase: AttemptPhase) -> None:
    """Move `attempt` to `phase`. The caller first sets the fields of that phase, such as `started_at`."""
    previous_phase = attempt.phase
    if phase not in ATTEMPT_TRANSITIONS[previous_phase]:
        raise IllegalTransitionError(f"attempt {attempt.id} cannot go from {previous_phase.name} to {phase.name}")
    attempt.phase = phase
    state.save_attempt(attempt)
    if phase is AttemptPhase.ASSIGNED:
        _index_assigned_attempt(state, attempt)
    elif phase is AttemptPhase.RUNNING:
        _index_running_attempt(state, attempt)
    else:
        if previous_phase is not AttemptPhase.COLLECTING:
            _release_slot(state, attempt)
        if phase is not AttemptPhase.COLLECTING:
            _remove_live_attempt(state, attempt)


def set_attempt_node(state: CoreState, attempt: Attempt, node: str) -> None:
    """Add the domain of `node` to the live `attempt`, unless `node` is empty or the attempt has one."""
    if node and attempt.domains[-1].kind != "node":
        attempt.node = node
        domain = state.sites[attempt.site].get_node(node)
        domain.live_count += 1
        attempt.domains += (domain,)


def set_revoking(state: CoreState, attempt: Attempt, *, is_revoking: bool) -> None:
    state.sites[attempt.site].revoking_count += is_revoking - attempt.is_revoking
    attempt.is_revoking = is_revoking


def add_job(state: CoreState, job: Job) -> None:
    state.jobs[job.id] = state.sites[job.site].jobs[job.id] = job
    _count_whole_node_slots(state, job, job.slot_count)
    state.save_job(job)


def transition_job(state: CoreState, job: Job, phase: JobPhase) -> None:
    """Move `job` to `phase`."""
    if phase not in JOB_TRANSITIONS[job.phase]:
        raise IllegalTransitionError(f"job {job.id} cannot go from {job.phase.name} to {phase.name}")
    job.phase = phase
    if phase is not JobPhase.FINISHED:
        update_job(state, job)
        return
    site = state.sites[job.site]
    job.ended_at, job.is_draining = state.now, True
    state.recently_finished_jobs[job.report_key] = state.now
    _count_whole_node_slots(state, job, -job.slot_count)
    jobs_with_free_slots = site.jobs_with_free_slots.get(job.template, {})
    for index in (state.jobs, site.jobs, site.watched_jobs, site.paused_jobs, jobs_with_free_slots):
        index.pop(job.id, None)
    state.save_job(job)


def update_job(state: CoreState, job: Job) -> None:
    """Recount the slots of `job` and mark it for saving, after a change other than its phase."""
    _count_job_slots(state, job)
    state.save_job(job)


def watch_job(state: CoreState, job: Job) -> None:
    """Have exit detection check `job` at every timer interval."""
    state.sites[job.site].watched_jobs[job.id] = job


def _count_whole_node_slots(state: CoreState, job: Job, change: int) -> None:
    if job.template.fills_node:
        site = state.sites[job.site]
        site.whole_node_slot_count += change
        site.update_slot_limit()


def _count_job_slots(state: CoreState, job: Job) -> None:
    site, used_slots = state.sites[job.site], job.count_used_slots()
    site.used_slots += used_slots - job.used_slots
    job.used_slots = used_slots
    if not job.is_draining:
        site.jobs_with_free_slots.setdefault(job.template, {})[job.id] = job


def _index_assigned_attempt(state: CoreState, attempt: Attempt) -> None:
    site, task = state.sites[attempt.site], attempt.task
    task.attempt = state.attempts[attempt.id] = site.assigned_attempts[attempt.id] = attempt
    task.group.active_tasks[task.index] = task
    task.group.table.set_state(task.index, QUEUED)
    task.group.target_sites.pop(task.index, None)
    group_domain = attempt.group_domain
    is_consecutive = task.index == group_domain.last_assigned_index + 1
    group_domain.consecutive_index_count = 1 + group_domain.consecutive_index_count * is_consecutive
    group_domain.last_assigned_index = task.index
    attempt.domains = (site.domain, group_domain)
    for domain in attempt.domains:
        domain.live_count += 1
    if job := state.jobs.get(attempt.job_id):
        job.attempts[attempt.id] = attempt
        job.idle_since = None
        _count_job_slots(state, job)


def _index_running_attempt(state: CoreState, attempt: Attempt) -> None:
    task = attempt.task
    del state.sites[attempt.site].assigned_attempts[attempt.id]
    if job := state.jobs.get(attempt.job_id):
        set_attempt_node(state, attempt, job.node)
        job.last_attempt_started_at = max(job.last_attempt_started_at, attempt.start_time)
    is_first = attempt.is_first
    for domain in attempt.domains:
        domain.running_attempts[attempt.id] = attempt
        if is_first:
            domain.running_first_ids.add(attempt.id)
    task.group.table.set_state(task.index, RUNNING)
    task.group.target_sites.pop(task.index, None)


def _release_slot(state: CoreState, attempt: Attempt) -> None:
    state.sites[attempt.site].assigned_attempts.pop(attempt.id, None)
    state.stopping_attempts.pop(attempt.id, None)
    if attempt.is_revoking:
        set_revoking(state, attempt, is_revoking=False)
    for domain in attempt.domains:
        domain.running_attempts.pop(attempt.id, None)
        domain.running_first_ids.discard(attempt.id)
    if (job := state.jobs.get(attempt.job_id)) and job.attempts.pop(attempt.id, None):
        _count_job_slots(state, job)


def _remove_live_attempt(state: CoreState, attempt: Attempt) -> None:
    del state.attempts[attempt.id]
    attempt.task.attempt = None
    for domain in attempt.domains:
        domain.live_count -= 1
    if attempt.phase is AttemptPhase.REVOKED:
        del state.changes.attempts[attempt.id]
        state.changes.revoked_attempt_ids.append(attempt.id)
