"""Two sites on this machine, whose `paths` name different directories."""

import os

import pytest

from tests.support.catalogs import make_task_group
from tests.support.staging import read_files, write_files

SITES = """
[policy]
give_up_after = 1
[sites.east]
slots = 1
paths = { reads = "$STORAGE/east's reads" }
[sites.west]
slots = 1
workdir = "${STORAGE}/work"
paths = { reads = "~/reads" }
"""
GROUP_KEYS = {
    "name": "align",
    "command": "mkdir -p out; echo $SITEPILOT_SITE $(cat {reads}/{sample}.fq) > out/{sample}",
    "site_inputs": ["{reads}/{sample}.fq"],
    "outputs": ["out/{sample}"],
}


@pytest.fixture
def storage(cli, tmp_path):
    cli.env["STORAGE"] = str(tmp_path / "storage")
    write_files(tmp_path / "storage/east's reads", {"a.fq": "A", "b.fq": "B"})
    write_files(cli.home_directory / "reads", {"c.fq": "C", "d.fq": "D"})
    return tmp_path / "storage"


def write_config(cli, samples, **keys):
    group = make_task_group(**(GROUP_KEYS | {"sweep": {"sample": samples}} | keys))
    (cli.work_directory / "run.toml").write_text(SITES + group)


def test_each_task_runs_on_the_site_that_has_its_input(cli, storage):
    write_config(cli, ["a", "c", "b", "d", "lost"])
    cli.run("run", "run.toml", "--headless", expected_exit_code=1)
    expected = {"a": "east A\n", "b": "east B\n", "c": "west C\n", "d": "west D\n"}
    assert read_files(cli.work_directory / "out") == expected
    assert "lost.fq is missing on east and west" in cli.run("why", "align.5").stdout
    assert len(list(storage.glob("work/*-west/attempts"))) == 1
    cli.run("clean", STORAGE="/elsewhere")  # the run has stored its work directory
    assert not list(storage.glob("work/*"))


def test_resume_reruns_changed_inputs_and_asks_about_touched_ones(cli, storage):
    write_config(cli, ["a", "b"])
    cli.run("run", "run.toml", "--headless")
    os.utime(storage / "east's reads/a.fq", (1, 1))
    assert "a new modification time" in cli.run("resume", "--headless", expected_exit_code=2).stderr
    cli.run("resume", "--headless", "--stale", "keep")
    write_files(storage, {"east's reads/b.fq": "longer"})
    assert 'b.fq" on east changed' in cli.run("resume", "--headless").stdout
    assert read_files(cli.work_directory / "out") == {"a": "east A\n", "b": "east longer\n"}
    assert [len(task["attempts"]) for task in cli.run_json("tasks")] == [1, 2]


def test_queries_report_changed_and_unchecked_site_inputs(cli, storage):
    write_config(cli, ["a", "b"])
    cli.run("run", "run.toml", "--headless")
    write_files(storage, {"east's reads/b.fq": "longer"})
    assert [task["stale"] for task in cli.run_json("tasks")] == [False, True]
    assert 'b.fq" on east changed' in " ".join(cli.run("why", "align.2").stdout.split())
    assert "stale" not in cli.run("why", "align.1").stdout
    del cli.env["STORAGE"]
    assert [task["stale"] for task in cli.run_json("tasks")] == [None, None]
    assert "were not checked for changes" in cli.run("why", "align.1").stdout


def test_reload_reruns_changed_inputs_and_asks_about_touched_ones(cli, storage):
    write_config(cli, ["a", "b"])
    with (cli.work_directory / "run.toml").open("a") as config:
        config.write(make_task_group(name="hold", command="sleep 300", sites=["west"]))
    cli.run("run", "run.toml", "--detach")
    try:
        cli.wait_for_task_count("done", 2)
        os.utime(storage / "east's reads/a.fq", (1, 1))
        assert "a new modification time" in cli.run("reload", "--yes", expected_exit_code=2).stderr
        cli.run("reload", "--stale", "keep")
        write_files(storage, {"east's reads/b.fq": "longer"})
        assert 'b.fq" on east changed' in cli.run("reload", "--yes").stdout
        cli.wait_for_task_count("done", 2)
    finally:
        cli.run("cancel")
    assert read_files(cli.work_directory / "out") == {"a": "east A\n", "b": "east longer\n"}
    assert [len(task["attempts"]) for task in cli.run_json("tasks")] == [1, 2, 1]


def test_check_names_missing_inputs_with_their_sites(cli, storage):
    write_config(cli, ["a", "c", "lost"])
    output = " ".join(cli.run("check", "run.toml", expected_exit_code=1).stdout.split())
    assert f"present for 1 of 3 tasks of align; east lacks {storage}/east's reads/c.fq" in output
    assert "no site has those of 1 task, such as align.3" in output


def test_glob_is_expanded_on_its_site(cli, storage):
    sweep = {"path": {"glob": "{reads}/*.fq", "site": "east"}}
    command = "echo $SITEPILOT_SITE $(cat {path}) > {path.stem}.txt"
    write_config(cli, [], sweep=sweep, command=command, outputs=["{path.stem}.txt"], site_inputs=[])
    cli.run("run", "run.toml", "--headless")
    assert [path.read_text() for path in sorted(cli.work_directory.glob("*.txt"))] == ["east A\n", "east B\n"]


def test_unset_variable_is_named(cli):
    write_config(cli, ["a"])
    output = " ".join(cli.run("check", "run.toml", expected_exit_code=1).stdout.split())
    assert "$STORAGE is not set on east" in output
    assert "sites.west.workdir" in output
