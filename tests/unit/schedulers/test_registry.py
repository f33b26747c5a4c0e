"""The scheduler registry, and the parts of the adapter contract that need no server."""

import subprocess
import sys

import pytest

from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.model.scheduler_registry import SCHEDULERS
from sitepilot_engine.schedulers.adapter import SchedulerAdapter
from sitepilot_engine.schedulers.registry import create_adapter
from tests.support.scheduler_adapters import make_submission


@pytest.mark.parametrize("scheduler_name", SCHEDULERS)
def test_adapter_infers_nothing_from_a_killed_command(scheduler_name):
    adapter, reply = create_adapter(scheduler_name), CommandResult(137)
    assert isinstance(adapter, SchedulerAdapter)
    assert adapter.parse_description(reply, "").node_cores is None
    assert adapter.parse_submit(reply, make_submission()).kind == "indeterminate"
    assert adapter.parse_status(reply, "sp-") is None
    assert adapter.parse_history(reply) == []


def test_swift_provider_names_are_unique():
    providers = [provider for entry in SCHEDULERS.values() for provider in entry.swift_providers]
    assert len(providers) == len(set(providers))


@pytest.mark.parametrize(
    ("found_programs", "is_pbs"), [(set(), True), ({"qconf"}, False), ({"cqsub"}, False), ({"qconf", "pbsnodes"}, True)]
)
def test_pbs_detection_rejects_qsub_of_other_schedulers(found_programs, is_pbs):
    assert create_adapter("pbs").detect_scheduler({"qsub", *found_programs}) == is_pbs


@pytest.mark.parametrize("arguments", [["--help"], ["init", "--help"], ["status"]], ids=" ".join)
def test_cli_imports_no_adapter(arguments, tmp_path):
    script = (
        "import atexit, runpy, sys; atexit.register(lambda: print(*sys.modules));"
        "runpy.run_module('sitepilot', run_name='__main__')"
    )
    process = subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert "sitepilot.cli" in process.stdout.split(), process.stderr
    assert "sitepilot_engine.schedulers." not in process.stdout
