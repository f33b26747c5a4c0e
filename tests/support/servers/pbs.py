"""A PBS server: the fake, or a real OpenPBS or Torque on this machine.

For a real one, run as root with SITEPILOT_TEST_PBS_CONF naming its pbs.conf. Torque has none: write one that sets
PBS_EXEC and PBS_HOME. The server must be up with history on, and have nodes of 16 cores and the queues workq (the
default, 48 hours) and short (10 minutes).
"""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.servers.batch_server import BatchServer
from tests.support.servers.external_server import ExternalServer
from tests.support.waiting import wait_until

CONFIG_PATH = os.environ.get("SITEPILOT_TEST_PBS_CONF")
CLIENT_PATH = Path(__file__).with_name("fake_pbs") / "client.py"
COMMANDS = ("qsub", "qstat", "qdel", "qsig", "qhold", "qrls", "qrerun", "pbsnodes", "fake_control")


class PbsServer(BatchServer):
    scheduler = "pbs"

    def __new__(cls, log_directory, *_, real=True, **__):
        if not (real and CONFIG_PATH):
            return super().__new__(FakePbsServer)
        is_torque = Path(re.findall(r"PBS_EXEC=(.*)", Path(CONFIG_PATH).read_text())[0], "sbin", "trqauthd").exists()
        return super().__new__(TorqueServer if is_torque else OpenPbsServer)

    def __init__(self, log_directory, nodes=None, *, cores=16, queue_limit=None, history=True, real=True):
        """`real=False` selects the fake even if SITEPILOT_TEST_PBS_CONF is set."""
        super().__init__(log_directory)
        self.nodes, self.cores = nodes, cores
        self._initial_queue_limit, self._has_initial_history = queue_limit, history

    def __enter__(self):
        super().__enter__()
        self.set_queue_limit(self._initial_queue_limit)
        self.set_history_enabled(self._has_initial_history)
        return self

    def hold_job(self, scheduler_id):
        """Hold the job or, for an array element, its whole array: PBS cannot hold one element."""
        self._run_checked(f"qhold {_quote_parent_id(scheduler_id)}")

    def release_job(self, scheduler_id):
        self._run_checked(f"qrls {_quote_parent_id(scheduler_id)}")

    def requeue_job(self, scheduler_id):
        self.run_as_manager(f"qrerun {shlex.quote(scheduler_id)}")

    def remove_job(self, scheduler_id):
        self.run_as_manager(f"qdel -W force {shlex.quote(scheduler_id)}")

    def list_jobs(self):
        qstat_output = self._run_checked('qstat -f -w -t -u "$(id -un)"')
        rows = re.findall(r"^Job Id: (\S+)$.*?^    job_state = (\w)", qstat_output, re.MULTILINE | re.DOTALL)
        return [scheduler_id for scheduler_id, job_state in rows if job_state != "X"]


class FakePbsServer(PbsServer):
    def _start_daemons(self):
        bin_directory, address = self.state_directory / "bin", self.state_directory / "socket"
        bin_directory.mkdir()
        for command in COMMANDS:
            client = shlex.join([sys.executable, "-I", "-S", "-X", "utf8", str(CLIENT_PATH), str(address), command])
            (bin_directory / command).write_text(f'#!/bin/sh\nexec {client} "$@"\n')
            (bin_directory / command).chmod(0o755)
        self.env = {"PATH": f"{bin_directory}:/usr/local/bin:{os.defpath}"}
        daemon_command = [
            sys.executable,
            "-m",
            "tests.support.servers.fake_pbs",
            address,
            str(self.cores),
            *(self.nodes or ["n1"]),
        ]
        self._spawn_daemon("pbs", "env", f"PYTHONPATH={Path(__file__).parents[3]}", *daemon_command)
        wait_until(lambda: self.run_shell("qstat").exit_code == 0)

    def __exit__(self, *_):
        for daemon in self.daemons.values():
            daemon.terminate()
            daemon.wait()
        super().__exit__()

    def start(self):
        self._run_checked("fake_control up True")

    def stop(self):
        self._run_checked("fake_control up False")

    def count_submissions(self):
        return int(self._run_checked("fake_control submissions"))

    def set_queue_limit(self, max_job_count):
        self._run_checked(f"fake_control queue_limit {max_job_count}")

    def set_history_enabled(self, is_enabled):
        self._run_checked(f"fake_control history {is_enabled}")

    def ignore_qdel(self, scheduler_id):
        """Simulate a hung node: the job ignores signals and stays listed until `remove_job` purges it as a manager."""
        self._run_checked(f"fake_control hang {shlex.quote(scheduler_id)}")

    def mark_node_down(self, node):
        """Make `node` unreachable. From then on, an ordinary user's `qdel -W force` purges its jobs."""
        self._run_checked(f"fake_control node_down {node}")

    def remove_job(self, scheduler_id):
        self._run_checked(f"fake_control purge {shlex.quote(scheduler_id)}")

    def run_as_manager(self, script):
        self._run_checked(script)


