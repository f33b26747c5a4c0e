"""Rebuilds the core's state from only what the engine stores, as a `resume` does."""

import msgspec

from sitepilot_engine.core.health.snapshots import HealthSnapshot, capture_health, restore_health
from sitepilot_engine.core.run import recovery
from sitepilot_engine.core.state.records import Attempt, AttemptPhase, Task
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.state.task_table import UNFINISHED
from sitepilot_engine.model.states import STATE_BLOCK_SIZE
from sitepilot_engine.simulator.scenario import Scenario
from sitepilot_engine.store.record_codec import decode_attempt, decode_job, encode_attempt, encode_job


def restart_engine(scenario: Scenario, previous: CoreState, attempts: list[Attempt], now: float) -> CoreState:
    """Return the state of a new engine. `attempts` are all that have been stored, oldest first."""
    task_states = {
        name: bytearray().join(map(group.table.encode_block, range(1 + len(group.table.states) // STATE_BLOCK_SIZE)))
        for name, group in previous.groups.items()
    }
    state = recovery.create_state(scenario, now, previous.job_prefix, previous.settings, task_states)
    state.next_attempt_id, state.next_job_id = previous.next_attempt_id, previous.next_job_id
    health = msgspec.json.decode(msgspec.json.encode(capture_health(previous)), type=HealthSnapshot)
    tasks: dict[tuple[str, int], Task] = {}
    successes, unresolved = [], []
    for attempt in attempts:
        group, index = state.groups[attempt.task.group.name], attempt.task.index
        restored = decode_attempt(encode_attempt(attempt), tasks.setdefault((group.name, index), Task(group, index)))
        is_open = group.table.states[index] in UNFINISHED or (group.name, index) in health.refundable_tasks
        is_unresolved = is_open and (attempt.is_counted or not attempt.outcome)
        if attempt.outcome == "done":
            successes.append(restored)
        elif is_unresolved and attempt.phase is not AttemptPhase.REVOKED:
            unresolved.append(restored)
    recovery.restore_durations(successes)
    recovery.adopt_records(state, [decode_job(encode_job(job)) for job in previous.jobs.values()], unresolved)
    restore_health(state, health)
    recovery.reconcile_task_states(state, scenario)
    return state
