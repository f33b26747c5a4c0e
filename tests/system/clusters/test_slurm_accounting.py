"""The conformance suite and the adaptation of requests, on a Slurm with accounting and QOS limits."""

import contextlib

import pytest

from tests.support import clusters
from tests.support.clusters import make_task_group
from tests.support.servers.slurm_accounting import SlurmAccountingServer
from tests.system.clusters import test_conformance


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with SlurmAccountingServer(tmp_path_factory.mktemp("accounting")) as server:
        yield server


@pytest.fixture(autouse=True)
def share_server(server, monkeypatch):
    monkeypatch.setitem(clusters.SERVER_CLASSES, "slurm", lambda _: contextlib.nullcontext(server))
    yield
    for scheduler_id in server.list_jobs():
        server.remove_job(scheduler_id)


def iter_conformance_cases():
    """Yield each conformance test that has a Slurm case, with that case's marks."""
    for name, function in vars(test_conformance).items():
        for mark in getattr(function, "pytestmark", ()) if name.startswith("test_") else ():
            for case in mark.args[1] if mark.name == "parametrize" else ():
                if getattr(case, "values", (case,)) == ("slurm",):
                    yield pytest.param(function, id=name.removeprefix("test_"), marks=getattr(case, "marks", ()))


@pytest.mark.parametrize("run_test", list(iter_conformance_cases()))
def test_conformance_case(harness, run_test):
    run_test(harness, "slurm")


@pytest.mark.parametrize("qos", ["denying", pytest.param("pending", marks=pytest.mark.long)])
def test_packed_job_above_user_limit_is_reduced(harness, qos):
    harness.add_site("slurm").config |= {"node_cores": 4, "directives": [f"--qos={qos}"]}
    harness.run_to_completion(make_task_group(":", 4, walltime="1m"))

    harness.assert_each_ran_once(4)
    assert all(len(attempts) == 1 for attempts in harness.get_attempts().values())


def test_learned_limit_survives_resume(harness):
    site = harness.add_site("slurm")
    site.config |= {"node_cores": 4, "directives": ["--qos=denying"]}
    site.record_calls("sbatch", 'real "$@" || { echo >>$SITE_DIR/refusals; exit 1; }')
    harness.run_to_completion(make_task_group(":", 4, walltime="1m"))
    refusal_count = len(site.read_wrapper_log("refusals"))
    harness.write_run_file(make_task_group(":", 8, walltime="1m"))
    harness.start_engine("resume", "run.toml")
    harness.wait_for_exit()

    harness.assert_each_ran_once(8)
    assert len(site.read_wrapper_log("refusals")) == refusal_count > 0


def test_check_reports_group_above_qos_limit(harness):
    harness.add_site("slurm").config |= {"directives": ["--qos=denying"], "max_walltime": "2m"}
    harness.write_run_file(make_task_group(":", name="wide", cores=4, walltime="1m"))
    output = " ".join(harness.run("check", "run.toml", expected_exit_code=1).stdout.split())
    assert "the job of wide is refused" in output