class OpenPbsServer(PbsServer, ExternalServer):
    def _start_daemons(self):
        if self.nodes or self.cores != 16:
            pytest.skip("only the fake supports the `nodes` and `cores` parameters")
        settings = self._attach_server(Path(CONFIG_PATH))
        self._accounting_directory = Path(settings["PBS_HOME"], "server_priv", "accounting")
        self._server_command = f"{settings['PBS_EXEC']}/sbin/pbs_server -d {settings['PBS_HOME']}"
        self.env = {
            "PBS_CONF_FILE": CONFIG_PATH,
            "PATH": f"{settings['PBS_EXEC']}/bin:/usr/local/bin:{os.defpath}",
        }
        self._preexisting_numbers = self._read_submitted_numbers()

    def start(self):
        self.run_as_manager(f"{self._server_command} >/dev/null 2>&1")
        wait_until(lambda: "state = down" not in (nodes := self.run_shell("pbsnodes -a")).text and nodes.exit_code == 0)

    def stop(self):
        lock = self._accounting_directory.with_name("server.lock")
        process = Path("/proc", lock.read_text().strip())
        wait_until(
            lambda: "substate = 41" not in self._run_checked("qstat -f -t")
        )  # PBS would rerun a job that is still starting
        self.run_as_manager("qterm -t quick")
        wait_until(lambda: not (process / "cwd").exists())

    def set_queue_limit(self, max_job_count):
        setting = (
            "unset server max_queued"
            if max_job_count is None
            else f"set server max_queued='[u:PBS_GENERIC={max_job_count}]'"
        )
        self.run_as_manager(f'qmgr -c "{setting}"')

    def set_history_enabled(self, is_enabled):
        self.run_as_manager(f"qmgr -c 'set server job_history_enable={is_enabled}'")

    def ignore_qdel(self, scheduler_id):
        pytest.skip("only the fake can simulate a hung node")

    def _reset_server(self):
        if self.run_shell("qstat -B").exit_code:
            self.start()
        self._delete_all_jobs()
        wait_until(lambda: not self.list_jobs())
        self.set_queue_limit(None)
        self.set_history_enabled(True)

    def _delete_all_jobs(self):
        self.run_as_manager(f"qselect -u {self.user} | xargs -r qdel -W force || true")

    def _read_submitted_numbers(self):
        return {
            scheduler_id
            for log in self._accounting_directory.iterdir()
            for scheduler_id in re.findall(rb";Q;(\d+)", log.read_bytes())
        }


class TorqueServer(OpenPbsServer):
    """Torque has no setting for history: its server must keep completed jobs."""

    def stop(self):
        self.run_as_manager("qterm -t quick")
        wait_until(lambda: self.run_shell("qstat -B").exit_code)

    def list_jobs(self):
        rows = re.findall(r"^(\d\S*) .* (\w) \S+ *$", self._run_checked("qstat -t"), re.MULTILINE)
        return [scheduler_id for scheduler_id, job_state in rows if job_state != "C"]

    def remove_job(self, scheduler_id):
        self.run_as_manager(f"qdel -p {shlex.quote(scheduler_id)}")

    def set_queue_limit(self, max_job_count):
        setting = "unset {} max_user_queuable" if max_job_count is None else "set {} max_user_queuable={}"
        self.run_as_manager(f"qmgr -c '{setting.format('queue workq', max_job_count)}'")

    def set_history_enabled(self, is_enabled):
        self.run_as_manager(f"qmgr -c 'set server keep_completed={300 if is_enabled else 0}'")

    def _delete_all_jobs(self):
        self.run_shell("qdel all")
        wait_until(lambda: not self.list_jobs())
        self.run_as_manager(f"qselect -u {self.user} | xargs -r qdel -p || true")  # completed jobs stay listed


def _quote_parent_id(scheduler_id):
    return shlex.quote(re.sub(r"\[\d+\]", "[]", scheduler_id))
