"""An LSF or volclava cluster on this machine. Neither has a package, so CI has only tests/data/lsf.toml.

Run as root, with SITEPILOT_TEST_LSF_ENVDIR naming the directory of lsf.conf. The cluster must be up, and have one host
with 16 slots and a default queue. All jobs of the test account are killed.
"""

import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

from tests.support.servers.external_server import ExternalServer
from tests.support.waiting import wait_until

ENV_DIRECTORY = os.environ.get("SITEPILOT_TEST_LSF_ENVDIR")


class LsfServer(ExternalServer):
    scheduler = "lsf"
    is_configured = bool(ENV_DIRECTORY)

    def _start_daemons(self):
        config_path = Path(ENV_DIRECTORY, "lsf.conf")
        self._settings = self._attach_server(config_path)
        self.env = {"LSF_ENVDIR": ENV_DIRECTORY, "PATH": f"{self._settings['LSF_BINDIR']}:/usr/local/bin:{os.defpath}"}
        self._preexisting_numbers = self._read_submitted_numbers()

    def start(self):
        os.kill(self._find_daemon_pid("sbatchd"), signal.SIGCONT)
        wait_until(lambda: self.run_shell("LSB_NTRIES=1 bqueues").exit_code == 0)

    def stop(self):
        """Kill mbatchd, and suspend the sbatchd that would restart it."""
        os.kill(self._find_daemon_pid("sbatchd"), signal.SIGSTOP)
        os.kill(self._find_daemon_pid("mbatchd"), signal.SIGKILL)

    def hold_job(self, scheduler_id):
        self._run_checked(f"bstop {shlex.quote(scheduler_id)}")

    def release_job(self, scheduler_id):
        self._run_checked(f"bresume {shlex.quote(scheduler_id)}")

    def requeue_job(self, scheduler_id):
        self._run_checked(f"brequeue {shlex.quote(scheduler_id)}")

    def remove_job(self, scheduler_id):
        self._run_checked(f"bkill {shlex.quote(scheduler_id)}")

    def list_jobs(self):
        rows = re.findall(r"^(\d+) \S+?(\[\d+\])? *$", self.run_shell("bjobs -o 'JOBID JOB_NAME'").text, re.MULTILINE)
        return ["".join(row) for row in rows]

    def _reset_server(self):
        self.start()
        self.run_shell("bkill -s KILL 0")
        wait_until(lambda: not self.list_jobs())

    def _read_submitted_numbers(self):
        return set(re.findall(r"^\d+", self.run_shell("bjobs -a").text, re.MULTILINE))

    def _find_daemon_pid(self, name):
        """Return the pid of this cluster's daemon `name`, which listens on the port that lsf.conf gives it."""
        port = self._settings["LSB_MBD_PORT" if name == "mbatchd" else "LSB_SBD_PORT"]
        listeners = subprocess.check_output(["ss", "-Htlnp", f"sport = :{port}"], text=True)
        return min(map(int, re.findall(rf'"{name}",pid=(\d+)', listeners)))
