"""LsfAdapter, on results recorded from volclava, and on results written from IBM's documentation of LSF 10.1."""

import json
import shlex
import subprocess

import pytest
from msgspec.structs import replace

from sitepilot_engine.model.batch_jobs import SchedulerLimits, SchedulerQueue
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.schedulers.lsf.adapter import LsfAdapter
from tests.support.scheduler_adapters import load_recordings, make_submission

RECORDINGS = load_recordings("lsf/volclava-2.2")
IBM_BANNER = {"volclava project 2.2": "IBM Spectrum LSF Standard 10.1.0.14"}


def make_adapter(replacements):
    """Return an adapter that has read the recorded description, with each key of `replacements` replaced."""
    adapter, text = LsfAdapter(), RECORDINGS["describe"].text
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    adapter.parse_description(CommandResult(0, text.encode()), "")
    return adapter


def get_bsub_options(adapter, submission):
    return " ".join(shlex.split(adapter.build_submit_command(submission).partition(" bsub ")[2])).partition(" -o ")[0]


def summarize_reports(reports):
    return [(report.scheduler_id, report.name, report.array_index, report.state, report.node) for report in reports]


def test_parse_description_reads_maximum_run_limits_and_node_size():
    assert LsfAdapter().parse_description(RECORDINGS["describe"], "") == SchedulerLimits(
        dialect="volclava 2.2",
        queues=(SchedulerQueue(name="short", max_walltime=600), SchedulerQueue(name="normal", default=True)),
        node_cores=16,
        node_memory=24101 * 2**20,
    )


@pytest.mark.parametrize(
    ("request_fields", "expected_options"),
    [
        ({}, "-n 1 -R span[hosts=1] -J sp-1 -r"),
        (
            {"queue": "q", "account": "lab", "cores": 4, "walltime": 61, "memory": 2**30, "gpus": 2},
            "-q q -P lab -n 4 -W 2 -M 1024MB -gpu num=2 -R rusage[mem=1024MB] span[hosts=1] -J sp-1 -r",
        ),
        ({"nodes": 2, "ranks": 8, "cores": 2, "restarts": False}, "-n 16 -R span[ptile=8] -J sp-1 -rn"),
        ({"cores": 4, "directives": ("#BSUB -n 8 -R 'span[ptile=4]'",)}, "-n 8 -R span[ptile=4] -J sp-1 -r"),
    ],
)
def test_request_becomes_bsub_options(request_fields, expected_options):
    assert get_bsub_options(make_adapter(IBM_BANNER), make_submission(**request_fields)) == expected_options


def test_memory_follows_per_slot_reservation_and_the_unit_of_volclava():
    submission = make_submission(cores=4, memory=2**33)
    per_slot_adapter = make_adapter(IBM_BANNER | {"PER_TASK = N": "PER_TASK = Y"})
    assert "-M 8192MB -R rusage[mem=2048MB]" in get_bsub_options(per_slot_adapter, submission)
    gigabyte_adapter = make_adapter({"()\n--sitepilot--\n": "()\n--sitepilot--\nLSF_UNIT_FOR_LIMITS=GB\n"})
    assert "-M 8 -R rusage[mem=8]" in get_bsub_options(gigabyte_adapter, submission)


def test_array_dependency_and_exclusion_become_bsub_options():
    submission = replace(make_submission(3), predecessor_id="7", excluded_nodes=("a", "b"))
    assert get_bsub_options(make_adapter({}), submission) == (
        "-n 1 -w ended(7) -R select[hname!='a' && hname!='b'] span[hosts=1] -J sp-1[1-3] -r"
    )


def test_directive_cannot_rename_the_job():
    adapter, submission = make_adapter({}), make_submission(directives=("-J mine",))
    process = subprocess.run(["sh", "-c", adapter.build_submit_command(submission)], capture_output=True)
    error = adapter.parse_submit(CommandResult(process.returncode, process.stdout, process.stderr), submission)
    assert (error.kind, error.reason) == ("refused", "invalid request: a directive must not set -J")


