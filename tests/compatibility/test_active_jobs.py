"""A format-1 run is upgraded while the release's workers are queued or running."""

import hashlib
import itertools
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from sitepilot_engine.store.records import FORMAT_VERSION
from sitepilot_engine.store.run_directory import RunDirectory
from tests.compatibility.active_sample import ACTIVE_SAMPLE_DIRECTORY, kill_processes_of, start_job
from tests.compatibility.samples import SAMPLES_DIRECTORY, unpack_sample
from tests.support.cli_runner import CliRunner
from tests.support.waiting import wait_until

RUN_OPTION = ("--run", "run")
REMAINING_TASKS = ["merge", "queued-1", "queued-2", "queued-3", "running-1", "running-2", "running-3"]


class ActiveRun:
    """The unpacked sample. `start_jobs` recreates its processes, from the stored job scripts."""

    def __init__(self, directory):
        self.runner = CliRunner(directory)
        self.execution_log = directory / "log"
        self.execution_log.touch()
        self.runner.env["EXECUTION_LOG"] = str(self.execution_log)
        unpack_sample(ACTIVE_SAMPLE_DIRECTORY, self.runner.work_directory)
        self.run_directory = RunDirectory(self.runner.work_directory / "run")
        self.jobs = {}
        # The release named its temporary output directory after the run's path.
        path_digest = hashlib.blake2b(bytes(self.run_directory.path), digest_size=4).hexdigest()
        [partial_outputs] = self.runner.work_directory.glob(".sitepilot-*")
        partial_outputs.rename(partial_outputs.with_name(f".sitepilot-{path_digest}-1"))

    def find_file(self, site, pattern):
        [path] = (self.run_directory.path / "sites" / site).glob(pattern)
        return path

    def start_jobs(self):
        journal_path = self.find_file("running", "jobs/0/*/journal")
        stored_journal = journal_path.read_bytes()
        self.find_file("running", "attempts/0/*.claim").unlink()
        for site, start_condition in {"running": "true", "queued": "[ -e $EXECUTION_LOG.queued ]"}.items():
            job_script = self.find_file(site, "jobs/0/*/job.sh")
            self.jobs[site] = start_job(job_script.parents[3], job_script, self.runner.env, start_condition)
        wait_until(lambda: self.get_executed_tasks() == ["running-1"])
        journal_path.write_bytes(stored_journal)  # drops the records that the restart repeated

    def release_site(self, site):
        self.execution_log.with_suffix(f".{site}").touch()

    def get_executed_tasks(self):
        return sorted(self.execution_log.read_text().split())

    def fetch_rows(self, statement):
        with closing(self.run_directory.open_database()) as database:
            return database.execute(statement).fetchall()

    def get_attempts_of_old_jobs(self):
        return self.fetch_rows(
            "SELECT task_group, task_number, outcome FROM attempts "
            "WHERE job_id IN (SELECT id FROM jobs WHERE protocol = 1) ORDER BY 1, 2"
        )


@pytest.fixture
def active_run(tmp_path):
    active_run = ActiveRun(tmp_path)
    yield active_run
    kill_processes_of(active_run.execution_log)
    active_run.runner.close()
    for job in active_run.jobs.values():
        job.wait()


def kill_migration(run_path, statement_index):
    """Return whether the migration was killed, as opposed to finishing in fewer statements."""
    exit_code = subprocess.run(
        [sys.executable, SAMPLES_DIRECTORY / "kill_migration.py", run_path, str(statement_index)]
    ).returncode
    assert exit_code in (0, -signal.SIGKILL)
    return exit_code != 0


def dump_databases(run_path):
    dumps = {}
    for path in run_path.glob("*.db"):
        with closing(sqlite3.connect(path)) as database:
            dumps[path.name] = [*database.iterdump(), database.execute("PRAGMA user_version").fetchone()]
    return dumps


