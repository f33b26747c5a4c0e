"""Runs the real engine against a site that is replayed in its process, so that two cores can feed 10,000 slots.

The replay replaces the site's shells and scheduler commands. It reads the scripts that the engine sends, and replies
with the journal records that workers would write. Everything else is real: threads, core, commits and fsync.
"""

import re
import threading
import time
from collections import defaultdict, deque
from contextlib import contextmanager
from unittest.mock import patch

from sitepilot_engine.api.runs import create_run
from sitepilot_engine.core import events
from sitepilot_engine.model.batch_jobs import JobReport
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.runtime.engine_process import run_engine
from sitepilot_engine.site_io.scheduler_client import SchedulerClient
from sitepilot_engine.store.run_directory import RunDirectory
from sitepilot_engine.transport.remote_shell import RemoteShell

SITE_TOML = '[sites.cluster]\nscheduler = "slurm"\n'
COMMAND_PATTERN = re.compile(
    r"jobs/\d+/(?P<job_id>\d+)/(?:assignments|control)"
    r"|sp_claim_attempt (?P<attempt_id>\d+) .*?SITEPILOT_TASK=(?P<task_id>\S+).*"
    r"|sp_apply_control_message (?P<control>\w+)"
    r"|sp_revoke_assignments \d (?P<revoked_ids>[\d ]+)"
    r"|sp_poll_journals (?P<offsets>\d[\d= ]+)"
)


class ReplayedWorker:
    def __init__(self, task_seconds):
        self._task_seconds = task_seconds
        self._slot_count, self._clock, self._records = 0, 0, []
        self._running = deque()  # the end time, id and stderr of each attempt
        self.backlog = deque()  # the assignment time, id and stderr of each attempt
        self.is_draining = self.has_exited = False

    def start(self, slot_count, node):
        self._slot_count, self._clock = slot_count, time.time()
        self.append_record("up", node)

    def append_record(self, record_type, fields=""):
        self._records.append(f"{record_type} {self._clock * 1e6:.0f} {fields} .\n")

    def read_journal(self, revoked_ids, claimed_ids):
        """Advance to the current time, and return the new records."""
        now = time.time()
        while self._slot_count:
            if self.backlog and len(self._running) < self._slot_count:
                assigned_at, attempt_id, stderr = self.backlog.popleft()
                if attempt_id not in revoked_ids:
                    claimed_ids.add(attempt_id)
                    self._start_attempt(assigned_at, attempt_id, stderr)
            elif self._running and self._running[0][0] <= now:
                self._end_attempt(*self._running.popleft())
            else:
                break
        if self.is_draining and not (self._running or self.has_exited):
            self.has_exited = True
            self.append_record("exited")
        records, self._records = self._records, []
        return "".join(records)

    def _start_attempt(self, assigned_at, attempt_id, stderr):
        self._clock = max(self._clock, assigned_at)
        self._running.append((self._clock + self._task_seconds, attempt_id, stderr))
        self.append_record("start", attempt_id)

    def _end_attempt(self, ended_at, attempt_id, stderr):
        self._clock = max(self._clock, ended_at)
        self.append_record("end", f"{attempt_id}:95:20480 {int(bool(stderr))} - {stderr}")


class ReplayedSite:
    """A batch site that starts each job at once, on a node of its own. `get_error` gives a failing task's stderr."""

    def __init__(self, task_seconds, get_error=lambda _: ""):
        self.cpu_seconds = 0  # that the replay has used
        self._get_error = get_error
        self._workers, self._reports = defaultdict(lambda: ReplayedWorker(task_seconds)), {}  # by job id
        self._revoked_ids, self._claimed_ids = set(), set()
        self._lock = threading.Lock()

    def complete_run(self, directory, run_toml):
        """Create and complete a run, and return its RunHandle and the CPU seconds of the engine."""
        (directory / "run.toml").write_text(run_toml)
        capabilities = events.SchedulerCapabilities(max_array_size=1000, can_exclude=True)
        with (
            patch.multiple(RemoteShell, __init__=lambda *_: None, close=lambda _: None, run=self._run_script),
            patch.multiple(
                SchedulerClient,
                get_capabilities=lambda _: capabilities,
                submit_jobs=self._submit_jobs,
                query_job_status=self._query_job_status,
            ),
        ):
            initial_cpu_seconds = time.process_time()
            run = create_run([directory / "run.toml"], directory / "run", (), None)
            run_engine(RunDirectory(run.path))
        return run, time.process_time() - initial_cpu_seconds - self.cpu_seconds

    @contextmanager
    def _replay(self):
        with self._lock:
            initial_cpu_seconds = time.thread_time()
            yield
            self.cpu_seconds += time.thread_time() - initial_cpu_seconds

    def _submit_jobs(self, request, **_):
        with self._replay():
            for index, job_id in enumerate(request.job_ids):
                node, name = f"node{job_id}", request.settings.job_name
                self._workers[job_id].start(request.settings.slot_count, node)
                self._reports[job_id] = JobReport(
                    scheduler_id=str(job_id), name=name, array_index=index, state="running", node=node
                )
            return events.JobsSubmitted(request.job_ids, tuple(map(str, request.job_ids)), request.excluded_nodes, "")

    def _query_job_status(self, _):
        with self._replay():
            self._reports = {key: each for key, each in self._reports.items() if not self._workers[key].has_exited}
            return events.StatusQueryCompleted("cluster", time.time(), list(self._reports.values()), None)

    def _run_script(self, script, _):
        with self._replay():
            if "date +%s && pwd" in script:
                return CommandResult(0, f"{int(time.time())}\n/replayed\n".encode())
            if script.endswith("sp_take_started_jobs\nfi"):
                return CommandResult(0, "".join(f"started/{job_id}\n" for job_id in self._reports).encode())
            return CommandResult(0, "".join(self._iter_replies(script)).encode())

    def _iter_replies(self, script):
        now = time.time()
        for match in COMMAND_PATTERN.finditer(script):
            match match.lastgroup, match[match.lastgroup]:
                case "job_id", job_id:
                    worker = self._workers[int(job_id)]
                case "task_id", task_id:
                    worker.backlog.append((now, match["attempt_id"], self._get_error(task_id)))
                case "control", "drain" | "stop":
                    worker.is_draining = True
                case "control", "ping":
                    worker.append_record("alive")
                case "revoked_ids", attempt_ids:
                    for attempt_id in attempt_ids.split():
                        self._revoked_ids.add(attempt_id)
                        yield f"{'claimed' if attempt_id in self._claimed_ids else 'revoked'} {attempt_id}\n"
                case "offsets", offsets:
                    for job_id in re.findall(r"(\d+)=", offsets):
                        if records := self._workers[int(job_id)].read_journal(self._revoked_ids, self._claimed_ids):
                            yield f"\x1e{job_id}\n{records}"


def build_sweep_toml(task_count):
    sweep = f"{{ n = {{ from = 1, to = {task_count} }} }}"
    return f'[[tasks]]\nname = "fit"\ncommand = "fit --seed {{n}}"\nsweep = {sweep}\n'
