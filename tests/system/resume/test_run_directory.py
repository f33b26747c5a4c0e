"""The location, permissions, relocation and copying of a run directory."""

import json
import os
import shutil
import signal
import stat
from pathlib import Path

import pytest

from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group
from tests.support.fault_tolerance import assert_all_done_on_first_attempt, start_and_kill_engine


def test_long_run_directory_path_with_special_characters_accepts_actions(harness):
    harness.add_local_site()
    run_directory = harness.work_directory / "a b?c#d%41é" / ("d" * 200)
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND))
    harness.start_engine("run", "run.toml", "--run", str(run_directory))
    harness.wait_for_starts(1)
    harness.run("pause", "--run", str(run_directory))
    assert harness.run_json("status")["state"] == "paused"
    harness.release_tasks()
    harness.wait_for_exit()
    assert (
        "too long"
        in harness.run("run", "run.toml", "--run", str(run_directory / ("e" * 250)), expected_exit_code=2).stderr
    )


@pytest.mark.parametrize("name", ["lock", "reserve"])
def test_run_rejects_directory_with_conflicting_file_names(harness, name):
    harness.add_local_site()
    harness.write_run_file(make_task_group("true"))
    (harness.work_directory / name).write_text("user data")
    assert f'"{name}"' in harness.run("run", "run.toml", "--run", ".", expected_exit_code=2).stderr
    assert (harness.work_directory / name).read_text() == "user data"


def test_run_files_are_private_in_shared_directory(harness):
    site = harness.add_site("local")
    run_directory = harness.work_directory / "shared"
    (run_directory / "unrelated").mkdir(parents=True)
    (harness.work_directory / "in").write_text("secret")
    harness.write_run_file(
        make_task_group("echo secret; cp in out", inputs=["in"], outputs=["out"]), notify="echo secret"
    )
    previous_umask = os.umask(0)
    try:
        harness.run("run", "run.toml", "--run", "shared")
    finally:
        os.umask(previous_umask)
    paths = [*run_directory.iterdir(), *(site.sshd.home / "runs").iterdir()]
    assert [path.name for path in paths if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)] == ["unrelated"]


def test_socket_directory_is_private_and_removed_after_crash(harness):
    harness.add_local_site()
    start_and_kill_engine(harness, 1, make_task_group(WAIT_FOR_RELEASE_COMMAND))
    [lock_path] = Path(harness.env["HOME"]).rglob("runs/*/lock")
    socket_directory = Path(json.loads(lock_path.read_text())["socket"]).parent
    assert stat.S_IMODE(socket_directory.stat().st_mode) == 0o700
    harness.run("cancel")
    assert not socket_directory.exists()


def start_run(harness, **site_config):
    harness.add_local_site(slots=2, **site_config)
    harness.write_run_file(make_task_group(f"{WAIT_FOR_RELEASE_COMMAND}; touch out-{{n}}", 4, outputs=["out-{n}"]))
    harness.start_engine("run", "run.toml", "--run", "original")
    harness.wait_for_task_count("running", 2)
    return harness.work_directory / "original"


def test_moving_run_directory_stops_engine_and_run_resumes(harness):
    run_directory = start_run(harness, workdir=str(harness.shared_directory))
    run_directory.rename(harness.work_directory / "moved")
    assert "has been moved or removed" in harness.wait_for_exit(3)
    harness.release_tasks()
    harness.run("resume", "--run", "moved")
    harness.assert_each_ran_once(4)


def test_stale_copy_of_run_directory_is_fenced(harness):
    run_directory = start_run(harness, workdir=str(harness.shared_directory))
    harness.kill_engine()
    shutil.copytree(run_directory, harness.work_directory / "backup")
    harness.release_tasks()
    harness.run("resume")
    assert "Another copy" in harness.run("resume", "--run", "backup", expected_exit_code=3).stderr
    assert_all_done_on_first_attempt(harness, 4)


def test_suspended_engine_is_fenced_by_resumed_copy(harness):
    run_directory = start_run(harness, workdir=str(harness.shared_directory))
    harness.engine.send_signal(signal.SIGSTOP)
    shutil.copytree(run_directory, harness.work_directory / "copy")
    harness.release_tasks()
    harness.run("resume", "--run", "copy")
    harness.engine.send_signal(signal.SIGCONT)
    assert "Another copy" in harness.wait_for_exit(3)
    harness.assert_each_ran_once(4)
