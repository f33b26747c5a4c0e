"""The evidence about a site survives a `resume`."""

from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group


def test_frozen_site_is_probed_after_resume_and_not_detected_again(harness):
    harness.add_local_site("good", slots=1)
    harness.add_local_site("broken", slots=4)
    harness.write_run_file(make_task_group(f'[ "$SITEPILOT_SITE" = good ] || exit 1; {WAIT_FOR_RELEASE_COMMAND}', 12))
    harness.start_engine()
    harness.wait_for_output("broken frozen")
    harness.kill_engine()
    start_count = harness.start_counts.total()

    harness.start_engine("resume")
    harness.wait_for_starts(start_count + 1)
    assert harness.get_site_status("broken")["state"] != "candidate"
    harness.release_tasks()
    harness.wait_for_exit()
    assert harness.get_task_counts()["done"] == 12
    assert harness.get_explanation("broken").count("broken frozen") <= 1
