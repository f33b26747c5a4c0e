"""SlurmAdapter against a real Slurm cluster."""

import pytest

from sitepilot_engine.schedulers.slurm.adapter import SlurmAdapter
from tests.support.scheduler_adapters import SPECIAL_CHARACTER_TEXT, WAIT_FOR_SIGTERM_SCRIPT, AdapterFixture
from tests.support.servers.slurm import SlurmServer
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with SlurmServer(tmp_path_factory.mktemp("slurm"), nodes=("n1", "n2", "n3")) as server:
        # A user's profile may set these variables. They must not affect the adapter's commands.
        fixture = AdapterFixture(server)
        server.env |= {"SQUEUE_NAMES": "other", "SCANCEL_PARTITION": "other", "SBATCH_WAIT": "1"}
        yield fixture


@pytest.mark.parametrize("parent_name", [SPECIAL_CHARACTER_TEXT, "back\\slash %j", "line\nbreak"])
def test_array_runs_in_special_character_directory_and_avoids_excluded_nodes(cluster, parent_name):
    submission_count = cluster.server.count_submissions()
    body = f"echo {SlurmAdapter.array_index_expression} {SlurmAdapter.node_name_expression}; exit 3"
    scheduler_ids = cluster.submit_jobs(
        "array", body, parent_name=parent_name, array_size=2, excluded_nodes=("n1",), directives=("-x n2",)
    )
    for index, scheduler_id in enumerate(scheduler_ids):
        report = cluster.wait_for_report(scheduler_id, state="ended")
        assert (report.array_index, report.node, report.reason) == (
            index,
            "n3",
            "the job exited with status 3 (FAILED)",
        )
    lines = [line for log in cluster.read_logs("array").values() for line in log.splitlines()]
    assert sorted(lines) == ["0 n3", "1 n3"]
    assert cluster.server.count_submissions() == submission_count + 1


def test_resources_and_directives_appear_in_job_record(cluster):
    fields = {"cores": 3, "memory": 2**30, "walltime": 61, "queue": "long", "account": "lab", "restarts": False}
    (scheduler_id,) = cluster.submit_jobs(
        "asks", directives=("--hold", '--comment="a $b"', "#SBATCH -J mine"), **fields
    )
    job_record = cluster.server.run_shell(f"scontrol show job {scheduler_id}").text
    for fragment in ("CPUs/Task=3", "MinMemoryNode=1G", "Partition=long", "Account=lab", "Requeue=0", "Comment=a $b"):
        assert fragment in job_record
    report = cluster.wait_for_report(scheduler_id, state="held")
    assert (report.name, report.walltime) == ("sp-asks", 120)
    cluster.cancel_jobs(scheduler_id)
    assert cluster.wait_for_report(scheduler_id, state="ended", termination_cause="cancelled").start_count == 0


def test_requeued_job_keeps_its_id_and_blocks_its_successor(cluster):
    (scheduler_id,) = cluster.submit_jobs("again", WAIT_FOR_SIGTERM_SCRIPT)
    (successor_id,) = cluster.submit_jobs("next", predecessor_id=scheduler_id)
    wait_until(lambda: cluster.read_job_file("again", "notes"))
    del cluster.server.env["SQUEUE_NAMES"]
    cluster.server.requeue_job(scheduler_id)
    cluster.wait_for_report(scheduler_id, state="running", start_count=2)
    assert "earlier job" in cluster.wait_for_report(successor_id, state="queued").reason
    cluster.cancel_jobs(scheduler_id, method="signal")
    cluster.wait_for_report(scheduler_id, state="ended")
    cluster.wait_for_report(successor_id, state="ended", raw_state="COMPLETED")
    assert cluster.query_history(scheduler_id) == []


def test_job_survives_controller_restart(tmp_path):
    with SlurmServer(tmp_path, settings="MessageTimeout=2") as server:
        cluster = AdapterFixture(server)
        assert cluster.query_status() == []
        (scheduler_id,) = cluster.submit_jobs("long", WAIT_FOR_SIGTERM_SCRIPT)
        wait_until(lambda: cluster.read_job_file("long", "notes"))
        server.stop()
        assert cluster.query_status() is None
        server.start()
        assert cluster.wait_for_report(scheduler_id, state="running").start_count == 1
        assert server.list_jobs() == [scheduler_id]
