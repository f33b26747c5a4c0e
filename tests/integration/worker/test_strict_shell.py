"""`strict_shell`: a failed line or pipeline stage fails the attempt, and SIGPIPE before the last stage does not."""

import subprocess

import pytest

LINE_CASES = [
    ("false\necho never", 1, ""),
    ("false; echo never $$", 1, ""),
    ("f() { false; echo never; }; f", 1, ""),
    ("false || true; echo end", 0, "end\n"),
    ("set +e; false; echo end", 0, "end\n"),
    ("yes | head -n 1; echo end", 0, "y\nend\n"),
    ("sh -c 'exit 141'; echo never", 141, ""),
    ("true | sh -c 'exit 141'", 141, ""),
    ("trap 'echo cleanup' EXIT; false; echo never", 1, "cleanup\n"),
]
PIPELINE_CASES = [
    ("missing_program | sort; echo never", 127, ""),
    ("false | yes | head -n 1", 1, "y\n"),
    ("yes | (head -n 1; exit 3) | cat", 3, "y\n"),
    ("{ false; echo never; } | cat", 1, ""),
    ("yes | cat | head -n 1 && echo end", 0, "y\nend\n"),
    ("yes | head -n 1 || echo never", 0, "y\n"),
    ("if yes | grep -q y; then echo found; fi", 0, "found\n"),
    ("if false | true; then echo never; fi", 0, ""),
    ("! yes | grep -q y", 1, ""),
    ('x=$(yes | head -n 1); y=`yes | head -n 1`; echo "$x$y"', 0, "yy\n"),
    ("x=$(false | cat); echo never", 1, ""),
    ("f() { yes | head -n 1; }; f && (f); : $$", 0, "y\ny\n"),
    ("while :; do echo y; done | head -n 1", 0, "y\n"),
    ("false || echo $? | cat", 0, "1\n"),
    ("false | cat || true", 0, ""),
    ("set +o pipefail; false | true", 0, ""),
]


def test_failed_lines_and_stages_fail_the_attempt(worker):
    has_pipefail = subprocess.run([worker.shell_path, "-c", "set -o pipefail"], capture_output=True).returncode == 0
    worker.start()
    for command, expected_exit_code, expected_stdout in LINE_CASES + PIPELINE_CASES * has_pipefail:
        end, stdout = worker.run_attempt(command, strict_shell=True)
        assert (end.exit_code, stdout) == (expected_exit_code, expected_stdout), command
    assert worker.run_command("false | true; false; echo lenient") == (0, "lenient\n")


@pytest.mark.parametrize("shell", ["bash"])
def test_stderr_tail_names_the_failed_command(worker):
    worker.start()
    for command, expected_command in [
        ("true\ngrep -q a /dev/null\necho never", "grep -q a /dev/null"),
        ("yes | grep -q a /dev/null | sort", "grep -q a /dev/null"),
        ("echo a | grep -q b; echo never", "grep -q b"),
        ("f() { test -e missing; }; false | cat || true; f; echo $$", "test -e missing"),
        ("echo a | while read -r x; do test $x = b; done", "test $x = b"),
        ("x=$(false | cat); echo never", "x=$(false | cat)"),
    ]:
        end, _ = worker.run_attempt(command, strict_shell=True)
        assert end.stderr == f"sitepilot: failed command: {expected_command}\n", command
    for command in ("true; exit 1", "false && true"):
        assert worker.run_attempt(command, strict_shell=True)[0].stderr == ""
