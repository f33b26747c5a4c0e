import pytest

from sitepilot_engine.errors import UsageError
from sitepilot_engine.model.status import NodeStatus
from tests.support.store_builder import StoreBuilder, make_sweep_group


@pytest.fixture
def store(tmp_path):
    return StoreBuilder(tmp_path, make_sweep_group("fit", 3) + make_sweep_group("plot", 3, 'after = ["fit"]'))


def get_explanation_text(store, name):
    explanation = store.run_handle.explain_state(name)
    return "\n".join([explanation.reason, *explanation.evidence, explanation.advice])


def test_explain_failed_task_reports_blame_evidence_and_directory(store):
    store.set_task_states("fit", ["failed"])
    store.add_failure("fit", 1, id=4711, evidence="its siblings succeed there", stderr="one\nno such column\n")
    with store.edit_status() as status:
        status.sites["east"].root_directory, status.sites["east"].host = "/scratch/run", "login"
    text = get_explanation_text(store, "fit.1")
    for part in ("task's fault: its siblings succeed", "no such column", "login:/scratch/run/attempts/4/4711", "retry"):
        assert part in text


def test_explain_skipped_task_names_its_predecessor(store):
    store.set_task_states("fit", ["failed", "failed", "done"])
    store.set_task_states("plot", ["skipped", "skipped"])
    assert "It waits for fit.2 (failed)." in store.run_handle.explain_state("plot.2").evidence


def test_explain_queued_task_reports_scheduler_reason(store):
    store.set_task_states("fit", ["queued"])
    store.add_job(1, state="held", reason="over the account's limit")
    store.add_attempt("fit", 1, started_at=None)
    assert "101.head is held: over the account's limit" in store.run_handle.explain_state("fit.1").reason
    assert "over the account's limit" in get_explanation_text(store, "east")


def test_explain_running_task_reports_overdue_threshold(store):
    store.set_task_states("fit", ["running"])
    store.add_attempt("fit", 1, started_at=-500)
    assert "overdue" not in get_explanation_text(store, "fit.1")
    with store.edit_status() as status:
        status.groups["fit"].overdue_threshold = 60
    assert "overdue" in get_explanation_text(store, "fit.1")


def test_explain_site_and_node_report_their_events(store):
    store.insert_rows(
        "events", {"at": store.started_at, "kind": "decision", "site": "east", "task": "", "text": "Suspended n1"}
    )
    with store.edit_status() as status:
        status.sites["east"].nodes["n1"] = NodeStatus(state="frozen", reason="5 failed", running=0, done=0, failed=5)
    assert "Node n1 is frozen: 5 failed" in get_explanation_text(store, "east")
    assert "Suspended n1" in get_explanation_text(store, "east/n1")
    assert "sitepilot thaw east/n1" in get_explanation_text(store, "east/n1")
    assert "Suspended n1" not in get_explanation_text(store, "west")


def test_explain_run_lists_stuck_jobs(store):
    store.add_job(1, state="stuck", reason="qdel was ignored")
    assert "Job 101.head on east is stuck: qdel was ignored" in get_explanation_text(store, None)


@pytest.mark.parametrize(
    ("name", "hint"), [("eats", "east"), ("eats/n1", "east"), ("plto.1", "plot"), ("fit.9", "fit.3")]
)
def test_explain_unknown_name_suggests_nearest_name(store, name, hint):
    with pytest.raises(UsageError, match=hint):
        store.run_handle.explain_state(name)
