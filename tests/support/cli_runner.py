"""Runs the command line in a subprocess, with its own home and working directories."""

import json
import os
import pty
import select
import subprocess
import sys
from contextlib import suppress

from tests.support.waiting import wait_until

SITEPILOT_COMMAND = [sys.executable, "-m", "sitepilot"]
CTRL_C = "\x03"


class CliRunner:
    def __init__(self, root_directory):
        self.work_directory = root_directory / "work"
        self.work_directory.mkdir()
        self.home_directory = root_directory / "home"
        self.home_directory.mkdir()
        self.release_file = self.work_directory / "release"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
        self.env |= {"HOME": str(self.home_directory), "TERM": "xterm-256color", "COLUMNS": "100", "LINES": "30"}
        self.command = SITEPILOT_COMMAND
        self.account_options = {}  # Popen's `user`, `group` and `extra_groups`
        self._processes = []

    def write_config(self, command, task_count=3, slot_count=3, policy="retries = 0"):
        """Write run.toml, with the local site `here` and the group `fit`, whose parameter is `n`."""
        (self.work_directory / "run.toml").write_text(f"""
            [policy]
            {policy}
            [sites.here]
            scheduler = "local"
            slots = {slot_count}
            [[tasks]]
            name = "fit"
            command = '''{command}'''
            sweep = {{ n = {{ from = 1, to = {task_count} }} }}
        """)

    def write_blocking_config(self, task_count=3, slot_count=3):
        """Write run.toml with tasks that block until `release_tasks` is called."""
        command = f"echo begun >&2; until [ -e {self.release_file} ]; do sleep 0.05; done; echo ended >&2"
        self.write_config(command, task_count, slot_count)

    def release_tasks(self):
        self.release_file.touch()

    def run(self, *args, expected_exit_code=0, text=True, **env):
        """Run a subcommand to completion, with `env` added to its environment."""
        options = {"cwd": self.work_directory, "env": self.env | env, "stdin": subprocess.DEVNULL}
        options |= self.account_options
        result = subprocess.run([*self.command, *args], capture_output=True, text=text, timeout=60, **options)
        assert result.returncode == expected_exit_code, (result.stdout, result.stderr)
        assert "Traceback" not in str(result.stderr)
        return result

    def run_json(self, *args):
        return json.loads(self.run(*args, "--json").stdout)

    def wait_for_task_count(self, state, expected_count):
        wait_until(lambda: self.run_json("runs") and self.run_json("status")["tasks"][state] == expected_count)

    def start(self, *args, **options):
        """Start a subcommand in the background. `options` are passed to Popen."""
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        options |= self.account_options
        process = subprocess.Popen([*self.command, *args], cwd=self.work_directory, env=self.env, text=True, **options)
        self._processes.append(process)
        return process

    def start_in_terminal(self, *args):
        """Start a subcommand as the foreground job of a new pseudo-terminal."""
        master_fd, slave_fd = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd)
        process = self.start(*args, **streams, preexec_fn=lambda: os.login_tty(0))
        os.close(slave_fd)
        return TerminalSession(process, master_fd)

    def close(self):
        """Release the blocked tasks, and kill the processes that `start` created."""
        self.release_tasks()
        for process in self._processes:
            process.kill()
            process.communicate()


class TerminalSession:
    """The master side of the pseudo-terminal on which `process` runs."""

    def __init__(self, process, master_fd):
        self._process = process
        self._master = open(master_fd, "r+b", buffering=0)  # noqa: SIM115
        self.output = b""

    def _read_output(self):
        with suppress(OSError):  # Linux returns EIO after the slave side is closed
            while select.select([self._master], [], [], 0)[0] and (data := self._master.read(65536)):
                self.output += data
        return self.output

    def wait_for_text(self, text):
        wait_until(lambda: text.encode() in self._read_output())

    def send_keys(self, keys):
        self._master.write(keys.encode())

    def wait(self):
        """Read the output until the process exits, and return its exit code."""
        wait_until(lambda: self._read_output() is not None and self._process.poll() is not None)
        assert b"Traceback" not in self._read_output(), self.output.decode()
        self._master.close()
        return self._process.returncode
