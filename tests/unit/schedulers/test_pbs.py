"""PbsAdapter, on recorded command results and on truncated and modified copies."""

import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sitepilot_engine.model.batch_jobs import NodeType, SchedulerLimits, SchedulerQueue
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.schedulers.adapter import AcceptedSubmission
from sitepilot_engine.schedulers.pbs.adapter import PbsAdapter
from tests.support.scheduler_adapters import load_pbs_recording, make_submission


def make_adapter(dialect="openpbs"):
    pbs = PbsAdapter()
    pbs.parse_description(load_pbs_recording("describe", dialect), "")
    return pbs


def edit_recording(name, old, new):
    reply = load_pbs_recording(name)
    assert old in reply.text
    return CommandResult(reply.exit_code, reply.text.replace(old, new).encode(), reply.stderr)


def index_by_job_number(reports):
    return {report.scheduler_id.partition(".")[0]: report for report in reports}


def get_resource_arguments(pbs, **request):
    arguments = shlex.split(pbs.build_submit_command(make_submission(**request)))
    return [arguments[index + 1] for index, argument in enumerate(arguments) if argument == "-l"]


def test_parse_description_reads_openpbs_limits():
    assert PbsAdapter().parse_description(load_pbs_recording("describe"), "") == SchedulerLimits(
        node_types=dict.fromkeys(["", "workq", "short"], NodeType(16, 16 << 30, gpus=2)),
        dialect="OpenPBS 23.06.06",
        queues=(
            SchedulerQueue(name="workq", default=True, max_walltime=172800),
            SchedulerQueue(name="short", max_walltime=600),
        ),
        node_cores=16,
        node_memory=16 << 30,
        node_sizes=((16, 16 << 30),),
    )


def test_parse_description_reads_torque_limits():
    pbs = PbsAdapter()
    limits = pbs.parse_description(load_pbs_recording("describe", "torque"), "")
    assert (limits.dialect, limits.node_cores, limits.node_memory) == ("Torque master", 16, 25272467456)
    assert pbs.max_array_size == 1000


@pytest.mark.parametrize(
    ("version", "dialect", "command_fragment"),
    [("2022.1.3", "PBS Pro 2022.1.3", "qstat -f -w -t -u"), ("PBSPro_13.1.0", "PBS Pro 13.1.0", "qselect -u")],
)
def test_status_command_matches_pbs_pro_version(version, dialect, command_fragment):
    pbs = PbsAdapter()
    assert pbs.parse_description(edit_recording("describe", "23.06.06", version), "").dialect == dialect
    assert command_fragment in pbs.build_status_command("sp-")


def test_parse_description_detects_dialect_while_server_is_down():
    pbs = PbsAdapter()
    assert pbs.parse_description(load_pbs_recording("down-describe"), "") == SchedulerLimits()
    assert "-u" in pbs.build_status_command("sp-")


@pytest.mark.parametrize(
    ("dialect", "directives", "expected"),
    [
        ("openpbs", (), ["select=1:ncpus=4:mem=1025mb:ngpus=1", "walltime=25:00:01"]),
        ("openpbs", ("#PBS -l select=2:ncpus=8",), ["walltime=25:00:01", "select=2:ncpus=8"]),
        ("openpbs", ("-l mem=9gb,walltime=5",), ["ncpus=4", "ngpus=1", "mem=9gb,walltime=5"]),
        ("torque", (), ["nodes=1:ppn=4:gpus=1", "mem=1025mb", "walltime=25:00:01"]),
        ("torque", ("-lnodes=2:ppn=8",), ["mem=1025mb", "walltime=25:00:01"]),
    ],
)
def test_directives_override_requested_resources(dialect, directives, expected):
    request = {"cores": 4, "gpus": 1, "memory": 2**30 + 1, "walltime": 90000.5, "directives": directives}
    assert get_resource_arguments(make_adapter(dialect), **request) == expected


