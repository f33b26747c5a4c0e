"""On a loaded machine, every pane converges to the store without a key press."""

import asyncio
import subprocess
from functools import partial

import pytest

from sitepilot.tui.panes.explanation import ExplanationPane
from sitepilot.tui.panes.log import LogPane
from sitepilot.tui.panes.timeline import TimelinePane
from sitepilot.tui.widgets.virtual_table import VirtualTable
from sitepilot_engine.api.runs import open_run
from sitepilot_engine.model.actions import Pause
from tests.support.tui_driver import open_console

KEYS_BY_VIEW = {
    "overview": ["1"],
    "site": ["enter"],
    "tasks": ["2", "v", "v"],  # the failed tasks, once the running ones have ended
    "failures": ["3"],
    "jobs": ["4"],
    "timeline": ["5"],
    "events": ["6"],
    "why": ["w"],
}
SECONDS_PER_VIEW = 120 / len(KEYS_BY_VIEW)
RUN_TOML = """
[policy]
retries = 0
[sites.east]
slots = 3
[sites.west]
slots = 3
[[tasks]]
name = "hold"
command = "echo holding >&2; sleep 3600"
[[tasks]]
name = "fit"
command = "echo first {n} >&2; sleep 1; echo last {n} >&2; test $(({n} % 9)) != 0"
sweep = { n = { from = 1, to = 100000 } }
"""


@pytest.fixture
def cpu_load():
    processes = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(2)]
    yield
    for process in processes:
        process.kill()
        process.wait()


def render_cells(table, row):
    return [column.render_line(row) for column in table.columns if not column.is_chart]


def matches_store(pane, store):
    """Return whether the data of `pane` equals a new query. Other panes describe the selected row of a table."""
    match pane:
        case VirtualTable():
            page = pane.build_page_reader()(min(pane._rows, default=0), len(pane._rows))
            render_row = partial(render_cells, pane)
            has_same_rows = list(map(render_row, pane._rows.values())) == list(map(render_row, page.rows))
            return has_same_rows and pane.total_count == page.total_count
        case LogPane(displayed_log=None):
            return False
        case LogPane(displayed_log=log):
            if log.selection_reason == "newest failure" and log.task.id != store.find_last_failed_task_id():
                return False
            expected_text = store.read_log(log.task.id, log.attempt_number, "err", 0, 1000).data.decode()
            return " ".join(pane._rows).split() == expected_text.split()
        case ExplanationPane():
            expected = store.explain_state(pane._subject and pane._subject.name)
            return pane._explanation == expected
        case TimelinePane():
            expected_counts = {name: site.done for name, site in store.get_status().sites.items()}
            return {name: samples[-1].done for name, samples in pane._samples.items()} == expected_counts
    return True


def is_console_current(console, store):
    counts, screen_text = store.get_status().tasks, console.screen_text
    panes = [pane for pane in console.app.main_screen.view.panes if pane.display]
    return (
        (counts["running"], counts["queued"]) == (1, 0)
        and f" {counts['done']:,} of 100,001 done" in screen_text
        and f" {counts['failed']:,} failed" in screen_text
        and all(matches_store(pane, store) for pane in panes)
    )


@pytest.mark.long
@pytest.mark.usefixtures("cpu_load")
async def test_every_pane_matches_store_after_two_minutes_under_load(run_fixture):
    run_handle = run_fixture.start_run(RUN_TOML)
    store, done_count = open_run(run_handle.path), 0
    async with open_console(run_handle, size=(160, 48)) as console:
        await console.wait_for_text("✗")
        for view_name, keys in KEYS_BY_VIEW.items():
            await console.press_keys(*keys)
            assert console.app.main_screen.view_stack[-1] == view_name
            await asyncio.sleep(SECONDS_PER_VIEW)
            store.apply_action(Pause(True))  # the store stops changing once the short tasks have ended
            await console.wait_until(lambda: is_console_current(console, store), timeout_seconds=60)
            previous_count, done_count = done_count, store.get_status().tasks["done"]
            assert done_count > previous_count
            store.apply_action(Pause(False))
