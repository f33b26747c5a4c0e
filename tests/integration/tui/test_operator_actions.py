"""Each operator action, triggered by its keys on a real run."""

from tests.support.tui_driver import open_console

SLEEP_RUN_TOML = """
[sites.one]
slots = 2
[[tasks]]
name = "idle"
command = "sleep 600 # {n}"
sweep = { n = { from = 1, to = 6 } }
"""


def get_task_states(run_handle, *task_ids):
    return [run_handle.get_task(task_id).state for task_id in task_ids]


def count_running_tasks(run_handle):
    return run_handle.get_status().tasks["running"]


async def test_freeze_and_thaw_keys_apply_to_site_and_node(run_fixture):
    run_handle = run_fixture.start_run(SLEEP_RUN_TOML)

    def get_site_status():
        return run_handle.get_status().sites["one"]

    async with open_console(run_handle) as console:
        await console.wait_for_cursor("one")
        await console.press_keys("f")
        await console.submit_text("soon")
        await console.wait_for_text("Freeze one", "duration")
        assert get_site_status().state == "candidate"
        await console.press_keys("ctrl+u", "enter")
        await console.wait_until(lambda: get_site_status().state == "frozen")
        await console.wait_for_text("■ frozen", "t thaw")
        await console.press_keys("t")
        await console.wait_until(lambda: get_site_status().state == "candidate")

        await console.press_keys("f")
        await console.submit_text("1s")
        await console.wait_until(lambda: get_site_status().state == "frozen")
        await console.wait_until(lambda: get_site_status().state == "candidate")

        (node,) = await console.wait_until(lambda: get_site_status().nodes)
        await console.press_keys("enter", "tab")
        await console.wait_for_cursor(f"one/{node}")
        await console.press_keys("f", "enter")
        await console.wait_until(lambda: get_site_status().nodes[node].state == "frozen")
        await console.press_keys("t")
        await console.wait_until(lambda: get_site_status().nodes[node].state == "candidate")


async def test_slots_retries_and_pause_keys_update_settings(run_fixture):
    run_handle = run_fixture.start_run(SLEEP_RUN_TOML)
    async with open_console(run_handle) as console:
        await console.wait_for_cursor("one")
        await console.press_keys("=")
        await console.submit_text("-1")
        await console.wait_for_text("Enter a non-negative integer")
        await console.press_keys("ctrl+u")
        await console.submit_text("4")
        await console.wait_until(lambda: count_running_tasks(run_handle) == 4)

        for input_text, retries, expected_text in (("", 0, "retries off"), ("", 2, "retries 2"), ("7", 7, "retries 7")):
            await console.press_keys("e")
            await console.submit_text(input_text)
            await console.wait_until(lambda retries=retries: run_handle.get_status().policy.retries == retries)
            await console.wait_until(
                lambda expected_text=expected_text: expected_text in console.screen_text.split("\n")[2]
            )

        await console.press_keys("p")
        await console.wait_for_text("‖ paused")
        assert run_handle.get_status().state == "paused"
        await console.press_keys("p")
        await console.wait_until(lambda: run_handle.get_status().state == "running")
        await console.press_keys("6")
        await console.wait_for_text("Events", "action")


async def test_kill_requires_confirmation_and_retry_applies_to_marked_tasks(run_fixture):
    run_handle = run_fixture.start_run(SLEEP_RUN_TOML)
    async with open_console(run_handle) as console:
        await console.wait_until(lambda: count_running_tasks(run_handle) == 2)
        await console.press_keys("2")
        await console.wait_for_cursor("idle.1", "running")
        await console.press_keys("x", "enter")
        await console.wait_for_text("Kill 1 task?")
        await console.press_keys("n", "space", "space", "x")
        await console.wait_for_text("Kill 2 tasks?", "idle.1, idle.2")
        assert get_task_states(run_handle, "idle.1", "idle.2") == ["running"] * 2
        await console.press_keys("y")
        await console.wait_until(lambda: get_task_states(run_handle, "idle.1", "idle.2") == ["cancelled"] * 2)

        await console.press_keys("g")
        await console.wait_for_cursor("idle.1", "cancelled")
        await console.press_keys("space", "space", "r")
        await console.wait_until(lambda: "cancelled" not in get_task_states(run_handle, "idle.1", "idle.2"))


