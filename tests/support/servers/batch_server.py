"""The base class of the batch scheduler servers."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from sitepilot_engine.model.command_result import CommandResult
from tests.support.waiting import wait_until


def find_free_ports(port_count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(port_count)]


class BatchServer:
    """A context manager that runs a scheduler's daemons, which log to `log_directory`.

    `state_directory` is separate: Unix sockets need a short path, and every account must be able to reach it.
    A subclass sets `scheduler` and `env`, and implements `_start_daemons`, `start`, `stop`, `list_jobs`,
    `count_submissions`, `hold_job`, `release_job`, `requeue_job` and `remove_job`.
    """

    user = None

    def __init__(self, log_directory):
        self.log_directory = Path(log_directory)
        self.daemons = {}

    def __enter__(self):
        self.log_directory.mkdir(parents=True, exist_ok=True)
        self.state_directory = Path(tempfile.mkdtemp(prefix=f"{self.scheduler}-", dir="/tmp"))
        self.state_directory.chmod(0o755)
        self.workdir = self.state_directory / "work"
        self.workdir.mkdir()
        try:
            self._start_daemons()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        wait_until(lambda: not self._kill_process_tree())
        for daemon in self.daemons.values():
            daemon.wait()
        shutil.rmtree(self.state_directory)

    def run_shell(self, script):
        """Run `script` with the user and the environment of a session on the login node."""
        process = subprocess.run(
            ["sh"], input=script.encode(), capture_output=True, timeout=150, **self._get_process_options()
        )
        return CommandResult(process.returncode, process.stdout, process.stderr)

    def _run_checked(self, script):
        reply = self.run_shell(script)
        assert reply.exit_code == 0, f"{script}: {reply.error_output}"
        return reply.text

    def _get_process_options(self):
        return {"env": {"HOME": str(self.workdir), **self.env}, "cwd": self.state_directory}

    def _spawn_daemon(self, name, *command):
        with (self.log_directory / f"{name}.log").open("ab") as log:
            self.daemons[name] = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._get_process_options(),
            )

    def _kill_process_tree(self):
        """Kill the daemons and their jobs, and return their PIDs. They detach, so `state_directory` identifies them."""
        parent_pids, owned_pids = {}, set()
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                pid = int(process.name)
                parent_pids[pid] = int((process / "stat").read_text().rpartition(")")[2].split()[1])
                is_cwd_in_state_directory = (process / "cwd").readlink().is_relative_to(self.state_directory)
                if (
                    is_cwd_in_state_directory
                    or bytes(self.state_directory) + b"/" in (process / "environ").read_bytes()
                ):
                    owned_pids.add(pid)
        owned_pids.discard(os.getpid())
        while children := {pid for pid, parent in parent_pids.items() if parent in owned_pids} - owned_pids:
            owned_pids |= children
        for pid in owned_pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return owned_pids
