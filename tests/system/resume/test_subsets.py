"""`--limit`, `--only` and `--where`."""

from tests.support.sample_pipeline import SamplePipeline


def test_trial_becomes_the_full_run(cli):
    pipeline = SamplePipeline(cli)
    pipeline.rows["c"] = {"depth": 3, "notes": "x"}
    assert pipeline.run_command("run", "run.toml", "--limit", "1") == ["call a", "prepare", "score a"]
    assert "runs the tasks that were not selected" in pipeline.stdout
    pipeline.keys["mode"] = "slow"
    assert pipeline.run_command("resume", "--only", "call", "--where", "sample=c") == ["call c"]
    assert pipeline.run_command("resume") == ["call a", "call b", "merge", "score a", "score b", "score c"]
    pipeline.assert_outputs_are_current()

    assert [task["id"] for task in cli.run_json("tasks", "--where", "sample=b")] == ["call.2", "score.2"]
    assert cli.run("logs", "--only", "call").stderr.splitlines() == [f"==> call.{number} <==" for number in (1, 2, 3)]
    cli.run("retry", "--only", "call", "--where", "depth=2", "--where", "depth=3")
    cli.run("kill", "--only", "call", "--where", "sample=c")
    assert pipeline.run_command("resume", expected_exit_code=1) == ["call b"]


def test_invalid_selection_creates_no_run(cli):
    SamplePipeline(cli)
    assert "NAME=VALUE" in cli.run("run", "run.toml", "--where", "sample", expected_exit_code=2).stderr
    assert '"call"' in cli.run("run", "run.toml", "--only", "cal", expected_exit_code=2).stderr
    assert cli.run_json("runs") == []
