"""An attempt has its own TMPDIR and submit directory, and no job array."""

from pathlib import Path

import pytest

from tests.support.waiting import wait_until
from tests.support.worker import WAIT_FOR_RELEASE_COMMAND


def test_each_attempt_has_an_empty_tmpdir_that_is_removed_once_used(worker):
    worker.start(setup="[ -z ${BASH_VERSION-} ] || shopt -s failglob")
    commands = ["touch f", "touch .hidden", "touch '*'", "ln -s missing link", "mkdir -p a/b && chmod 500 a"]
    for command in [*commands, 'rmdir "$TMPDIR"', "touch ..f"]:
        assert worker.run_command('ls -A "$TMPDIR"') == (0, "")
        exit_code, stdout = worker.run_command(f'cd "$TMPDIR" && pwd && ls -A && {command}')
        [tmpdir] = map(Path, stdout.splitlines())
        assert exit_code == 0
        assert not tmpdir.exists()
    worker.drain_and_wait()


@pytest.mark.parametrize("shell", ["bash"])
def test_slot_keeps_no_finished_jobs(worker):
    """Each fork of a bash that kept them would free them all, so that the time per attempt would grow."""
    worker.start(overrides='; sp_save_stderr_tail() { jobs -p >>"$SHARED/jobs"; : >"$sp_temporary_directory/1.tail"; }')
    for _ in range(2):
        assert worker.run_command("false") == (1, "")
    assert (worker.shared_directory / "jobs").read_text() == ""


def test_removing_tmpdir_affects_neither_worker_nor_other_attempts(worker):
    worker.start(slot_count=2)
    other_attempt_id = worker.assign_attempt(
        f'echo a >"$TMPDIR/f"; echo 1 >"$SHARED/up"; {WAIT_FOR_RELEASE_COMMAND}; cat "$TMPDIR/f"'
    )
    worker.wait_for_words("up")
    for command in ('rm -rf "${TMPDIR:?}"/*', 'rm -rf "${TMPDIR:?}"', 'touch "$TMPDIR/f"'):
        assert worker.run_command(command) == (0, "")
    worker.release_tasks()
    assert worker.wait_for_end(other_attempt_id).exit_code == 0
    worker.drain_and_wait()


def test_tmpdir_of_a_killed_attempt_is_removed(worker):
    worker.start()
    attempt_id = worker.assign_attempt('touch "$TMPDIR/f"; echo "$TMPDIR" >"$SHARED/tmpdir"; sleep 600')
    [tmpdir] = worker.wait_for_words("tmpdir")
    worker.send_control_message("kill", attempt_id)
    assert wait_until(lambda: not Path(tmpdir).exists())


def test_tmpdir_is_below_the_one_that_setup_exports(worker):
    worker.start(setup='export TMPDIR="$HOME/scratch"')
    _, stdout = worker.run_command('touch "$TMPDIR/f"; echo "$TMPDIR"')
    assert worker.home / "scratch" in Path(stdout.strip()).parents
    worker.drain_and_wait()
    assert not list((worker.home / "scratch").iterdir())


def test_scheduler_variables_describe_the_task(worker):
    array_variables = ["SLURM_ARRAY_TASK_ID", "SLURM_ARRAY_TASK_COUNT", "PBS_ARRAY_INDEX", "PBS_ARRAYID", "SGE_TASK_ID"]
    directory_variables = ["SLURM_SUBMIT_DIR", "PBS_O_WORKDIR", "_CONDOR_JOB_IWD"]
    worker.prepare_job(env=(("_CONDOR_JOB_IWD", "/from/env"),))
    worker.launch_process(
        **dict.fromkeys(array_variables, "3"),
        **dict.fromkeys(directory_variables, "/job"),
        TMP=worker.temporary_directory,
    )
    for attempt_id in (1, 2):
        variables = dict(line.split("=", 1) for line in worker.run_command("env")[1].splitlines())
        assert not variables.keys() & {*array_variables, "LS_SUBCWD"}
        assert [variables[name] for name in directory_variables] == [str(worker.get_attempt_path(attempt_id))] * 2 + [
            "/from/env"
        ]
        assert variables["TMP"] == variables["TMPDIR"]
