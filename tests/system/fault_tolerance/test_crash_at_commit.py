"""Engine crashes immediately before and after each commit, when the store and the sites differ most."""

import itertools
import signal
import sys
from pathlib import Path

import pytest

from tests.support.chaos import count_violations, write_chaos_workload


@pytest.mark.parametrize(
    ("side", "kind", "commit_step"),
    [
        ("before", "here", 2),
        ("after", "here", 2),
        *(pytest.param(side, "pbs", 1, marks=pytest.mark.long) for side in ("before", "after")),
    ],
)
def test_run_survives_crash_at_each_successive_commit(harness, side, kind, commit_step):
    harness.add_local_site() if kind == "here" else harness.add_site(kind)
    expected_outputs = write_chaos_workload(harness, 10)
    default_command = harness.command
    for crash_count, commit_number in enumerate(itertools.count(1, commit_step)):
        harness.command = [
            sys.executable,
            "-P",
            Path(__file__).with_name("crash_at_commit.py"),
            side,
            str(commit_number),
        ]
        harness.start_engine(*(["resume"] if crash_count else []))
        if harness.engine.wait(120) != -signal.SIGKILL:
            break
    harness.command = default_command
    harness.wait_for_exit()
    assert crash_count >= 2
    assert not any(count_violations(harness, 10, expected_outputs).values())
