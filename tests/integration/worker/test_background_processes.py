"""An attempt ends only when the processes that its command left have exited or were killed."""

import os
import signal
import sys

import pytest

from sitepilot_engine.model.plan import Output
from tests.support.worker import WAIT_FOR_RELEASE_COMMAND, get_parent_pid, is_process_alive

WRITER = "sh -c 'for n in 1 2 3; do sleep 0.1; echo $n; done'"
SHORT_IDLE_TIMEOUT = "sp_background_idle_timeout=300000"


def test_attempt_ends_after_its_background_writer(worker):
    worker.start()
    commands = [
        f"{WRITER} >out &",
        f"(setsid {WRITER} >out 2>&1 &); exit",
        f"(cd / && env -i PATH=$PATH setsid {WRITER} &) >out 2>&1; exit",
        f"sleep 1; (setsid {WRITER} >out 2>&1 &); exit",
    ]
    if worker.shell == "bash":
        commands.append("seq 3 > >(while read -r n; do sleep 0.1; echo $n; done >out)")
    for command in commands:
        end, _ = worker.run_attempt(command, outputs=(Output("out"),))
        assert (end.exit_code, (worker.get_attempt_path(end.attempt_id) / "out").read_text()) == (0, "1\n2\n3\n"), (
            command
        )


def test_idle_processes_are_killed_without_failing_the_attempt(worker):
    worker.start(overrides=SHORT_IDLE_TIMEOUT)
    command = "touch out; sleep 600 <out >log & echo $!; setsid sleep 600 & echo $!"
    end, stdout = worker.run_attempt(command, outputs=(Output("out"), Output("*.txt", is_glob=True)))
    assert (end.exit_code, end.cause) == (0, "")
    assert [is_process_alive(pid) for pid in stdout.split()] == [False, False]


def test_killed_process_with_an_open_output_fails_the_attempt(worker):
    worker.start(overrides=SHORT_IDLE_TIMEOUT)
    for output in (Output("a b/[1].txt"), Output("a b"), Output("**/*.txt", is_glob=True)):
        end, _ = worker.run_attempt("mkdir 'a b'; sleep 600 >'a b/[1].txt' &", outputs=(output,))
        assert end.cause == "open-output"
        assert "the output a b/[1].txt open for writing" in end.stderr


@pytest.mark.parametrize("shell", ["bash"])
def test_active_process_is_killed_at_the_total_timeout(worker):
    worker.start(overrides="sp_background_timeout=500000")
    end, stdout = worker.run_attempt("while :; do echo; sleep 0.05; done >out & echo $!", outputs=(Output("out"),))
    assert end.cause == "open-output"
    assert not is_process_alive(stdout.strip())


def test_orphaned_slot_does_not_wait_for_itself(worker):
    worker.start()
    attempt_id = worker.assign_attempt(f'echo $$ >"$SHARED/pid"; {WAIT_FOR_RELEASE_COMMAND}')
    setup_shell_pid = get_parent_pid(get_parent_pid(worker.wait_for_words("pid")[0]))
    os.kill(setup_shell_pid, signal.SIGKILL)
    worker.release_tasks()
    end = worker.wait_for_end(attempt_id)
    assert (end.exit_code, end.cause) == (0, "")
    worker.allows_log_output = True


def test_other_attempts_processes_are_not_killed(worker):
    worker.start(slot_count=2, overrides=SHORT_IDLE_TIMEOUT)
    worker.assign_attempt('sleep 600 & until [ -s "$SHARED/pid" ]; do sleep 0.05; done')
    worker.assign_attempt('(setsid sleep 600 & echo $! >"$SHARED/pid"); sleep 600')
    assert worker.wait_for_end(1).exit_code == 0
    assert is_process_alive(worker.wait_for_words("pid")[0])


def assert_attempt_waits_for_daemon(worker):
    end, _ = worker.run_attempt(f"(setsid {WRITER} >out 2>&1 &); exit", outputs=(Output("out"),))
    assert (worker.get_attempt_path(end.attempt_id) / "out").read_text() == "1\n2\n3\n"


@pytest.mark.parametrize("shell", ["bash"])
def test_daemon_is_found_when_an_ancestor_is_a_subreaper(worker, tmp_path):
    worker.prepare_job()
    wrapper_path = tmp_path / "subreaper"
    wrapper_path.write_text(
        f"#!{sys.executable}\nimport ctypes, subprocess, sys\n"
        "ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER\n"
        f"subprocess.run([{worker.shell_path!r}, *sys.argv[1:]])\n"
    )
    wrapper_path.chmod(0o755)
    worker.shell_path = wrapper_path
    worker.launch_process()
    assert_attempt_waits_for_daemon(worker)


@pytest.mark.parametrize("shell", ["bash"])
def test_daemon_is_found_after_the_nearest_reaper_has_exited(worker):
    worker.start(setup="sp_nearest_reaper_pid=0")
    assert_attempt_waits_for_daemon(worker)
