import pytest

from tests.support.catalogs import get_task_spec, list_task_parameters, make_range, make_task_group


@pytest.mark.parametrize(
    ("sweep", "expected_values"),
    [
        (make_range(1, 7, step=3), [1, 4, 7]),
        (make_range(1, -1, step=-1), [1, 0, -1]),
        (make_range(9, 10, format="03d"), ["009", "010"]),
        (make_range(0.1, 0.3, step=0.1), [0.1, 0.2, 0.3]),
        (make_range(0, 1, step=0.5, format=".2f"), ["0.00", "0.50", "1.00"]),
        (make_range(1, 2.5), [1, 2]),
        (["a", 1, 0.5, True], ["a", 1, 0.5, True]),
    ],
)
def test_sweep_expands_to_expected_values(project, sweep, expected_values):
    assert repr(
        list_task_parameters(project.save_and_reopen(project.load_catalog(make_task_group(sweep={"x": sweep}))))
    ) == repr([{"x": value} for value in expected_values])


def test_table_is_crossed_with_sweeps_and_last_axis_varies_fastest(project):
    for name in ("q/b.tar.gz", "q/a.fa"):
        project.write_file(name)
    project.write_file("s.csv", "s\n007\nx\n")
    sweep = {"q": {"glob": "q/*"}, "on": [True, False]}
    catalog = project.load_catalog(
        make_task_group(command="f {s} {q} {q.name} {q.stem} {on}", table="s.csv", sweep=sweep)
    )
    assert catalog.count_tasks("t") == 8
    assert [get_task_spec(catalog, number=number).command for number in (1, 2, 7)] == [
        "f 007 q/a.fa a.fa a true",
        "f 007 q/a.fa a.fa a false",
        "f x q/b.tar.gz b.tar.gz b.tar true",
    ]
