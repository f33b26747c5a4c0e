"""`sitepilot.Executor` on local sites."""

import asyncio
import operator
import threading
from concurrent.futures import BrokenExecutor, as_completed, wait
from pathlib import Path

import pytest

import sitepilot
from tests.support.python_scripts import SYSTEM_PYTHON, run_python, run_script
from tests.support.waiting import wait_until

OLD_PYTHON_SITE = f'[sites.old]\npython = "{SYSTEM_PYTHON}"\n'


@pytest.fixture
def executor_directory(cli, monkeypatch):
    """For an executor in this process."""
    monkeypatch.chdir(cli.work_directory)
    monkeypatch.setenv("XDG_STATE_HOME", str(cli.home_directory / ".local" / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(cli.home_directory / ".config"))
    Path("sites.toml").write_text("[sites.here]\nslots = 1\n")
    threads = set(threading.enumerate())
    yield
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_results_exceptions_and_commands(cli, executor_directory):
    Path("a b.txt").write_text("1\n2\n")
    offset = 10

    async def call_from_asyncio():
        return await asyncio.get_running_loop().run_in_executor(executor, operator.mul, 6, 7)

    with sitepilot.Executor("sites.toml", retries=0) as executor:
        futures = [executor.submit(operator.neg, number) for number in range(3)]
        assert sorted(future.result() for future in as_completed(futures)) == [-2, -1, 0]
        assert list(executor.map(lambda number: number + offset, [1, 2])) == [11, 12]
        assert asyncio.run(call_from_asyncio()) == 42
        result = executor.submit_command("wc -l <'a b.txt' | tee {n}; echo x >&2", inputs=[Path("a b.txt")]).result()
        assert (result.stdout, result.stderr) == ("2\n", "x\n")
        executor.submit_command("echo 3 >out", outputs=["out"]).result()
        assert Path("out").read_text() == "3\n"
        error = executor.submit(int, "x").exception()
        assert isinstance(error, ValueError)
        assert "Traceback" in str(error.__cause__)
        with pytest.raises(sitepilot.TaskError, match="exit 7"):
            executor.submit_command("exit 7").result()
        assert isinstance(executor.submit_command("false; true").exception(), sitepilot.TaskError)
        with pytest.raises(sitepilot.UsageError, match=r"missing\.txt"):
            executor.submit_command("true", inputs=["missing.txt"])
        assert "done" in cli.run("why", futures[0].task_id).stdout
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    assert executor.run.get_status().state == "finished"


@pytest.mark.parametrize(("keys", "is_retried"), [({}, True), ({"no_retry_on": [1]}, False)])
def test_exception_is_retried_unless_its_exit_code_is_final(executor_directory, keys, is_retried):
    with sitepilot.Executor("sites.toml", **keys) as executor:
        future = executor.submit(int, "x")
        assert isinstance(future.exception(), ValueError)
        assert (len(executor.run.get_task(future.task_id).attempts) > 1) == is_retried


def test_older_python_accepts_deferred_annotations_and_wrapped_functions(cli):
    (cli.work_directory / "sites.toml").write_text(OLD_PYTHON_SITE)
    (cli.work_directory / "trees.py").write_text("class Node:\n    parent: Node | None = None\n")
    script = """
        import functools, sitepilot, trees

        @functools.cache
        def get_parent(key: Undefined) -> int | None:
            return trees.Node.parent

        if __name__ == "__main__":
            with sitepilot.Executor("sites.toml") as executor:
                print(executor.submit(get_parent, 1).result())
    """
    assert run_script(cli, script) == "None\n"


def test_invalid_key_starts_nothing(cli, executor_directory):
    with pytest.raises(sitepilot.UsageError, match='Did you mean "walltime"'):
        sitepilot.Executor(waltime="1m")
    assert sitepilot.list_runs() == []


def test_cancelled_call_never_starts(cli, executor_directory):
    marker = cli.work_directory / "started"
    with sitepilot.Executor("sites.toml") as executor:
        blocker = executor.submit_command(f"until [ -e {cli.release_file} ]; do sleep 0.05; done")
        wait_until(blocker.running)
        future = executor.submit_command(f"touch {marker}")
        assert future.cancel()
        assert not blocker.cancel()
        assert wait([future]).done == {future}
        wait_until(lambda: executor.run.get_task(future.task_id).state == "cancelled")
        cli.release_tasks()
    assert blocker.result().stdout == ""
    assert not marker.exists()


def test_futures_fail_if_operator_cancels_run(cli, executor_directory):
    with sitepilot.Executor("sites.toml") as executor:
        future = executor.submit_command("sleep 600")
        wait_until(future.running)
        cli.run("cancel")
        with pytest.raises(sitepilot.TaskError, match="cancelled"):
            future.result()
        with pytest.raises(BrokenExecutor):
            executor.submit(abs, 1)


def test_older_python_runs_functions_of_script_and_package(cli):
    (cli.work_directory / "sites.toml").write_text(OLD_PYTHON_SITE)
    (package := cli.work_directory / "models").mkdir()
    (package / "__init__.py").touch()
    (package / "scale.py").write_text("FACTOR = 3\n")
    (package / "fit.py").write_text("def fit(x):\n    from .scale import FACTOR\n    return x * FACTOR\n")
    script = """
        import sys
        from dataclasses import dataclass
        import pytest, sitepilot
        from models.fit import fit

        @dataclass
        class Result:
            value: int
            version: tuple

        def evaluate(x):
            return Result(fit(x), tuple(sys.version_info[:2]))

        with sitepilot.Executor("sites.toml", retries=0) as executor:  # with no guard
            result = executor.submit(evaluate, 2).result()
            assert isinstance(result, Result) and result.version < sys.version_info[:2]
            print(result.value, executor.submit(fit, 5).result(), executor.submit(lambda: 1).exception())
    """
    assert run_script(cli, script).startswith("6 15 closures, lambdas and notebook functions need Python 3.")


def test_function_defined_in_notebook(cli):
    """A kernel, like `python -`, has a `__main__` without a file. A redefinition must not reuse the old result."""
    cells = """
import sitepilot
with sitepilot.Executor() as executor:
    def get_value(): return 1
    first = executor.submit(get_value)
    def get_value(): return 2
    print(first.result(), executor.submit(get_value).result())
"""
    assert run_python(cli, "-", input=cells) == "1 2\n"
    assert not (cli.work_directory / ".sitepilot").exists()


def test_killed_script_collects_results_without_repeating_them(cli):
    script = f"""
        import os, signal, sys, time
        import sitepilot

        def square(number):
            with open("{cli.work_directory}/calls", "a") as log:
                print(number, file=log)
            while number == 3 and not os.path.exists("{cli.release_file}"):
                time.sleep(0.05)
            return number * number

        if __name__ == "__main__":
            with sitepilot.Executor(run="run") as executor:
                futures = [executor.submit(square, number) for number in (1, 2, 2, 3)]
                while not futures[-1].running():
                    time.sleep(0.02)
                if sys.argv[1] == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                open("{cli.release_file}", "w").close()
                print([future.result() for future in futures], executor.submit(square, 4).result())
    """
    run_script(cli, script, "kill", expected_exit_code=-9)
    assert cli.run_json("status", "--run", "run")["state"] == "running"
    assert run_script(cli, script, "collect") == "[1, 4, 4, 9] 16\n"
    assert sorted((cli.work_directory / "calls").read_text().split()) == ["1", "2", "2", "3", "4"]


def test_edited_code_or_input_is_not_answered_from_earlier_run(cli):
    script = """
        import sitepilot, model
        with sitepilot.Executor(run="run") as executor:
            print(executor.submit(model.get).result(), executor.submit_command("cat a", inputs=["a"]).result().stdout)
    """
    for value in ("1", "22"):
        (cli.work_directory / "model.py").write_text(f"def get(): return {value}\n")
        (cli.work_directory / "a").write_text(value)
        assert run_script(cli, script) == f"{value} {value}\n"


def test_import_loads_no_engine_module(cli):
    script = "import sitepilot, sys; print([name for name in sys.modules if name.startswith('sitepilot')])"
    assert run_python(cli, "-c", script) == "['sitepilot']\n"
