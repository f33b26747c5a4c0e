import pytest

from sitepilot_engine.catalog.selection import select_tasks_to_run, validate_selection
from sitepilot_engine.errors import NotFoundError
from sitepilot_engine.model.selection import TaskSelection
from tests.support.catalogs import make_task_group


@pytest.fixture
def catalog(project):
    return project.load_catalog(
        make_task_group("index")
        + make_task_group("fit", after=["index"], sweep={"s": ["a", "b"], "seed": [1, 2]})
        + make_task_group("best", after=["fit"], sweep={"s": ["a", "b"]})
        + make_task_group("merge", after=["best"])
    )


@pytest.mark.parametrize(
    ("selection", "expected_flags"),
    [
        (TaskSelection(limit=1), "1 1000 00 0"),
        (TaskSelection(limit=3), "1 1110 10 0"),
        (TaskSelection(limit=4), "1 1111 11 1"),
        (TaskSelection(groups=("best",), limit=1), "1 1100 10 0"),
        (TaskSelection(groups=("index",)), "1 0000 00 0"),
        (TaskSelection(parameters=(("s", "b"),)), "1 0011 01 0"),
        (TaskSelection(parameters=(("s", "a"), ("s", "b"), ("seed", "2"))), "1 0101 00 0"),
    ],
)
def test_selection_includes_predecessors(catalog, selection, expected_flags):
    mask = select_tasks_to_run(catalog, selection)
    assert " ".join("".join(map(str, flags)) for flags in mask.values()) == expected_flags


@pytest.mark.parametrize(
    ("selection", "expected_message"),
    [
        (TaskSelection(groups=("fitt",)), 'no group "fitt"'),
        (TaskSelection(parameters=(("sed", "1"),)), 'no parameter "sed"'),
        (TaskSelection(parameters=(("seed", "3"),)), 'no task has seed = "3"'),
        (TaskSelection(groups=("merge",), parameters=(("s", "a"),)), "have no parameters"),
    ],
)
def test_selection_that_matches_nothing_is_rejected(catalog, selection, expected_message):
    with pytest.raises(NotFoundError, match=expected_message):
        validate_selection(catalog, selection)
