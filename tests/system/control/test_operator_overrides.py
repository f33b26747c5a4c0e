"""Operator overrides combined with a group's own keys, with unknown nodes and with single-node sites."""

from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group


def test_retries_override_keeps_group_retries_of_zero(harness):
    harness.add_local_site()
    harness.write_run_file(
        make_task_group(f"{WAIT_FOR_RELEASE_COMMAND}; exit 1", name="once", retries=0),
        make_task_group(f"{WAIT_FOR_RELEASE_COMMAND}; exit 1", name="again"),
    )
    harness.start_engine()
    harness.wait_for_starts(2)
    harness.run("retries", "3")
    harness.release_tasks()
    harness.wait_for_exit(expected_exit_code=1)
    assert sorted(harness.start_counts.values()) == [1, 4]


def test_freezing_node_of_local_site_freezes_site(harness):
    harness.add_local_site(slots=1)
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 2))
    harness.start_engine()
    harness.wait_for_task_count("running", 1)
    node = f"here/{harness.get_attempts()['t.1'][0]['node']}"
    harness.run("freeze", node)
    assert harness.get_site_status("here")["state"] == "frozen"
    harness.run("thaw", node)
    harness.release_tasks()
    harness.wait_for_exit()


def test_freeze_accepts_node_that_has_run_no_task(harness):
    harness.add_site("pbs")
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 2))
    harness.start_engine()
    harness.wait_for_starts(1)
    harness.run("freeze", "pbs/n9")
    assert "n9" in harness.get_site_status("pbs")["reason"]
    harness.run("freeze", "pbs/n1,n2", expected_exit_code=2)
    harness.run("thaw", "pbs/n9")
    harness.release_tasks()
    harness.wait_for_exit()


def test_why_explains_task_whose_only_site_is_deselected(harness):
    harness.add_local_site("old")
    harness.add_local_site("new")
    harness.run_to_completion(
        make_task_group("true", name="first", sites=["old"]), make_task_group("true", name="second")
    )
    harness.run("resume", "--site", "new")
    assert "is done" in harness.run("why", *(task for task in harness.get_attempts() if "first" in task)).stdout
