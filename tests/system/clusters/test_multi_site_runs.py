"""Complete runs over several sites."""

from collections import Counter

import pytest

from tests.support.clusters import TIMEOUT_SECONDS, WAIT_FOR_RELEASE_COMMAND, make_task_group
from tests.support.waiting import wait_until


def write_two_site_run(harness):
    """Write a run of 501 tasks on a PBS site behind SSH and a local site."""
    harness.add_site("pbs")
    harness.add_site("local").sshd.site_toml = ""
    fit_group = make_task_group(
        f"{WAIT_FOR_RELEASE_COMMAND}; echo {{n}} >fit/{{n}}", 500, "fit", outputs=["fit/{n}"], walltime="5m"
    )
    total_group = make_task_group(
        "cat fit/* | wc -l >total", name="total", after=["fit"], inputs=["@fit"], outputs=["total"]
    )
    harness.write_run_file(fit_group, total_group)


def assert_501_ran_once_each(harness):
    harness.assert_each_ran_once(501)
    assert {site for _, site in harness.execution_log} == {"pbs", "local"}
    assert int((harness.work_directory / "total").read_text()) == 500
    assert harness.sites[0].sshd.count_logins() == 1


def test_headless_run_executes_501_tasks_once(harness):
    write_two_site_run(harness)
    harness.start_engine()
    harness.wait_for_starts(8)
    harness.release_tasks()

    assert "501 of 501 done" in harness.wait_for_exit()
    assert_501_ran_once_each(harness)


def test_console_run_executes_501_tasks_once(harness):
    write_two_site_run(harness)
    terminal = harness.start_in_terminal("run", "run.toml")
    terminal.wait_for_text("8 running")
    harness.release_tasks()
    terminal.wait_for_text("finished")
    terminal.send_keys("q")

    assert terminal.wait() == 0
    assert_501_ran_once_each(harness)


def test_run_spans_every_scheduler_across_server_restart(harness):
    kinds = ("pbs", "slurm", "htcondor", "gridengine", "local")
    for kind in kinds:
        harness.add_site(kind).config["slots"] = 2
    slurm = harness.sites[1]
    slurm_group = make_task_group(":", 2, "again", sites=["slurm"], after=["first"], cores=2)
    any_site_group = make_task_group("sleep 0.1", 100, "rest", after=["first"])
    harness.write_run_file(
        {**make_task_group(WAIT_FOR_RELEASE_COMMAND, name="first"), "sweep": {"m": list(range(10))}},
        slurm_group,
        any_site_group,
    )
    harness.start_engine()
    harness.wait_for_starts(10)
    slurm.server.stop()
    harness.release_tasks()
    harness.wait_for_output("slurm: the scheduler does not respond")
    slurm.server.start()
    harness.wait_for_exit()

    harness.assert_each_ran_once(112)
    assert Counter(site for _, site in harness.execution_log).keys() == set(kinds)
    assert all(site["failed"] == 0 for site in harness.run_json("status")["sites"].values())


@pytest.mark.long
def test_queued_work_continues_without_engine(harness):
    site = harness.add_site("pbs")
    site.config |= {"slots": 2, "ahead": "1h"}
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 12, walltime="1m"))
    harness.start_engine()
    harness.wait_for_starts(2)
    harness.wait_until(lambda: not harness.get_task_counts()["waiting"])
    harness.kill_engine()
    harness.release_tasks()
    wait_until(lambda: harness.start_counts.total() > 2, TIMEOUT_SECONDS)
    harness.start_engine("resume")
    harness.wait_for_exit()

    harness.assert_each_ran_once(12)
