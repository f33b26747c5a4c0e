"""`setup` runs once, as in a login shell. Tasks inherit its definitions, but not its shell options or traps."""

import pytest

from sitepilot_engine.worker import protocol
from tests.support.worker import INFINITE_LOOP_COMMAND

only_bash = pytest.mark.parametrize("shell", ["bash"])


def test_setup_runs_once_after_profile_and_site_variables(worker):
    (worker.home / ".profile").write_text("echo Welcome; greet() { echo hello $1; }")
    setup = 'export A="$(greet $WHO)"; B=plain; umask 027; echo once >>"$SHARED/setups"'
    worker.start(slot_count=2, setup=setup, env=(("WHO", "a'b"),))
    for suffix in ("", " # $$"):
        assert worker.run_command(f'echo "$A $B $WHO"; umask{suffix}') == (0, "hello a'b plain a'b\n0027\n")
    assert worker.wait_for_words("setups") == ["once"]


@only_bash
def test_setup_functions_and_declarations_reach_every_launch_mode(worker):
    (worker.home / ".bash_profile").write_text("declare -x FROM=profile; module() { echo $1 $FROM $ALSO; }")
    worker.start(setup="declare ALSO=setup")
    for suffix in ("", " # (", " # $$"):
        assert worker.run_command(f"module load{suffix}") == (0, "load profile setup\n")


@only_bash
def test_unexported_setup_variable_stays_unexported(worker):
    worker.start(setup="PRIVATE=1")
    assert worker.run_command("printenv PRIVATE") == (1, "")


@pytest.mark.parametrize(
    "setup",
    [
        "set -eufCx",
        "cd /; IFS=:x1; exec 3>/dev/null 4>&- 7>&3 8>&3 >/dev/null",
        "trap 'echo trapped' TERM CHLD; cat; set -- a b",
        'ln -s "$(command -v sleep)" "$SHARED"; PATH=$SHARED',
    ],
)
def test_setup_options_traps_and_descriptors_affect_neither_worker_nor_tasks(worker, setup):
    worker.start(setup=setup)
    command = 'false; : >f; : >f; x="a b"; printf %s, $unset $x f* $#; echo oops >&2; exit 3'
    assert worker.run_command(command) == (3, "a,b,f,0,")
    assert worker.end_records[1].stderr == "oops\n"
    assert worker.wait_for_end(worker.assign_attempt(INFINITE_LOOP_COMMAND, walltime=0.1)).cause == "walltime"
    worker.drain_and_wait()


@only_bash
def test_tmout_from_profile_terminates_no_slot(worker):
    worker.start(slot_count=2, setup="set -o pipefail; readonly TMOUT=0.01")
    for _ in range(2):
        worker.wait_for_event_loop()
        assert worker.run_command("false | true") == (0, "")


@pytest.mark.parametrize("shell", ["bash"])
def test_idle_timeout_within_a_line_loses_no_digit(worker):
    script = "TMOUT=0.01; { printf 1; sleep 0.2; echo 2; } | { sp_read_number; echo $sp_number; }"
    assert worker.run_script(f"{protocol.read_shell_source('slot')}\n{script}") == "12\n"


def test_setup_exit_trap_runs_when_worker_exits(worker):
    worker.start(setup="""trap 'echo cleaned >>"$SHARED/exits"' EXIT""")
    worker.run_command("true")
    assert not (worker.shared_directory / "exits").exists()
    worker.drain_and_wait()
    assert worker.wait_for_words("exits") == ["cleaned"]


@pytest.mark.parametrize(
    ("setup", "expected_message"),
    [
        ("echo no such module >&2; false", "setup failed with exit 1: no such module"),
        ("trap : EXIT; exit 7", "setup failed with exit 7"),
        ("set -e; false; true", "setup failed with exit 1"),
        ("module load R", "setup failed with exit 127: module: "),
        ("if then", "setup failed with exit 2"),
        ("exec true", "setup ended its own shell"),
    ],
)
def test_failed_setup_claims_no_attempt(worker, setup, expected_message):
    worker.prepare_job(setup=setup)
    attempt_id = worker.assign_attempt("true")
    worker.launch_process()
    worker.wait_for_exit()
    assert worker.reports["error"].startswith(expected_message)
    assert worker.revoke_assignments(attempt_id) == [attempt_id]


@only_bash
def test_setup_fails_on_its_own_lines_but_not_on_lines_of_sourced_scripts(worker):
    (worker.home / "lenient.sh").write_text("false\ntrue")
    worker.start(setup=". ~/lenient.sh\nno-such-module\nexport A=1")
    worker.wait_for_exit()
    assert worker.reports["error"].startswith("setup failed with exit 127")


def test_drain_message_ends_worker_during_setup(worker):
    worker.start(setup=f'echo started >"$SHARED/setups"; {INFINITE_LOOP_COMMAND}', overrides="sp_idle_timeout=0")
    worker.wait_for_words("setups")
    worker.wait_for_event_loop()
    worker.drain_and_wait()
    assert "error" not in worker.reports
