import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sitepilot_engine.errors import UsageError
from sitepilot_engine.model.plan import Output
from tests.support.catalogs import get_task_spec, list_task_parameters, make_range, make_task_group

PREPARE = make_task_group("prepare", sweep={"i": make_range(1, 3)}, outputs=["p/{i}.txt"])
PROPERTY_SETTINGS = settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def list_predecessors(catalog, name, predecessor):
    dependent_keys, predecessor_keys = catalog.get_dependency_keys(name, predecessor)
    return [
        [number for number, predecessor_key in enumerate(predecessor_keys, 1) if predecessor_key == key]
        for key in dependent_keys
    ]


def list_input_paths(task):
    return [task_input.path for task_input in task.inputs]


def test_groups_are_sorted_topologically(project):
    toml_text = (
        make_task_group("a", after=["c"])
        + make_task_group("b")
        + make_task_group("c", after=["d"])
        + make_task_group("d")
    )
    assert list(project.load_catalog(toml_text).plan.groups) == ["d", "c", "a", "b"]


def test_table_and_sweep_values_match_by_text(project):
    project.write_file("t.csv", "i,other\n3,a\n1,b\n3,c\n")
    catalog = project.load_catalog(
        PREPARE + make_task_group(table="t.csv", after=["prepare"]) + make_task_group("all", after=["t"])
    )
    assert list_predecessors(catalog, "t", "prepare") == [[3], [1], [3]]
    assert list_predecessors(catalog, "all", "t") == [[1, 2, 3]]


SWEEPS = st.dictionaries(st.sampled_from("abc"), st.lists(st.sampled_from([1, "1", 2, "x"]), min_size=1, max_size=3))


@PROPERTY_SETTINGS
@given(SWEEPS, SWEEPS)
def test_dependency_keys_match_pairwise_comparison(project, first, second):
    def expand_sweep(sweep):
        return [dict(zip(sweep, map(str, row), strict=True)) for row in itertools.product(*sweep.values())]

    expected = [
        [
            number
            for number, predecessor_parameters in enumerate(expand_sweep(first), 1)
            if dependent | predecessor_parameters == predecessor_parameters | dependent
        ]
        for dependent in expand_sweep(second)
    ]
    toml_text = make_task_group("p", sweep=first) + make_task_group(sweep=second, after=["p"])
    if all(expected):
        assert list_predecessors(project.load_catalog(toml_text), "t", "p") == expected
    else:
        assert f"t.{expected.index([]) + 1} has" in project.get_load_error(toml_text)


@pytest.mark.parametrize("input_path", ["p", "p/2.txt", "./p//2.txt", "p/*.txt", "d/inside/a", "logs/a.log"])
def test_input_may_be_produced_by_transitive_predecessor(project, input_path):
    middle_group = make_task_group("middle", after=["prepare"], outputs=["d/", "logs/*.log"])
    assert (
        len(
            get_task_spec(
                project.load_catalog(PREPARE + middle_group + make_task_group(after=["middle"], inputs=[input_path]))
            ).inputs
        )
        == 1
    )


def test_wildcards_in_parameter_values_are_literal(project):
    catalog = project.load_catalog(
        make_task_group(sweep={"x": ["a*"]}, outputs=["{x}.txt", "{x}/*.log"], checkpoint=["{x}.state"])
    )
    assert get_task_spec(catalog).outputs == (Output("a*.txt"), Output("a[*]/*.log", is_glob=True))
    assert get_task_spec(catalog).checkpoint == ("a*.state",)


def test_relative_directory_resolves_against_file_or_remote_home(project):
    catalog = project.load_catalog(
        "[sites.a]\n[sites.b]\nhost = 'b'\n" + make_task_group(sweep={"i": [1]}, directory="runs/{i}")
    )
    assert [get_task_spec(catalog, site=site).directory for site in "ab"] == [f"{project.path}/runs/1", "~/runs/1"]


