import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sitepilot_engine.api.public_json import build_status_json
from sitepilot_engine.errors import UsageError
from sitepilot_engine.model.reasons import Diagnosis, make_reason
from sitepilot_engine.model.states import TASK_STATES
from sitepilot_engine.model.views import TaskQuery
from tests.support.store_builder import StoreBuilder, make_sweep_group


@pytest.fixture
def store(tmp_path):
    return StoreBuilder(tmp_path, make_sweep_group("fit", 12))


def list_task_ids(store, offset=0, limit=100, **query):
    return [task.id for task in store.run_handle.list_tasks(TaskQuery(**query), offset, limit).rows]


def test_get_status_before_first_engine_is_stopped_with_all_tasks_waiting(store):
    status = store.run_handle.get_status()
    assert status.state == "stopped"
    assert "resume" in status.advice
    assert status.tasks == dict.fromkeys(TASK_STATES, 0) | {"waiting": 12}
    assert list(status.sites) == ["east", "west"]
    assert store.run_handle.get_throughput(10) == []


def test_get_status_after_engine_crash_reports_remaining_tasks(store):
    with store.edit_status("running") as status:
        status.tasks |= {"waiting": 9, "running": 3}
    status = store.run_handle.get_status()
    assert status.state == "stopped"
    assert "3 tasks" in status.reason
    assert "cancel" in status.advice


@pytest.fixture(scope="module")
def large_store(tmp_path_factory):
    store = StoreBuilder(tmp_path_factory.mktemp("large"), make_sweep_group("a", 9000) + make_sweep_group("b", 5000))
    states = {"a": [(*TASK_STATES, "")[n * n % 11 % 8] for n in range(9000)], "b": ["done"] * 100}
    for group, group_states in states.items():
        store.set_task_states(group, group_states)
    states["b"] += ["waiting"] * 4900
    return store, [
        (f"{group}.{n}", state)
        for group, group_states in states.items()
        for n, state in enumerate(group_states, 1)
        if state
    ]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sets(st.sampled_from(TASK_STATES)), st.integers(0, 14000), st.booleans(), st.sampled_from(["", "a.4", "!7"]))
def test_list_tasks_page_equals_slice_of_full_list(large_store, states, offset, is_reversed, text):
    store, all_tasks = large_store
    expected = [
        task
        for task in all_tasks
        if (not states or task[1] in states) and (text.lstrip("!") in task[0]) != text.startswith("!")
    ][:: -1 if is_reversed else 1]
    offset %= len(expected) + 1
    page = store.run_handle.list_tasks(TaskQuery(states=tuple(states), is_reversed=is_reversed, text=text), offset, 30)
    assert page.total_count == len(expected)
    assert [(task.id, task.state) for task in page.rows] == expected[offset : offset + 30]


@pytest.fixture
def mixed_store(store):
    store.set_task_states("fit", ["done", "running", "failed", "running"])
    store.add_job(2, scheduler_id="777.head", site="west")
    store.add_failure("fit", 2, site="east", node="bad_node", reason="100% full")
    store.add_success("fit", 1, site="west")
    store.add_attempt("fit", 4, started_at=3, site="east")
    store.add_failure("fit", 3, site="east", ended_at=4, stderr="Traceback\nrank=0: 100% is singular\n")
    store.add_attempt("fit", 2, started_at=5, site="west", job_id=2)
    return store


def test_list_tasks_sorts_by_latest_attempt(mixed_store):
    assert list_task_ids(mixed_store, limit=5, sort_order="age") == ["fit.2", "fit.3", "fit.4", "fit.1", "fit.5"]
    assert list_task_ids(mixed_store, sort_order="age", states=("running",), is_reversed=True) == ["fit.4", "fit.2"]
    assert list_task_ids(mixed_store, offset=1, limit=3, sort_order="site") == ["fit.4", "fit.2", "fit.1"]
    assert list_task_ids(mixed_store, limit=4, sort_order="state") == ["fit.3", "fit.2", "fit.4", "fit.5"]


