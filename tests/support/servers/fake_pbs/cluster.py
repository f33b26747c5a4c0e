"""The jobs, nodes and scheduling cycle of the fake PBS server."""

import contextlib
import getpass
import os
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

SERVER_NAME = "localhost"
USER_NAME = getpass.getuser()
KILL_DELAY_SECONDS = 2  # from SIGTERM to SIGKILL; OpenPBS waits 10 s


@dataclass(kw_only=True)
class FakeJob:
    number: int
    index: int | None
    name: str
    queue: str
    account: str
    resources: dict[str, str]
    walltime: int
    is_rerunnable: bool
    predecessor_id: str
    output_path: str
    home_directory: str
    holds: str = ""
    state: str = "Q"
    comment: str = ""
    node: str = ""
    start_count: int = 0
    exit_status: int | None = None
    is_hung: bool = False
    process: subprocess.Popen | None = None
    started_at: float = 0
    kill_reason: str = ""  # "walltime", "delete" or "rerun"
    kill_at: float = 0

    @property
    def id(self):
        return f"{self.number}{'' if self.index is None else f'[{self.index}]'}.{SERVER_NAME}"

    @property
    def cores(self):
        return int(self.resources["ncpus"])

    def send_signal(self, signal_number):
        """Signal every process in the job's session. As in PBS, a process that called setsid is missed."""
        for pid in map(int, subprocess.check_output(["ps", "-A", "-o", "pid="]).split()):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if os.getsid(pid) == self.process.pid:
                    os.kill(pid, signal_number)

    def terminate(self, kill_reason, delay_seconds=KILL_DELAY_SECONDS):
        self.kill_reason, self.kill_at = kill_reason, time.monotonic() + delay_seconds
        self.send_signal(signal.SIGTERM)


@dataclass
class FakeCluster:
    spool_directory: Path
    nodes: list[str]
    cores: int
    is_up: bool = True
    down_nodes: set[str] = field(default_factory=set)
    is_history_enabled: bool = True
    queue_limit: int | None = None
    submission_count: int = 0
    jobs: dict[int, list[FakeJob]] = field(default_factory=dict)  # by job number; an array has several
    active_jobs: dict[int, list[FakeJob]] = field(default_factory=dict)  # the subset with an unfinished element

    def list_active_jobs(self):
        return [job for elements in self.active_jobs.values() for job in elements if job.state != "F"]

    def add_jobs(self, elements, script):
        number = elements[0].number
        (self.spool_directory / f"{number}.SC").write_bytes(script)
        self.jobs[number] = self.active_jobs[number] = elements
        self.submission_count += 1

    def has_unmet_dependency(self, job):
        return (
            bool(job.predecessor_id)
            and int(job.predecessor_id.partition(".")[0].removesuffix("[]")) in self.active_jobs
        )

    def delete_job(self, job, force):
        if job.process is None:
            job.kill_reason = "delete"
            self._finish_job(job, f"terminated by {USER_NAME}@{SERVER_NAME}")
        elif force:
            job.kill_reason = "delete"
            job.send_signal(signal.SIGKILL)
            job.process.wait()
            self._reap_job(job)
        elif job.kill_reason != "delete":
            job.terminate("delete")

    def run_cycle(self):
        now = time.monotonic()
        for job in self.list_active_jobs():
            if job.process is None:
                continue
            if job.process.poll() is not None:
                if self.is_up and not job.is_hung:
                    self._reap_job(job)
            elif job.kill_reason and now > job.kill_at:
                job.send_signal(signal.SIGKILL)
            elif not job.kill_reason and not job.is_hung and now - job.started_at > job.walltime:
                with self._get_spool_path(job, "OU").open("a") as output_file:
                    print(
                        f"=>> PBS: job killed: walltime {job.walltime + 1} exceeded limit {job.walltime}",
                        file=output_file,
                    )
                job.terminate("walltime")
        if self.is_up:
            self._schedule_jobs()

    def _schedule_jobs(self):
        jobs = self.list_active_jobs()
        free_cores = dict.fromkeys(self.nodes, self.cores)
        for job in jobs:
            if job.process:
                free_cores[job.node] -= job.cores
        for job in jobs:
            if job.state != "Q" or job.holds or self.has_unmet_dependency(job):
                continue
            node = max(free_cores, key=lambda node: (node not in self.down_nodes, free_cores[node]))
            if job.cores <= free_cores[node] and node not in self.down_nodes:
                free_cores[node] -= job.cores
                self._start_job(job, node)
            else:
                comment_prefix = "Can Never Run" if job.cores > self.cores else "Not Running"
                amounts = f"R: {job.cores} A: {free_cores[node]} T: {self.cores}"
                job.comment = f"{comment_prefix}: Insufficient amount of resource: ncpus ({amounts})"

    def _start_job(self, job, node):
        self._get_spool_path(job, "nodes").write_text(f"{node}\n")
        env = {
            "HOME": job.home_directory,
            "USER": USER_NAME,
            "LOGNAME": USER_NAME,
            "PATH": f"/usr/local/bin:{os.defpath}",
            "NCPUS": str(job.cores),
            "PBS_ENVIRONMENT": "PBS_BATCH",
            "PBS_JOBID": job.id,
            "PBS_JOBNAME": job.name,
            "PBS_QUEUE": job.queue,
            "PBS_NODEFILE": str(self._get_spool_path(job, "nodes")),
        } | ({} if job.index is None else {"PBS_ARRAY_INDEX": str(job.index)})
        with self._get_spool_path(job, "OU").open("a") as output_file:
            job.process = subprocess.Popen(
                ["/bin/sh", self.spool_directory / f"{job.number}.SC"],
                env=env,
                cwd=job.home_directory if os.path.isdir(job.home_directory) else "/",
                stdin=subprocess.DEVNULL,
                stdout=output_file,
                stderr=output_file,
                start_new_session=True,
            )
        job.state, job.node, job.started_at, job.kill_reason = "R", node, time.monotonic(), ""
        job.start_count += 1
        job.comment = f"Job run at {time.strftime('%a %b %d at %H:%M')} on ({node}:ncpus={job.cores})"

    def _reap_job(self, job):
        job.send_signal(signal.SIGKILL)
        exit_code, job.process = job.process.returncode, None
        if job.kill_reason == "rerun":
            job.state, job.node = "Q", ""
            return
        with contextlib.suppress(OSError):  # PBS leaves undeliverable output in its spool
            shutil.copyfile(self._get_spool_path(job, "OU"), job.output_path)
        job.exit_status = -29 if job.kill_reason == "walltime" else exit_code if exit_code >= 0 else 256 - exit_code
        comment_suffixes = {
            "walltime": "exceeded resource walltime",
            "delete": f"terminated by {USER_NAME}@{SERVER_NAME}",
        }
        self._finish_job(job, comment_suffixes.get(job.kill_reason, "failed" if exit_code else "finished"))

    def _finish_job(self, job, comment_suffix):
        job.state, job.comment = "F", job.comment and f"{job.comment} and {comment_suffix}"
        if all(element.state == "F" for element in self.jobs[job.number]):
            del self.active_jobs[job.number]

    def _get_spool_path(self, job, suffix):
        return self.spool_directory / f"{job.id}.{suffix}"
