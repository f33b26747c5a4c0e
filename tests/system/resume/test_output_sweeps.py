"""Sweeps with `from_group`, through the command line."""

import sys

import pytest

from tests.support.waiting import wait_until

SWEEP = '{ part = { glob = "parts/*", from_group = "split" } }'

# Runs the command line, and kills it just before or after the first expansion is stored.
CRASHING_PROGRAM = """
import os, runpy, signal
from sitepilot_engine.catalog.catalog import Catalog
save = Catalog.save
def save_and_crash(catalog, directory):
    if catalog.generation == 1 or {is_saved}:
        save(catalog, directory)
    if catalog.generation > 1:
        os.kill(os.getpid(), signal.SIGKILL)
Catalog.save = save_and_crash
runpy.run_module("sitepilot", run_name="__main__")
"""


class Pipeline:
    """split writes a part for each line of list.txt; solve and check run for each part; merge joins them."""

    def __init__(self, cli):
        self.cli, self.directory = cli, cli.work_directory
        self.log_path = self.directory / "started.log"
        self.write_config()
        self.write_parts(a=1, b=2, c=3)

    def write_config(self, sweep=SWEEP, output_key="outputs", prelude="true"):
        (self.directory / "run.toml").write_text(f"""
            [policy]
            retries = 1
            [sites.here]
            scheduler = "local"
            slots = 4
            [[tasks]]
            name = "split"
            command = "{prelude}; mkdir parts; while read name text; do echo $text > parts/$name; done < list.txt"
            inputs = ["list.txt"]
            {output_key} = ["parts"]
            [[tasks]]
            name = "solve"
            command = "echo solve {{part.name}} >> {self.log_path}; cp {{part}} {{part.name}}.solved"
            after = ["split"]
            sweep = {sweep}
            inputs = ["{{part}}"]
            outputs = ["{{part.name}}.solved"]
            [[tasks]]
            name = "check"
            command = "echo check {{part.name}} >> {self.log_path}; cp {{part.name}}.solved {{part.name}}.checked"
            after = ["solve"]
            sweep = {sweep}
            inputs = ["{{part.name}}.solved"]
            outputs = ["{{part.name}}.checked"]
            [[tasks]]
            name = "merge"
            command = "echo merge >> {self.log_path}; cat *.checked > merged.txt"
            after = ["check"]
            inputs = ["@check"]
            outputs = ["merged.txt"]
        """)

    def write_parts(self, **texts):
        (self.directory / "list.txt").write_text("".join(f"{name} {text}\n" for name, text in texts.items()))

    def run_command(self, *args, expected_exit_code=0):
        """Return the tasks after split that the command has started."""
        self.log_path.write_text("")
        self.stdout = self.cli.run(*args, expected_exit_code=expected_exit_code).stdout
        return sorted(self.log_path.read_text().splitlines())

    def read_result(self):
        return (self.directory / "merged.txt").read_text().split()


def list_expected_starts(names):
    return sorted(["merge", *(f"{group} {name}" for group in ("solve", "check") for name in names)])


@pytest.fixture
def pipeline(cli):
    return Pipeline(cli)


@pytest.mark.parametrize("output_key", ["site_outputs", pytest.param("temporary_outputs", marks=pytest.mark.long)])
def test_tasks_come_from_the_manifest_and_not_from_the_disk(cli, pipeline, output_key):
    pipeline.write_config(output_key=output_key)
    (pipeline.directory / "parts").mkdir()
    (pipeline.directory / "parts/unrelated").write_text("9\n")
    assert pipeline.run_command("run", "run.toml") == list_expected_starts("abc")
    assert pipeline.read_result() == ["1", "2", "3"]
    parameters = {task["id"]: task["params"] for task in cli.run_json("tasks", "--only", "solve")}
    assert parameters == {f"solve.{number}": {"part": f"parts/{name}"} for number, name in enumerate("abc", 1)}
    assert pipeline.run_command("resume") == []


