"""Cancel commands, run in a real shell against a scripted `qdel`."""

import os
from contextlib import closing

import pytest

from sitepilot_engine.core.commands import CancelJobs
from sitepilot_engine.model.login_prompts import decline_prompt
from sitepilot_engine.model.plan import Site
from sitepilot_engine.schedulers.registry import create_adapter
from sitepilot_engine.site_io import cancel_client
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.transport.interface import ConnectionFailure


@pytest.fixture
def cancel_jobs(tmp_path, monkeypatch):
    """Return a function that cancels jobs 0 to `job_count` - 1 and returns each job's error."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def run_cancel_command(qdel_body, job_count, is_batched=True):
        adapter, results = create_adapter("pbs"), []
        for program in adapter.required_programs:
            (tmp_path / program).write_text(f"#!/bin/sh\n{qdel_body}\n")
            (tmp_path / program).chmod(0o755)
        scheduler_ids = tuple(f"{index}.head.cluster.example.edu" for index in range(job_count))
        with closing(SiteSession(Site(name="a", scheduler="pbs", workdir=str(tmp_path)), "run", tmp_path)) as session:
            session.connect(decline_prompt)
            command = CancelJobs("a", scheduler_ids, "cancel", tuple(range(job_count)), is_batched)
            cancel_client.CancelClient(session, adapter).cancel_jobs(command, results.extend)
        assert [job_id for result in results for job_id in result.job_ids] == list(range(job_count))
        return [result.error for result in results for _ in result.job_ids]

    return run_cancel_command


def test_ids_beyond_the_command_line_limit_are_each_sent_once(cancel_jobs, tmp_path):
    assert not any(cancel_jobs(f'echo "$@" >"{tmp_path}/call-$1"', 10_000))
    sent_ids = [job_id for path in tmp_path.glob("call-*") for job_id in path.read_text().split()]
    assert len(sent_ids) == len(set(sent_ids)) == 10_000


def test_timeout_or_error_affects_only_its_own_job(cancel_jobs, monkeypatch):
    monkeypatch.setattr(cancel_client, "COMMAND_TIMEOUT_SECONDS", 4)
    body = "case $1 in 0.*) sleep 600 ;; 1.*) printf 'denied\\n*\\n' >&2; exit 3 ;; esac"
    assert cancel_jobs(body, 10, is_batched=False) == ["timed out after 4 s", "exit 3: denied *", *[""] * 8]


def test_unreachable_site_acknowledges_nothing(cancel_jobs, monkeypatch):
    def raise_connection_failure(*_):
        raise ConnectionFailure("connection refused")

    monkeypatch.setattr(SiteSession, "run_script", raise_connection_failure)
    errors = cancel_jobs(":", 1000)
    assert all("a is unreachable: connection refused" in error for error in errors)
    assert errors[-1].startswith("not sent")
