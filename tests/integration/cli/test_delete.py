import os
import time

from sitepilot_engine.preflight.storage import StorageAmount, check_storage
from tests.support.catalogs import make_task_group
from tests.support.staging import read_files, write_files


def start_run(cli, command, run_name, expected_exit_code=0):
    cli.write_config(command)
    config_path = cli.work_directory / "run.toml"
    config_path.write_text(config_path.read_text().replace("slots =", 'workdir = "site"\nslots ='))
    cli.run("run", "run.toml", "--headless", "--run", run_name, expected_exit_code=expected_exit_code)
    return cli.work_directory / run_name


def test_finished_attempts_keep_no_empty_files(cli):
    start_run(cli, "case {n} in 2) echo text ;; 3) touch marker ;; esac", "run")
    [shard] = cli.work_directory.glob("site/*/attempts/0")
    paths = {str(path.relative_to(shard)) for path in shard.rglob("*")}
    assert paths == {"1.claim", "2.claim", "2.out", "3.claim", "3", "3/marker"}
    assert cli.run("logs", "fit.2", "--stdout").stdout == "text\n"


def test_finished_attempts_keep_only_changed_input_copies(cli):
    write_files(cli.work_directory, {"data/a b": "a", "data/deep/c": "c"})
    command = "case {n} in 2) sleep 1; echo more >>data/deep/c ;; esac"
    (cli.work_directory / "run.toml").write_text(make_task_group(command=command, sweep={"n": [1, 2]}, inputs=["data"]))
    cli.run("run", "run.toml", "--headless", "--run", "run")
    files = read_files(cli.work_directory / "run/sites/local/attempts/0")
    assert files.keys() == {"1.claim", "2.claim", "2/data/deep/c"}
    assert not (cli.work_directory / "run/sites/local/attempts/0/1").exists()


def test_check_compares_the_estimate_with_the_free_space(cli):
    write_files(cli.work_directory, {"shared": "x" * (1 << 20)})
    group = make_task_group(sweep={"n": {"from": 1, "to": 1000}}, inputs=["shared"])
    (cli.work_directory / "run.toml").write_text(group)
    assert "and 3,001 inodes" in " ".join(cli.run("check", "run.toml").stdout.split())
    assert check_storage(StorageAmount(10, 3001), 100, 3000).outcome == "warning"
    assert check_storage(StorageAmount(10, 3001), 9, None).outcome == "warning"
    assert check_storage(StorageAmount(10, 3001), 100, None).outcome == "ok"


def test_delete_protects_only_copies_and_other_files(cli):
    run_path = start_run(cli, "echo {n} > result", "run")
    (run_path / "notes.db").write_text("not the run's")
    [run_id] = (path.name.removesuffix("-here") for path in cli.work_directory.glob("site/*"))
    assert "the only copy of 3 files" in cli.run("delete", run_id, expected_exit_code=2).stderr
    assert len(list(cli.work_directory.glob("site/*/attempts/0/*/result"))) == 3
    assert f"Deleted the run {run_id}" in cli.run("delete", run_id, "--force").stdout
    assert (os.listdir(run_path), os.listdir(cli.work_directory / "site")) == (["notes.db"], [])
    assert cli.run_json("runs") == []
    assert "There is no run" in cli.run("delete", run_id, expected_exit_code=2).stderr


def test_delete_by_age_keeps_recent_runs(cli):
    old_path, new_path = start_run(cli, "true", "old"), start_run(cli, "true", "new")
    for path in old_path.glob("run.db*"):
        os.utime(path, (time.time() - 40 * 86400,) * 2)
    cli.run("status", "--run", "old")
    cli.run("delete", "--older-than", "30d")
    assert (old_path.exists(), new_path.exists()) == (False, True)


def test_delete_refuses_a_live_run(cli):
    cli.write_blocking_config()
    engine = cli.start("run", "run.toml", "--headless", "--run", "run")
    cli.wait_for_task_count("running", 3)
    assert "The run is held by" in cli.run("delete", "run", "--force", expected_exit_code=2).stderr
    cli.release_tasks()
    assert engine.wait(60) == 0
