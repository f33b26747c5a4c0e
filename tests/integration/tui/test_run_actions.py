"""The list of runs, and the keys that resume, edit and delete a real run."""

import shlex

import pytest

from sitepilot_engine.api.runs import list_runs
from sitepilot_engine.model.actions import Cancel
from tests.support.tui_driver import open_console

RUN_TOML = """
[policy]
retries = 0
[sites.one]
slots = 2
[[tasks]]
name = "{name}"
command = "{command} # {{n}}"
sweep = {{ n = {{ from = 1, to = {task_count} }} }}
"""


def format_run(name, command, task_count=2):
    return RUN_TOML.format(name=name, command=command, task_count=task_count)


def has_finished(run_handle, done_count):
    return run_handle.get_status().tasks["done"] == done_count and not run_handle.is_engine_running()


@pytest.fixture(autouse=True)
def isolate_run_registry(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def set_edited_text(tmp_path, monkeypatch):
    """Return a function that sets the text which the editor saves."""
    source_path = tmp_path / "edited"
    monkeypatch.delenv("VISUAL", raising=False)
    monkeypatch.setenv("EDITOR", f"cp {shlex.quote(str(source_path))}")
    return source_path.write_text


async def test_run_list_switches_runs_and_exit_returns_to_owned_run(run_fixture):
    ended_run = run_fixture.run_to_completion(format_run("old", "true"), "ended")
    live_run = run_fixture.start_run(format_run("idle", "sleep 600"), "live")
    async with open_console(live_run, is_owner=True) as console:
        await console.press_keys("0")
        await console.wait_for_cursor(live_run.get_info().id)
        await console.press_keys("D")
        await console.wait_for_text("The run is live")
        await console.press_keys("j", "enter", "2")
        await console.wait_for_text("2 of 2 done", "old.1")
        assert "idle" not in console.screen_text
        await console.press_keys("0")
        await console.wait_for_cursor(ended_run.get_info().id)
        await console.press_keys("q")
        await console.wait_for_text("The run is still active", "2 running tasks")
        await console.press_keys("d")
    assert console.app.return_value == "detach"


async def test_delete_key_deletes_selected_run_after_confirmation(run_fixture, tmp_path):
    older_run = run_fixture.run_to_completion(format_run("writer", "echo 1 > result"), "older")
    newer_run = run_fixture.run_to_completion(format_run("quiet", "true"), "newer")
    older_id = older_run.get_info().id
    async with open_console(newer_run, lists_runs=True) as console:
        await console.wait_for_text("older.toml")
        await console.press_keys("j", "D")
        await console.wait_for_text(f"Delete run {older_id}?")
        await console.press_keys("y")
        await console.wait_for_text("the only copy of 2 files")
        await console.press_keys("escape")
        await console.wait_for_text("Nothing was deleted")
        assert len(list_runs()) == 2
        for key, text in (("D", "Delete run"), ("y", "the only copy"), ("F", f"Deleted run {older_id}")):
            await console.press_keys(key)
            await console.wait_for_text(text)
        assert [run.path for run in list_runs()] == [newer_run.path]
        assert not older_run.path.exists()
        await console.wait_for_cursor(newer_run.get_info().id)
        await console.press_keys("D")
        await console.wait_for_text("Delete run")
        await console.press_keys("y")
        await console.wait_until(lambda: console.app.return_value == "closed")
    assert list_runs() == []


async def test_retry_keys_resume_ended_run(run_fixture, tmp_path):
    run_handle = run_fixture.run_to_completion(format_run("fit", f"test -e {tmp_path}/fixed", 3))
    (tmp_path / "fixed").touch()
    async with open_console(run_handle) as console:
        await console.press_keys("2")
        await console.wait_for_cursor("fit.1", "failed")
        await console.press_keys("r")
        await console.wait_for_text("Retry the selection")
        await console.press_keys("y")
        await console.wait_until(lambda: has_finished(run_handle, 1))
        await console.wait_for_text("1 of 3 done", "engine not running")
        await console.press_keys("0", "R")
        await console.wait_for_text("Retry the failed tasks of", "Up to 2 tasks would run")
        await console.press_keys("y")
        await console.wait_until(lambda: has_finished(run_handle, 3))
        await console.wait_for_text("3/3")


async def test_resume_key_continues_cancelled_run(run_fixture, tmp_path):
    command = f"test -e {tmp_path}/fixed || sleep 600"
    run_handle = run_fixture.start_run(format_run("fit", command).replace("retries = 0", ""))
    async with open_console(run_handle) as console:
        await console.wait_for_text("2 running")
        run_handle.apply_action(Cancel())
        (tmp_path / "fixed").touch()
        await console.wait_for_text("engine not running", "Press u")
        await console.press_keys("u")
        await console.wait_for_text("Resume run", "Up to 2 tasks would run")
        await console.press_keys("y")
        await console.wait_until(lambda: has_finished(run_handle, 2))


async def test_cancel_key_removes_jobs_of_killed_engine(run_fixture):
    run_handle = run_fixture.start_run(format_run("idle", "sleep 600"))
    async with open_console(run_handle) as console:
        await console.wait_for_text("2 running")
        run_fixture._started_runs[-1][1]._process.kill()
        await console.wait_for_text("engine not running", "or X to remove them")
        await console.press_keys("X", "y")
        await console.wait_until(lambda: not run_handle.list_jobs() and not run_handle.is_engine_running())


async def test_edit_key_previews_and_applies_settings_to_live_run(run_fixture, set_edited_text):
    toml_text = format_run("idle", "sleep 600", 3).replace("retries = 0", "") + 'walltime = "20m"\nmemory = "100M"\n'
    run_handle = run_fixture.start_run(toml_text)
    async with open_console(run_handle) as console:
        await console.wait_for_text("2 running")
        set_edited_text(toml_text + 'waltime = "1h"')
        await console.press_keys("E")
        await console.wait_for_text("The edit was not applied", "waltime")
        for old, new in (
            ("20m", "30m"),
            ("100M", "200M"),
            ("slots = 2", "slots = 3"),
            ("[policy]", "[policy]\nrestarts = false\ntrust_exit_code = true"),
        ):
            toml_text = toml_text.replace(old, new)
        set_edited_text(toml_text)
        await console.press_keys("e")
        await console.wait_for_text("idle: walltime was 20m, and is now 30m.", "memory was", "restarts was true")
        assert run_handle.get_status().policy.restarts
        await console.press_keys("y")
        await console.wait_for_text("3 running")
        policy, attempt = run_handle.get_status().policy, run_handle.get_task("idle.3").attempts[-1]
        assert (policy.restarts, policy.trust_exit_code) == (False, True)
        assert (attempt.requested_walltime_seconds, attempt.requested_memory_bytes) == (1800, 200 * 2**20)
        assert len(run_handle.get_task("idle.1").attempts) == 1

        set_edited_text(toml_text.replace("sleep 600", "true"))
        await console.press_keys("E")
        await console.wait_for_text("kills 3 running tasks", "keep stale results")
        await console.press_keys("escape")
        await console.wait_for_text("run.toml was not applied")
        await console.press_keys("E")
        await console.wait_for_text("kills 3 running tasks")
        await console.press_keys("y")
        await console.wait_until(lambda: has_finished(run_handle, 3))
