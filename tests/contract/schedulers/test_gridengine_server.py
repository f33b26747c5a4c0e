"""GridEngineAdapter against a real cell."""

import re

import pytest

from tests.support.scheduler_adapters import AdapterFixture
from tests.support.servers.gridengine import GridEngineServer
from tests.support.waiting import wait_until

SLEEP_SCRIPT = "exec sleep 300"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with GridEngineServer(tmp_path_factory.mktemp("gridengine")) as server:
        yield AdapterFixture(server)


def get_job_attributes(cluster, scheduler_id):
    return dict(
        re.findall(r"^([\w ]+): +(.*)", cluster.server.run_shell(f"qstat -j {scheduler_id}").text, re.MULTILINE)
    )


def test_request_uses_single_node_environment_and_per_slot_memory(cluster):
    body = 'echo "$NSLOTS $PE $(ulimit -v)"'
    (scheduler_id,) = cluster.submit_jobs("sized", body, parent_name="plain", cores=4, memory=2**31, walltime=90)
    cluster.wait_for_report(scheduler_id, state="ended", termination_cause="exited", walltime=90)
    assert cluster.read_logs("sized") == {"log": f"4 smp {2**21}\n"}


def test_directives_select_environment_and_memory_resource(cluster):
    directives = ("#$ -h -pe mpi", "-l h_data", "-N mine -r y")
    (scheduler_id,) = cluster.submit_jobs("chosen", cores=2, memory=2**30, restarts=False, directives=directives)
    assert cluster.wait_for_report(scheduler_id, state="held").name == "sp-chosen"
    attributes = get_job_attributes(cluster, scheduler_id)
    assert (attributes["parallel environment"], attributes["hard resource_list"]) == ("mpi range: 2", "h_data=512M")
    assert attributes["restart"] == "n"


@pytest.mark.parametrize(
    ("fields", "expected_reason"),
    [
        ({"cores": 17}, "the largest has 16"),
        ({"walltime": 49 * 3600}, "exceeds the queue's limit of 172800 s"),
        ({"nodes": 2, "ranks": 4}, "no parallel environment has the allocation_rule 2"),
        ({"gpus": 1}, "no resource is named gpu"),
        ({"directives": ("-l colour=red",)}, 'unknown resource "colour"'),
        ({"directives": ("-zz",)}, "invalid option"),
        ({"directives": ("-l 'a",)}, "a directive cannot be read"),
    ],
)
def test_job_that_could_never_start_is_refused(cluster, fields, expected_reason):
    error = cluster.try_submit("refused", **fields)
    assert error.kind == "refused"
    assert expected_reason in error.reason


def test_error_state_is_a_launch_failure_with_its_reason(cluster):
    scheduler_ids = cluster.submit_jobs("error", array_size=2, directives=("-wd /nonexistent",))
    for scheduler_id in scheduler_ids:
        report = cluster.wait_for_report(scheduler_id, state="failed_held", termination_cause="launch")
        assert "can't chdir to /nonexistent" in report.reason
    cluster.cancel_jobs(*scheduler_ids)
    cluster.wait_for_report(scheduler_ids[1], state="ended", termination_cause="launch", start_count=0)


def test_job_waits_for_predecessor_and_avoids_excluded_node(cluster):
    node = cluster.server.node
    (excluded_id,) = cluster.submit_jobs("excluded", excluded_nodes=(node,), directives=(f"-l h={node}",))
    (successor_id,) = cluster.submit_jobs("successor", predecessor_id=excluded_id)
    (other_id,) = cluster.submit_jobs("other", excluded_nodes=("n8", "n9"))
    cluster.wait_for_report(other_id, state="ended", termination_cause="exited")
    cluster.wait_for_report(excluded_id, state="queued")
    cluster.wait_for_report(successor_id, state="queued", reason="waiting for the job before it to end")
    cluster.cancel_jobs(excluded_id)
    cluster.wait_for_report(successor_id, state="ended", termination_cause="exited")


def test_history_counts_the_starts_of_a_rescheduled_job(cluster):
    (scheduler_id,) = cluster.submit_jobs(
        "rescheduled", f'echo started; [ "$RESTARTED" = 0 ] && {SLEEP_SCRIPT}; exit 3'
    )
    wait_until(lambda: any(cluster.read_logs("rescheduled").values()))
    cluster.server.requeue_job(scheduler_id)
    cluster.wait_for_report(scheduler_id, state="ended", reason="exited with status 3", start_count=2)


@pytest.mark.long
def test_job_on_unreachable_node_is_reported(tmp_path):
    with GridEngineServer(tmp_path) as server:
        cluster = AdapterFixture(server)
        (scheduler_id,) = cluster.submit_jobs("stranded", SLEEP_SCRIPT)
        cluster.wait_for_report(scheduler_id, raw_state="r")
        server.stop_node()
        cluster.wait_for_report(scheduler_id, state="other", down_node=server.node)
        cluster.cancel_jobs(scheduler_id)
        cluster.wait_for_report(scheduler_id, raw_state="dr")
        cluster.cancel_jobs(scheduler_id, method="force")
        assert server.list_jobs() == []
