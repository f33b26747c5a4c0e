"""PbsAdapter against a PBS server, whose responses must match the OpenPBS recordings."""

import itertools
import os
import re

import pytest

from sitepilot_engine.schedulers.pbs.adapter import PbsAdapter
from sitepilot_engine.schedulers.pbs.parser import parse_records
from tests.support.scheduler_adapters import AdapterFixture, load_pbs_recording
from tests.support.servers.pbs import PbsServer
from tests.support.waiting import wait_until

SLEEP_SCRIPT = "exec sleep 300"


class PbsFixture(AdapterFixture):
    """Names every job "sp-job", and gives each its own directory."""

    def __init__(self, server):
        super().__init__(server)
        self._job_counter = itertools.count()

    def prepare_job(self, body=SLEEP_SCRIPT, *, prefix="job", **fields):
        return self.prepare_submission("job", body, parent_name=f"{prefix}{next(self._job_counter)}", **fields)

    def submit_job(self, *body, **fields):
        """Return the scheduler id of a single job, or the ids of an array."""
        submission = self.prepare_job(*body, **fields)
        scheduler_ids = self.adapter.parse_submit(self.run_submit_command(submission), submission).scheduler_ids
        return scheduler_ids if len(scheduler_ids) > 1 else scheduler_ids[0]

    def wait_for_state(self, scheduler_id, state, **expected_fields):
        return self.wait_for_report(scheduler_id, state=state, **expected_fields)


@pytest.fixture
def site(tmp_path):
    with PbsServer(tmp_path) as server:
        yield PbsFixture(server)


def normalize_reply(reply):
    return reply.exit_code, *(
        re.sub(rb"\d+(?=(\[\])?\.localhost)", b"N", text) for text in (reply.stdout, reply.stderr)
    )


def summarize_report(report):
    return (
        report.state,
        report.raw_state,
        report.termination_cause,
        report.start_count,
        report.reason.partition(" (PBS: ")[0],
    )


def assert_as_recorded(report, recording_name, job_number):
    recorded = {
        report.scheduler_id: report for report in PbsAdapter().parse_history(load_pbs_recording(recording_name))
    }
    assert summarize_report(report) == summarize_report(recorded[f"{job_number}.localhost"])


def test_description_matches_recording(site):
    assert site.limits == PbsAdapter().parse_description(load_pbs_recording("describe"), "")
    assert site.query_status() == []


def test_qsub_responses_match_recordings(site):
    site.server.set_queue_limit(3)
    for name, options in {
        "refused-queue": {"queue": "nope"},
        "refused-walltime": {"queue": "short", "walltime": 3600},
        "refused-resource": {"directives": ("-l colour=red",)},
        "submit": {"cores": 2, "memory": 2**30, "walltime": 600, "account": "lab"},
        "submit-array": {"array_size": 2},
        "full-user": {},
    }.items():
        assert normalize_reply(site.run_submit_command(site.prepare_job(**options))) == normalize_reply(
            load_pbs_recording(name)
        )
    assert (site.server.count_submissions(), len(site.server.list_jobs())) == (2, 3)


def test_job_states_match_recordings(site):
    running_id, suspended_id = site.submit_job(), site.submit_job()
    element_ids = site.submit_job(f"[ {site.adapter.array_index_expression} = 0 ] || {SLEEP_SCRIPT}", array_size=2)
    held_element_ids = site.submit_job(array_size=2, directives=("-h",))
    site.wait_for_state(suspended_id, "running")
    site.server.run_as_manager(f"qsig -s suspend {suspended_id}")
    for scheduler_id, state, recorded_number in [
        (running_id, "running", "0"),
        (element_ids[0], "ended", "1[0]"),
        (element_ids[1], "running", "1[1]"),
        (site.submit_job(directives=("-h",)), "held", "2"),
        (site.submit_job(cores=99), "unschedulable", "3"),
        (site.submit_job(predecessor_id=running_id), "queued", "5"),
        (held_element_ids[1], "held", "7[1]"),
        (suspended_id, "other", "10"),
    ]:
        assert_as_recorded(site.wait_for_state(scheduler_id, state), "status-states", recorded_number)
    site.server.requeue_job(running_id)
    assert_as_recorded(site.wait_for_state(running_id, "running", start_count=2), "status-restarted", "1015")


def test_job_record_has_only_recorded_attributes(site):
    scheduler_id = site.submit_job("exit 3", account="lab", memory=2**30)
    site.wait_for_state(scheduler_id, "ended")
    recorded = parse_records(load_pbs_recording("history").text + load_pbs_recording("status-states").text, "Job Id: ")
    assert set(
        parse_records(site.server.run_shell(site.adapter.build_history_command([scheduler_id])).text, "Job Id: ")[
            scheduler_id
        ]
    ) <= set().union(*recorded.values())


def test_terminations_match_recordings(site):
    ids_by_method = {method: site.submit_job() for method in ("cancel", "signal", "force")}
    ids_by_recorded_number = {
        "16": site.submit_job("true"),
        "17": site.submit_job("exit 3"),
        "18": site.submit_job(walltime=1),
    }
    for method, scheduler_id in ids_by_method.items():
        site.wait_for_state(scheduler_id, "running")
        assert normalize_reply(site.cancel_jobs(scheduler_id, method=method)) == normalize_reply(
            load_pbs_recording(method)
        )
    for recorded_number, scheduler_id in (
        ids_by_recorded_number
        | {"20": ids_by_method["cancel"], "22": ids_by_method["signal"], "24": ids_by_method["force"]}
    ).items():
        assert_as_recorded(site.wait_for_state(scheduler_id, "ended"), "history", recorded_number)
    assert "=>> PBS: job killed: walltime" in site.read_logs("job")["log"]
    for name, scheduler_id in (
        ("cancel-finished", ids_by_recorded_number["16"]),
        ("cancel-unknown", "999999.localhost"),
    ):
        assert normalize_reply(site.cancel_jobs(scheduler_id)) == normalize_reply(load_pbs_recording(name))
    finished_reply = site.server.run_shell(f"qstat -f {ids_by_recorded_number['16']}")
    assert normalize_reply(finished_reply)[::2] == normalize_reply(load_pbs_recording("finished"))[::2]


