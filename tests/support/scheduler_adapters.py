"""Helpers for testing scheduler adapters against a server or against recorded command results."""

import shlex
import tomllib
from pathlib import Path

from sitepilot_engine.model.batch_jobs import JobRequest
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.schedulers.adapter import AcceptedSubmission, Submission
from sitepilot_engine.schedulers.registry import create_adapter
from tests.support.waiting import wait_until

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
JOB_PREFIX = "sp-"
SPECIAL_CHARACTER_TEXT = "a b,'\"$HOME $(x) %j [é]"
WAIT_FOR_SIGTERM_SCRIPT = "trap 'echo stopped >>notes; exit 143' TERM; echo started >>notes; sleep 300 & wait"


def _read_toml(relative_path):
    return tomllib.loads((DATA_DIRECTORY / relative_path).read_text())


def _decode_recording(recording):
    return CommandResult(recording["status"], recording["out"].encode(), recording["err"].encode())


def load_recordings(name):
    """Return the command results in tests/data/`name`.toml, keyed by table name."""
    return {case: _decode_recording(recording) for case, recording in _read_toml(f"{name}.toml").items()}


def load_pbs_recording(name, dialect="openpbs"):
    return _decode_recording(_read_toml(f"pbs/{dialect}/{name}.toml"))


def make_submission(array_size=1, **request_fields):
    request = JobRequest(**request_fields)
    return Submission(name="sp-1", script_path="/w/job.sh", job_directory="/w", request=request, array_size=array_size)


class AdapterFixture:
    """Runs an adapter's commands on `server`. A `name` parameter is a job name without JOB_PREFIX."""

    def __init__(self, server):
        self.server, self.adapter = server, create_adapter(server.scheduler)
        self.limits = self.adapter.parse_description(server.run_shell(self.adapter.build_describe_command("")), "")
        self.job_directories = {}

    def prepare_submission(self, name, body="true", *, parent_name=SPECIAL_CHARACTER_TEXT, **fields):
        """Write the job script. `fields` may belong to JobRequest or to Submission."""
        directory = self.job_directories[name] = self.server.workdir / parent_name / name
        self.server.run_shell(f"mkdir -p {shlex.quote(str(directory))}")
        script_path = directory / "job.sh"
        script_path.write_text(f"#!/bin/sh\n{body}\n")
        request = JobRequest(**{key: fields.pop(key) for key in JobRequest.__struct_fields__ if key in fields})
        return Submission(
            name=JOB_PREFIX + name,
            script_path=str(script_path),
            job_directory=str(directory),
            request=request,
            **fields,
        )

    def run_submit_command(self, submission):
        return self.server.run_shell(self.adapter.build_submit_command(submission))

    def try_submit(self, *arguments, **fields):
        submission = self.prepare_submission(*arguments, **fields)
        return self.adapter.parse_submit(self.run_submit_command(submission), submission)

    def submit_jobs(self, *arguments, **fields):
        result = self.try_submit(*arguments, **fields)
        assert isinstance(result, AcceptedSubmission), result
        return result.scheduler_ids

    def query_status(self, prefix=JOB_PREFIX):
        return self.adapter.parse_status(self.server.run_shell(self.adapter.build_status_command(prefix)), prefix)

    def query_history(self, *scheduler_ids):
        reports = self.adapter.parse_history(self.server.run_shell(self.adapter.build_history_command(scheduler_ids)))
        return [report for report in reports if report.scheduler_id in scheduler_ids]

    def cancel_jobs(self, *scheduler_ids, method="cancel"):
        return self.server.run_shell(self.adapter.build_cancel_command(scheduler_ids, method))

    def wait_for_report(self, scheduler_id, **expected_fields):
        """Return the job's report, from the queue or else from the history, once it has `expected_fields`."""

        def find_matching_reports():
            reports = [report for report in self.query_status() if report.scheduler_id == scheduler_id]
            return [
                report
                for report in reports or self.query_history(scheduler_id)
                if all(getattr(report, field) == value for field, value in expected_fields.items())
            ]

        return wait_until(find_matching_reports, 60)[0]

    def read_job_file(self, name, file_name):
        path = self.job_directories[name] / file_name
        return path.read_text() if path.exists() else ""

    def read_logs(self, name):
        return {path.name: path.read_text() for path in self.job_directories[name].glob("log*")}