@pytest.mark.parametrize(
    ("toml_text", "expected_message"),
    [
        (
            make_task_group("a", after=["b"]) + make_task_group("b", after=["c"]) + make_task_group("c", after=["b"]),
            "cycle: b → c → b",
        ),
        (make_task_group(after=["t"]), "cycle: t → t"),
        (PREPARE + make_task_group(after=["prepar"]), 'Did you mean "prepare"?'),
        (
            PREPARE + make_task_group(after=["prepare"], sweep={"i": [4]}),
            't.1 has i = "4", but no task of "prepare" has',
        ),
        (PREPARE + make_task_group(inputs=["@prepare"]), 'Add "prepare" to `after`'),
        (PREPARE + make_task_group(inputs=["p/1.txt"]), 'is produced by the group "prepare"'),
        (PREPARE + make_task_group(after=["prepare"], inputs=["p/4.txt"]), '"p/4.txt" is not in'),
        (
            PREPARE + make_task_group(after=["prepare"], inputs=["p/1.txt"], sweep={"i": [1, 2]}),
            't.2 reads "p/1.txt" from',
        ),
        (make_task_group("a") + make_task_group(after=["a"], inputs=["@a"]), "expands to no files"),
        (make_task_group(inputs=["data/{i}.csv"], sweep={"i": [1, 2]}), '"data/2.csv" is not in'),
        (make_task_group(inputs=["dta"]), 'Did you mean "data"?'),
        (make_task_group(inputs=["data/*.fa"]), 'nothing matches "data/*.fa"'),
        (make_task_group(inputs=["{j}"], sweep={"i": [1]}), "tasks.t.inputs: {j} is not a parameter"),
        (make_task_group(inputs=["../x"]), '"../x" does not exist'),
        (make_task_group(inputs=["."]), "is the base directory"),
        (make_task_group(outputs=["o/{x}"], sweep={"x": ["a", "../../b"]}), 'as "../b", leads outside'),
        (make_task_group(outputs=["{x}/a"], sweep={"x": ["a", ""]}), "leads outside"),
        (make_task_group(checkpoint=["{x}"], sweep={"x": ["a", ".."]}), "leads outside"),
        (make_task_group(outputs=["."]), "is the base directory"),
        (make_task_group(outputs=["o"], sweep={"i": [1, 2]}), 't.1 and t.2 both declare "o"'),
        (
            make_task_group(outputs=["{i}{j}"], sweep={"i": make_range(1, 11), "j": make_range(1, 11)}),
            'both declare "111"',
        ),
        (PREPARE + make_task_group(outputs=["./p/3.txt"]), "prepare.3 and t both declare"),
        (make_task_group(directory="d", inputs=["data"]), "tasks.t.inputs: with `directory`"),
        (make_task_group(directory="d", checkpoint=["s"]), "tasks.t.checkpoint: with `directory`"),
        (make_task_group(checkpoint=["*.s"]), "cannot be a glob"),
        (make_task_group(allow_failed=True), "tasks.t.allow_failed"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_load_rejects_invalid_dependencies_and_paths(project, toml_text, expected_message):
    project.write_file("data/1.csv")
    project.write_file("linked/file")
    (project.path / "linked/external").symlink_to(project.path.parent)
    assert expected_message in project.get_load_error(toml_text)


def test_internal_symlink_is_a_valid_input(project):
    (project.path / "link").symlink_to(project.write_file("data/real"))
    assert list_input_paths(get_task_spec(project.load_catalog(make_task_group(inputs=["link"])))) == ["link"]


VALUE_LISTS = st.lists(st.text("a1-", min_size=1, max_size=2), min_size=1, max_size=3)
TEMPLATES = st.lists(st.sampled_from(["{x}", "{y}", "-", "a", "1"]), min_size=1, max_size=4).map("".join)


@settings(PROPERTY_SETTINGS, max_examples=300)
@given(VALUE_LISTS, VALUE_LISTS, st.lists(TEMPLATES, min_size=1, max_size=2))
def test_outputs_are_rejected_exactly_when_two_tasks_share_a_path(project, x_values, y_values, templates):
    expected_files = [{template.format(x=x, y=y) for template in templates} for x in x_values for y in y_values]
    toml_text = make_task_group(sweep={"x": x_values, "y": y_values}, outputs=templates)
    if sum(map(len, expected_files)) == len(set().union(*expected_files)):
        assert len(list_task_parameters(project.load_catalog(toml_text))) == len(expected_files)
    else:
        with pytest.raises(UsageError, match="both declare"):
            project.load_catalog(toml_text)