def test_list_tasks_sorts_by_duration_and_running_first(store):
    store.set_task_states("fit", ["done", "done", "queued", "running", "running"])
    store.add_success("fit", 1, started_at=-90, ended_at=-60)
    store.add_success("fit", 2, started_at=-5000, ended_at=-4999)
    store.add_attempt("fit", 3, assigned_at=-3000, started_at=None)
    store.add_attempt("fit", 4, started_at=-100)
    store.add_attempt("fit", 5, started_at=-2000)
    assert list_task_ids(store, limit=5, sort_order="duration") == ["fit.2", "fit.1", "fit.4", "fit.5", "fit.3"]
    assert list_task_ids(store, states=("queued", "running"), sort_order="running_first") == ["fit.5", "fit.4", "fit.3"]
    with store.edit_status() as status:
        status.groups["fit"].overdue_threshold = 1000
    assert list_task_ids(store, text="overdue") == ["fit.5"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("WEST", [1, 2]),
        ("777", [2]),
        ("%", [3]),
        ("_", []),  # only an earlier attempt ran on bad_node
        ("fit.1", [1, 10, 11, 12]),
        ("'", []),
        ("!fit", []),
        ("failed", [3]),
        ("singular", [3]),
        ("traceback", []),  # not in the last line of stderr
        ('"is singular"', [3]),
        ("!done !waiting", [2, 3, 4]),
        ("n=1", [1]),
        ("n=1|12", [1, 12]),
        ("n=", range(1, 13)),
        ("running site=east", [4]),
        ("site=eas", []),
        ("777|singular", [2, 3]),
        ("job=777.head", [2]),
        ("job=777", []),
        ("task=fit.1", [1]),
        ("group=fit state=running !n=2", [4]),
        ("rank=0", [3]),  # no such parameter, so it is text
        ('! | "', range(1, 13)),
    ],
)
def test_list_tasks_filter_matches_what_the_row_shows(mixed_store, text, expected):
    assert list_task_ids(mixed_store, text=text) == [f"fit.{number}" for number in expected]


def test_get_task_returns_parameters_and_ordered_attempts(mixed_store):
    task = mixed_store.run_handle.get_task("fit.2")
    assert task.params == {"n": 2}
    assert [(item.site, item.scheduler_id, item.outcome) for item in task.attempts] == [
        ("east", None, "exit"),
        ("west", "777.head", ""),
    ]
    assert mixed_store.run_handle.find_last_failed_task_id() == "fit.3"
    with pytest.raises(UsageError, match='"fit"'):
        mixed_store.run_handle.get_task("fti.2")
    with pytest.raises(UsageError, match="2 attempts"):
        mixed_store.run_handle.read_log("fit.2", 3, "err", 0, 100)


def test_list_jobs_omits_finished_jobs(mixed_store):
    mixed_store.add_job(3, state="finished")
    assert [(job.scheduler_id, job.attempt_count) for job in mixed_store.run_handle.list_jobs()] == [("777.head", 1)]


def test_get_throughput_sums_sites_and_list_samples_keeps_latest(store):
    for at in range(1, 10):
        store.add_sample("east", at, done=2 * at)
    store.add_sample("west", 5, done=0)
    with store.edit_status(elapsed_seconds=10) as status:
        status.sites["east"].done, status.sites["west"].done = 20, 5
    assert [rate for _, rate in store.run_handle.get_throughput(2)] == pytest.approx([2, 3])
    assert [sample.done for sample in store.run_handle.list_samples("east", 3)] == [6, 12, 18]


def test_render_advice_selects_run_only_outside_public_json(store):
    status, run_option = store.run_handle.get_status(), f" --run {shlex.quote(str(store.run_handle.path))}"
    assert f"`sitepilot resume{run_option}`" in store.run_handle.render_advice(status.diagnosis.advice)
    document = build_status_json(status)
    assert "`sitepilot resume`" in document["advice"]
    assert "diagnosis" not in document.keys() | document["sites"]["east"].keys()


def test_complete_task_id_returns_ids_with_prefix(store):
    assert store.run_handle.complete_task_id("fit.1", 3) == ["fit.1", "fit.10", "fit.11"]
    assert store.run_handle.complete_task_id("f", 2) == ["fit.1", "fit.2"]
    assert store.run_handle.complete_task_id("plot", 2) == []


def test_list_failures_ignores_transient_scheduler_state_and_keeps_start_of_stderr(store):
    for number, raw_state in enumerate(("COMPLETING", "BeginTime"), 1):
        reason = f"the scheduler restarted its job; the scheduler says: {raw_state}"
        store.add_failure("fit", number, outcome="evicted", blame=None, reason=reason)
    store.add_failure("fit", 3, stderr=f"solver: error {'in module ' * 30}of libmpi\n")
    restart, error = (failure.cause for failure in store.run_handle.list_failures())
    assert restart == "the scheduler restarted its job"
    assert error.startswith("exit 1: solver: error in module") and error.endswith("in module of libmpi")


def test_explain_task_in_restart_loop_leads_with_loop_and_names_limit(store):
    store.set_task_states("fit", ["running"])
    for _ in range(17):
        store.add_failure("fit", 1, outcome="evicted")
    store.add_attempt("fit", 1)
    with store.edit_status() as status:
        status.sites["east"].reason = "restart loop"
        status.sites["east"].diagnosis = Diagnosis(make_reason("restart_loop"), make_reason("add_checkpoint"))
    explanation = store.run_handle.explain_state("fit.1")
    assert explanation.reason.startswith("east: restart loop. fit.1 has run for")
    assert "checkpoint" in explanation.advice
    assert "evicted 17 times. The limit is 20" in explanation.evidence[0]
