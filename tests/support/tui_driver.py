"""Drives the console in tests: sends keys and clicks, and reads the screen as text."""

import asyncio
import time
from contextlib import asynccontextmanager

from sitepilot.tui.app import ConsoleApp


class TuiDriver:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def strips(self):
        return self.app.screen._compositor.render_strips()

    @property
    def screen_text(self):
        return "\n".join(strip.text for strip in self.strips)

    async def press_keys(self, *keys):
        await self.pilot.press(*keys)

    async def submit_text(self, text):
        await self.press_keys(*text, "enter")

    async def wait_until(self, predicate, timeout_seconds=30):
        deadline = time.monotonic() + timeout_seconds
        while not (value := predicate()):
            assert time.monotonic() < deadline, (
                f"timed out after timeout_seconds={timeout_seconds}; screen:\n{self.screen_text}"
            )
            await asyncio.sleep(0.03)
        return value

    async def wait_for_text(self, *texts):
        await self.wait_until(lambda: all(text in self.screen_text for text in texts))

    async def wait_for_cursor(self, name, state=None):
        """Wait until the selected row has `name` and, if given, `state`."""

        def is_on_row():
            target = self.app.main_screen.pane.get_target()
            return target and target.name == name and state in (None, target.state)

        await self.wait_until(is_on_row)

    async def click_text(self, text, **click_options):
        await self.wait_for_text(text)
        row_index, line = next(
            (row_index, line) for row_index, line in enumerate(self.screen_text.split("\n")) if text in line
        )
        await self.pilot.click(offset=(line.index(text), row_index), **click_options)


@asynccontextmanager
async def open_console(run_handle, *, is_owner=False, lists_runs=False, size=(100, 30)):
    app = ConsoleApp(run_handle, is_owner=is_owner, lists_runs=lists_runs)
    async with app.run_test(size=size, notifications=True) as pilot:
        yield TuiDriver(pilot)
