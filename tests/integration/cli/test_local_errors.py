"""A local I/O error blocks only the tasks that it affects."""

import errno
import json
import os

import pytest

from sitepilot_engine.core import events
from sitepilot_engine.core.state_machine import handle_event
from sitepilot_engine.simulator.scenario import ClusterSpec, SimulatedTask
from sitepilot_engine.staging.transfer_types import classify_disk_error
from tests.support.simulation import build_simulation

# Root ignores permissions, so the destination is made unwritable by a dangling symbolic link.
RUN_TOML = """
[policy]
give_up_after = "2s"
[sites.here]
scheduler = "local"
slots = 1
[[tasks]]
name = "blocked"
command = "echo 1 >>{directory}/starts; mkdir -p results; echo 1 >results/value"
outputs = ["results/value"]
[[tasks]]
name = "other"
command = "sleep 0.3; echo 1 >other.{{n}}"
outputs = ["other.{{n}}"]
sweep = {{ n = [1, 2, 3] }}
"""


def test_unwritable_destination_blocks_only_its_task_and_loses_nothing(cli):
    (cli.work_directory / "run.toml").write_text(RUN_TOML.format(directory=cli.work_directory))
    (cli.work_directory / "results").symlink_to(cli.work_directory / "unmounted/results")
    output = cli.run("run", "run.toml", expected_exit_code=3).stdout
    assert "could not store files" in " ".join(output.split())
    assert "Free disk space" not in json.dumps(cli.run_json("status")) + output
    assert len(list(cli.work_directory.glob("other.*"))) == 3
    (cli.work_directory / "unmounted/results").mkdir(parents=True)
    cli.run("resume")
    assert (cli.work_directory / "results/value").read_text() == (cli.work_directory / "starts").read_text() == "1\n"


@pytest.mark.parametrize(
    ("error_number", "expected"),
    [
        (errno.ENOSPC, ("disk", False)),
        (errno.EDQUOT, ("disk", False)),
        (errno.EACCES, ("disk", True)),
        (errno.EROFS, ("disk", True)),
        (errno.ENAMETOOLONG, ("output", False)),
    ],
)
def test_error_is_classified_by_errno(error_number, expected):
    error = classify_disk_error(OSError(error_number, os.strerror(error_number)))
    assert (error.kind, error.is_path_specific) == expected


def test_recovery_of_one_source_keeps_error_of_another():
    state = build_simulation([SimulatedTask(1)], {"a": ClusterSpec(slot_count=1)}).state
    for error, source in [("store is full", "store"), ("outputs are full", "a outputs"), ("", "a outputs")]:
        handle_event(state, events.LocalDiskChanged(error, source), 0)
    assert (state.disk_error, state.is_dispatch_blocked) == ("store is full", True)
    handle_event(state, events.LocalDiskChanged("", "store"), 0)
    assert not state.is_dispatch_blocked
