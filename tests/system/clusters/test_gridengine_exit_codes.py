"""Grid Engine reschedules a job that exits 99, and puts one that exits 100 in an error state."""

from tests.support.clusters import make_task_group


def test_exit_codes_99_and_100_do_not_reach_the_scheduler(harness):
    site = harness.add_site("gridengine")
    site.config["pack"] = False
    groups = (make_task_group(f"exit {code}", name=f"exit{code}") for code in (99, 100))
    harness.run_to_completion(*groups, retries=0, expected_exit_code=1)

    harness.assert_each_ran_once(2)
    assert {task: attempt["exit_code"] for task, (attempt,) in harness.get_attempts().items()} == {
        "exit99": 99,
        "exit100": 100,
    }
    assert not {"99", "100"} & set(site.server.run_shell("qacct -j | grep exit_status").text.split())
