"""Which edits keep a task's number, and which change its definition."""

import pytest

from sitepilot_engine.catalog.definitions import iter_replaced_definitions
from sitepilot_engine.errors import ConfigError
from tests.support.catalogs import list_task_parameters, make_task_group

GROUP = make_task_group(command="f {s} {depth} {cores}", table="t.csv", outputs=["{s}.txt"])


@pytest.mark.parametrize(
    ("table", "expected_depths", "expected_removed", "expected_redefined"),
    [
        ("s,depth,notes\nb,2,x\na,1,edited\n", ["1", "2"], [], []),
        ("extra,s,depth\n7,a,1\n8,b,2\n", ["1", "2"], [], []),
        ("s,depth,notes\nc,3,x\nb,9,edited\n", ["1", "9", "3"], [1], [2]),
        ("s,depth,notes\na,1,x\nrenamed,2,x\n", ["1", "2", "2"], [2], []),
    ],
    ids=["unused cell", "unused columns", "used cell", "cell in output path"],
)
def test_edited_row_keeps_its_number(project, table, expected_depths, expected_removed, expected_redefined):
    project.write_file("t.csv", "s,depth,notes\na,1,x\nb,2,x\n")
    previous = project.save_and_reopen(project.load_catalog(GROUP))
    project.write_file("t.csv", table)
    catalog = project.save_and_reopen(project.load_catalog(GROUP + "cores = 2\n", previous_catalog=previous))
    assert [parameters["depth"] for parameters in list_task_parameters(catalog)] == expected_depths
    assert list(catalog.get_removed_numbers("t")) == expected_removed
    assert list(dict(iter_replaced_definitions(previous, catalog, lambda _: [(1, 1), (2, 2)]))) == expected_redefined


def test_unchanged_files_give_no_new_generation(project):
    project.write_file("t.csv", "s,depth\na,1\n")
    catalog = project.save_and_reopen(project.load_catalog("[sites.a]\n[sites.b]\n" + GROUP, sites=["b"]))
    assert catalog.reload_files() is catalog


def test_only_an_edited_input_path_must_exist(project):
    group = make_task_group(command="f {s}", table="t.csv", inputs=["{reads}"], outputs=["{s}.txt"])
    project.write_file("t.csv", "s,reads\na,a.fq\n")
    input_path = project.write_file("a.fq")
    catalog = project.save_and_reopen(project.load_catalog(group))
    input_path.unlink()
    project.write_file("t.csv", "s,reads,notes\na,a.fq,x\n")
    assert catalog.reload_files().count_tasks("t") == 1
    project.write_file("t.csv", "s,reads\na,typo.fq\n")
    with pytest.raises(ConfigError, match=r"typo\.fq"):
        catalog.reload_files()
