"""The content of each view for real runs."""

import threading

import pytest

from sitepilot.tui.app import ConsoleApp
from sitepilot.tui.key_bindings import COMMANDS
from tests.support.tui_driver import open_console
from tests.support.tui_runs import REPOSITORY_ROOT, RunFixture

MIXED_RESULTS_TOML = r"""
[policy]
retries = 0
[sites.one]
slots = 4
[[tasks]]
name = "fit"
command = "echo result {n}; echo fitted {n} >&2"
sweep = { n = { from = 1, to = 40 } }
[[tasks]]
name = "bad"
command = "echo cannot open row {n} >&2; exit 4"
sweep = { n = [1, 2, 3] }
[[tasks]]
name = "long"
command = "seq 30000 | sed 's/^/step /' >&2; exit 1"
[[tasks]]
name = "raw"
command = '''
head -c 3000000 /dev/zero | tr '\0' x >&2
printf '\n[bold red]markup[/] \033[2J\033]0;title\007\033[31mred \377 end\n10%%\r55%%\r99%%\n' >&2
echo {p} >&2; exit 9'''
sweep = { p = ["[@click=app.quit]here[/]"] }
"""


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    with RunFixture(tmp_path_factory.mktemp("ended")) as run_fixture:
        yield run_fixture.run_to_completion(MIXED_RESULTS_TOML)


@pytest.mark.parametrize("size", [(80, 24), (160, 48)])
async def test_all_views_render_finished_run(finished_run, size):
    async with open_console(finished_run, size=size) as console:
        await console.wait_for_text(
            "40 of 45 done", "5 failed", "engine not running", "one", "HISTORY", "bad.1", "newest failure"
        )
        for key, *texts in (
            ("enter", "Site one", "Nodes", "Decisions"),
            ("2", "1 of 45", "fit.1", "n=1"),
            ("enter", "Task fit.1", "Attempts", "✓ done"),
            ("3", "Failures by cause", "1 of 3", "cannot open row"),
            ("4", "The run has no active jobs"),
            ("5", "Tasks done over time", "score"),
            ("6", "Events"),
            ("w", "Groups", "long"),
            ("?", "Freeze a site or node"),
        ):
            await console.press_keys(key)
            await console.wait_for_text(*texts)


