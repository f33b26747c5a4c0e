"""Full disks on a site and on the local machine."""

import signal

import pytest

from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group
from tests.support.fault_tolerance import (
    assert_all_done_on_first_attempt,
    find_worker_processes,
)
from tests.support.small_disk import SmallDisk


@pytest.fixture
def disk(harness):
    with SmallDisk(harness.work_directory / "small") as disk:
        harness.command = [*disk.get_launcher(harness.work_directory), *harness.command]
        yield disk


def test_initially_full_site_is_used_after_space_is_freed(harness, disk):
    harness.add_local_site(workdir=str(disk.path))
    disk.fill_space()
    harness.write_run_file(make_task_group("true", 3), retries=0)
    harness.start_engine()
    harness.wait_for_output("cannot write in the work directory")
    assert harness.get_site_status("here")["state"] == "frozen"
    disk.free_space()
    harness.wait_for_exit()
    assert_all_done_on_first_attempt(harness, 3)


@pytest.mark.parametrize("pack", [True, False])
def test_site_that_fills_up_is_frozen_and_uses_no_retry(harness, disk, pack):
    harness.add_local_site(workdir=str(disk.path), slots=2, pack=pack)
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 12), retries=0)
    harness.start_engine()
    harness.wait_for_starts(2)
    disk.fill_space()
    harness.release_tasks()
    harness.wait_for_output("frozen")
    assert any(text in harness.get_site_status("here")["reason"] for text in ("full", "space", "cannot write"))
    disk.free_space()
    harness.wait_for_exit()
    harness.assert_each_ran_once(12)


@pytest.mark.parametrize("exit_command", ["exit", "exit 0"])
def test_truncated_output_is_neither_success_nor_task_failure(harness, disk, exit_command):
    harness.add_local_site(workdir=str(disk.path), slots=1)
    harness.write_run_file(
        make_task_group(f"{WAIT_FOR_RELEASE_COMMAND}; seq 9999 >out; {exit_command}", outputs=["out"]), retries=1
    )
    harness.start_engine()
    harness.wait_for_starts(1)
    disk.fill_space()
    harness.release_tasks()
    harness.wait_for_output("frozen")
    disk.free_space()
    harness.wait_for_exit()
    assert "task" not in [attempt["blame"] for attempt in harness.get_attempts()["t"]]
    assert (harness.work_directory / "out").read_text().endswith("9999\n")


@pytest.mark.parametrize("restarts_engine", [False, True])
def test_full_local_disk_blocks_dispatch_without_blame(harness, disk, restarts_engine):
    harness.add_local_site(workdir=str(harness.shared_directory), slots=2)
    harness.write_run_file(
        make_task_group(f"{WAIT_FOR_RELEASE_COMMAND}; seq 9999 >small/out-{{n}}", 6, outputs=["small/out-{n}"]),
        retries=0,
    )
    harness.start_engine("run", "run.toml", "--run", "small/run")
    harness.wait_for_task_count("running", 2)
    disk.fill_space()
    harness.release_tasks()
    harness.wait_until(lambda: "this machine's disk is full" in harness.run_json("status")["reason"])
    if restarts_engine:
        harness.engine.send_signal(signal.SIGTERM)
        harness.wait_for_exit(3)
    assert harness.start_counts.total() <= 4
    disk.free_space()
    if restarts_engine:
        harness.start_engine("resume")
    harness.wait_for_exit()
    assert len({path.read_text() for path in disk.external_path.glob("out-*")}) == 1
    assert_all_done_on_first_attempt(harness, 6)


def test_outputs_stay_on_site_while_local_disk_is_full(harness, disk):
    harness.add_local_site()
    disk.fill_space()
    harness.write_run_file(make_task_group("seq 9999 >small/out", outputs=["small/out"]), retries=0, give_up_after="1s")
    harness.start_engine()
    assert "this machine could not store files" in harness.wait_for_exit(3)
    disk.free_space()
    harness.run("resume")
    assert (disk.external_path / "out").read_text().endswith("9999\n")
    assert_all_done_on_first_attempt(harness, 1)


@pytest.mark.parametrize("is_engine_alive", [True, False])
def test_cancel_works_on_full_local_disk(harness, disk, is_engine_alive):
    harness.add_local_site(workdir=str(harness.shared_directory))
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 2))
    harness.start_engine("run", "run.toml", "--run", "small/run")
    harness.wait_for_task_count("running", 2)
    if not is_engine_alive:
        harness.engine.terminate()
        harness.wait_for_exit(3)
    disk.fill_space()
    if is_engine_alive:
        harness.wait_for_output("this machine's disk is full")
    harness.run("cancel")
    harness.wait_for_exit(3)
    assert not find_worker_processes(harness)