async def test_kill_dialog_requeues_task_and_kills_job(run_fixture):
    run_handle = run_fixture.start_run(SLEEP_RUN_TOML.replace("to = 6", "to = 2"))
    async with open_console(run_handle) as console:
        await console.wait_until(lambda: count_running_tasks(run_handle) == 2)
        await console.press_keys("2")
        await console.wait_for_cursor("idle.1", "running")
        await console.press_keys("x", "r")
        await console.wait_until(
            lambda: len(run_handle.get_task("idle.1").attempts) == 2 and count_running_tasks(run_handle) == 2
        )
        assert run_handle.get_task("idle.1").attempts[0].blame == "operator"

        await console.press_keys("4")
        job = await console.wait_until(
            lambda: (job := console.app.main_screen.pane.get_target()) and job.task_count and job
        )
        await console.press_keys("x")
        await console.wait_for_text(f"Kill 1 job with {job.task_count} task")
        await console.press_keys("y")
        await console.wait_until(lambda: run_handle.get_status().tasks["cancelled"] == job.task_count)


async def test_retry_keys_apply_to_task_cause_and_all_failed_tasks(run_fixture, tmp_path):
    run_handle = run_fixture.start_run(f"""
        [policy]
        retries = 0
        [sites.one]
        slots = 6
        [[tasks]]
        name = "try"
        command = "test -e {tmp_path}/fixed || {{ echo no {{what}} for {{n}} >&2; exit 3; }}"
        sweep = {{ what = ["licence", "licence", "licence", "disk"], n = [1] }}
        [[tasks]]
        name = "other"
        command = "test -e {tmp_path}/fixed"
        [[tasks]]
        name = "idle"
        command = "sleep 600"
    """)

    def count_failed_tasks():
        return run_handle.get_status().tasks["failed"]

    async with open_console(run_handle) as console:
        await console.wait_for_text("5 failed")
        (tmp_path / "fixed").touch()
        await console.press_keys("2")
        await console.wait_for_cursor("try.1", "failed")
        await console.press_keys("r")
        await console.wait_until(lambda: get_task_states(run_handle, "try.1") == ["done"])

        await console.press_keys("3", "/")
        await console.submit_text("exit 3")
        cause = await console.wait_until(
            lambda: (target := console.app.main_screen.pane.get_target()) and 1 < target.task_count < 4 and target
        )
        await console.press_keys("r")
        await console.wait_for_text(f"Retry {cause.task_count} failed tasks?")
        await console.press_keys("y")
        await console.wait_until(lambda: run_handle.get_status().tasks["done"] == 1 + cause.task_count)
        assert get_task_states(run_handle, "other") == ["failed"]

        await console.wait_for_text(f"✗ {count_failed_tasks()} failed")
        await console.press_keys("R")
        await console.wait_for_text(f"Retry {count_failed_tasks()} failed task")
        await console.press_keys("y")
        await console.wait_until(lambda: run_handle.get_status().tasks["done"] == 5)


async def test_cancel_ends_run_and_disables_engine_actions(run_fixture):
    run_handle = run_fixture.start_run(SLEEP_RUN_TOML)
    async with open_console(run_handle, is_owner=True) as console:
        await console.wait_for_text("2 running")
        await console.press_keys("X")
        await console.wait_for_text("Cancel the run?", "2 running tasks")
        await console.press_keys("y")
        await console.wait_for_text("engine not running")
        assert (run_handle.is_engine_running(), run_handle.list_jobs()) == (False, [])
        await console.press_keys("p")
        await console.wait_for_text("The engine is not running. Press u")
        assert "f freeze" not in console.screen_text
        await console.press_keys("q")
    assert console.app.return_value == "closed"


async def test_exit_dialog_opens_only_in_owner_console(run_fixture):
    run_handle = run_fixture.start_run(SLEEP_RUN_TOML)
    for is_owner, keys, exit_choice in (
        (False, ["q"], "closed"),
        (False, ["ctrl+c"], "closed"),
        (True, ["q", "escape", "q", "s", "q", "d"], "detach"),
        (True, ["q", "c"], "cancel"),
        (True, ["ctrl+c", "ctrl+c"], "cancel"),
    ):
        async with open_console(run_handle, is_owner=is_owner) as console:
            await console.press_keys(*keys)
        assert console.app.return_value == exit_choice
    assert run_handle.is_engine_running()


async def test_palette_and_mouse_dispatch_commands(run_fixture):
    run_handle = run_fixture.start_run(SLEEP_RUN_TOML)
    async with open_console(run_handle) as console:
        await console.press_keys("ctrl+p", *"pause")
        await console.wait_until(
            lambda: "Pause or unpause" in console.screen_text and "Set retries" not in console.screen_text
        )
        await console.press_keys("enter")
        await console.wait_until(lambda: run_handle.get_status().state == "paused")

        await console.click_text("2 Tasks")
        await console.click_text("idle.6")
        await console.wait_for_cursor("idle.6")
        await console.click_text("x kill")
        await console.click_text("y kill")
        await console.wait_until(lambda: get_task_states(run_handle, "idle.6") == ["cancelled"])
        await console.click_text("idle.5", times=2)
        await console.wait_for_text("Task idle.5", "Attempts")
