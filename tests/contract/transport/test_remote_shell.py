import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.model.login_prompts import decline_prompt
from sitepilot_engine.model.plan import Site
from sitepilot_engine.transport.factory import create_transport
from sitepilot_engine.transport.interface import ConnectionFailure
from sitepilot_engine.transport.remote_shell import RemoteShell
from tests.support.servers import require_or_skip
from tests.support.transport import is_process_running
from tests.support.waiting import wait_until


@pytest.fixture
def shell(transport):
    with closing(RemoteShell(transport)) as shell:
        yield shell


def test_run_returns_exact_stdout_stderr_and_exit_code(shell):
    assert shell.run(r"printf 'a\0\036'; printf '\377\n\n' >&2; (exit 8)", 30) == CommandResult(
        8, b"a\0\x1e", b"\xff\n\n"
    )
    assert shell.run("", 30) == CommandResult(0)


@pytest.mark.parametrize("locale", ["C", "C.UTF-8", "not_INSTALLED.UTF-8"])
def test_run_preserves_every_script_byte(shell, locale):
    shell.run(f"export LC_ALL={locale}", 30)
    data = bytes(range(1, 256)) + "é語{}\\\n".encode() + b"\x01\x7f\xe2"
    assert shell.run(f"printf %s {shlex.quote(os.fsdecode(data))}", 30) == CommandResult(0, data)


def test_run_keeps_shell_state_and_has_empty_stdin(shell):
    shell.run("cd /usr; x=1; f() { echo $x $PWD; }", 30)
    assert shell.run("cat; read -r y || f # no newline after this", 30) == CommandResult(0, b"1 /usr\n")


def test_shell_is_usable_after_syntax_error(shell):
    for script in ("if (", "echo '", 'echo "', "}", "echo `", "case x in", "{ :; fi"):
        result = shell.run(script, 30)
        assert result.exit_code and result.stderr, script
        assert shell.run("echo fine", 30) == CommandResult(0, b"fine\n"), script


def test_xtrace_output_does_not_contain_delimiter(shell):
    shell.run("set -xv", 30)
    assert shell.run("echo a", 30).stdout == b"a\n"


def test_run_handles_script_and_output_larger_than_pipe_buffer(shell):
    text = "it's a line\n" * 20_000
    quoted = shlex.quote(text)
    assert shell.run(f'x={quoted}; printf %s "$x" >&2; printf %s "$x"', 60) == CommandResult(0, *[text.encode()] * 2)


def test_timeout_kills_only_the_shell_process_group(transport, shell, tmp_path):
    require_or_skip(shutil.which("setsid"), "setsid")
    worker_pid_file, child_pid_file = tmp_path / "worker", tmp_path / "child"
    shell.run(
        f"setsid sh -c 'echo $$ >{worker_pid_file}; "
        f"while [ -e {worker_pid_file} ]; do sleep 0.1; done' >/dev/null 2>&1 &",
        30,
    )
    wait_until(lambda: worker_pid_file.exists() and worker_pid_file.read_text())
    child_pid_file.write_bytes(shell.run("sleep 300 & echo $!", 30).stdout)
    with closing(RemoteShell(transport)) as other_shell:
        with pytest.raises(ConnectionFailure, match=r"timed out after 0\.1s"):
            shell.run("wait", 0.1)
        with pytest.raises(ConnectionFailure):
            shell.run("true", 30)
        wait_until(lambda: not is_process_running(child_pid_file.read_text()))
        assert is_process_running(worker_pid_file.read_text())
        worker_pid_file.unlink()
        assert other_shell.run("true", 30) == CommandResult(0)


def test_shell_exit_error_includes_stderr(shell):
    with pytest.raises(ConnectionFailure, match="going down"):
        shell.run("echo going down >&2; exit 0", 30)


def test_transport_close_interrupts_blocked_run(transport, shell, tmp_path):
    marker_file = tmp_path / "flag"
    with ThreadPoolExecutor() as pool:
        run_future = pool.submit(shell.run, f": >{marker_file}; while [ -e {marker_file} ]; do sleep 0.1; done", 300)
        wait_until(marker_file.exists)
        transport.close()
        assert isinstance(run_future.exception(30), ConnectionFailure)
    marker_file.unlink()
    transport.connect(decline_prompt)


def test_local_shell_runs_in_separate_session():
    with closing(create_transport(Site(name="local"))) as transport:
        shell = RemoteShell(transport)
        assert os.getsid(int(shell.run("echo $$", 30).stdout)) != os.getsid(0)


def test_local_shell_exits_with_engine_and_does_not_import_paramiko():
    program = """if True:
        import os, sys
        from sitepilot_engine.model.plan import Site
        from sitepilot_engine.transport.factory import create_transport
        from sitepilot_engine.transport.remote_shell import RemoteShell
        shell = RemoteShell(create_transport(Site(name="local")))
        print("paramiko" in sys.modules, shell.run("echo $$", 30).text, flush=True)
        os.kill(os.getpid(), 9)
    """
    is_paramiko_loaded, pid = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    ).stdout.split()
    assert is_paramiko_loaded == "False"
    wait_until(lambda: not is_process_running(pid))
