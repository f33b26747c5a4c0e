"""The Resources and Stages views, on real runs."""

import re
import sys

import pytest

from tests.support.store_builder import StoreBuilder, make_sweep_group
from tests.support.tui_driver import open_console


async def wait_for_pattern(console, pattern):
    return await console.wait_until(lambda: re.search(pattern, console.screen_text), timeout_seconds=60)


@pytest.mark.skipif(sys.platform != "linux", reason="usage is sampled from /proc")
async def test_resources_view_shows_live_usage_and_sorts_by_memory(run_fixture):
    run_handle = run_fixture.start_run(f"""
        [sites.one]
        slots = 2
        [[tasks]]
        name = "fit"
        command = "{sys.executable} -c 'import time; data = bytes([1]) * ({{size}} << 20); time.sleep(600)'"
        sweep = {{ size = [1, 100] }}
        memory = "256M"
    """)
    async with open_console(run_handle, size=(80, 24)) as console:
        await console.press_keys("7")
        await wait_for_pattern(console, r"fit\.2 +● running .* of 1 .* 1\d\d(\.\d)?M of 256M")
        await wait_for_pattern(console, r"fit +memory +256M .*1\d\d(\.\d)?M .*▇")
        await console.click_text("PEAK MEMORY")
        await console.press_keys("S")
        await console.wait_for_cursor("fit.2")
        await console.press_keys("x", "y")
        await console.wait_until(lambda: run_handle.get_task("fit.2").state == "cancelled")
        await console.press_keys("tab", "enter")
        await console.wait_for_text("/group=fit")


async def test_resources_view_divides_cpu_time_by_age_at_sample(tmp_path):
    builder = StoreBuilder(tmp_path, "".join(make_sweep_group(f"g{index}", 1) for index in range(30)))
    builder.add_job(1, cores=4)
    builder.add_attempt("g0", 1, started_at=0, cpu_seconds=15, sampled_at=builder.started_at + 5)
    builder.add_success("g29", 1, started_at=0, ended_at=8, cpu_seconds=28)
    builder.set_task_states("g0", ["running"])
    with builder.edit_status(elapsed_seconds=10):
        pass
    async with open_console(builder.run_handle) as console:
        await console.press_keys("7")
        await wait_for_pattern(console, r"g0\S* .* 3 of 4 .* 5s ago")
        await console.press_keys("tab", "G")
        await wait_for_pattern(console, r"g29 +cores +4 +3\.5 ")


async def test_stages_view_shows_graph_limiting_group_and_stale_tasks(run_fixture):
    (input_path := run_fixture.directory / "data.txt").write_text("old")
    run_handle = run_fixture.start_run("""
        [sites.one]
        slots = 2
        [[tasks]]
        name = "split"
        command = "cat data.txt # {n}"
        inputs = ["data.txt"]
        sweep = { n = [1, 2] }
        [[tasks]]
        name = "fit"
        command = "sleep 600"
        after = ["split"]
        [[tasks]]
        name = "plot"
        command = "true"
        after = ["split", "fit"]
    """)
    async with open_console(run_handle, size=(80, 24)) as console:
        await console.wait_for_text("7 Resources", "8 Stages")
        await console.press_keys("8")
        await wait_for_pattern(console, r"✓ +split .* 2/2 +0 *\n ├─● +fit .* 0/1 .*◀ limits the run.*\n ╰─┴─· +plot ")
        input_path.write_text("edited")
        await wait_for_pattern(console, r"split .* 2/2 +2 ")
        await console.wait_for_text("2 stale tasks")
        await console.press_keys("G")
        await console.wait_for_text("plot: 1 waiting; after split, fit")
        await console.press_keys("enter")
        await console.wait_for_text("/group=plot")
