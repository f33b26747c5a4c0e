"""Slot counts on whole nodes and plain hosts, and the timeouts that a light load on the site requires."""

import pytest
from msgspec.structs import replace

from sitepilot_engine.core import commands, events, thresholds
from sitepilot_engine.model.actions import Cancel
from sitepilot_engine.model.batch_jobs import QUIET_AFTER_SECONDS, QUIET_POLL_INTERVAL_SECONDS, NodeType
from sitepilot_engine.model.plan import ResourceRequirements
from tests.support.scripted_core import ScriptedCore, filter_commands, get_only_command

GIBIBYTE = 2**30


def connect_core(node_type, site, **requirements):
    site = {"slots": 32, "has_default_slots": True} | site
    core = ScriptedCore(1000, site=site, group={"requirements": {"a": ResourceRequirements(**requirements)}})
    capabilities = events.SchedulerCapabilities(max_array_size=100, node_types={"": node_type})
    return core, core.send_events(events.SiteConnected("a", "/work", capabilities))


@pytest.mark.parametrize(
    ("node_cores", "requirements", "job_count", "slot_count"),
    [(128, {}, 1, 128), (128, {"cores": 3}, 1, 42), (128, {"memory": (4 * GIBIBYTE,)}, 1, 64), (24, {}, 2, 24)],
)
def test_default_slots_are_rounded_up_to_whole_nodes(node_cores, requirements, job_count, slot_count):
    core, batch = connect_core(NodeType(node_cores, 256 * GIBIBYTE, is_exclusive=True), {}, **requirements)
    submission = get_only_command(batch, commands.SubmitJobs)
    assert (len(submission.job_ids), submission.slot_count) == (job_count, slot_count)
    assert len(core.state.attempts) == job_count * slot_count
    assert core.state.jobs[1].allocated_cores == node_cores


def test_whole_node_allocation_is_learned_from_a_worker():
    core, batch = connect_core(NodeType(128), {"slots": 1})
    core.send_events(events.JobsSubmitted((1,), ("101",)), events.WorkerStarted(1, core.now, "n1"))
    core.send_events(events.WorkerReported(1, core.now, "allocated", "128"), events.AttemptStarted(1, core.now))
    batch = core.send_events(events.AttemptEnded(1, core.now, 0))
    assert core.state.jobs[1].allocated_cores == 128
    assert get_only_command(batch, commands.SubmitJobs).slot_count == 128


@pytest.mark.parametrize(
    ("site", "requirements", "attempt_count"),
    [
        ({}, {"cores": 8}, 4),
        ({}, {"memory": (40 * GIBIBYTE,)}, 1),
        ({}, {"cores": 99}, 1),
        ({"has_default_slots": False}, {"cores": 8}, 32),
    ],
)
def test_cores_and_memory_count_against_a_plain_host(site, requirements, attempt_count):
    core, _ = connect_core(NodeType(32, 64 * GIBIBYTE), {"scheduler": "local"} | site, **requirements)
    assert len(core.state.attempts) == attempt_count


def test_first_termination_step_allows_for_a_quiet_worker():
    core = ScriptedCore()
    job, _ = core.start_attempt()
    core.send_events(after_seconds=QUIET_AFTER_SECONDS)
    core.apply_action(Cancel(force=False))
    assert job.step_deadline - core.now >= thresholds.WORKER_STOP_SECONDS + 2 * QUIET_POLL_INTERVAL_SECONDS


def test_min_status_interval_also_bounds_urgent_queries():
    core = ScriptedCore()
    core.site.config = replace(core.site.config, min_status_interval=60)
    core.submit_job()
    core.apply_action(Cancel(force=False))
    assert not filter_commands(core.send_events(after_seconds=59), commands.QueryJobStatus)
    assert filter_commands(core.send_events(after_seconds=1), commands.QueryJobStatus)
