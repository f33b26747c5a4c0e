"""The console keeps fetching, and labels data that is not current with its age."""

import asyncio
import re
import signal
import threading
from types import SimpleNamespace

import pytest

from sitepilot.tui import background_fetch
from sitepilot_engine.errors import UsageError
from tests.support.tui_driver import open_console

RUN_TOML = """
[sites.local]
scheduler = "local"

[[tasks]]
name = "wait"
command = "echo started >&2; sleep 600"
"""


@pytest.fixture(autouse=True)
def shorten_stale_threshold(monkeypatch):
    for module in ("background_fetch", "app", "panes.log"):
        monkeypatch.setattr(f"sitepilot.tui.{module}.STALE_SECONDS", 2)


def has_stale_label(console, line_text):
    return any(line_text in line and re.search(r"stale: \d+s old", line) for line in console.screen_text.splitlines())


async def test_fetch_that_completes_inside_run_worker_does_not_block_later_fetches(monkeypatch):
    async def call_immediately(call):
        return call()

    monkeypatch.setattr(background_fetch, "run_in_thread", call_immediately)
    owner = SimpleNamespace(run_worker=lambda work: asyncio.create_task(work(), eager_start=True))
    fetcher, results = background_fetch.BackgroundFetcher(owner, pytest.fail), []
    for index in range(3):
        fetcher.request_fetch(lambda index=index: lambda: results.append(index))
    assert results == [0, 1, 2]


@pytest.mark.parametrize(
    ("query", "line_text", "fault"),
    [
        ("list_tasks", " Tasks ", "hang"),
        ("list_tasks", " Tasks ", "error"),
        ("read_log", "Stderr", "hang"),
        ("get_status", " done", "error"),
    ],
)
async def test_age_is_shown_until_query_recovers(run_fixture, monkeypatch, query, line_text, fault):
    run_handle, recovered = run_fixture.start_run(RUN_TOML), threading.Event()
    original_query = getattr(run_handle, query)

    def run_faulty_query(*arguments):
        if fault == "error" and not recovered.is_set():
            raise UsageError("the store is unreadable")
        recovered.wait(60)
        return original_query(*arguments)

    async with open_console(run_handle) as console:
        await console.wait_for_text("wait", "following")
        monkeypatch.setattr(console.app.context.run_handle, query, run_faulty_query)
        await console.wait_until(lambda: has_stale_label(console, line_text))
        recovered.set()
        await console.wait_until(lambda: "stale" not in console.screen_text)


async def test_header_and_panes_show_age_while_engine_is_suspended(run_fixture):
    run_handle = run_fixture.start_run(RUN_TOML)
    engine_process = run_fixture._started_runs[0][1]._process
    async with open_console(run_handle) as console:
        await console.wait_for_text("following")
        engine_process.send_signal(signal.SIGSTOP)
        try:
            await console.wait_until(lambda: all(has_stale_label(console, text) for text in (" done", " Sites ")))
        finally:
            engine_process.send_signal(signal.SIGCONT)
        await console.wait_until(lambda: "stale" not in console.screen_text)
