"""Actions validate their arguments and keep the core's reference counts exact."""

from collections import Counter
from math import inf, nan

import pytest

from sitepilot_engine.core import thresholds
from sitepilot_engine.core.state.run import Changes
from sitepilot_engine.core.state_machine import take_commands
from sitepilot_engine.errors import UsageError
from sitepilot_engine.model.actions import Freeze, Kill, OperatorSettings, Retry, SetRetries, SetSlots, Thaw
from sitepilot_engine.model.reasons import render_message
from sitepilot_engine.simulator.scenario import ClusterSpec, SimulatedTask
from tests.support.simulation import build_simulation

INVALID_ACTIONS = [
    *(Freeze("a/n7", seconds) for seconds in (0, -1, nan, inf, 1e300)),
    Freeze("b"),
    Thaw("a/n7"),
    SetRetries(-1),
    SetRetries(2**63),
    SetSlots("a", -1),
    SetSlots("a", 2**63),
    SetSlots("b", 1),
    Kill(()),
    Kill(("t.1",), requeue=True),
    Retry(),
    Retry(("t.1",), groups=("t", "unknown")),
]


@pytest.mark.parametrize("action", INVALID_ACTIONS, ids=repr)
def test_invalid_action_is_refused_and_changes_nothing(action):
    simulation = build_simulation(
        [SimulatedTask(duration_seconds=1)] * 2, {"a": ClusterSpec(slot_count=1, queue_wait_seconds=1)}
    )
    state = simulation.state
    state.changes = Changes()
    with pytest.raises(UsageError):
        simulation.apply_action(action)
    assert (state.settings, state.changes, state.sites["a"].nodes) == (OperatorSettings(), Changes(), {})
    assert not take_commands(state)


def test_repeated_target_is_counted_once():
    simulation = build_simulation([SimulatedTask(duration_seconds=1)] * 2, {"a": ClusterSpec(slot_count=1)})
    assert render_message(simulation.apply_action(Kill(("t.1", "t.1")))) == "cancelled t.1"
    assert render_message(simulation.apply_action(Retry(("t.1", "t.1")))) == "reset 1 task for retry"


@pytest.mark.parametrize(("max_length", "should_thaw"), [(thresholds.MAX_RETAINED_FAILURES, True), (2, False)])
def test_reference_count_matches_the_lists_that_hold_a_failure(monkeypatch, max_length, should_thaw):
    monkeypatch.setattr(thresholds, "MAX_RETAINED_FAILURES", max_length)
    simulation = build_simulation(
        [SimulatedTask(duration_seconds=5, always_fails=True)] * 10,
        {"a": ClusterSpec(slot_count=2, queue_wait_seconds=1)},
    )
    site, failures = simulation.state.sites["a"], set()
    while not simulation.is_finished:
        simulation.run_iteration()
        failures.update(site.domain.consecutive_failures)
        if should_thaw:
            simulation.apply_action(Thaw("a"))
        domains = (site.domain, *site.group_domains, *site.nodes.values())
        counts = Counter(failure for domain in domains for failure in domain.consecutive_failures)
        assert all(failure.pending_domain_count == counts[failure] for failure in failures)
    assert len(failures) > 2
