"""The reasons, confirmations and options of a `resume` that finds stale tasks."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.sample_pipeline import SamplePipeline


@pytest.fixture
def pipeline(cli):
    pipeline = SamplePipeline(cli)
    pipeline.run_command("run", "run.toml", "--run", "state")
    return pipeline


def list_stale_tasks(cli):
    return [task["id"] for task in cli.run_json("tasks") if task["stale"]]


def test_each_rerun_has_a_reason_and_a_dry_run_changes_nothing(cli, pipeline):
    pipeline.rows["a"]["depth"] = 9
    (cli.work_directory / "score/b.txt").write_text("edited\n")
    assert pipeline.run_command("resume", "--dry-run") == []
    assert pipeline.stdout.splitlines() == [
        "  call.1: its `command` changed",
        "  score.1: only if the results of its predecessors change",
        '  score.2: its output "score/b.txt" was deleted or modified',
        "  merge: only if the results of its predecessors change",
        "Up to 4 tasks would run: under 0.01 core-hours. Nothing was started.",
    ]
    assert list_stale_tasks(cli) == ["call.1", "score.2"]
    assert cli.run_json("why", "call.1")["reason"] == "call.1 is done, but stale: its `command` changed."

    assert pipeline.run_command("resume") == ["call a", "merge", "score a", "score b"]
    assert 'rerun: in its input "@score", "score/a.txt" changed' in cli.run("why", "merge").stdout
    assert list_stale_tasks(cli) == []


def test_kept_task_stays_stale_until_the_edit_is_reverted(cli, pipeline):
    pipeline.keys["mode"] = "slow"
    assert pipeline.run_command("resume", "--no-reload") == []
    assert pipeline.run_command("resume", "--stale", "keep") == []
    assert list_stale_tasks(cli) == ["call.1", "call.2"]
    pipeline.keys["mode"] = "fast"
    assert pipeline.run_command("resume") == []


def test_stale_task_without_retries_needs_the_option(pipeline):
    pipeline.keys["policy"] = "retries = 0"
    pipeline.scripts["prepare.sh"] = ("ref1", "other comment")
    assert pipeline.run_command("resume", "--yes", expected_exit_code=2) == []
    assert 'prepare: its input "prepare.sh" changed' in pipeline.stdout
    assert pipeline.run_command("resume", "--stale", "rerun") == ["prepare"]


def test_costly_plan_needs_confirmation(cli, pipeline):
    with closing(sqlite3.connect(cli.work_directory / "state/run.db")) as database, database:
        database.execute("UPDATE attempts SET started_at = ended_at - 7200 WHERE task_group = 'merge'")
    (cli.work_directory / "all.txt").unlink()
    assert pipeline.run_command("resume", expected_exit_code=2) == []
    assert "repeats up to 1 done task (about 2.00 core-hours)" in pipeline.stdout
    for answer, expected_exit_code, expected_executions in (("n", 2, []), ("y", 0, ["merge"])):
        terminal = cli.start_in_terminal("resume", "--headless")
        terminal.wait_for_text("Continue? [y/N]")
        terminal.send_keys(f"{answer}\n")
        assert (terminal.wait(), pipeline.take_executions()) == (expected_exit_code, expected_executions)


def test_restored_row_keeps_its_result_and_reruns_the_merge(pipeline):
    row = pipeline.rows.pop("b")
    assert pipeline.run_command("resume") == ["merge"]
    pipeline.rows["b"] = row
    assert pipeline.run_command("resume") == ["merge"]
    pipeline.assert_outputs_are_current()


def test_task_that_updates_its_input_stays_current(cli):
    (cli.work_directory / "count").write_text("start\n")
    (cli.work_directory / "run.toml").write_text(
        '[[tasks]]\nname = "add"\ncommand = "echo more >>count"\ninputs = ["count"]\noutputs = ["count"]\n'
    )
    cli.run("run", "run.toml")
    assert cli.run("resume", "--dry-run").stdout == "No task would run.\n"


def test_run_is_selected_by_its_id_and_resumes_without_its_files(cli, pipeline):
    [run] = cli.run_json("runs")
    (cli.work_directory / "run.toml").unlink()
    assert "run.toml cannot be read again" in cli.run("resume", "--run", run["id"]).stdout
    assert pipeline.take_executions() == []


def test_changed_input_with_another_destination_is_named_by_its_source(cli):
    (cli.work_directory / "run7.txt").write_text("1")
    (cli.work_directory / "run.toml").write_text(
        '[[tasks]]\nname = "t"\ncommand = "true"\ninputs = [{ source = "run7.txt", path = "sheet.txt" }]'
    )
    cli.run("run", "run.toml")
    (cli.work_directory / "run7.txt").write_text("22")
    assert 'its input "run7.txt" changed' in cli.run("why", "t.1").stdout