def test_tasks_follow_a_rerun_of_the_producer(pipeline):
    pipeline.run_command("run", "run.toml")
    pipeline.write_parts(a=1, b=5, d=4)
    assert pipeline.run_command("resume") == list_expected_starts("bd")
    assert pipeline.read_result() == ["1", "5", "4"]

    pipeline.write_parts(a=1, c=7)  # c reappears with other content
    assert pipeline.run_command("resume") == list_expected_starts("c")
    assert pipeline.read_result() == ["1", "7"]

    pipeline.write_config(SWEEP.replace("*", "a*"))
    assert pipeline.run_command("resume") == ["merge"]
    assert pipeline.read_result() == ["1"]


def test_no_match_fails_the_run_until_it_is_fixed(cli, pipeline):
    pipeline.write_config(SWEEP.replace("*", "x*"))
    error = 'nothing matches "parts/x*" among the outputs of split'
    assert pipeline.run_command("run", "run.toml", expected_exit_code=1) == []
    assert error in cli.run_json("status")["reason"]
    assert error in cli.run_json("why", "solve.1")["reason"]
    assert pipeline.run_command("resume", expected_exit_code=1) == []

    pipeline.write_config()
    assert pipeline.run_command("resume") == list_expected_starts("abc")
    pipeline.write_parts()
    assert pipeline.run_command("resume", expected_exit_code=1) == []


def test_failed_producer_skips_the_later_groups(cli, pipeline):
    pipeline.write_config(prelude=f"test -e {cli.release_file}")
    assert pipeline.run_command("run", "run.toml", expected_exit_code=1) == []
    assert [task["state"] for task in cli.run_json("tasks")] == ["failed", "skipped", "skipped", "skipped"]
    cli.release_tasks()
    assert pipeline.run_command("resume", "--failed") == list_expected_starts("abc")


def test_unexpanded_group_is_reported_and_survives_a_reload(cli, pipeline):
    prelude = f"until [ -e {cli.release_file} ]; do sleep 0.05; done"
    pipeline.write_config(prelude=prelude)
    note = "is not expanded yet: its tasks depend on the outputs of split"
    assert f"solve {note}" in cli.run("run", "run.toml", "--dry-run").stdout
    assert f"solve {note}" in cli.run("check", "run.toml").stdout
    process = cli.start("run", "run.toml")
    cli.wait_for_task_count("running", 1)
    wait_until(lambda: cli.run_json("status")["groups"]["solve"]["reason"] == note)
    assert note in cli.run_json("why", "solve.1")["reason"]
    pipeline.write_parts(d=4, e=5)
    cli.run("reload", "--yes")
    cli.release_tasks()
    assert process.wait(60) == 0
    assert pipeline.read_result() == ["4", "5"]


@pytest.mark.parametrize("is_saved", [False, True])
def test_expansion_survives_a_kill(cli, pipeline, is_saved):
    command, cli.command = cli.command, [sys.executable, "-c", CRASHING_PROGRAM.format(is_saved=is_saved)]
    assert pipeline.run_command("run", "run.toml", "--headless", expected_exit_code=-9) == []
    cli.command = command
    assert pipeline.run_command("resume") == list_expected_starts("abc")
    assert pipeline.read_result() == ["1", "2", "3"]


@pytest.mark.long
def test_limit_applies_to_the_expanded_tasks(pipeline):
    assert pipeline.run_command("run", "run.toml", "--limit", "1") == ["check a", "solve a"]
    assert pipeline.run_command("resume") == list_expected_starts("bc")


@pytest.mark.parametrize(
    ("keys", "expected_error"),
    [
        ('from_group = "split"', "`from_group` requires `glob`"),
        ('glob = "parts/*", from_group = "spilt"', 'there is no group "spilt"'),
        ('glob = "parts/*", from_group = "merge"', "must name an earlier group"),
        ('glob = "other/*", from_group = "split"', 'can match no output of "split"'),
        ('glob = "/parts/*", from_group = "split"', "Write a relative path"),
        ('glob = "parts/*", from_group = "split", site = "here"', "Remove `site`"),
    ],
)
def test_invalid_sweep_is_refused(cli, pipeline, keys, expected_error):
    pipeline.write_config(f"{{ part = {{ {keys} }} }}")
    stderr = cli.run("run", "run.toml", expected_exit_code=2).stderr
    assert "tasks.solve.sweep.part" in stderr
    assert expected_error in stderr