def test_deleted_held_job_matches_recording(site):
    scheduler_id = site.submit_job(directives=("-h",))
    site.cancel_jobs(scheduler_id)
    (recorded,) = PbsAdapter().parse_history(load_pbs_recording("history-deleted"))
    assert (
        summarize_report(site.wait_for_state(scheduler_id, "ended"))
        == summarize_report(recorded)
        == ("ended", "F", "cancelled", 0, "deleted")
    )


def test_dependency_on_purged_job_is_dropped_without_history(site):
    site.server.set_history_enabled(False)
    first_id = site.submit_job("true")
    wait_until(lambda: site.query_status() == [])
    assert normalize_reply(site.server.run_shell(site.adapter.build_history_command([first_id]))) == normalize_reply(
        load_pbs_recording("history-off")
    )
    site.submit_job("echo second", predecessor_id=first_id)
    wait_until(lambda: site.read_logs("job") == {"log": "second\n"})
    element_ids = site.submit_job(f"[ {site.adapter.array_index_expression} = 0 ] || {SLEEP_SCRIPT}", array_size=2)
    wait_until(
        lambda: any(
            summarize_report(report)[:3] == ("ended", "X", "")
            for report in site.query_status()
            if report.scheduler_id == element_ids[0]
        )
    )


def test_job_waits_for_held_predecessor(site):
    order_path = site.server.workdir / "order"
    first_id = site.submit_job(f"echo first >>{order_path}; exit 1", directives=("-h",))
    second_id = site.submit_job(f"echo second >>{order_path}", predecessor_id=first_id)
    site.server.release_job(first_id)
    site.wait_for_state(second_id, "ended")
    assert order_path.read_text() == "first\nsecond\n"


def test_job_survives_server_restart(site):
    scheduler_id = site.submit_job()
    site.wait_for_state(scheduler_id, "running")
    site.server.stop()
    assert normalize_reply(site.server.run_shell(site.adapter.build_status_command("sp-"))) == normalize_reply(
        load_pbs_recording("down-status")
    )
    assert site.try_submit("down").kind == "down"
    site.server.start()
    assert site.wait_for_state(scheduler_id, "running").start_count == 1


@pytest.mark.parametrize("prefix", ["plain", "a b'\"$x%j:,é[1]\\`^array_index^\n#PBS -h"])
def test_output_is_written_to_job_directory(site, prefix):
    body = f'echo "{site.adapter.array_index_expression}" "{site.adapter.node_name_expression}"; echo err >&2'
    node = site.wait_for_state(site.submit_job(body, prefix=prefix), "ended").node
    assert site.read_logs("job") == {"log": f"0 {node}\nerr\n"}
    for element_id in site.submit_job(body, prefix=prefix, array_size=2):
        site.wait_for_state(element_id, "ended")
    assert site.read_logs("job") == {f"log.{index}": f"{index} {node}\nerr\n" for index in range(2)}


def test_directive_cannot_override_job_name_or_restarts(site):
    scheduler_id = site.submit_job(restarts=False, directives=("-N mine -r y", "-l mem=1gb"))
    assert site.wait_for_state(scheduler_id, "running").name == "sp-job"
    assert "Rerunable = False" in site.server.run_shell(f"qstat -f {scheduler_id}").text


def test_job_on_hung_node_is_purged_by_force_only_once_the_node_is_down(tmp_path):
    with PbsServer(tmp_path, ("a", "b"), real=False) as server:
        site = PbsFixture(server)
        scheduler_ids = [site.submit_job(), site.submit_job()]
        assert [site.wait_for_state(scheduler_id, "running").node for scheduler_id in scheduler_ids] == ["a", "b"]
        server.ignore_qdel(scheduler_ids[0])
        for method in ("cancel", "signal", "force"):
            site.cancel_jobs(*scheduler_ids, method=method)
        wait_until(lambda: server.list_jobs() == scheduler_ids[:1])
        server.mark_node_down("a")
        site.wait_for_state(scheduler_ids[0], "other", reason="node a is down")
        assert normalize_reply(site.cancel_jobs(scheduler_ids[0])) == normalize_reply(
            load_pbs_recording("cancel-node-down")
        )
        site.cancel_jobs(scheduler_ids[0], method="force")
        assert server.list_jobs() == []


def test_status_query_works_with_minimal_qstat(tmp_path):
    qstat = tmp_path / "qstat"
    qstat.write_text('#!/bin/sh\n[ "$*" = -f ] || { echo "usage: qstat -f" >&2; exit 2; }\ncat "$0.jobs"\n')
    qstat.chmod(0o755)
    (tmp_path / "qstat.jobs").write_text("")
    with PbsServer(tmp_path, real=False) as server:
        server.env = {"PATH": f"{tmp_path}:{os.defpath}"}
        site = PbsFixture(server)
        assert (site.limits.dialect, site.query_status(), site.query_status()) == ("PBS", None, [])
        (tmp_path / "qstat.jobs").write_text("Job Id: 1\n    Job_Name = sp-job\n    job_state = R\n")
        assert [(report.scheduler_id, report.state) for report in site.query_status()] == [("1", "running")]
