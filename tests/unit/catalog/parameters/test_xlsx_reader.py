import zipfile
from datetime import datetime, time, timedelta

import openpyxl
import pytest

from sitepilot_engine.catalog.parameters.cell_formats import format_cell
from sitepilot_engine.config import limits
from tests.support.catalogs import list_task_parameters, make_task_group

TOML = make_task_group(command="fit {id} {dose}", table="t.xlsx")
ROWS = [["id", "dose"], ["a", 1.5], ["b", 2]]
EXPECTED_ROWS = [{"id": "a", "dose": "1.5"}, {"id": "b", "dose": "2"}]
MOMENT = datetime(2024, 3, 5, 14, 7, 9)


def build_workbook(**rows_by_sheet):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return workbook


def replace_in_archive(path, old_text, new_text):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert any(old_text in content for content in members.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old_text, new_text))


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (3.0, "General", "3"),
        (-1e-7, "General", "-0.0000001"),
        (123456789012345, "General", "123456789012345"),
        (7, "000", "007"),
        (7, '"S"000', "S007"),
        (123456, "00-000", "123-456"),
        (1.5, "0.00", "1.50"),
        (2.675, "0.00", "2.68"),
        (2.5, "0", "3"),
        (-0.001, "0.0", "0.0"),
        (0.5, "#.0#", ".5"),
        (12.5, ".00", "12.50"),
        (-1234567.891, "#,##0.00", "-1,234,567.89"),
        (1234567, '0.0,,"M"', "1.2M"),
        (-5, "0.0_);[Red](0.0)", "(5.0)"),
        (0, '0;-0;"none"', "none"),
        (0.256, "0.0%", "25.6%"),
        (0.000123, "0.00E+00", "1.23E-04"),
        (9.999, "0.00E+00", "1.00E+01"),
        (12345, "##0.0E+0", "12.3E+3"),
        (5, r"0.00\ [$€-407]", "5.00 €"),
        (5, "@", "5"),
        (True, "General", "TRUE"),
        (MOMENT, "mm-dd-yy", "2024-03-05"),
        (MOMENT, "dd/mm/yyyy", "05/03/2024"),
        (MOMENT, "YYYYMMDD", "20240305"),
        (MOMENT, "[$-409]ddd d-mmm-yy;@", "Tue 5-Mar-24"),
        (MOMENT, "mmmm yyyy h:mm AM/PM", "March 2024 2:07 PM"),
        (time(0, 4, 59, 999999), "mm:ss", "05:00"),
        (timedelta(hours=30, minutes=5), "[h]:mm:ss", "30:05:00"),
    ],
)
def test_cell_is_rendered_as_displayed(value, number_format, expected):
    assert format_cell(value, number_format) == expected


@pytest.mark.parametrize(
    "rows_by_sheet",
    [
        {"data": [["Trial 3"], [], ["id", "dose"], [], ["a", 1.5], ["b", 2], [], [None, None]]},
        {"data": [[], [None, "id", "dose"], [None, "a", 1.5, None, "a remark"], [None, "b", 2]]},
        {"notes": [["author", "date"], ["x", "y"]], "data": ROWS, "empty": []},
    ],
    ids=["title and empty rows", "offset", "other sheets"],
)
def test_layouts_give_identical_tasks(project, rows_by_sheet):
    build_workbook(**rows_by_sheet).save("t.xlsx")
    assert list_task_parameters(project.load_catalog(TOML)) == EXPECTED_ROWS


def test_stored_formats_and_merged_cells_are_applied(project):
    workbook = build_workbook(data=[["id", "dose"], [7, MOMENT], [None, 1.5]])
    sheet = workbook["data"]
    sheet["A2"].number_format, sheet["B2"].number_format, sheet["B3"].number_format = "000", "d.m.yyyy", "0.00"
    sheet.merge_cells("A2:A3")
    workbook.save("t.xlsx")
    expected = [{"id": "007", "dose": "5.3.2024"}, {"id": "007", "dose": "1.50"}]
    assert list_task_parameters(project.load_catalog(TOML)) == expected


def test_formula_needs_a_cached_value(project):
    build_workbook(data=[*ROWS[:2], ["b", "=1+1"]]).save("t.xlsx")
    assert "cell B3: its formula has no stored result" in project.get_load_error(TOML)
    replace_in_archive("t.xlsx", b"</f><v />", b"</f><v>2</v>")
    assert list_task_parameters(project.load_catalog(TOML)) == EXPECTED_ROWS


def test_wrong_stored_dimensions_drop_no_row(project):
    build_workbook(data=ROWS).save("t.xlsx")
    replace_in_archive("t.xlsx", b'ref="A1:B3"', b'ref="A1:A2"')
    assert list_task_parameters(project.load_catalog(TOML)) == EXPECTED_ROWS


def test_equal_sheets_need_the_sheet_key(project):
    build_workbook(old=ROWS[:2], new=ROWS).save("t.xlsx")
    assert 'Set the group\'s `sheet` to one of "old", "new"' in project.get_load_error(TOML)
    assert 'there is no sheet "nwe"' in project.get_load_error(TOML + 'sheet = "nwe"')
    assert list_task_parameters(project.load_catalog(TOML + 'sheet = "new"')) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ([], "the table is empty"),
        ([*ROWS, ["c", "#DIV/0!"]], "cell B4: it shows the error #DIV/0!"),
        ([*ROWS, ["Total", 3.5]], "is the sum of the other rows"),
        ([*ROWS, ["#c", 1]], "format that cell as Text"),
    ],
)
def test_unusable_sheet_is_rejected(project, rows, expected_message):
    build_workbook(data=rows).save("t.xlsx")
    assert expected_message in project.get_load_error(TOML)


def test_missing_damaged_and_oversized_workbooks_are_rejected(project, monkeypatch):
    assert "there is no such file" in project.get_load_error(TOML)
    project.write_file("t.xlsx", "id,dose\na,1\n")
    assert "t.xlsx: this is not an .xlsx workbook" in project.get_load_error(TOML)
    build_workbook(data=ROWS).save("t.xlsx")
    monkeypatch.setattr(limits, "MAX_WORKBOOK_BYTES", 1000)
    assert "exceeds the limit" in project.get_load_error(TOML)
