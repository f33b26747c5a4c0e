"""HtCondorAdapter, on recorded command results and on truncated and modified copies."""

import pytest
from msgspec.structs import replace

from sitepilot_engine.model.batch_jobs import SchedulerLimits
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.schedulers.htcondor.adapter import HtCondorAdapter
from tests.support.scheduler_adapters import load_recordings, make_submission

RECORDINGS = load_recordings("htcondor/23.9")


def parse_reports(description=RECORDINGS["describe"], status=RECORDINGS["status"]):
    adapter = HtCondorAdapter()
    adapter.parse_description(description, "")
    return {report.name.removeprefix("sp-"): report for report in adapter.parse_status(status, "sp-")}


def edit_recording(case, old, new):
    assert old.encode() in RECORDINGS[case].stdout
    return replace(RECORDINGS[case], stdout=RECORDINGS[case].stdout.replace(old.encode(), new.encode()))


def test_parse_description_reads_node_sizes_and_array_limit():
    adapter = HtCondorAdapter()
    limits = adapter.parse_description(RECORDINGS["describe"], "")
    memory = 16000 * 2**20
    assert limits == SchedulerLimits(
        dialect="HTCondor 23.9.6", node_cores=16, node_memory=memory, node_sizes=((16, memory),)
    )
    assert adapter.max_array_size == 25
    assert HtCondorAdapter().parse_description(CommandResult(127), "") == SchedulerLimits()


def test_parse_submit_returns_ids_or_error_kind():
    adapter = HtCondorAdapter()
    assert adapter.parse_submit(RECORDINGS["submit-one"], make_submission()).scheduler_ids == ("1.0",)
    assert adapter.parse_submit(RECORDINGS["submit-array"], make_submission(2)).scheduler_ids == ("2.0", "2.1")
    expected_kinds = {"full": "full", "account": "refused", "directive": "refused", "down": "down"}
    assert {
        case: adapter.parse_submit(RECORDINGS[f"submit-{case}"], make_submission()).kind for case in expected_kinds
    } == expected_kinds


@pytest.mark.parametrize(
    "reply",
    [
        CommandResult(0),
        CommandResult(137),
        RECORDINGS["submit-array"],
        CommandResult(1, b"1.0 - 1.0\n", b"ERROR: the site's hook failed"),
        CommandResult(1, stderr=b"\nERROR: Failed to commit job submission into the queue.\n"),
        CommandResult(1, stderr=b"Socket timed out on send/recv operation"),
    ],
)
def test_parse_submit_reports_ambiguous_result_as_indeterminate(reply):
    assert HtCondorAdapter().parse_submit(reply, make_submission()).kind == "indeterminate"


@pytest.mark.parametrize(
    ("name", "state", "cause", "start_count", "reason_fragment"),
    [
        ("idle", "queued", "", 0, "free node"),
        ("big", "unschedulable", "", 0, "cores"),
        ("domain", "unschedulable", "", 0, "shared_files = false"),
        ("held", "held", "", 0, "condor_hold"),
        ("again", "running", "", 2, "evicted"),
        ("once", "failed_held", "preempted", 1, "evicted"),
        ("slow", "failed_held", "walltime", 1, "allowed job duration"),
        ("input", "failed_held", "launch", 1, "'/nonexistent'"),
        ("lost", "failed_held", "node", 1, "transferred from its node"),
        ("stubborn", "other", "", 1, ""),
    ],
)
def test_parse_status_maps_job_states(name, state, cause, start_count, reason_fragment):
    report = parse_reports()[name]
    assert (report.state, report.termination_cause, report.start_count) == (state, cause, start_count)
    assert reason_fragment in report.reason


def test_job_stays_queued_if_matching_slots_are_unknown():
    assert parse_reports(description=edit_recording("describe", "FLOCK_TO=", "FLOCK_TO=far"))["big"].state == "queued"
    assert parse_reports(description=CommandResult(1))["big"].state == "queued"


@pytest.mark.parametrize(
    ("hold_code", "reason", "state", "cause"),
    [
        (34, "Job has gone over cgroup memory limit", "failed_held", "memory"),
        (26, "Job exceeded its memory request", "failed_held", "memory"),
        (26, "Job exceeded the maximum runtime", "failed_held", "walltime"),
        (26, "Maintenance \x01 &lt;today&gt;", "held", ""),
        (1, "wait, it needs more memory", "held", ""),
    ],
)
def test_parse_status_classifies_hold_reasons(hold_code, reason, state, cause):
    reply = edit_recording("status", "<i>46</i>", f"<i>{hold_code}</i>")
    reply = replace(
        reply, stdout=reply.stdout.replace(b"The job exceeded allowed job duration of 00:02", reason.encode())
    )
    report = parse_reports(status=reply)["slow"]
    assert (report.state, report.termination_cause) == (state, cause)


def test_parse_status_keeps_job_with_unknown_state():
    report = parse_reports(status=edit_recording("status", '"JobStatus"><i>2<', '"JobStatus"><i>42<'))["again"]
    assert (report.state, report.raw_state) == ("other", "JobStatus 42")


def test_parse_status_distinguishes_empty_queue_from_failed_query():
    adapter, complete_reply = HtCondorAdapter(), RECORDINGS["status"]
    assert adapter.parse_status(RECORDINGS["status-empty"], "sp-") == []
    assert adapter.parse_status(RECORDINGS["status-down"], "sp-") is None
    for length in range(0, len(complete_reply.stdout.rstrip()), 7):
        assert adapter.parse_status(replace(complete_reply, stdout=complete_reply.stdout[:length]), "sp-") is None


def test_parse_history_reads_termination_causes():
    assert HtCondorAdapter().parse_history(CommandResult(1, stderr=b"Error: No history file is defined")) == []
    reports = HtCondorAdapter().parse_history(RECORDINGS["history"])
    assert {report.name: (report.state, report.termination_cause, report.start_count) for report in reports} == {
        "sp-one": ("ended", "exited", 1),
        "sp-killed": ("ended", "exited", 1),
        "sp-policy": ("ended", "cancelled", 1),
        "sp-withdrawn": ("ended", "cancelled", 0),
    }