def test_commands_use_dialect_specific_options():
    pbs, torque = make_adapter(), make_adapter("torque")
    assert " -J 0-2 " in pbs.build_submit_command(make_submission(3))
    assert " -t 0-2 " in torque.build_submit_command(make_submission(3))
    assert (pbs.build_history_command(["1.h"]), torque.build_history_command(["1.h"])) == (
        "qstat -x -f 1.h",
        "qstat -f 1.h",
    )
    assert (pbs.build_cancel_command(["1.h"], "force"), torque.build_cancel_command(["1.h"], "force")) == (
        "qdel -W force 1.h",
        "qdel -p 1.h",
    )


@pytest.mark.parametrize(
    ("invalid_submission", "reason_fragment"),
    [
        (make_submission(2, restarts=False), "restarts are forbidden"),
        (make_submission(directives=("-A 'lab",)), "directive cannot be read"),
        (make_submission(queue="long@elsewhere"), "another server"),
    ],
)
def test_invalid_submission_is_refused_without_running_qsub(invalid_submission, reason_fragment):
    pbs = make_adapter()
    process = subprocess.run(
        ["/bin/sh", "-c", pbs.build_submit_command(invalid_submission)], env={"PATH": "/nowhere"}, capture_output=True
    )
    error = pbs.parse_submit(CommandResult(process.returncode, process.stdout, process.stderr), invalid_submission)
    assert error.kind == "refused"
    assert reason_fragment in error.reason


def test_commands_target_the_server_of_a_remote_queue():
    pbs = PbsAdapter()
    pbs.parse_description(load_pbs_recording("describe"), "short@far")
    assert "-q short@far" in pbs.build_submit_command(make_submission(queue="short"))
    assert '-u "$(id -un)" @far' in pbs.build_status_command("sp-")


def test_submitted_ids_match_status_ids():
    pbs = make_adapter()
    scheduler_ids = pbs.parse_submit(load_pbs_recording("submit"), make_submission()).scheduler_ids
    scheduler_ids += pbs.parse_submit(load_pbs_recording("submit-array"), make_submission(4)).scheduler_ids
    assert (
        list(scheduler_ids)
        == [report.scheduler_id for report in pbs.parse_status(load_pbs_recording("status-states"), "sp-")][:5]
    )


@pytest.mark.parametrize(
    ("dialect", "name"),
    [("openpbs", f"refused-{cause}") for cause in ("account", "disabled", "option", "queue", "resource", "walltime")]
    + [("openpbs", name) for name in ("full-queue", "full-user", "down-submit")]
    + [("torque", name) for name in ("refused-nodes", "refused-option", "refused-queue", "full-user", "down-submit")],
)
def test_parse_submit_classifies_and_quotes_errors(dialect, name):
    reply = load_pbs_recording(name, dialect)
    error = make_adapter(dialect).parse_submit(reply, make_submission())
    assert error.kind == name.partition("-")[0]
    assert reply.stderr.decode().strip().splitlines()[0] in error.reason


@pytest.mark.parametrize(
    "reply",
    [
        CommandResult(0),
        CommandResult(137),
        CommandResult(0, b"12.head\n13.head\n"),
        CommandResult(0, b"123\n"),
        CommandResult(0, b"123;east\n"),
        CommandResult(1, b"12.head\n", b"invalid"),
        CommandResult(1, b"", b"qsub: Socket timed out on send/recv operation"),
        CommandResult(1, b"", b"qsub: End of File"),
        CommandResult(1, b"", b"Connection timed out\nqsub: cannot connect to server head"),
    ],
)
def test_parse_submit_reports_ambiguous_result_as_indeterminate(reply):
    assert make_adapter().parse_submit(reply, make_submission()).kind == "indeterminate"


def test_parse_submit_ignores_wrapper_output():
    pbs = make_adapter()
    wrapper_reply = CommandResult(0, b"Warning: 95.5 of 100 hours used\n2027\n123.localhost\n")
    assert pbs.parse_submit(wrapper_reply, make_submission()) == AcceptedSubmission(("123.localhost",))
    pbs.parse_status(load_pbs_recording("status-states"), "sp-")
    assert pbs.parse_submit(CommandResult(0, b"123\n"), make_submission()) == AcceptedSubmission(("123.localhost",))


