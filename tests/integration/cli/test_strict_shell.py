"""`strict_shell` and background processes, from the TOML file to `why` and `check`."""

import subprocess

from sitepilot_engine.preflight import requirements


def test_why_names_the_failed_stage(cli):
    cli.write_config("grep missing /dev/null | sort; echo end", task_count=1)
    cli.run("run", "run.toml", expected_exit_code=1)
    explanation = " ".join(cli.run("why", "fit.1").stdout.split())
    assert "The command that failed: grep missing /dev/null" in explanation
    assert "|| true" in explanation


def test_group_overrides_policy(cli):
    (cli.work_directory / "run.toml").write_text("""
        policy = { retries = 0, strict_shell = false }
        tasks = [
            { name = "lenient", command = "false; false | true" },
            { name = "strict", command = "false; true", strict_shell = true },
        ]
    """)
    cli.run("run", "run.toml", expected_exit_code=1)
    assert "lenient is done" in cli.run("why", "lenient").stdout
    assert "strict failed" in cli.run("why", "strict").stdout


def test_check_warns_only_without_bash():
    for shell, expected_warning_count in (("bash", 0), ("dash", 1)):
        stdout = subprocess.check_output([shell, "-c", requirements.build_check_command([])], text=True)
        warnings = [
            step.message for step in requirements.evaluate_check_output([], stdout) if step.outcome == "warning"
        ]
        assert ["the node has no bash" in warning for warning in warnings] == [True] * expected_warning_count
