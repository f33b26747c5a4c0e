"""`--detach`, `wait`, `run -` and GNU parallel's arguments."""

import shutil
import subprocess

import pytest

from sitepilot_engine.config.parallel_arguments import expand_parallel_arguments
from tests.support.servers import require_or_skip

ARGUMENT_LISTS = [
    ["echo", ":::", "a b", "$HOME", "it's", "-n x", "*", "", "x\ny", "{}"],
    ["echo {2}-{1} {#} {-1}", ":::", "A", "B", ":::", "1", "2"],
    ["echo {.} {/} {//} {/.} {1/.}", ":::", "d.x/a.tar.gz", "d.x/b", ".rc", "/top", "dir/"],
    ["echo", "{}", "end", ":::", "a", "b", "c", ":::+", "1", "2", "::::", "values"],
    [":::", "echo one", "echo two"],
]


@pytest.mark.parametrize("arguments", ARGUMENT_LISTS, ids=range(len(ARGUMENT_LISTS)))
def test_commands_have_same_output_as_gnu_parallel(cli, arguments, monkeypatch):
    require_or_skip(shutil.which("parallel"), "GNU parallel")
    monkeypatch.chdir(cli.work_directory)
    (cli.work_directory / "values").write_text("x y\n;z\n")
    expected = subprocess.check_output(["parallel", "-k", *arguments], env=cli.env | {"PARALLEL_SHELL": "bash"})
    assert subprocess.check_output(["bash", "-c", "\n".join(expand_parallel_arguments(arguments))]) == expected


def test_keep_order_prints_only_task_output_in_task_order(cli):
    command = "[ {} != 1 ] || until [ -e last ]; do sleep 0.05; done; echo {}; [ {} != -3 ] || touch last"
    result = cli.run("run", "-j2", command, ":::", "1", "2", "-3", "--keep-order")
    assert result.stdout == "1\n2\n-3\n"
    assert "3 tasks on local" in result.stderr
    assert cli.run_json("status")["sites"]["local"]["slots"] == 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["--eta", "echo", ":::", "a"], "--eta"), (["echo {%}", ":::", "a"], "{%}"), (["echo", ":::"], "no arguments")],
)
def test_unsupported_arguments_are_refused_by_name(cli, arguments, expected):
    assert expected in cli.run("run", *arguments, expected_exit_code=2).stderr


def test_commands_from_stdin_survive_resume(cli):
    process = cli.start("run", "-", "--retries", "0", stdin=subprocess.PIPE)
    process.communicate("echo a >>a\ntest -e b\n")
    assert process.returncode == 1
    (cli.work_directory / "b").touch()
    cli.run("resume", "--failed")
    assert (cli.work_directory / "a").read_text() == "a\n"


def test_detach_prints_id_and_wait_exits_as_run_would(cli):
    cli.write_config(f"until [ -e {cli.release_file} ]; do sleep 0.05; done; [ {{n}} != 2 ]")
    (run_id,) = cli.run("run", "run.toml", "--detach").stdout.split()
    assert "has not ended" in cli.run("wait", "--timeout", "0s", expected_exit_code=3).stderr
    cli.release_tasks()
    assert "1 failed" in cli.run("wait", "--run", run_id, expected_exit_code=1).stdout
    cli.write_config("true")
    assert cli.run("resume", "--detach", "--yes", "--failed", "--stale", "keep").stdout.split() == [run_id]
    cli.run("wait")
