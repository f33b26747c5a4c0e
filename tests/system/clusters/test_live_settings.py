"""`reload` changes what a live run requests from its scheduler."""

from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group, parametrize_schedulers


@parametrize_schedulers(long=["slurm"])
def test_reload_applies_requests_and_restarts_to_new_jobs(harness, kind):
    site = harness.add_site(kind)
    site.config |= {"slots": 1, "pack": False}
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 2, walltime="10m", memory="50M"))
    harness.start_engine()
    harness.wait_for_starts(1)
    (old_job,) = site.server.list_jobs()

    site.config |= {"slots": 2, "queue": "long"}
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 2, walltime="3h", memory="80M"), restarts=False)
    assert 't: queue was "", and is now "long".' in harness.run("reload").stdout
    harness.wait_for_starts(2)
    (new_job,) = set(site.server.list_jobs()) - {old_job}
    description = site.server.run_shell(f"scontrol show job {new_job}").text
    for expected_text in ("Partition=long", "TimeLimit=03:", "MinMemoryNode=80M", "Requeue=0"):
        assert expected_text in description, description

    harness.release_tasks()
    harness.wait_for_exit()
    harness.assert_each_ran_once(2)
