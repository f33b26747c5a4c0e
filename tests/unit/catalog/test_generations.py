import contextlib
import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sitepilot_engine.api.catalog_changes import describe_catalog_changes
from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.config.user_sites import get_user_sites_path
from sitepilot_engine.errors import UsageError
from tests.support.catalogs import get_task_spec, list_task_parameters, make_range, make_task_group

SITES = "[sites.a]\n[sites.b]\n"


def test_saved_catalog_resumes_without_original_files(project):
    originals = [project.write_file("t.csv", "s\né\nb\n"), project.write_file("q/1.fa"), project.path / "run.toml"]
    catalog = project.load_catalog(
        make_task_group(command="f {s} {q}", table="t.csv", sweep={"q": {"glob": "q/*"}}, inputs=["{q}"])
    )
    assert not (project.path / "catalog").exists()
    expected = (catalog.plan, list_task_parameters(catalog), get_task_spec(catalog))
    catalog.save(project.path / "catalog")
    assert (project.path / "catalog/files/1/1-run.toml").read_text() == originals[-1].read_text()
    for file in originals:
        file.unlink()
    resumed = project.save_and_reopen(Catalog.load([], previous_catalog=Catalog.open(project.path / "catalog")))
    assert (resumed.plan, list_task_parameters(resumed), get_task_spec(resumed)) == expected
    assert (catalog.generation, resumed.generation) == (1, 2)


def test_interrupted_save_leaves_a_complete_generation(project, monkeypatch):
    project.write_file("t.csv", "s\na\n")
    first = project.save_and_reopen(project.load_catalog(make_task_group(table="t.csv")))
    project.write_file("t.csv", "s\na\nb\n")
    real_fsync, outcomes = os.fsync, set()

    def fsync_or_fail(descriptor):
        if next(remaining_calls, None) is None:
            raise InterruptedError
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync_or_fail)
    for allowed_call_count in range(7):
        remaining_calls = iter(range(allowed_call_count))
        with contextlib.suppress(InterruptedError):
            project.load_catalog(make_task_group(table="t.csv"), previous_catalog=first).save(project.path / "catalog")
        latest = Catalog.open(project.path / "catalog")
        outcomes.add((latest.generation, len(list_task_parameters(latest))))
    assert outcomes == {(1, 1), (2, 2)}


@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.sampled_from("abc"), min_size=1, max_size=5), min_size=2, max_size=4))
def test_task_number_is_stable_by_parameters_and_occurrence(project, generations):
    catalog, numbers = None, {}
    for values in generations:
        catalog = project.save_and_reopen(
            project.load_catalog(make_task_group(sweep={"x": values}), previous_catalog=catalog)
        )
        occurrence_counts = Counter()
        current_numbers = set()
        for value in values:
            occurrence_counts[value] += 1
            current_numbers.add(numbers.setdefault((value, occurrence_counts[value]), len(numbers) + 1))
        assert list_task_parameters(catalog) == [{"x": value} for value, _ in numbers]
        assert set(catalog.get_removed_numbers("t")) == set(numbers.values()) - current_numbers


def test_reordered_sweeps_and_retyped_values_keep_task_identity(project):
    first = project.load_catalog(make_task_group(sweep={"i": make_range(1, 2), "j": ["a", "b"]}))
    second = project.load_catalog(make_task_group(sweep={"j": ["b", "a"], "i": ["2", "1"]}), previous_catalog=first)
    assert (list_task_parameters(second), len(second.get_removed_numbers("t"))) == (list_task_parameters(first), 0)


def test_equal_values_with_different_text_are_different_tasks(project):
    first = project.load_catalog(make_task_group(sweep={"x": [1]}))
    assert project.load_catalog(make_task_group(sweep={"x": [True]}), previous_catalog=first).count_tasks("t") == 2


def test_build_task_spec_renders_removed_tasks(project):
    first = project.load_catalog(
        make_task_group(command="f {i}", sweep={"i": [1]}, outputs=["{i}"]) + make_task_group("removed")
    )
    second = project.save_and_reopen(
        project.load_catalog(make_task_group(command="g {j}", sweep={"j": [5]}), previous_catalog=first)
    )
    assert [get_task_spec(second, number=number).command for number in (1, 2)] == ["f 1", "g 5"]
    assert (list(second.get_removed_numbers("t")), list(second.get_removed_numbers("removed"))) == ([1], [1])
    assert (get_task_spec(second, "removed").command, second.plan.groups["removed"].requirements) == ("true", {})
    third = project.load_catalog(make_task_group("removed"), previous_catalog=second)
    assert (third.count_tasks("removed"), list(third.get_removed_numbers("removed"))) == (1, [])


