"""Log search, the pager, job details, the shell and copying, driven by their keys on real runs."""

from pathlib import Path

import pytest

from tests.support.tui_driver import open_console
from tests.support.tui_runs import RunFixture

COMMAND = "echo Needle first {n} >&2; seq 30000 >&2; echo needle last {n} >&2; seq 50 >&2\necho kept >file; exit 3"


@pytest.fixture(scope="module")
def run_handle(tmp_path_factory, isolate_state_and_shorten_tick):
    with RunFixture(tmp_path_factory.mktemp("inspection")) as run_fixture:
        yield run_fixture.run_to_completion(f"""
            policy = {{ retries = 0 }}
            [sites.here]
            scheduler = "local"
            setup = "echo setup has run"
            [[tasks]]
            name = "fit"
            command = '''{COMMAND}'''
            sweep = {{ n = [1, 2] }}
        """)


async def select_first_task(console):
    await console.press_keys("2")
    await console.wait_for_text("Stderr  fit.1")


async def wait_for_highlight(console, expected_text):
    def list_highlighted_lines():
        lines = console.app.main_screen.view.log_pane.lines
        return [span.text.strip() for line in lines for span in line if span.style and span.style.reverse]

    await console.wait_until(lambda: list_highlighted_lines() == [expected_text])


async def test_search_in_one_log_moves_between_distant_matches(run_handle):
    async with open_console(run_handle, size=(80, 24)) as console:
        await select_first_task(console)
        await console.press_keys("l", "/")
        await console.submit_text("needle")
        await wait_for_highlight(console, "Needle first 1")
        for key, expected_text in (("n", "needle last 1"), ("n", "Needle first 1"), ("N", "needle last 1")):
            await console.press_keys(key)
            await wait_for_highlight(console, expected_text)
        await console.wait_for_text("match 2 of 2")
        for pattern, expected_text in (("a(", "not a valid"), ("LAST", "No line of stderr matches")):
            await console.press_keys("/")
            await console.submit_text(pattern)
            await console.wait_for_text(expected_text)


async def test_search_in_all_tasks_shows_each_match_in_its_log(run_handle):
    async with open_console(run_handle, size=(80, 24)) as console:
        await select_first_task(console)
        await console.press_keys("l", "/", "tab")
        await console.wait_for_text("stderr of all tasks")
        await console.submit_text("last")
        await wait_for_highlight(console, "needle last 1")
        await console.press_keys("n")
        await wait_for_highlight(console, "needle last 2")
        await console.press_keys("F")
        await console.submit_text("first")
        await wait_for_highlight(console, "Needle first 1")
        await console.press_keys("N")
        await wait_for_highlight(console, "Needle first 2")


async def test_pager_receives_whole_log(run_handle, tmp_path, monkeypatch):
    output_path = tmp_path / "paged"
    monkeypatch.setenv("PAGER", f"cat >{output_path}")
    async with open_console(run_handle) as console:
        await select_first_task(console)
        await console.press_keys("P")
        await console.wait_until(output_path.exists)
        assert output_path.read_bytes() == run_handle.read_log("fit.1", None, "err", 0, 1 << 20).data
        monkeypatch.setenv("PAGER", "no-such-pager")
        await console.press_keys("P")
        await console.wait_for_text('"no-such-pager" cannot be run')


async def test_path_command_and_error_are_copied(run_handle):
    async with open_console(run_handle) as console:
        await select_first_task(console)
        copied_texts = []
        for key, name in (("p", "path"), ("c", "command"), ("e", "error")):
            await console.press_keys("y", key)
            await console.wait_for_text(f"Sent the {name}")
            copied_texts.append(console.app.clipboard)
    path, command, error = copied_texts
    assert Path(path, "file").read_text() == "kept\n"
    assert command == COMMAND.format(n=1)
    assert error.startswith("exit 3")
    assert "\n49\n50" in error


async def test_job_of_finished_task_shows_log_and_script(run_handle):
    async with open_console(run_handle) as console:
        await select_first_task(console)
        await console.press_keys("i")
        await console.wait_for_text("Job details  fit.1", "setup has run", "#!/bin/sh")


async def test_active_job_is_described_through_engine(run_fixture):
    run_handle = run_fixture.start_run(
        '[sites.here]\nscheduler = "local"\n[[tasks]]\nname = "one"\ncommand = "sleep 300"'
    )
    async with open_console(run_handle) as console:
        await console.press_keys("4")
        await console.wait_until(lambda: (row := console.app.main_screen.pane.get_target()) and row.state == "running")
        await console.press_keys("i")
        await console.wait_for_text("Job details  here/", "#!/bin/sh")


def test_shell_key_suspends_console_and_restores_it(run_handle, cli):
    terminal = cli.start_in_terminal("attach", "--run", run_handle.path)
    terminal.wait_for_text("newest failure")
    terminal.send_keys("!")
    terminal.wait_for_text("setup has run")
    terminal.send_keys('echo "[$(cat file)]"\n')
    terminal.wait_for_text("[kept]")
    terminal.output = b""
    terminal.send_keys("exit\n")
    terminal.wait_for_text("newest failure")
    terminal.send_keys("q")
    assert terminal.wait() == 0