@pytest.mark.parametrize(
    ("name", "job_number", "state", "cause", "reason_fragment"),
    [
        ("status-states", "0", "running", "", ""),
        ("status-states", "1[0]", "ended", "exited", "status 0"),
        ("status-states", "2", "held", "", "held by a person"),
        ("status-states", "3", "unschedulable", "", "ncpus (R: 99 A: 16 T: 16)"),
        ("status-states", "4", "queued", "", "waiting for free resources"),
        ("status-states", "5", "queued", "", "the job before it"),
        ("status-states", "6", "queued", "", "start time"),
        ("status-states", "7[1]", "held", "", "held by a person"),
        ("status-states", "8[1]", "unschedulable", "", "never start"),
        ("status-states", "10", "other", "", "suspended"),
        ("status-arrays-waiting", "1007[1]", "queued", "", "the job before it"),
        ("status-nodes-offline", "1009", "queued", "", "Not enough free nodes"),
        ("status-halted", "1000", "failed_held", "launch", "too many failed attempts"),
        ("history", "17", "ended", "exited", "status 3"),
        ("history", "18", "ended", "walltime", "exceeded resource walltime"),
        ("history", "19", "ended", "memory", "more memory"),
        ("history", "20", "ended", "cancelled", "by pbstest@localhost"),
        ("history", "21", "ended", "cancelled", "deleted"),
        ("history", "22", "ended", "exited", "signal 9"),
        ("history-no-shell", "1001", "ended", "launch", "could not be executed"),
        ("history-not-executed", "1010", "ended", "launch", "could not be executed"),
        ("history-preempted", "1011", "ended", "preempted", "higher priority"),
    ],
)
def test_job_records_map_to_state_cause_and_reason(name, job_number, state, cause, reason_fragment):
    pbs, reply = make_adapter(), load_pbs_recording(name)
    report = index_by_job_number(
        pbs.parse_status(reply, "sp-") if name.startswith("status") else pbs.parse_history(reply)
    )[job_number]
    assert (report.state, report.termination_cause) == (state, cause)
    assert reason_fragment in report.reason


def test_parse_status_reads_start_count_node_and_walltime():
    (report,) = make_adapter().parse_status(load_pbs_recording("status-restarted"), "sp-")
    assert (report.start_count, report.node, report.walltime) == (2, "localhost", 172800)


def test_parse_status_ignores_stale_comment_of_requeued_job():
    qstat_output = load_pbs_recording("status-restarted").stdout.replace(b"job_state = R", b"job_state = Q")
    (report,) = make_adapter().parse_status(CommandResult(0, qstat_output), "sp-")
    assert (report.state, report.reason) == ("queued", "PBS requeued it")


def test_parse_status_reads_recorded_torque_states_and_array_ids():
    torque = make_adapter("torque")
    reports = torque.parse_status(load_pbs_recording("status", "torque"), "sp-")
    assert [(report.name, report.state, report.termination_cause) for report in reports] == [
        ("sp-walltime", "ended", "walltime"),
        ("sp-array", "ended", "exited"),
        ("sp-array", "running", ""),
        ("sp-held", "held", ""),
        ("sp-exit", "ended", "exited"),
        ("sp-deleted", "ended", "cancelled"),
        ("sp-next", "running", ""),
        ("sp-running", "running", ""),
        ("sp-waiting", "queued", ""),
    ]
    accepted = torque.parse_submit(load_pbs_recording("submit-array", "torque"), make_submission(2))
    assert accepted.scheduler_ids == (reports[1].scheduler_id, reports[2].scheduler_id)
    assert torque.parse_status(load_pbs_recording("down-status", "torque"), "sp-") is None


