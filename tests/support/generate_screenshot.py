"""Generates docs/console.svg from a real demo run: python -m tests.support.generate_screenshot"""

import asyncio
import os
import re
import shutil
import tempfile
from importlib.resources import files
from pathlib import Path

from tests.support.tui_driver import open_console
from tests.support.tui_runs import REPOSITORY_ROOT, RunFixture


def is_representative(status):
    """Return whether `status` has done tasks, running tasks and a frozen site."""
    is_in_progress = status.tasks["running"] and status.tasks["done"] >= sum(status.tasks.values()) / 3
    return is_in_progress and any(site.state == "frozen" for site in status.sites.values())


async def capture_screenshot(run_handle):
    async with open_console(run_handle, size=(120, 32)) as console:
        await console.wait_until(
            lambda: is_representative(console.app.context.status) and "✗ " in console.screen_text, timeout_seconds=60
        )
        await console.pilot.pause(0.2)
        return console.app.export_screenshot(title="sitepilot demo", simplify=True)


def install_fake_uname(directory):
    """Make `uname -n`, from which workers take their node name, print localhost."""
    uname = Path(directory, "uname")
    uname.write_text(f'#!/bin/sh\n[ "$1" = -n ] || exec {shutil.which("uname")} "$@"\necho localhost\n')
    uname.chmod(0o755)
    os.environ["PATH"] = directory + os.pathsep + os.environ["PATH"]


def main():
    with tempfile.TemporaryDirectory() as directory, RunFixture(directory) as run_fixture:
        os.environ["XDG_STATE_HOME"] = directory
        install_fake_uname(directory)
        svg = asyncio.run(
            capture_screenshot(run_fixture.start_run((files("sitepilot") / "sample_sites.toml").read_text(), "demo"))
        )
    svg = re.sub(r"@font-face \{.*?\}|<!--.*?-->", "", svg, flags=re.DOTALL)
    assert directory not in svg, "the screenshot contains a local path"
    assert "localhost" in svg, "the screenshot lacks the fake node name"
    (REPOSITORY_ROOT / "docs/console.svg").write_text(re.sub(r"\n\s*\n", "\n", svg))


if __name__ == "__main__":
    main()
