"""HtCondorAdapter against a real HTCondor pool."""

import pytest

from sitepilot_engine.schedulers.htcondor.adapter import HtCondorAdapter
from tests.support.scheduler_adapters import WAIT_FOR_SIGTERM_SCRIPT, AdapterFixture
from tests.support.servers.htcondor import HtCondorServer
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with HtCondorServer(tmp_path_factory.mktemp("htcondor")) as server:
        yield AdapterFixture(server)


def test_array_runs_in_directory_with_special_characters(pool):
    submission_count = pool.server.count_submissions()
    scheduler_ids = pool.submit_jobs(
        "array",
        f'echo {HtCondorAdapter.array_index_expression} {HtCondorAdapter.node_name_expression} "$HOME"; exit 3',
        array_size=2,
    )
    for index, scheduler_id in enumerate(scheduler_ids):
        report = pool.wait_for_report(scheduler_id, state="ended")
        assert (report.array_index, report.start_count, report.reason) == (index, 1, "the job exited with status 3")
        assert pool.read_job_file("array", f"log-{index}") == f"{index} {report.node} {pool.server.account.pw_dir}\n"
    assert pool.server.count_submissions() == submission_count + 1


def test_resources_and_directives_appear_in_job_ad(pool):
    fields = {"cores": 3, "gpus": 1, "memory": 2**30, "walltime": 90.5, "account": "lab.x", "excluded_nodes": ("bad",)}
    (scheduler_id,) = pool.submit_jobs("asks", directives=("requirements = Memory > 7", '+Flavour = "a b"'), **fields)
    ad = pool.server.run_shell(f"condor_q -long {scheduler_id}").text
    for line in ("Cpus = 3", "GPUs = 1", "Memory = 1024", "Duration = 91", 'Group = "lab.x"', 'Flavour = "a b"'):
        assert f"{line}\n" in ad
    assert '(Memory > 7) && TARGET.Machine != "bad"' in ad
    assert "GPUs" in pool.wait_for_report(scheduler_id, state="unschedulable").reason
    pool.server.hold_job(scheduler_id)
    pool.wait_for_report(scheduler_id, state="held")
    pool.cancel_jobs(scheduler_id)
    assert pool.wait_for_report(scheduler_id, state="ended", termination_cause="cancelled").start_count == 0


def test_invalid_submission_is_refused_with_reason(pool):
    for reason_fragment, fields in {
        "no queues": {"queue": "short"},
        "queue statement": {"directives": ("Queue 5",)},
        "accounting group": {"account": "a\nb"},
        "another workdir": {"parent_name": "$$(x)"},
        "/nonexistent": {"input_files": ("/nonexistent",)},
    }.items():
        error = pool.try_submit("refused", **fields)
        assert error.kind == "refused"
        assert reason_fragment in error.reason


def test_eviction_after_schedd_restart_reruns_only_restartable_job(pool):
    input_path = pool.server.workdir / "in, $(put)"
    input_path.write_text("input\n")
    (restartable_id,) = pool.submit_jobs("again", WAIT_FOR_SIGTERM_SCRIPT)
    (non_restartable_id,) = pool.submit_jobs("once", WAIT_FOR_SIGTERM_SCRIPT, restarts=False)
    started_path = pool.server.workdir / "started"
    body = f"cat in,* >notes; trap 'echo stopped >>notes; exit 143' TERM; : >{started_path}; sleep 300 & wait"
    (file_transfer_id,) = pool.submit_jobs("far", body, input_files=(str(input_path),), output_files=("notes",))
    wait_until(
        lambda: pool.read_job_file("again", "notes") and pool.read_job_file("once", "notes") and started_path.exists()
    )

    pool.server.stop()
    assert pool.query_status() is None
    assert pool.try_submit("down").kind == "down"
    pool.server.start()
    for scheduler_id in (restartable_id, non_restartable_id, file_transfer_id):
        wait_until(
            lambda scheduler_id=scheduler_id: (
                pool.server.run_shell(f"condor_q {scheduler_id} -af NumShadowStarts").text == "2\n"
            )
        )
        assert pool.wait_for_report(scheduler_id, state="running").start_count == 1
    shadow_log = pool.server.state_directory / "log/ShadowLog"
    wait_until(lambda: shadow_log.read_text().count("Reconnect SUCCESS") == 3)

    for scheduler_id in (non_restartable_id, file_transfer_id, restartable_id):
        pool.server.requeue_job(scheduler_id)
    assert "evicted" in pool.wait_for_report(restartable_id, state="running", start_count=2).reason
    for scheduler_id in (non_restartable_id, file_transfer_id):
        assert (
            pool.wait_for_report(
                scheduler_id, raw_state="Held", state="failed_held", termination_cause="preempted"
            ).start_count
            == 1
        )
    assert pool.read_job_file("once", "notes") == "started\nstopped\n"
    assert pool.read_job_file("far", "notes") == "input\nstopped\n"
    pool.cancel_jobs(restartable_id, non_restartable_id, file_transfer_id)
    wait_until(lambda: not {restartable_id, non_restartable_id, file_transfer_id} & set(pool.server.list_jobs()))


def test_periodic_eviction_increases_start_count(tmp_path):
    with HtCondorServer(tmp_path, eviction_seconds=1) as server:
        pool = AdapterFixture(server)
        (scheduler_id,) = pool.submit_jobs("loop", WAIT_FOR_SIGTERM_SCRIPT)
        wait_until(lambda: pool.read_job_file("loop", "notes").count("started") >= 2, timeout_seconds=60)
        assert pool.wait_for_report(scheduler_id).start_count >= 2


def test_memory_has_unit_and_account_selects_project(pool):
    submission = pool.prepare_submission("units", memory=2**30, account="lab", directives=("hold = true",))
    command = pool.adapter.build_submit_command(submission)
    reply = pool.server.run_shell(f"export _CONDOR_SUBMIT_REQUEST_MISSING_UNITS=error; {command}")
    (scheduler_id,) = pool.adapter.parse_submit(reply, submission).scheduler_ids
    assert pool.server.run_shell(f"condor_q {scheduler_id} -af RequestMemory ProjectName").text == "1024 lab\n"
    pool.cancel_jobs(scheduler_id)


@pytest.mark.parametrize(("directives", "expected_gibibytes"), [((), 10), (("request_disk = 2G",), 2)])
def test_disk_request_covers_transferred_inputs(pool, directives, expected_gibibytes):
    archive_path = pool.server.workdir / "work.tar"
    with archive_path.open("wb") as file:
        file.truncate(3 << 30)
    (scheduler_id,) = pool.submit_jobs(
        "disk", input_files=(str(archive_path),), directives=("hold = true", *directives)
    )
    assert int(pool.server.run_shell(f"condor_q {scheduler_id} -af RequestDisk").text) == expected_gibibytes << 20
    pool.cancel_jobs(scheduler_id)