async def test_no_color_keeps_default_colors_and_visible_cursor(finished_run, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with open_console(finished_run) as console:
        await console.wait_for_text("HISTORY", "✗ failed")
        styles = [segment.style for strip in console.strips for segment in strip if segment.style]
        assert all(color.is_default for style in styles for color in (style.color, style.bgcolor) if color)
        assert any(style.reverse for style in styles)


async def test_views_render_after_resize_from_tiny_terminal(finished_run):
    async with open_console(finished_run, size=(12, 7)) as console:
        await console.press_keys(*"23456w?1", "enter", "tab", "G")
        await console.pilot.resize_terminal(80, 24)
        await console.wait_for_text("Nodes", "Decisions")


async def test_preload_view_skips_screen_that_is_not_mounted(finished_run):
    main_screen = ConsoleApp(finished_run, is_owner=False).main_screen
    await main_screen.preload_view("tasks")
    assert list(main_screen._views) == ["overview"]


async def test_tables_filter_sort_and_cycle_states(finished_run):
    async with open_console(finished_run) as console:
        await console.press_keys("2", "/")
        await console.submit_text("!fit")
        await console.wait_for_text("1 of 5")
        await console.press_keys("escape")
        await console.wait_for_text("1 of 45")
        await console.press_keys("S")
        await console.wait_for_cursor("raw.1")
        await console.press_keys("S", "s", "s")
        await console.wait_for_text("STATE↑")
        await console.wait_for_cursor("bad.1")
        await console.press_keys("v")
        await console.wait_for_text("Tasks  failed", "1 of 5")
        await console.press_keys("3", "/")
        await console.submit_text("cannot open")
        await console.wait_for_text("1 of 1")
        await console.press_keys("enter")
        await console.wait_for_text("1 of 3", "bad.1", "bad.3")


async def test_go_to_suggests_nearest_name(finished_run):
    async with open_console(finished_run) as console:
        for input_text, expected_text in (
            ("onr", 'Did you mean "one"?'),
            ("fti.7", "Did you mean"),
            ("fit.7", "Task fit.7"),
        ):
            await console.press_keys(":")
            await console.submit_text(input_text)
            await console.wait_for_text(expected_text)


async def test_markup_and_escape_sequences_render_as_plain_text(finished_run):
    async with open_console(finished_run, size=(120, 40)) as console:
        await console.press_keys(":")
        await console.submit_text("raw.1")
        await console.wait_for_text(
            "[bold red]markup[/] red \ufffd end", " 99%", "p=[@click=app.quit]here[/]", "x" * 118
        )
        assert console.screen_text.replace("\n", "").isprintable()
        assert "55%" not in console.screen_text


async def test_log_pane_scrolls_to_both_ends(finished_run):
    def get_first_visible_step():
        return int(console.app.main_screen.pane.lines[2][0].text.split()[1])

    async with open_console(finished_run) as console:
        await console.press_keys(":")
        await console.submit_text("long")
        await console.press_keys("l")
        await console.wait_for_text("step 30000")
        await console.press_keys("g")
        await console.wait_for_text(" step 1 ")
        log_pane = console.app.main_screen.pane
        for direction in (1,) * 6 + (-1,) * 3:
            # Each move ends near the edge of the buffer, which triggers a read of the adjacent chunk.
            previous_step, buffer = get_first_visible_step(), log_pane._buffer
            row_offset = direction * (
                len(log_pane._rows) - log_pane._top_row - log_pane.page_size - 5
                if direction > 0
                else log_pane._top_row - 5
            )
            log_pane.move_cursor(row_offset)
            await console.wait_until(lambda buffer=buffer: log_pane._buffer != buffer)
            assert get_first_visible_step() == previous_step + row_offset
        await console.press_keys("G")
        await console.wait_for_text("step 30000")


async def test_overview_follows_log_of_running_task(run_fixture, tmp_path):
    release = tmp_path / "release"
    run_handle = run_fixture.start_run(f"""
        [[tasks]]
        name = "talk"
        command = "echo out; exec >&2; echo 1st; until test -e {release}; do sleep .1; done; echo 2nd; sleep 600"
    """)
    async with open_console(run_handle, size=(80, 24)) as console:
        await console.wait_for_text("1 running", "Stderr  talk", " 1st", "following")
        attempt = run_handle.get_task("talk").attempts[0]
        await console.wait_for_text(attempt.site, attempt.node[:13], attempt.scheduler_id[:15])
        release.touch()
        await console.wait_for_text(" 1st", " 2nd")
        await console.press_keys("o")
        await console.wait_for_text("Stdout  talk", "\n out")


async def test_blocked_log_read_does_not_block_other_sites_or_actions(run_fixture, monkeypatch):
    run_handle = run_fixture.start_run("""
        [sites.blocked]
        [sites.healthy]
        [[tasks]]
        name = "first"
        command = "sleep 600"
        sites = ["blocked"]
        [[tasks]]
        name = "second"
        command = "echo healthy output >&2; sleep 600"
        sites = ["healthy"]
    """)
    read_log, never_set = type(run_handle).read_log, threading.Event()
    monkeypatch.setattr(
        type(run_handle),
        "read_log",
        lambda self, task, *arguments: (task == "first" and never_set.wait(60), read_log(self, task, *arguments))[1],
    )
    async with open_console(run_handle) as console:
        await console.wait_for_text("2 running")
        await console.press_keys("2")
        await console.wait_for_text("Loading from blocked…")
        await console.press_keys("j")
        await console.wait_for_text("healthy output")
        await console.press_keys("p")
        await console.wait_for_text("‖ paused")


async def test_task_table_fetches_only_visible_rows(run_fixture, monkeypatch):
    run_handle = run_fixture.start_run("""
        [sites.one]
        slots = 1
        [[tasks]]
        name = "t"
        command = "sleep 600 # {n}"
        sweep = { n = { from = 1, to = 1000000 } }
    """)
    list_tasks, limits = type(run_handle).list_tasks, []
    monkeypatch.setattr(
        type(run_handle), "list_tasks", lambda *arguments: limits.append(arguments[3]) or list_tasks(*arguments)
    )
    async with open_console(run_handle) as console:
        await console.press_keys("2")
        await console.wait_for_cursor("t.1")
        await console.press_keys("G")
        await console.wait_for_cursor("t.1000000")
        await console.press_keys("pageup")
        await console.wait_for_cursor(f"t.{1000000 - console.app.main_screen.pane.page_size}")
    assert max(limits) <= 30


def test_key_bindings_are_unique_and_documented():
    keys = [key for command in COMMANDS.values() for key in command.keys.split(",")]
    assert len(keys) == len(set(keys))
    manual = (REPOSITORY_ROOT / "docs/console.md").read_text()
    assert [
        key_label for command in COMMANDS.values() for key_label in command.key_labels if f"`{key_label}`" not in manual
    ] == []
