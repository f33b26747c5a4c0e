"""Help text, invalid usage, and subcommands that need no run."""

import json
import re
import shlex
from pathlib import Path

import click
import pytest

from sitepilot.cli.main import main
from tests.support.documentation import REPOSITORY_ROOT


@pytest.mark.parametrize("name", main.commands)
def test_subcommand_is_documented_and_its_examples_parse(name):
    command = main.commands[name]
    examples = re.findall(r"^ +sitepilot (.*?)(?: [|>].*)?$", command.get_help(click.Context(command)), re.MULTILINE)
    assert examples
    for example in examples:
        example_name, *args = shlex.split(example)
        assert example_name == name
        command.make_context(name, args)
    assert f"`{name}" in (REPOSITORY_ROOT / "docs/commands.md").read_text()


def test_version_and_schema_print_without_run(cli):
    assert re.fullmatch(r"sitepilot \d\S+\n", cli.run("--version").stdout)
    definitions = json.loads(cli.run("schema").stdout)["$defs"]
    assert definitions["SiteKeys"]["properties"]["slots"]["description"] == "The maximum number of concurrent tasks."


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["status"], "run"),
        (["run", "missing.toml"], "missing.toml"),
        (["stauts"], "status"),
        (["retries", "many"], "integer"),
        (["freeze", "here", "--for", "soon"], "duration"),
        (["retry"], "--failed"),
    ],
)
def test_invalid_usage_exits_2_with_message(cli, args, expected_message):
    assert expected_message in cli.run(*args, expected_exit_code=2).stderr


def test_dry_run_prints_preview_and_creates_no_run(cli):
    cli.write_config("echo fitting {n}", task_count=1000)
    output = cli.run("run", "run.toml", "--dry-run").stdout
    assert "fit: 1,000 tasks" in output
    assert "fit.1000: echo fitting 1000" in output
    assert "worker-2-" in output
    assert "declares no `outputs`" in output
    assert cli.run_json("runs") == []


def test_import_refuses_existing_output_file(cli):
    (cli.work_directory / "sites.xml").write_text('<pool handle="lab"><execution provider="local"/></pool>')
    cli.run("import", "sites.xml", "-o", "sites.toml")
    assert "[sites.lab]" in (cli.work_directory / "sites.toml").read_text()
    assert "exists" in cli.run("import", "sites.xml", "-o", "sites.toml", expected_exit_code=2).stderr


def test_summary_and_why_name_undeclared_input(cli):
    (cli.work_directory / "data.txt").touch()
    cli.write_config("cat data.txt absent.txt", task_count=1)
    assert 'add "data.txt" there' in cli.run("run", "run.toml", expected_exit_code=1).stdout
    explanation = cli.run("why", "fit.1").stdout
    assert "Its command: cat data.txt absent.txt" in explanation
    assert 'add "data.txt" there' in explanation


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_unwritable_stdout_does_not_change_exit_code(cli):
    cli.write_config("true")
    with open("/dev/full", "w") as full_device:
        process = cli.start("run", "run.toml", stdout=full_device)
    assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)


def test_suggested_commands_select_run_that_is_not_default(cli):
    cli.write_config("exit 1", task_count=1)
    cli.run("run", "run.toml", "--run", "older", expected_exit_code=1)
    cli.run("run", "run.toml", "--run", "latest", expected_exit_code=1)
    for args in (["status"], ["why", "fit.1"]):
        assert re.search(r"Next: .* --run \S*older\b", cli.run(*args, "--run", "older").stdout)
        assert "--run" not in cli.run(*args, "--run", "latest").stdout
