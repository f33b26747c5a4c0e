"""A command behaves as under `bash -c`, and cannot affect the next attempt in its slot."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from sitepilot_engine.core.events import AttemptStarted
from tests.support.waiting import wait_until
from tests.support.worker import WAIT_FOR_RELEASE_COMMAND

PORTABLE_COMMANDS = [
    "echo out; exit 3; echo never",
    "exec echo replaced; echo never",
    "cd /; pwd",
    "set -e; false; echo never",
    "false; echo continues",
    "false | true",
    'echo "$nothing" *.nothing "$#" "$IFS"',
    "echo a >file; echo b >file; cat file",
    "cat; read -r line; echo $?",
    "trap 'echo last' EXIT; /bin/echo first",
    "trap",
    "umask 077; ulimit -n 50; export LEFT=1; alias echo=false; exec >/dev/null",
    'umask; ulimit -n; echo "${LEFT-clean} ${LC_ALL-unset}"',
    "sleep 0.01 & wait; jobs; echo waited",
    "echo one\nif then",
    "echo 'unclosed",
    "if true; then",
    "echo a ) ; cd / ; ( echo b",
    "echo one # a comment",
    "# only a comment",
    "cat <<E\n$((1 + 1))\nE",
    "echo trailing \\",
    "no-such-program",
    "/dev/null",
    "break; continue; echo still here",
    "sh -c 'kill -s KILL $$'; echo $?",
    "kill -s TERM $$; sleep 5",
    "[ $$ = $(exec sh -c 'echo $PPID') ]",
    "printf '%s' 'é \x01 \x7f \x81 \udcff \\n $HOME \"q\"\t\r\n\n' '' \"'\"",
    "for fd in 3 4 5 6 7 8 9; do (true >&$fd) 2>/dev/null && echo $fd is open; done; true",
    "set | grep -c '^sp[_]'",
]
BASH_COMMANDS = [
    "echo $0 $SECONDS; declare -F; set -o; shopt",
    "shopt -s extglob\ntouch a b; echo !(a)",
    "cat <<E\nunfinished",
    "cat <(echo a) {,}; [[ a == a ]] && x=(1 2) && echo ${x[1]}",
    "/bin/ls /proc/self/fd",
]


def test_commands_behave_as_in_a_new_shell(worker, tmp_path):
    worker.start()
    for index, command in enumerate(PORTABLE_COMMANDS + BASH_COMMANDS * (worker.shell == "bash")):
        (directory := tmp_path / str(index)).mkdir()
        options = {"cwd": directory, "env": worker.env, "stdin": subprocess.DEVNULL, "capture_output": True}
        reference = subprocess.run([worker.shell_path, "-c", command, "bash"], **options)
        status = reference.returncode if reference.returncode >= 0 else 128 - reference.returncode
        assert worker.run_command(command) == (status, os.fsdecode(reference.stdout).replace("\r\n", "\n")), command
    worker.drain_and_wait()


@pytest.mark.parametrize("shell", ["bash"])
@pytest.mark.parametrize(("command", "line"), [("nosuch", 1), ("set -e; nosuch", 1), (":\n:\nnosuch", 3)])
def test_shell_errors_use_the_line_numbers_of_the_command(worker, command, line):
    worker.start()
    assert (
        worker.wait_for_end(worker.assign_attempt(command)).stderr == f"bash: line {line}: nosuch: command not found\n"
    )


def test_worker_runs_in_posix_mode_and_tasks_inherit_it(worker):
    worker.prepare_job()
    worker.launch_process(POSIXLY_CORRECT="1")
    assert worker.run_command("env | grep POSIX") == (0, "POSIXLY_CORRECT=1\n")


@pytest.mark.parametrize("shell", ["bash", "dash"])  # busybox alone has no way to stop ignoring SIGINT
def test_no_signal_is_ignored_or_blocked(worker):
    worker.start(setup="trap '' INT HUP PIPE")
    for suffix in ("", " # (", " # $$"):
        _, masks = worker.run_command(f"grep -E 'Sig[IB]' /proc/self/status{suffix}")
        assert [int(line.split()[1], 16) for line in masks.splitlines()] == [0, 0]
    assert worker.run_command("exec sh -c 'kill -s INT $$; sleep 5'") == (130, "")
    assert worker.run_command("echo next") == (0, "next\n")


@pytest.mark.parametrize("signal_name", ["TERM", "KILL"])
def test_kill_0_reaches_only_the_task(worker, signal_name):
    worker.start(slot_count=2)
    other_attempt_id = worker.assign_attempt(WAIT_FOR_RELEASE_COMMAND)
    assert worker.run_command(f"sleep 60 & kill -s {signal_name} 0; wait") == (
        128 + signal.Signals[f"SIG{signal_name}"],
        "",
    )
    worker.release_tasks()
    assert worker.wait_for_end(other_attempt_id).exit_code == 0


def test_suspended_task_gets_no_end_record(worker):
    worker.start()
    attempt_id = worker.assign_attempt("""exec sh -c 'echo $$ >"$SHARED/pid"; kill -s STOP $$; exit 4'""")
    [pid] = worker.wait_for_words("pid")
    wait_until(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text())
    for _ in range(3):
        worker.wait_for_event_loop()
    assert not worker.end_records
    os.kill(int(pid), signal.SIGCONT)
    assert worker.wait_for_end(attempt_id).exit_code == 4


def test_task_runs_in_empty_or_configured_directory(worker):
    worker.start()
    assert worker.run_command("pwd; ls -A; echo $SITEPILOT_TASK $SITEPILOT_SITE") == (
        0,
        f"{worker.get_attempt_path(1)}\nt.1 here\n",
    )
    (worker.home / "my data").mkdir()
    assert worker.run_command("pwd", directory="~/my data") == (0, f"{worker.home}/my data\n")


def test_command_does_not_run_when_directory_or_stage_in_fails(worker):
    worker.start()
    no_directory_id = worker.assign_attempt('touch "$SHARED/ran"', directory="/no/such/directory")
    no_inputs_id = worker.assign_attempt('touch "$SHARED/ran"', stage_in_command="echo no input >&2; false")
    assert (worker.wait_for_end(no_directory_id).cause, worker.wait_for_end(no_inputs_id).cause) == (
        "prepare",
        "prepare",
    )
    assert "/no/such/directory" in worker.end_records[no_directory_id].stderr
    assert worker.end_records[no_inputs_id].stderr == "no input\n"
    assert not list(worker.shared_directory.iterdir())


def test_end_record_has_stderr_tail_that_cannot_forge_a_record(worker):
    worker.start()
    verbose_id = worker.assign_attempt(r"seq 1000 >&2; printf '\000\036 .\nend 1 99 0 -  .\nlast' >&2; exit 1")
    silent_id = worker.assign_attempt("exit 2")
    assert worker.wait_for_end(verbose_id).stderr.endswith("1000\n   .\nend 1 99 0 -  .\nlast")
    assert worker.wait_for_end(silent_id).stderr == ""
    assert list(worker.end_records) == [verbose_id, silent_id]


def test_record_times_use_the_system_clock_with_subsecond_resolution(worker):
    earliest_time = time.time()
    worker.start()
    attempt_ids = [worker.assign_attempt("sleep 0.2") for _ in range(2)]
    for attempt_id in attempt_ids:
        end = worker.wait_for_end(attempt_id).at
        start = worker.read_records(AttemptStarted)[attempt_id - 1].at
        assert earliest_time - 0.6 < start <= end - 0.18 < time.time() + 0.6


def test_slots_get_disjoint_gpus(worker):
    worker.prepare_job(slot_count=3, gpus_per_slot=2)
    worker.launch_process(CUDA_VISIBLE_DEVICES="4,5,GPU-a,GPU-b")
    command = f'echo $CUDA_VISIBLE_DEVICES >>"$SHARED/devices"; {WAIT_FOR_RELEASE_COMMAND}'
    attempt_ids = [worker.assign_attempt(command) for _ in range(4)]
    assert sorted(worker.wait_for_words("devices", 2)) == ["4,5", "GPU-a,GPU-b"]
    worker.wait_for_event_loop()
    assert worker.started_attempt_ids == attempt_ids[:2]
    worker.send_control_message("kill", attempt_ids[0])
    assert worker.wait_for_words("devices", 3)[2] == "4,5"


def test_slot_count_is_limited_by_gpus_that_nvidia_smi_lists(worker, tmp_path):
    (fake_nvidia_smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4 (UUID: GPU-0)'\n")
    fake_nvidia_smi.chmod(0o755)
    worker.prepare_job(slot_count=2, gpus_per_slot=1)
    worker.launch_process(PATH=f"{tmp_path}:/usr/bin:/bin")
    for _ in range(2):
        worker.assign_attempt('echo $CUDA_VISIBLE_DEVICES >>"$SHARED/devices"; sleep 0.2')
    assert worker.wait_for_words("devices", 2) == ["0", "0"]


def test_gpu_indexes_start_at_zero_without_cuda_visible_devices(worker):
    worker.start(slot_count=2, gpus_per_slot=1)
    for _ in range(2):
        worker.assign_attempt('echo $CUDA_VISIBLE_DEVICES >>"$SHARED/devices"; sleep 600')
    assert sorted(worker.wait_for_words("devices", 2)) == ["0", "1"]
