"""SlurmAdapter, on recorded command results and on truncated and modified copies."""

import pytest
from msgspec.structs import replace

from sitepilot_engine.model.batch_jobs import SchedulerLimits, SchedulerQueue
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.schedulers.slurm.adapter import SlurmAdapter
from tests.support.scheduler_adapters import load_recordings, make_submission

SLURM_22, SLURM_24 = load_recordings("slurm/22.05"), load_recordings("slurm/24.11")
parametrize_versions = pytest.mark.parametrize("recordings", [SLURM_22, SLURM_24], ids=["22.05", "24.11"])


def make_adapter(recordings):
    adapter = SlurmAdapter()
    adapter.parse_description(recordings["describe"], "")
    return adapter


def index_by_name(reports):
    return {report.name.removeprefix("sp-"): report for report in reports}


def make_status_reply(*rows):
    return CommandResult(
        0, SLURM_22["status-empty"].stdout.replace(b"@end", "".join(f"{row}\n" for row in rows).encode() + b"@end")
    )


@parametrize_versions
def test_parse_description_reads_queues_and_node_sizes(recordings):
    limits = SlurmAdapter().parse_description(recordings["describe"], "")
    assert limits.dialect in ("Slurm 22.05.8", "Slurm 24.11.5")
    assert limits.queues == (
        SchedulerQueue(name="main", default=True, max_walltime=3600),
        SchedulerQueue(name="long", max_walltime=172800),
    )
    assert (limits.node_cores, limits.node_memory) == (8, 16000 * 2**20)
    assert make_adapter(recordings).max_array_size == 1001
    assert SlurmAdapter().parse_description(CommandResult(127, stderr=b"sinfo: not found"), "") == SchedulerLimits()


@parametrize_versions
def test_parse_submit_returns_ids_or_error_kind(recordings):
    adapter = make_adapter(recordings)
    assert adapter.parse_submit(recordings["submit-one"], make_submission()).scheduler_ids == ("1",)
    assert adapter.parse_submit(recordings["submit-array"], make_submission(2)).scheduler_ids == ("2_0", "2_1")
    expected_kinds = {"queue": "refused", "memory": "refused", "directive": "refused", "down": "down"}
    if recordings is SLURM_24:
        expected_kinds |= {"account": "refused", "denied": "refused", "full": "full"}
    assert {
        case: adapter.parse_submit(recordings[f"submit-{case}"], make_submission()).kind for case in expected_kinds
    } == expected_kinds


@pytest.mark.parametrize(
    ("stdout", "scheduler_id"),
    [
        ("123", "123"),
        ("123;ci\n", "123"),
        ("123;east\n", "123;east"),
        ("Submitted batch job 123 on cluster east\n", "123;east"),
        ("Warning: 95 of 100 hours used\nSubmitted batch job 123\n", "123"),
    ],
)
def test_parse_submit_accepts_each_id_format(stdout, scheduler_id):
    assert make_adapter(SLURM_24).parse_submit(CommandResult(0, stdout.encode()), make_submission()).scheduler_ids == (
        scheduler_id,
    )


@pytest.mark.parametrize(
    "reply",
    [
        CommandResult(0),
        CommandResult(0, b"95\n123\n"),
        CommandResult(137),
        CommandResult(1, b"123\n", b"sbatch: error: the site's hook failed"),
        CommandResult(1, stderr=b"sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"),
        CommandResult(1, stderr=b"sbatch: error: Unable to contact slurm controller (receive failure)"),
    ],
)
def test_parse_submit_reports_ambiguous_result_as_indeterminate(reply):
    assert SlurmAdapter().parse_submit(reply, make_submission()).kind == "indeterminate"


@parametrize_versions
def test_parse_status_maps_job_states(recordings):
    reports = index_by_name(make_adapter(recordings).parse_status(recordings["status"], "sp-"))
    expected = {
        "one": ("ended", "exited", 1, "status 3"),
        "killed": ("ended", "killed", 1, "signal 9"),
        "slow": ("ended", "walltime", 1, "TIMEOUT"),
        "cancelled": ("ended", "cancelled", 1, "CANCELLED"),
        "withdrawn": ("ended", "cancelled", 0, "CANCELLED"),
        "memory": ("ended", "launch", 0, "BadConstraints"),
        "long": ("unschedulable", "", 0, "above the queue's limit"),
        "held": ("held", "", 0, "its owner"),
        "after": ("queued", "", 0, "earlier job"),
        "again": ("running", "", 2, "requeued"),
        "suspended": ("other", "", 1, ""),
    } | (
        {"qos": ("unschedulable", "", 0, "QOSMaxWall")}
        if recordings is SLURM_24
        else {"lost": ("ended", "launch", 1, "work directory"), "big": ("unschedulable", "", 0, "no node")}
    )
    for name, (state, cause, start_count, reason_fragment) in expected.items():
        report = reports[name]
        assert (report.state, report.termination_cause, report.start_count) == (state, cause, start_count), name
        assert reason_fragment in report.reason


