"""`check` reads its results from a job's stdout, which a full quota can truncate without an error."""

import subprocess

from sitepilot_engine.preflight import requirements

REQUIREMENTS = [requirements.NodeRequirement("program", "no-such-program", "Install it.")]


def test_check_fails_on_truncated_stdout():
    stdout = subprocess.check_output(["bash", "-c", requirements.build_check_command(REQUIREMENTS)], text=True)
    assert [step.message for step in requirements.evaluate_check_output(REQUIREMENTS, stdout)] == [
        "the node has no program no-such-program"
    ]
    [step] = requirements.evaluate_check_output(REQUIREMENTS, "")
    assert step.outcome == "failed"
    assert "truncated" in step.message
