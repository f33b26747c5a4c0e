"""Runs a real worker without an engine: the test writes its assignments and control messages, and reads its journal."""

import os
import secrets
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from sitepilot_engine.core.events import AttemptEnded, AttemptStarted, WorkerReported, WorkerStarted
from sitepilot_engine.model.plan import Site, TaskSpec
from sitepilot_engine.model.site_layout import get_attempt_directory, get_job_directory
from sitepilot_engine.schedulers.local.adapter import LocalAdapter
from sitepilot_engine.worker import job_script, journal_parser, protocol
from tests.support.servers import require_or_skip
from tests.support.waiting import wait_until

JOB_ID = 7
SHELLS = ("bash", "dash", "busybox")
INFINITE_LOOP_COMMAND = "while :; do sleep 0.05; done"
WAIT_FOR_RELEASE_COMMAND = 'until [ -e "$SHARED/release" ]; do sleep 0.05; done'


class WorkerFixture:
    """One job's directory and its worker. Tasks communicate with the test through files in `$SHARED`.

    Under busybox, PATH has only busybox's applets.
    """

    def __init__(self, directory, shell):
        require_or_skip(shutil.which(shell), shell)
        self.shell, self.root, self.job_name = shell, directory / "a run's $root", f"sp{secrets.token_hex(5)}"
        self.job_directory = self.root / get_job_directory(JOB_ID)
        self.home = directory / "home"
        self.temporary_directory = directory / "tmp"
        self.shared_directory = directory / "shared"
        for path in (self.job_directory, self.home, self.temporary_directory, self.shared_directory):
            path.mkdir(parents=True)
        self.env = {
            "PATH": os.defpath,
            "LANG": "C.UTF-8",
            "HOME": self.home,
            "TMPDIR": self.temporary_directory,
            "SHARED": self.shared_directory,
        }
        self.shell_path = shutil.which(shell)
        if shell == "busybox":
            (directory / "bin").mkdir()
            subprocess.check_call([self.shell_path, "--install", "-s", directory / "bin"])
            self.env["PATH"], self.shell_path = directory / "bin", directory / "bin" / "sh"
        (self.root / protocol.get_worker_filename()).write_text(protocol.build_worker_script())
        self.allows_log_output = False  # otherwise any text in the job's log fails the test
        self._last_attempt_id, self._processes = 0, []

    def run_script(self, script):
        """Run `script` with the login node's functions defined, and return its stdout."""
        source = f"{protocol.read_shell_source('processes', 'login_node')}\n{script}".encode(errors="surrogateescape")
        result = subprocess.run(
            [self.shell_path], input=source, cwd=self.root, env=self.env, capture_output=True, timeout=30
        )
        return result.stdout.decode(errors="replace")

    def prepare_job(self, *, overrides="", site=None, **setting_values):
        """Create the job's files. `overrides` is sh that replaces the worker's timeouts or functions."""
        defaults = {"is_shared": True, "max_consecutive_failures": 99}
        settings = job_script.WorkerSettings(first_job_id=JOB_ID, job_name=self.job_name, **defaults | setting_values)
        site = site or Site(name="here")
        self.run_script(job_script.build_job_preparation_command(site, LocalAdapter(), str(self.root), settings, 1))
        self.append_to_file("settings", f"sp_slot_check_interval=100000 {overrides}\n")

    def launch_process(self, scheduler_job_id="1", **env):
        arguments = [protocol.get_worker_filename(), f"{get_job_directory(JOB_ID)}/settings", "0", "n1"]
        with (self.job_directory / "log").open("ab") as log_file:
            self.process = subprocess.Popen(
                [self.shell_path, *arguments, scheduler_job_id],
                cwd=self.root,
                env=self.env | {"SITEPILOT_JOB": f"{self.job_name}:0:"} | env,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        self._processes.append(self.process)

    def start(self, **setting_values):
        self.prepare_job(**setting_values)
        self.launch_process()

    def create_assignment(
        self,
        command,
        *,
        walltime=None,
        min_remaining_walltime=0,
        idle_timeout=None,
        stage_in_command=":",
        **spec_fields,
    ):
        """Return a new attempt's id and its assignment line, without sending it."""
        attempt_id = self._last_attempt_id = self._last_attempt_id + 1
        self.get_attempt_path(attempt_id).mkdir(parents=True)
        spec = TaskSpec(command=command, **spec_fields)
        return attempt_id, protocol.format_assignment(
            attempt_id, f"t.{attempt_id}", spec, stage_in_command, walltime, min_remaining_walltime, idle_timeout
        )

    def assign_attempt(self, command, **options):
        attempt_id, line = self.create_assignment(command, **options)
        self.append_to_file("assignments", f"\n{line}\n")
        return attempt_id

    def run_attempt(self, command, **options):
        """Return the attempt's end record and stdout."""
        attempt_id = self.assign_attempt(command, **options)
        end = self.wait_for_end(attempt_id)
        return end, self.get_attempt_path(attempt_id, ".out").read_text(errors="surrogateescape")

    def run_command(self, command, **options):
        """Return the attempt's exit code and stdout."""
        end, stdout = self.run_attempt(command, **options)
        return end.exit_code, stdout

    def send_control_message(self, message_type, argument=0):
        self.append_to_file("control", f"\n{protocol.format_control_message(message_type, argument)}\n")

    def append_to_file(self, filename, text):
        with (self.job_directory / filename).open("a", errors="surrogateescape") as file:
            file.write(text)

    def revoke_assignments(self, *attempt_ids, has_worker_exited=False):
        """Return the ids that were revoked before the worker claimed them."""
        stdout = self.run_script(f"sp_revoke_assignments {int(has_worker_exited)} {' '.join(map(str, attempt_ids))}")
        return [int(line.split()[1]) for line in stdout.splitlines() if line.startswith("revoked")]

    def release_tasks(self):
        """End every WAIT_FOR_RELEASE_COMMAND."""
        (self.shared_directory / "release").touch()

    def get_attempt_path(self, attempt_id, suffix=""):
        return self.root / f"{get_attempt_directory(attempt_id)}{suffix}"

    def read_records(self, record_class):
        records = journal_parser.parse_records(JOB_ID, (self.job_directory / "journal").read_bytes(), 0)
        return [record for record in records if isinstance(record, record_class)]

    @property
    def start_count(self):
        return len(self.read_records(WorkerStarted))

    @property
    def started_attempt_ids(self):
        return [record.attempt_id for record in self.read_records(AttemptStarted)]

    @property
    def end_records(self):
        return {record.attempt_id: record for record in self.read_records(AttemptEnded)}

    @property
    def reports(self):
        return {record.message_type: record.text for record in self.read_records(WorkerReported)}

    def wait_for_end(self, attempt_id):
        return wait_until(lambda: self.end_records.get(attempt_id))

    def wait_for_event_loop(self):
        """Return once the worker has read and applied everything that was written before the call."""

        def count_replies():
            return sum(record.message_type == "alive" for record in self.read_records(WorkerReported))

        for _ in range(2):
            reply_count = count_replies()
            self.send_control_message("ping")
            wait_until(lambda reply_count=reply_count: count_replies() > reply_count)

    def wait_for_words(self, filename, word_count=1):
        """Return the words of `$SHARED/filename`, once it has at least `word_count`."""
        path = self.shared_directory / filename
        return wait_until(lambda: path.exists() and len(words := path.read_text().split()) >= word_count and words)

    def wait_for_exit(self):
        """Assert that the worker exits cleanly, and leaves no process or temporary file."""
        assert self.process.wait(30) == 0
        assert "exited" in self.reports
        assert not self.list_pids()
        assert not list(self.temporary_directory.iterdir())

    def drain_and_wait(self):
        self.send_control_message("drain")
        self.wait_for_exit()

    def list_pids(self):
        """Return the job's processes, found by working directory so as not to depend on the worker's own markers."""
        pids = []
        for process_path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process_path / "cwd").readlink().is_relative_to(self.root.parent):
                    pids.append(int(process_path.name))
        return pids

    def close(self):
        while pids := self.list_pids():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        for process in self._processes:
            process.wait()


def is_process_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def get_parent_pid(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])