@parametrize_versions
def test_parse_status_distinguishes_empty_queue_from_failed_query(recordings):
    assert SlurmAdapter().parse_status(recordings["status-empty"], "sp-") == []
    assert SlurmAdapter().parse_status(recordings["status"], "another-") == []
    assert SlurmAdapter().parse_status(recordings["status-down"], "sp-") is None
    complete_reply = recordings["status"]
    assert not any(
        SlurmAdapter().parse_status(replace(complete_reply, stdout=complete_reply.stdout[:length]), "sp-") is not None
        for length in range(len(complete_reply.stdout))
    )


def test_parse_status_rejects_empty_or_truncated_squeue_output():
    for squeue_output in (
        "",
        "JOBID|STATE|REA",
        make_status_reply("7|RUNNING|No").text.split("\n", 1)[1].partition("\n@end")[0],
    ):
        for line_ending in ("", "\n"):
            assert (
                SlurmAdapter().parse_status(
                    CommandResult(0, f"@cluster \n{squeue_output}{line_ending}@end\n@done\n".encode()), "sp-"
                )
                is None
            )


def test_parse_status_skips_malformed_rows_and_keeps_unknown_states():
    reply = make_status_reply(
        "1|INVENTED|None|0|0|UNLIMITED|n1|sp-1|",
        "a warning",
        "2|RUNNING|None|0|0|5:00|n1|x|sp-2|",
        "3|PENDING|NewReason||0|1-02:03:04||sp-3|",
        "4|PENDING|launch failed requeued held|0:0|1|5:00||sp-4|",
        "5|OUT_OF_MEMORY|OutOfMemory|0:125|0|5:00|n1|sp-5|",
        "6|PREEMPTED|None|0:0|0|5:00|n1|sp-6|",
        "7|FAILED|RaisedSignal|0:53|0|5:00|n1|sp-7|",
    )
    assert [
        (report.scheduler_id, report.state, report.termination_cause, report.walltime)
        for report in SlurmAdapter().parse_status(reply, "sp-")
    ] == [
        ("1", "other", "", None),
        ("3", "queued", "", 93784),
        ("4", "failed_held", "launch", 300),
        ("5", "ended", "memory", 300),
        ("6", "ended", "preempted", 300),
        ("7", "ended", "launch", 300),
    ]


def test_invalid_account_is_unschedulable_only_with_accounting():
    reply = make_status_reply("1|PENDING|InvalidAccount|0|0|5:00||sp-1|")
    assert [make_adapter(recordings).parse_status(reply, "sp-")[0].state for recordings in (SLURM_22, SLURM_24)] == [
        "queued",
        "unschedulable",
    ]


def test_remote_cluster_is_queried_only_while_it_may_have_jobs():
    adapter = make_adapter(SLURM_24)
    assert "--clusters=east" in adapter.build_status_command("sp-")
    adapter.parse_status(SLURM_24["status-empty"], "sp-")
    assert "--clusters" not in adapter.build_status_command("sp-")
    adapter.parse_submit(CommandResult(1), make_submission())
    assert index_by_name(adapter.parse_status(SLURM_24["status"], "sp-"))["east"].scheduler_id == "1;east"
    assert "--clusters=east" in adapter.build_status_command("sp-")
    assert "scancel 5 && scancel --clusters=east 1)" in adapter.build_cancel_command(["5", "1;east"], "cancel")
    assert "scancel" not in adapter.build_cancel_command([], "cancel")


def test_parse_history_reads_termination_causes_and_start_counts():
    assert SlurmAdapter().parse_history(SLURM_22["history"]) == []
    reports = index_by_name(SlurmAdapter().parse_history(SLURM_24["history"]))
    assert {
        name: (reports[name].termination_cause, reports[name].start_count)
        for name in ("one", "slow", "again", "withdrawn")
    } == {
        "one": ("exited", 1),
        "slow": ("walltime", 1),
        "again": ("cancelled", 2),
        "withdrawn": ("cancelled", 0),
    }
    assert reports["east2"].scheduler_id == "2;east"
    assert "east" not in reports
