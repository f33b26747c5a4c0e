import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sitepilot_engine.config import limits
from sitepilot_engine.errors import UsageError
from tests.support.catalogs import list_task_parameters, make_task_group

TOML = make_task_group(command="fit {id} {dose}", table="t.csv")
EXPECTED_ROWS = [{"id": "007", "dose": "1.50"}, {"id": "Mü, A", "dose": ""}]


@pytest.mark.parametrize(
    "text",
    [
        'id,dose\n007,1.50\n"Mü, A",\n',
        '\ufeffid,dose\r\n007,1.50\r\n"Mü, A",',
        'id,dose\r007,1.50\r"Mü, A",\r',
        "id;dose\n007;1.50\nMü, A;\n",
        "sep=;\nid;dose\n007;1.50\nMü, A;\n",
        "id\tdose\n007\t1.50\nMü, A\t\n",
        '"id","dose"\n"007","1.50"\n"Mü, A",""\n',
        'id, dose\n007, 1.50 \n"Mü, A", \n',
        'Trial 3, spring,\n,\nid,dose\n\n007,1.50\n,\n"Mü, A",\n,\n \n',
        ',id,dose,\n0,007,1.50,\n1,"Mü, A",,\n',
        'id,dose\n007,1.50,,\nid,dose\n"Mü, A",\n',
    ],
)
def test_table_dialects_give_identical_tasks(project, text):
    project.write_file("t.csv", text.encode())
    assert list_task_parameters(project.load_catalog(TOML)) == EXPECTED_ROWS


def test_value_equal_to_single_column_name_is_a_task(project):
    project.write_file("t.csv", "a\na\nb;c\n")
    assert list_task_parameters(project.load_catalog(make_task_group(command="f {a}", table="t.csv"))) == [
        {"a": "a"},
        {"a": "b;c"},
    ]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "the table is empty"),
        (b"id,dose\n", "no rows below the header"),
        (b"id,dose,id\n1,2,3\n", 'two columns are named "id"'),
        (b'id,dose\n"1\n1",2\n3,4,5\n', "line 4 has 3 values, but the header has 2"),
        (b"id,dose\n" + b"1,2\n" * 2000 + b"3\n", "line 2002 has 1 value"),
        (b'id,dose\n1,"2\n3,4\n', "Close each quoted value"),
        (b"id,dose\nM\xfc,2\n", "CSV UTF-8"),
        (b"id,dose\na,1.5\nb,2\nTotal,3.5\n", "is the sum of the other rows"),
        (b"id,dose\n,(mg)\na,1\nb,2\n", "looks like units"),
        (b"ID,dose\n1,2\n", 'Did you mean "ID"?'),
    ],
    ids=range(10),
)
def test_invalid_table_is_rejected_with_cause(project, content, expected_message):
    project.write_file("t.csv", content)
    assert expected_message in project.get_load_error(TOML)


def test_table_over_row_limit_is_rejected(project, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 10)
    project.write_file("t.csv", "id,dose\n" + "1,2\n" * 11)
    assert "more rows than the limit of 10" in project.get_load_error(TOML)


def test_column_name_with_spaces_is_a_valid_placeholder(project):
    project.write_file("t.csv", "Subject ID,x\n7,8\n")
    assert (
        project.load_catalog(make_task_group(command="f {Subject ID}", table="t.csv"))
        .build_task_spec("t", 1, "local")
        .command
        == "f 7"
    )
    assert 'Did you mean "Subject ID"?' in project.get_load_error(
        make_task_group(command="f {Subject Id}", table="t.csv")
    )


CELLS = st.text(st.sampled_from("ab,;\t|\"' \n\\é\u2028\x0c0"), max_size=6)


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(CELLS.filter(str.strip), CELLS), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_csv_writer_output_round_trips(project, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("id", "dose"), *rows])
    project.write_file("t.csv", text.getvalue().encode())
    assert [tuple(row.values()) for row in list_task_parameters(project.load_catalog(TOML))] == rows


FRAGMENTS = [
    *',;|\t"\r\n {}.*/',
    "id",
    "dose",
    "id,dose\n",
    "1,2\n",
    "sep=",
    "Total",
    "(mg)",
    "nan",
    "..",
    "\ufeff",
    "²",
]


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["", "id,dose\n"]), st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_fuzzed_table_loads_or_error_names_its_key(project, header, text):
    project.write_file("t.csv", (header + text).encode())
    try:
        rows = list_task_parameters(project.load_catalog(TOML))
    except UsageError as error:
        assert str(error).startswith("run.toml: tasks.t.")
    else:
        assert rows and all({"id", "dose"} <= row.keys() for row in rows)
