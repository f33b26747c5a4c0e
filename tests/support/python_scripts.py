"""Runs scripts that use the Python API, in the directories of a CliRunner."""

import subprocess
import sys
import textwrap

SYSTEM_PYTHON = "/usr/bin/python3"  # Debian's, which is older and has no packages of ours


def run_python(runner, *arguments, expected_exit_code=0, **options):
    """Return the stdout of the interpreter. Every warning is an error."""
    command = [sys.executable, "-W", "error", *arguments]
    result = subprocess.run(
        command, cwd=runner.work_directory, env=runner.env, capture_output=True, text=True, timeout=120, **options
    )
    assert result.returncode == expected_exit_code, (result.stdout, result.stderr)
    assert "Warning" not in result.stderr, result.stderr
    return result.stdout


def run_script(runner, source, *arguments, **options):
    (runner.work_directory / "script.py").write_text(textwrap.dedent(source))
    return run_python(runner, "script.py", *arguments, **options)
