"""`start_run`, `open_run` and the examples of docs/python.md."""

import pytest

from tests.support.documentation import REPOSITORY_ROOT, extract_code_blocks
from tests.support.python_scripts import run_script


@pytest.mark.parametrize("example", extract_code_blocks(REPOSITORY_ROOT / "docs" / "python.md", "python"), ids=len)
def test_documented_example_runs(cli, example):
    (cli.work_directory / "sites.toml").write_text("[sites.campus]\n")
    (cli.work_directory / "fit.toml").write_text('[[tasks]]\nname = "fit"\ncommand = "true"\n')
    run_script(cli, example)
    assert cli.run_json("status")["state"] == "finished"


def test_queries_and_actions(cli):
    cli.write_config(f"echo out; until [ -e {cli.release_file} ]; do sleep 0.05; done; [ {{n}} != 2 ]")
    script = """
        import threading
        import pytest, sitepilot

        run = sitepilot.start_run("run.toml")
        with pytest.raises(TimeoutError):
            run.wait(timeout=0)
        with pytest.raises(sitepilot.UsageError, match="same tasks"):
            sitepilot.start_run("run.toml")
        run.freeze_site("here")
        assert run.get_status().sites["here"].state == "frozen"
        run.thaw_site("here")
        open("release", "w").close()
        assert run.wait().exit_code == 1
        assert [task.params for task in sitepilot.open_run(run.id).list_tasks("failed")] == [{"n": 2}]
        assert [task.id for task in run.list_tasks(where={"n": 3})] == ["fit.3"]
        assert run.read_log("fit.1", "stdout") == "out\\n"
        run.resume(failed=True)
        run.wait()
        assert [len(task.attempts) for task in run.list_tasks()] == [1, 2, 1]
        run.write_report("attempts.csv")
        run.delete()
        assert not sitepilot.list_runs()
        for thread in set(threading.enumerate()) - {threading.main_thread()}:
            thread.join(30)
        assert threading.active_count() == 1
    """
    run_script(cli, script)
    assert len((cli.work_directory / "attempts.csv").read_text().splitlines()) == 5
