"""The one function that changes the blame of a failure.

A failure starts with the default blame of its outcome. The rules then run in the order of `health/monitor.py`, and
a later attribution replaces an earlier one, since it rests on more evidence.
"""

from typing import NamedTuple

from sitepilot_engine.core.state.records import Attempt, FailureDomain
from sitepilot_engine.core.state.run import CoreState
from sitepilot_engine.core.tasks.retry_policy import update_task_state
from sitepilot_engine.model.reasons import Reason, make_reason
from sitepilot_engine.model.states import AttributionRule, Blame


class Attribution(NamedTuple):
    rule_id: AttributionRule
    failure: Attempt
    blame: Blame
    evidence: Reason


def apply_attribution(state: CoreState, attribution: Attribution) -> None:
    """Set the failure's blame, and update its task: a refunded retry can revive a failed task, and the reverse."""
    failure = attribution.failure
    if failure.blame != attribution.blame:
        failure.blame, failure.rule_id = attribution.blame, attribution.rule_id
        failure.evidence = (attribution.evidence,)
        state.save_attempt(failure)
        update_task_state(state, failure.task)


def attribute_to_domain(rule_id: AttributionRule, failure: Attempt, domain: FailureDomain) -> Attribution:
    """Return an attribution of `failure` to `domain`, with the domain's current reason as evidence."""
    evidence = make_reason("labelled", label=domain.name, reason=domain.reason)
    return Attribution(rule_id, failure, get_domain_blame(domain), evidence)


def get_domain_blame(domain: FailureDomain) -> Blame:
    return "node" if domain.kind == "node" else "site"
