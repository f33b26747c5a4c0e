"""An attempt is collected under the configuration that it started with."""

import pytest

from tests.support.waiting import wait_until

CONFIGURATION = """
[policy]
retries = 0
[sites.here]
slots = 1
[[tasks]]
name = "fit"
command = '''{command}'''
{keys}
"""


def write_configuration(cli, command, keys):
    (cli.work_directory / "run.toml").write_text(CONFIGURATION.format(command=command, keys=keys))


def start_and_kill_engine(cli, command, keys):
    """Leave one attempt running, which executes `command` after `cli.release_tasks()`."""
    write_configuration(cli, f"until [ -e {cli.release_file} ]; do sleep 0.05; done; {command}", keys)
    engine = cli.start("run", "run.toml")
    cli.wait_for_task_count("running", 1)
    engine.kill()
    engine.wait()


@pytest.mark.parametrize(
    ("old_keys", "new_keys"),
    [
        ('outputs = ["a.txt"]', 'outputs = ["b.txt"]'),
        ('outputs = ["a.txt"]', ""),
        ('outputs = ["a.txt"]', 'outputs = ["a.txt"]\ndirectory = "/"'),
        ("", 'outputs = ["b.txt"]'),
    ],
    ids=["renamed", "removed", "directory", "added"],
)
def test_running_attempt_keeps_its_outputs_and_directory(cli, old_keys, new_keys):
    start_and_kill_engine(cli, "echo old >a.txt", old_keys)
    write_configuration(cli, "echo new >b.txt", new_keys)
    cli.release_tasks()
    cli.run("resume", "--stale", "keep")
    [task] = cli.run_json("tasks")
    assert (task["state"], len(task["attempts"])) == ("done", 1)
    expected = {"a.txt": "old\n"} if old_keys else {}
    assert {path.name: path.read_text() for path in cli.work_directory.glob("*.txt")} == expected


def test_second_configuration_change_keeps_the_first_specification(cli):
    start_and_kill_engine(cli, "echo old >a.txt", 'outputs = ["a.txt"]')
    write_configuration(cli, "echo new >b.txt", 'outputs = ["b.txt"]')
    engine = cli.start("resume", "--stale", "keep")
    wait_until(lambda: cli.run_json("status")["state"] == "running")
    engine.kill()
    engine.wait()
    write_configuration(cli, "echo new >c.txt", 'outputs = ["c.txt"]')
    cli.release_tasks()
    cli.run("resume", "--stale", "keep")
    assert (cli.work_directory / "a.txt").read_text() == "old\n"


def test_running_attempt_keeps_its_checkpoint(cli):
    start_and_kill_engine(cli, "echo saved >state; exit 1", 'checkpoint = ["state"]')
    write_configuration(cli, "true", "")
    cli.release_tasks()
    cli.run("resume", "--stale", "keep", expected_exit_code=1)
    checkpoints = cli.home_directory.glob(".local/state/sitepilot/runs/*/checkpoints/**/state")
    assert [path.read_text() for path in checkpoints] == ["saved\n"]
