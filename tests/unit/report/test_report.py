import base64
import csv
import hashlib
import io
import re
from html.parser import HTMLParser

import pytest

from sitepilot.report import plots, tables
from sitepilot.report.csv_export import write_attempts_csv
from sitepilot.report.html_report import render_html_report
from sitepilot_engine.model.history import TIME_STEP_COUNT, RunHistory, SiteHistory
from tests.support.store_builder import StoreBuilder, make_sweep_group

MARKUP_TEXT = '</text></svg><script src="//x">alert(1)</script>'


class ParsedReport(HTMLParser):
    def __init__(self, builder):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(render_html_report(builder.run_handle))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def builder(tmp_path):
    return StoreBuilder(tmp_path, make_sweep_group("fit", 3))


def test_html_report_renders_run_without_attempts(builder):
    page = ParsedReport(builder)
    assert "0 of 3 tasks done" in page.text
    assert page.tags.count("svg") == 6


def test_get_history_accounts_for_all_core_seconds(builder):
    builder.add_job(1, cores=4)
    builder.add_success("fit", 1, assigned_at=0, started_at=1.23, ended_at=7.5)
    builder.add_failure("fit", 2, started_at=2, ended_at=2.01)
    builder.add_attempt("fit", 3, started_at=9)
    builder.add_failure("fit", 2, started_at=None, outcome="refused", node="", site="west")
    with builder.edit_status(elapsed_seconds=10) as status:
        history = builder.run_handle.get_history(status)
    east = history.sites["east"]
    assert (east.used_core_seconds, east.wasted_core_seconds) == pytest.approx((4 * 7.27, 4 * 0.01), abs=1e-4)
    assert sum(east.nodes["n1"].running) * 10 / TIME_STEP_COUNT == pytest.approx(7.28, abs=1e-4)
    assert east.queue_wait_durations == pytest.approx([1.23, 2, 9], abs=1e-4)
    assert sum(history.sites["west"].nodes[""].failed) == 1


def test_html_report_escapes_text_and_loads_no_resources(builder):
    builder.add_failure("fit", 1, node="<img src=x>", stderr=MARKUP_TEXT)
    builder.set_task_states("fit", ["failed"])
    with builder.edit_status() as status:
        status.reason = MARKUP_TEXT
    page = ParsedReport(builder)
    assert page.text.count(MARKUP_TEXT) == 3
    assert "<img src=x>" in page.text
    assert page.tags.count("script") == 1
    assert not {"img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes


def test_timeline_merges_nodes_but_keeps_row_of_failing_node(builder):
    for node_index in range(100):
        builder.add_success("fit", 1, node=f"c{node_index:03}")
    builder.add_failure("fit", 2, node="c077")
    with builder.edit_status():
        pass
    text = ParsedReport(builder).text
    assert "c077" in text
    assert "81 other nodes" in text


def test_report_of_failed_run_leads_with_failures(builder):
    builder.add_job(1, cores=36)
    for task_number in (1, 2, 3):
        builder.add_failure("fit", task_number, started_at=0, ended_at=10, stderr="matrix is singular")
    builder.set_task_states("fit", ["failed"] * 3)
    with builder.edit_status(elapsed_seconds=10) as status:
        status.tasks, status.reason = {"failed": 3}, "finished with 3 failed"
    html = render_html_report(builder.run_handle)
    assert "3 of 3 tasks failed in 10s</h1>" in html
    assert re.findall("<h2>(.*?)</h2>", html)[:2] == ["Failures by cause", "Failed tasks"]
    assert html.count("finished") == 1
    assert "<b>0.3</b>used, 0.3 wasted" in html
    assert re.search(r'd="M170.0 [\d.]+h930.0v17.0h-930.0z" fill="#d62839"', html), "the node's whole row is red"
    script = re.search("<script>(.*)</script>", html, re.DOTALL)[1]
    assert f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'" in html


def test_report_has_group_times_and_usage_against_requests(builder):
    for task_number in (1, 2, 3):
        usage = {"max_rss_bytes": task_number << 30, "memory_limit": 32 << 30}
        builder.add_success("fit", task_number, started_at=task_number, ended_at=3 * task_number, **usage)
    builder.set_task_states("fit", ["done"] * 3)
    with builder.edit_status() as status:
        status.groups["fit"].tasks = status.tasks = {"done": 3}
    text = " ".join(ParsedReport(builder).text.split())
    assert "fit 3 of 3 0 4s 6s 6s 12s 8s" in text
    assert "fit memory ▲ 32G 2G 3G 3G" in text
    assert re.findall(r"fit\.\d", text) == ["fit.3", "fit.2", "fit.1"]


def test_task_table_is_bounded_but_includes_rare_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_FAILED_TASK_COUNT", 5)
    builder = StoreBuilder(tmp_path, make_sweep_group("fit", 20))
    for task_number in range(1, 21):
        builder.add_failure("fit", task_number, stderr="disk full" if task_number == 12 else "singular")
    builder.set_task_states("fit", ["failed"] * 20)
    task_ids = [task.id for task in tables.select_failed_tasks(builder.run_handle, builder.run_handle.list_failures())]
    assert len(task_ids) == 5
    assert "fit.12" in task_ids


def test_site_colors_are_distinct():
    history = RunHistory(0, 1, {f"site{index}": SiteHistory() for index in range(100)}, {})
    assert len(set(plots.assign_site_colors(history).values())) == 100


def test_csv_export_escapes_spreadsheet_formulas(tmp_path):
    values = '["=1+1", "@cmd", "-2+3", " +A1", "-5", "007", "a,\\"b\\"\\nc"]'
    builder = StoreBuilder(tmp_path, f'[[tasks]]\nname = "fit"\ncommand = "true"\nsweep = {{ site = {values} }}')
    for task_number in range(1, 8):
        builder.add_failure("fit", task_number, reason="=HYPERLINK(1)")
    file = io.StringIO(newline="")
    write_attempts_csv(builder.run_handle, file)
    file.seek(0)
    rows = list(csv.DictReader(file))
    assert [row["param.site"] for row in rows] == ["'=1+1", "'@cmd", "'-2+3", "' +A1", "-5", "007", 'a,"b"\nc']
    assert {(row["site"], row["reason"], row["ran"]) for row in rows} == {("east", "'=HYPERLINK(1)", "1.0")}