def test_read_only_commands_do_not_migrate(active_run):
    runner = active_run.runner
    assert runner.run_json("status", *RUN_OPTION)["state"] == "stopped"
    states = {task["id"]: task["state"] for task in runner.run_json("tasks", *RUN_OPTION)}
    assert [states[task] for task in ("queued.1", "running.1", "collecting")] == ["queued", "running", "running"]
    assert "queued.1" in runner.run("why", "queued.1", *RUN_OPTION).stdout
    assert active_run.fetch_rows("SELECT state, protocol FROM jobs WHERE site = 'queued'") == [("queued", 1)]
    assert active_run.run_directory.get_format_version() == 1


def test_migration_killed_before_any_statement_is_completed(active_run, tmp_path):
    reference = RunDirectory(shutil.copytree(active_run.run_directory.path, tmp_path / "reference"))
    with reference.acquire_lock():
        expected = dump_databases(reference.path)
    formats_after_kill = set()
    for statement_index in itertools.count():
        copy = RunDirectory(shutil.copytree(active_run.run_directory.path, tmp_path / str(statement_index)))
        if not kill_migration(copy.path, statement_index):
            break
        formats_after_kill.add(copy.get_format_version())
        with copy.acquire_lock():
            assert dump_databases(copy.path) == expected, f"killed at {statement_index=}"
    assert formats_after_kill == {1, FORMAT_VERSION}


@pytest.mark.parametrize("interrupt_migration", [False, True])
def test_resume_runs_each_task_exactly_once(active_run, interrupt_migration):
    runner = active_run.runner
    active_run.start_jobs()
    statement_indexes = itertools.count(step=3)
    while interrupt_migration and active_run.run_directory.get_format_version() == 1:
        assert kill_migration(active_run.run_directory.path, next(statement_indexes))

    engine = runner.start("resume", *RUN_OPTION)
    wait_until(lambda: list(runner.work_directory.glob("run/sites/queued/worker-2-*.sh")))
    active_run.release_site("queued")
    wait_until(lambda: "queued-1" in active_run.get_executed_tasks())
    active_run.release_site("running")
    assert engine.wait(90) == 0, engine.communicate()

    assert active_run.get_executed_tasks() == REMAINING_TASKS
    expected_lines = ["first", "second", "seed", "seed", "seed", "running 1", "running 2", "running 3"]
    assert (runner.work_directory / "merged").read_text().splitlines() == expected_lines
    assert not list(runner.work_directory.glob(".sitepilot-*"))
    # Each old worker finished the one attempt that it held, with its own script, and was given no other.
    assert active_run.get_attempts_of_old_jobs() == [
        (group, 1, "done") for group in ("collecting", "queued", "running")
    ]
    released_worker = (ACTIVE_SAMPLE_DIRECTORY / "run/sites/queued/worker.sh").read_bytes()
    assert active_run.find_file("queued", "worker.sh").read_bytes() == released_worker
    for job in active_run.jobs.values():
        job.wait(30)


def test_old_workers_attempts_can_be_killed_and_revoked(active_run):
    runner = active_run.runner
    active_run.start_jobs()
    engine = runner.start("resume", *RUN_OPTION)
    wait_until(lambda: list(runner.work_directory.glob("run/sites/queued/worker-2-*.sh")))
    runner.run("kill", "running.1", "queued.1", *RUN_OPTION)
    wait_until(lambda: active_run.get_attempts_of_old_jobs() == [("collecting", 1, "done"), ("running", 1, "killed")])
    assert " kill " in active_run.find_file("running", "jobs/0/3/journal").read_text()
    assert active_run.find_file("queued", "attempts/0/2.claim").read_text() == "withdrawn\n"
    active_run.release_site("queued")
    active_run.release_site("running")
    assert engine.wait(90) == 1
    assert active_run.get_executed_tasks() == ["queued-2", "queued-3", "running-1", "running-2", "running-3"]


def test_cancel_ends_old_workers(active_run):
    active_run.start_jobs()
    active_run.runner.run("cancel", *RUN_OPTION)
    for job in active_run.jobs.values():
        job.wait(30)
    assert active_run.fetch_rows("SELECT id FROM jobs WHERE state != 'finished'") == []
    assert active_run.get_executed_tasks() == ["running-1"]
