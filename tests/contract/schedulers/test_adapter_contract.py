"""The SchedulerAdapter contract, run against the test server of every registered batch scheduler.

The local adapter needs the worker's shell library; tests/integration/worker/test_local_scheduler.py covers it.
"""

import pytest
from msgspec.structs import replace

from tests.support.scheduler_adapters import JOB_PREFIX, AdapterFixture
from tests.support.servers.registry import SERVER_CLASSES, TESTED_SCHEDULER_NAMES
from tests.support.waiting import wait_until

SLEEP_SCRIPT = "exec sleep 300"


@pytest.fixture(scope="module", params=TESTED_SCHEDULER_NAMES)
def cluster(request, tmp_path_factory):
    with SERVER_CLASSES[request.param](tmp_path_factory.mktemp(request.param)) as server:
        yield AdapterFixture(server)


def test_describe_reports_dialect_and_node_size(cluster):
    assert cluster.limits.dialect
    assert cluster.limits.node_cores == 16


def test_detect_scheduler_accepts_own_server(cluster):
    programs = (*cluster.adapter.required_programs, *cluster.adapter.detection_programs)
    found_programs = {name for name in programs if cluster.server.run_shell(f"command -v {name}").exit_code == 0}
    assert found_programs >= set(cluster.adapter.required_programs)
    assert cluster.adapter.detect_scheduler(found_programs)


def test_detail_command_describes_array_element(cluster):
    adapter = cluster.adapter
    scheduler_ids = cluster.submit_jobs("detail", SLEEP_SCRIPT, array_size=2)
    cluster.wait_for_report(scheduler_ids[1], state="running")
    assert f"{JOB_PREFIX}detail" in cluster.server.run_shell(adapter.build_detail_command(scheduler_ids[1])).text

    def cancel_remaining_jobs():
        """Return whether no job is left. A job that is still starting can outlive the first cancel command."""
        cluster.cancel_jobs(*scheduler_ids)
        return not cluster.server.list_jobs()

    wait_until(cancel_remaining_jobs, 90)


@pytest.mark.parametrize("array_size", [1, 3])
def test_jobs_see_zero_based_index_node_name_and_distinct_id(cluster, array_size):
    adapter, name = cluster.adapter, f"size{array_size}"
    expressions = adapter.array_index_expression, adapter.node_name_expression, adapter.job_id_expression
    submission_count = cluster.server.count_submissions()
    scheduler_ids = cluster.submit_jobs(name, f"echo values {' '.join(expressions)}", array_size=array_size)
    reports = [cluster.wait_for_report(scheduler_id, state="ended") for scheduler_id in scheduler_ids]
    assert [(report.name, report.array_index) for report in reports] == [
        (JOB_PREFIX + name, index) for index in range(array_size)
    ]
    lines = [line for log in cluster.read_logs(name).values() for line in log.splitlines()]
    rows = sorted(line.split()[1:] for line in lines if line.startswith("values "))
    assert [(int(index), node) for index, node, _ in rows] == [(report.array_index, report.node) for report in reports]
    assert len({job_id for *_, job_id in rows}) == array_size
    assert cluster.server.count_submissions() == submission_count + 1


def test_status_is_filtered_by_prefix_and_cancel_ends_only_the_named_job(cluster):
    cancelled_id, other_id = (cluster.submit_jobs(name, SLEEP_SCRIPT)[0] for name in ("cancelled", "other"))
    cluster.wait_for_report(other_id, state="running")
    assert [report.scheduler_id for report in cluster.query_status(f"{JOB_PREFIX}other")] == [other_id]
    assert cluster.query_status("unused-") == []
    cluster.cancel_jobs(cancelled_id)
    expected_cause = "" if cluster.limits.dialect.startswith("volclava") else "cancelled"  # it has no EXIT_REASON
    cluster.wait_for_report(cancelled_id, state="ended", termination_cause=expected_cause)
    assert cluster.server.list_jobs() == [other_id]
    cluster.cancel_jobs(other_id, method="signal")
    wait_until(lambda: not cluster.server.list_jobs())


def test_parse_status_rejects_truncated_output(cluster):
    reply = cluster.server.run_shell(cluster.adapter.build_status_command(JOB_PREFIX))
    assert cluster.adapter.parse_status(reply, JOB_PREFIX) is not None
    for length in range(0, len(reply.stdout.rstrip()), 5):
        assert cluster.adapter.parse_status(replace(reply, stdout=reply.stdout[:length]), JOB_PREFIX) is None


def test_unknown_queue_is_refused_without_creating_a_job(cluster):
    submission_count = cluster.server.count_submissions()
    assert cluster.try_submit("refused", queue="nonexistent").kind == "refused"
    assert cluster.server.count_submissions() == submission_count
