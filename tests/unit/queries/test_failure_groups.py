from sitepilot_engine.model.views import TaskQuery
from tests.support.store_builder import StoreBuilder, make_sweep_group


def test_group_failures_ignores_differing_numbers(tmp_path):
    store = StoreBuilder(tmp_path, make_sweep_group("fit", 5))
    store.set_task_states("fit", ["failed"] * 4 + ["done"])
    for number in (1, 2, 3):
        store.add_failure("fit", number, stderr=f"starting\nline 40: no row {number * 17}\n")
    store.add_failure("fit", 4, exit_code=2, reason="exit 2", stderr="line 40: no row 1\n")
    store.add_attempt("fit", 5, ended_at=2, outcome="killed", blame="operator", reason="killed")
    causes = store.run_handle.list_failures()
    assert [(item.cause, item.attempt_count, item.example_task_id) for item in causes] == [
        ("exit 1: line 40: no row #", 3, "fit.3"),
        ("exit 2: line 40: no row 1", 1, "fit.4"),
    ]
    assert store.run_handle.list_tasks(TaskQuery(cause=causes[0].cause), 0, 10).total_count == 3


def test_group_failures_ignores_differing_parameters(tmp_path):
    store = StoreBuilder(tmp_path, '[[tasks]]\nname = "fit"\ncommand = "true"\nsweep = { who = ["alice", "a", "s01"] }')
    for number, who in enumerate(["alice", "a", "s01"], 1):
        store.add_failure("fit", number, stderr=f"cannot read data/{who}.csv")
    assert [item.cause for item in store.run_handle.list_failures()] == ["exit 1: cannot read data/{who}.csv"]


def test_group_failures_counts_task_under_its_last_cause(tmp_path):
    store = StoreBuilder(tmp_path, make_sweep_group("fit", 1))
    store.set_task_states("fit", ["failed"])
    store.add_failure("fit", 1, outcome="lost", blame="site", reason="no status file", site="west")
    store.add_failure("fit", 1)
    store.add_failure("fit", 1)
    assert [
        (item.blame, item.sites, item.attempt_count, item.failed_task_count)
        for item in store.run_handle.list_failures()
    ] == [
        ("task", ["east"], 2, 1),
        ("site", ["west"], 1, 0),
    ]


def test_group_failures_masks_number_that_varies_only_in_oldest_attempt(tmp_path):
    store = StoreBuilder(tmp_path, make_sweep_group("fit", 4))
    for number, stderr_tail in enumerate(
        ["line 9: no row #", "line 41: no row 1", "line 40: no row 2", "line 40: no row 3"], 1
    ):
        store.add_failure("fit", number, stderr=stderr_tail, blame="site" if number == 1 else "task")
    assert [(item.cause, item.attempt_count) for item in store.run_handle.list_failures()] == [
        ("exit 1: line #: no row #", 3),
        ("exit 1: line 9: no row #", 1),
    ]


def test_group_failures_prefers_failed_task_as_example(tmp_path):
    store = StoreBuilder(tmp_path, make_sweep_group("fit", 2))
    store.set_task_states("fit", ["failed", "done"])
    store.add_failure("fit", 1)
    store.add_failure("fit", 2)
    assert [(item.failed_task_count, item.example_task_id) for item in store.run_handle.list_failures()] == [
        (1, "fit.1")
    ]