def test_dependency_keys_exclude_removed_tasks(project):
    merge = make_task_group("merge", after=["t"], inputs=["@t"])
    first = project.load_catalog(make_task_group(sweep={"i": [1, 2]}, outputs=["{i}"]) + merge)
    second = project.load_catalog(make_task_group(sweep={"i": [3, 2]}, outputs=["{i}"]) + merge, previous_catalog=first)
    dependent_keys, predecessor_keys = second.get_dependency_keys("merge", "t")
    assert [key == dependent_keys[0] for key in predecessor_keys] == [False, True, True]
    assert second.producer_graph.get_ancestor_numbers("merge", 1, "t") == {2, 3}


def test_changed_command_applies_to_existing_tasks(project):
    catalog = project.load_catalog(make_task_group(command="old") + make_task_group("same"))
    for _ in range(2):
        catalog = project.save_and_reopen(
            project.load_catalog(make_task_group(command="new") + make_task_group("same"), previous_catalog=catalog)
        )
    assert get_task_spec(catalog).command == "new"


def test_site_and_retries_options_persist_until_replaced(project):
    catalog = project.save_and_reopen(project.load_catalog(SITES + make_task_group(), sites=["a"], retries=0))
    unchanged_catalog, moved_catalog = (
        Catalog.load([], previous_catalog=catalog),
        Catalog.load([], sites=["b"], previous_catalog=catalog),
    )
    assert [
        list(next_catalog.plan.groups["t"].requirements) for next_catalog in (unchanged_catalog, moved_catalog)
    ] == [["a"], ["b"]]
    assert (
        project.load_catalog(SITES + make_task_group(retries=3), previous_catalog=moved_catalog)
        .plan.groups["t"]
        .policy.retries
        == 0
    )


def test_sites_only_file_keeps_tasks_and_policy(project):
    first = project.load_catalog("[policy]\nretries = 0\n" + SITES + make_task_group(on={"a": {"cores": 2}}))
    second = project.load_catalog("[sites.c]", previous_catalog=project.save_and_reopen(first))
    assert (set(second.plan.sites), list(second.plan.groups["t"].requirements)) == ({"a", "b", "c"}, ["c"])
    assert (second.plan.policy.retries, len(second.get_removed_numbers("t"))) == (0, 0)
    assert get_task_spec(second, site="a").command == "true"
    with pytest.raises(UsageError, match="no site"):
        Catalog.load([], sites=["a"], previous_catalog=second)


def test_tasks_only_file_keeps_previous_sites(project):
    second = project.load_catalog(
        make_task_group(command="fixed"), previous_catalog=project.load_catalog(SITES + make_task_group(), sites=["a"])
    )
    assert list(second.plan.groups["t"].requirements) == ["a"]


def test_policy_from_sites_file_persists_with_its_sites(project):
    sites = project.write_file("sites.toml", "[policy]\nretries = 0\n" + SITES)
    first = Catalog.load(
        [sites, project.write_file("run.toml", "[policy]\ntrust_exit_code = true\n" + make_task_group())]
    )
    second = project.load_catalog(make_task_group(command="fixed"), previous_catalog=project.save_and_reopen(first))
    assert (second.plan.policy.retries, second.plan.policy.trust_exit_code) == (0, False)
    assert list(describe_catalog_changes(first, second)) == [
        "The files name no site, so the run keeps a, b. `--site NAME` moves it.",
        "policy.trust_exit_code was true, and is now false.",
    ]


def test_changed_file_keeps_selection_of_user_sites(project):
    project.write_file(get_user_sites_path(), SITES)
    second = project.load_catalog(
        make_task_group(command="fixed"), previous_catalog=project.load_catalog(make_task_group(), sites=["a"])
    )
    assert second.get_used_sites() == ["a"]


def test_local_site_is_selectable_without_declaration(project):
    first = project.load_catalog(SITES + make_task_group())
    assert first.get_used_sites() == ["a", "b"]
    assert Catalog.load([], sites=["local"], previous_catalog=first).get_used_sites() == ["local"]


def test_describe_catalog_changes_counts_added_and_removed_tasks(project):
    first = project.load_catalog(make_task_group(sweep={"i": [1, 2, 3]}))
    second = project.load_catalog(make_task_group(sweep={"i": [3, 4]}), previous_catalog=first)
    assert list(describe_catalog_changes(first, second)) == [
        "t has 1 new task, and loses 2 tasks removed from the configuration."
    ]


def test_load_checks_inputs_of_new_tasks_only(project):
    input_file = project.write_file("1")
    first = project.load_catalog(make_task_group(sweep={"i": [1]}, inputs=["{i}"]))
    input_file.unlink()
    extended_toml = make_task_group(sweep={"i": [1, 2]}, inputs=["{i}"])
    assert '"2" is not in' in project.get_load_error(extended_toml, previous_catalog=first)
    project.write_file("2")
    assert project.load_catalog(extended_toml, previous_catalog=first).count_tasks("t") == 2


def test_open_rejects_corrupt_snapshot(project):
    project.write_file("catalog/catalog.json", "{")
    with pytest.raises(UsageError, match="cannot be read"):
        Catalog.open(project.path / "catalog")
