"""Slurm's OUT_OF_MEMORY state revokes a success, also across an engine restart."""

from tests.support.clusters import make_task_group

# Without cgroups Slurm never sets this state, so the wrapper rewrites the row of each finished job.
REWRITE_FINAL_STATE = r"""state='COMPLETING|None|0:0'
[ ! -e "$SITE_DIR/out-of-memory" ] || state='OUT_OF_MEMORY|OutOfMemory|0:125'
real "$@" | sed -E "s/\|COMPLET[A-Z]+\|[^|]*\|[^|]*\|/|$state|/"
"""


def test_out_of_memory_state_after_engine_restart_revokes_success(harness):
    site = harness.add_site("slurm")
    site.config["pack"] = False
    site.wrap_command("squeue", REWRITE_FINAL_STATE)
    harness.write_run_file(
        make_task_group("true", name="first", memory="100M"),
        make_task_group("sleep 300", name="second", after=["first"]),
    )
    harness.start_engine()
    harness.wait_for_starts(2)
    harness.kill_engine()
    (site.directory / "out-of-memory").touch()
    harness.start_engine("resume")
    harness.wait_for_exit(1)
    assert harness.get_task_states() == {"first": "failed", "second": "skipped"}
    assert "killed for memory" in harness.get_explanation("first")
    harness.assert_each_ran_once(2)