def test_parse_status_reads_torque_names_and_exit_statuses():
    reports = make_adapter("torque").parse_status(load_pbs_recording("status-from-source", "torque"), "sp-")
    assert [
        (report.name, report.array_index, report.state, report.termination_cause, report.node, report.start_count)
        for report in reports
    ] == [
        ("sp-array", 0, "running", "", "n2", 2),
        ("sp-array", 1, "queued", "", "", 0),
        ("sp-held", 0, "held", "", "", 0),
        ("sp-walltime", 0, "ended", "walltime", "n2", 0),
        ("sp-memory", 0, "ended", "memory", "n3", 0),
        ("sp-launch", 0, "ended", "launch", "n3", 0),
        ("sp-exiting", 0, "other", "", "n3", 0),
    ]


def test_signal_at_walltime_limit_is_classified_as_walltime():
    reply = edit_recording("history", "Exit_status = -29", "Exit_status = 271")
    assert index_by_job_number(make_adapter().parse_history(reply))["18"].termination_cause == "walltime"


def test_disabled_history_yields_no_termination_cause():
    element = index_by_job_number(make_adapter().parse_status(load_pbs_recording("status-history-off"), "sp-"))["36[0]"]
    assert (element.state, element.termination_cause, element.reason) == ("ended", "", "")
    assert make_adapter().parse_history(load_pbs_recording("history-off")) == []


def test_parse_status_filters_by_owner_and_prefix():
    assert "15" not in index_by_job_number(make_adapter().parse_status(load_pbs_recording("status-states"), "sp-"))
    assert (
        make_adapter().parse_status(edit_recording("status-states", "Job_Owner = pbstest", "Job_Owner = eve"), "sp-")
        == []
    )


def test_parse_status_keeps_unknown_states_and_skips_malformed_lines():
    reports = index_by_job_number(
        make_adapter().parse_status(edit_recording("status-states", "job_state = W", "job_state = ZZ\n???"), "sp-")
    )
    assert (reports["6"].state, reports["6"].raw_state, len(reports)) == ("other", "ZZ", 16)


def test_parse_status_distinguishes_empty_queue_from_failed_query():
    pbs = make_adapter()
    assert pbs.parse_status(load_pbs_recording("status-empty"), "sp-") == []
    assert pbs.parse_status(load_pbs_recording("down-status"), "sp-") is None
    assert pbs.parse_status(CommandResult(0), "sp-") is None
    assert pbs.parse_status(CommandResult(0, b"--sitepilot-- pbstest\n"), "sp-") is None


def test_parse_status_rejects_truncated_record():
    qstat_output, end_marker, user = load_pbs_recording("status-history-off").stdout.rpartition(b"--sitepilot--")
    pbs = make_adapter()
    for end in range(len(qstat_output)):
        assert pbs.parse_status(CommandResult(0, qstat_output[:end]), "sp-") is None
        if not qstat_output[:end].endswith(b"\n\n"):
            assert pbs.parse_status(CommandResult(0, qstat_output[:end] + end_marker + user), "sp-") is None


@pytest.mark.parametrize(
    "reply",
    [
        CommandResult(2, b"", b"qstat: invalid option -- 'w'"),
        CommandResult(0, b"Job ID   Username Queue\n--sitepilot-- pbstest\n"),
    ],
)
def test_status_command_falls_back_if_qstat_rejects_an_option(reply):
    pbs = make_adapter()
    for fallback_command in ("(qstat -f -t &&", "(qstat -f &&", "(qstat -f &&"):
        assert pbs.parse_status(reply, "sp-") is None
        assert fallback_command in pbs.build_status_command("sp-")
    assert pbs.max_array_size == 1


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sampled_from(["describe", "history", "status-states"]), st.integers(0, 2500), st.binary(max_size=30))
def test_parsers_do_not_raise_on_corrupt_output(name, index, corrupt_bytes):
    original_output = load_pbs_recording(name).stdout
    reply = CommandResult(0, original_output[:index] + corrupt_bytes + original_output[index + 9 :])
    assert isinstance(PbsAdapter().parse_description(reply, ""), SchedulerLimits)
    assert len(make_adapter().parse_history(reply)) <= original_output.count(b"Job Id")
    assert len(make_adapter().parse_status(reply, "sp-") or ()) <= original_output.count(b"Job Id")
