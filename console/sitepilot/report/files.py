"""Writes a report in the format that its file name selects."""

from pathlib import Path

from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.errors import InvalidActionError
lazy from sitepilot.report.csv_export import write_attempts_csv
lazy from sitepilot.report.html_report import render_html_report

_UNSUPPORTED_SUFFIXES = (".pdf", ".png", ".jpg", ".svg", ".xlsx", ".tsv", ".json", ".md", ".toml")


def write_report_file(run: RunHandle, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InvalidActionError(
            f"{path}: the report formats are .html and .csv. A browser can print the HTML report as PDF."
        )
    if suffix == ".csv":
        with path.open("w", newline="") as file:
            write_attempts_csv(run, file)
    else:
        path.write_text(render_html_report(run))
