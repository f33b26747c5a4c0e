"""Subcommands on a finished run in which two of five tasks failed."""

import csv
import os
import shlex
import shutil
import subprocess

import pytest

from tests.support.cli_runner import CliRunner

CONTROL_BYTES = b"\x1b]0;title\x07\xff\x1b[31mred\n"


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    cli = CliRunner(tmp_path_factory.mktemp("finished"))
    print_control_bytes = r"printf '\033]0;title\007\377\033[31mred\n' >&2"
    cli.write_config(
        f"echo out {{n}}; {print_control_bytes}; [ {{n}} -le 3 ] || {{ echo no row {{n}} >&2; exit 7; }}", task_count=5
    )
    cli.run_output = cli.run("run", "run.toml", expected_exit_code=1).stdout
    yield cli
    cli.close()


def test_summary_groups_failures_and_suggests_next_command(finished_run):
    assert "3 of 5 done, 2 failed" in finished_run.run_output
    assert finished_run.run_output.count("no row #") == 1
    assert "sitepilot why fit." in finished_run.run_output
    assert "\x1b" not in finished_run.run_output


def test_status_reports_task_counts_and_sites(finished_run):
    status = finished_run.run_json("status")
    assert (status["state"], status["policy"]["retries"]) == ("finished", 0)
    assert status["tasks"] == dict.fromkeys(("waiting", "queued", "running", "skipped", "cancelled"), 0) | {
        "done": 3,
        "failed": 2,
    }
    assert {"state", "score", "reason", "queued", "running", "done", "failed"} <= status["sites"]["here"].keys()
    assert "3 of 5 done" in finished_run.run("status").stdout


def test_status_imports_no_slow_library(finished_run):
    lines = finished_run.run("status", PYTHONPROFILEIMPORTTIME="1").stderr.splitlines()
    imported_modules = {line.rpartition("|")[2].strip() for line in lines}
    assert "msgspec" in imported_modules
    assert not imported_modules & {"rich", "textual", "paramiko", "jinja2", "asyncio", "logging"}


def test_tasks_filters_by_state_and_lists_attempts(finished_run):
    tasks = finished_run.run_json("tasks", "--state", "failed")
    assert [(task["id"], task["params"]) for task in tasks] == [("fit.4", {"n": 4}), ("fit.5", {"n": 5})]
    (attempt,) = tasks[0]["attempts"]
    assert (attempt["site"], attempt["exit_code"], attempt["blame"]) == ("here", 7, "task")
    assert attempt["started"] <= attempt["ended"]
    assert finished_run.run_json("tasks", "--state", "waiting") == []
    assert len(finished_run.run("tasks").stdout.splitlines()) == 6


def test_logs_are_exact_in_pipe_and_sanitized_on_terminal(finished_run):
    assert finished_run.run("logs", "fit.4", text=False).stdout == CONTROL_BYTES + b"no row 4\n"
    assert finished_run.run("logs", "fit.2", "--stdout").stdout == "out 2\n"
    terminal = finished_run.start_in_terminal("logs", "fit.4")
    assert terminal.wait() == 0
    assert terminal.output.decode() == "\ufffdred\r\nno row 4\r\n"


def test_why_names_directory_of_failed_task(finished_run):
    (line,) = (line for line in finished_run.run_json("why", "fit.4")["evidence"] if "files are in" in line)
    assert os.path.isdir(line.partition("files are in ")[2])


def test_tasks_exits_silently_on_closed_pipe(finished_run):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    process = finished_run.start("tasks", "--json", stdout=write_fd)
    os.close(write_fd)
    assert process.communicate(timeout=30)[1] == ""


def test_report_writes_html_and_csv(finished_run):
    finished_run.run("report", "-o", "page.html")
    assert "2 of 5 tasks failed" in (finished_run.work_directory / "page.html").read_text()
    finished_run.run("report", "-o", "attempts.csv")
    with (finished_run.work_directory / "attempts.csv").open(newline="") as file:
        assert [row["exit_code"] for row in csv.DictReader(file)] == ["0", "0", "0", "7", "7"]
    assert "nowhere" in finished_run.run("report", "-o", "nowhere/page.html", expected_exit_code=2).stderr


def test_completion_lists_subcommands_sites_tasks_and_runs(finished_run):
    def list_completions(line):
        env = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        output = finished_run.run(_SITEPILOT_COMPLETE="bash_complete", **env).stdout
        return [row.partition(",")[2] for row in output.split()]

    assert list_completions("sitepilot fre") == ["freeze"]
    assert list_completions("sitepilot slots h") == ["here"]
    assert list_completions("sitepilot logs f") == [f"fit.{number}" for number in range(1, 6)]
    assert list_completions("sitepilot why fit.4") == ["fit.4"]
    assert list_completions("sitepilot status --run ") == [finished_run.run_json("runs")[0]["run"]]


@pytest.mark.parametrize(
    ("shell", "probe_command", "expected_output"),
    [
        ("zsh", "print $_comps[sitepilot]", "_sitepilot_completion"),
        ("fish", "complete -C 'sitepilot slots h'", "here"),
    ],
)
def test_completion_script_loads_in_zsh_and_fish(finished_run, tmp_path, shell, probe_command, expected_output):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    (tmp_path / "sitepilot").write_text(f'#!/bin/sh\nexec {shlex.join(finished_run.command)} "$@"\n')
    (tmp_path / "sitepilot").chmod(0o755)
    script = finished_run.run("completion", shell).stdout + probe_command
    env = finished_run.env | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run(
        [shell, "-c", script], cwd=finished_run.work_directory, env=env, capture_output=True, text=True
    )
    assert (result.stdout.split(), result.stderr) == ([expected_output], "")


def test_why_omits_directory_removed_by_clean(cli):
    cli.write_config("exit 1", task_count=1)
    cli.run("run", "run.toml", expected_exit_code=1)
    assert "Its files are in" in cli.run("why", "fit.1").stdout
    cli.run("clean")
    assert "has removed its files" in cli.run("why", "fit.1").stdout