def test_parse_submit_returns_the_ids_that_status_lists():
    adapter = make_adapter({})
    assert adapter.parse_submit(RECORDINGS["submit"], make_submission()).scheduler_ids == ("26",)
    assert adapter.parse_submit(RECORDINGS["submit-array"], make_submission(2)).scheduler_ids == ("27[1]", "27[2]")
    assert summarize_reports(adapter.parse_status(RECORDINGS["status-states"], "sp-")) == [
        ("26", "sp-running", 0, "running", "vm"),
        ("29", "sp-next", 0, "running", "vm"),
        ("30", "sp-suspended", 0, "other", "vm"),
        ("27[2]", "sp-array", 1, "running", "vm"),
        ("28", "sp-held", 0, "held", ""),
        ("33", "sp-excluded", 0, "queued", ""),
    ]


@pytest.mark.parametrize(
    "name", ["refused-queue", "refused-walltime", "refused-slots", "refused-option", "down-submit"]
)
def test_parse_submit_classifies_and_quotes_errors(name):
    error = make_adapter({}).parse_submit(RECORDINGS[name], make_submission())
    assert (error.kind, error.reason) == (name.partition("-")[0], RECORDINGS[name].stderr.decode().splitlines()[0])


@pytest.mark.parametrize(
    ("reply", "expected_reports"),
    [
        (RECORDINGS["status-empty"], []),
        (RECORDINGS["down-status"], None),
        (CommandResult(0, b"", b"No unfinished job found\n"), []),
        (CommandResult(255, b"", b"No unfinished job found\n"), []),
        (CommandResult(255, b"", b"LSF is down. Please wait ...\n"), None),
        (CommandResult(0), None),
    ],
)
def test_parse_status_distinguishes_an_empty_queue_from_a_failure(reply, expected_reports):
    assert make_adapter({}).parse_status(reply, "sp-") == expected_reports


def test_parse_status_rejects_every_truncation():
    adapter, reply = make_adapter({}), RECORDINGS["status-states"]
    for length in range(len(reply.stdout.rstrip())):
        assert adapter.parse_status(replace(reply, stdout=reply.stdout[:length]), "sp-") is None


def test_parse_history_skips_unknown_jobs():
    assert summarize_reports(make_adapter({}).parse_history(RECORDINGS["history"])) == [
        ("31", "sp-exit", 0, "ended", "vm"),
        ("27[1]", "sp-array", 0, "ended", "vm"),
        ("32", "sp-killed", 0, "ended", "vm"),
    ]


@pytest.mark.parametrize(
    ("record", "expected_fields"),
    [
        ({"STAT": "RUN", "EXEC_HOST": "4*n1:4*n2", "RUNTIMELIMIT": "90.0/n1"}, {"node": "n1", "walltime": 5400}),
        ({"STAT": "RUN", "RUNTIMELIMIT": "01:30:00"}, {"walltime": 5400}),
        ({"STAT": "UNKWN", "EXEC_HOST": "n1"}, {"state": "other", "down_node": "n1"}),
        ({"PEND_REASON": "New job is waiting for scheduling;"}, {"reason": "New job is waiting for scheduling"}),
        ({"PEND_REASON": "Dependency condition invalid or never satisfied;"}, {"state": "unschedulable"}),
        ({"STAT": "EXIT", "EXIT_CODE": "3"}, {"termination_cause": "exited", "reason": "exited with status 3"}),
        ({"STAT": "EXIT", "EXIT_REASON": "TERM_OWNER: job killed by owner"}, {"termination_cause": "cancelled"}),
        ({"STAT": "EXIT", "EXIT_REASON": "TERM_RUNLIMIT: job killed"}, {"termination_cause": "walltime"}),
        (
            {"STAT": "EXIT", "EXIT_CODE": "130", "EXIT_REASON": "job killed after reaching LSF memory usage limit"},
            {"termination_cause": "memory"},
        ),
    ],
)
def test_parse_history_reads_the_fields_that_only_lsf_has(record, expected_fields):
    records = [{"JOBID": "1", "STAT": "PEND", "JOB_NAME": "sp-1"} | record]
    reply = CommandResult(0, json.dumps({"COMMAND": "bjobs", "JOBS": 1, "RECORDS": records}).encode())
    (report,) = make_adapter(IBM_BANNER).parse_history(reply)
    assert {name: getattr(report, name) for name in expected_fields} == expected_fields
