"""What needs attention is on the screen first, and a row's filter selects exactly its tasks."""

import pytest

from sitepilot_engine.model.reasons import Diagnosis, make_reason, render_message
from tests.support.store_builder import StoreBuilder, make_sweep_group
from tests.support.tui_driver import open_console

LONG_SITE_NAME = "a_site_with_a_name_longer_than_its_column"


@pytest.fixture
def store(tmp_path):
    names = [*(f"site{number}" for number in range(9)), LONG_SITE_NAME]
    store = StoreBuilder(tmp_path, "".join(f"[sites.{name}]\n" for name in names) + make_sweep_group("fit", 12))
    store.set_task_states("fit", ["running"] * 12)
    for number in range(1, 13):
        store.add_job(number, scheduler_id=f"5_{number}", started_at=store.started_at)
        store.add_attempt("fit", number, job_id=number)
    loop = make_reason("restart_loop", period_seconds=9, lost_seconds=99, scheduler_reason="")
    with store.edit_status("stopped") as status:
        status.tasks |= {"waiting": 0, "running": 12}
        status.sites["site7"].state = status.sites["site8"].state = "frozen"
        status.sites["east"].connected = True
        site = status.sites["site6"]
        site.diagnosis = Diagnosis(loop, make_reason("add_checkpoint"))
        site.reason, site.advice = render_message(loop), render_message(site.diagnosis.advice)
    return store


async def test_unhealthy_sites_come_first_and_are_counted(store):
    async with open_console(store.run_handle, size=(200, 48)) as console:
        await console.wait_for_text(LONG_SITE_NAME)
        await console.pilot.resize_terminal(80, 24)
        await console.wait_for_text("1 restart loop", "2 frozen", "site6", "site7", "site8", "restart loop: jobs")
        await console.press_keys("/")
        await console.submit_text("state=frozen !7")
        await console.wait_for_cursor("site8")
        await console.wait_for_text("1 of 1 ")


async def test_enter_on_job_or_group_lists_exactly_its_tasks(store):
    async with open_console(store.run_handle) as console:
        await console.press_keys("4")
        await console.wait_for_cursor("east/5_1")
        await console.press_keys("enter")
        await console.wait_for_text("job=5_1", "1 of 1 ", "fit.1")
        await console.press_keys("w", "tab")
        await console.wait_for_cursor("fit")
        await console.press_keys("enter")
        await console.wait_for_text("group=fit", "1 of 12 ")


async def test_terminating_job_shows_current_and_next_step(store):
    recovery_state = f'{{"rung": "cancel", "force": false, "step_started_at": {store.started_at - 2.5}}}'
    store.add_job(1, state="terminating", recovery_state=recovery_state.encode())
    async with open_console(store.run_handle, size=(160, 48)) as console:
        await console.press_keys("4")
        await console.wait_for_text("cancel request issued 12s ago; next: SIGKILL request")


async def test_tab_completes_name_in_go_to_prompt(store):
    async with open_console(store.run_handle) as console:
        await console.press_keys(":", "w", "e")
        await console.wait_until(lambda: console.app.main_screen.input_line._suggestion == "west")
        await console.press_keys("tab", "enter")
        await console.wait_for_text("Site west")


async def test_actions_apply_to_all_filtered_rows_that_they_fit(run_fixture):
    run_handle = run_fixture.start_run("""
        [sites.one]
        slots = 2
        [[tasks]]
        name = "t"
        command = "test {n} = 1 || sleep 600 # {seed}"
        sweep = { n = { from = 1, to = 100 }, seed = [3, 33] }
    """)
    async with open_console(run_handle) as console:
        await console.wait_for_text("2 of 200 done", "2 running")
        await console.press_keys("2", "/")
        await console.submit_text("seed=3")
        await console.press_keys("*")
        await console.wait_for_text("100 marked")
        await console.press_keys("x")
        await console.wait_for_text("Kill 99 tasks?")
        await console.press_keys("y")
        await console.wait_for_text("99 cancelled")
        assert [run_handle.get_task(f"t.{number}").state for number in (1, 199, 200)] == [
            "done",
            "cancelled",
            "waiting",
        ]
        await console.press_keys("*")
        await console.wait_for_text("100 marked")
        await console.press_keys("r")
        await console.wait_for_text("eset 99 tasks")
