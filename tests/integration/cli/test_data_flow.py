"""Files flow between tasks by their manifests, and stay on the sites where they are declared to."""

import os

import pytest

from sitepilot_engine.staging.manifests import MAX_COPIED_BYTES
from tests.support.catalogs import make_task_group
from tests.support.staging import read_files, write_files
from tests.support.waiting import wait_until

LARGE_SIZE = MAX_COPIED_BYTES + 1


def write_config(cli, *groups, sites=("a",), policy=""):
    tables = (f'[sites.{name}]\nslots = 2\nworkdir = "{cli.home_directory / name}"\n' for name in sites)
    (cli.work_directory / "run.toml").write_text(f"[policy]\n{policy}\n{''.join(tables)}{''.join(groups)}")


def make_group(cli, name, command, **keys):
    """Return a group whose tasks log their starts."""
    return make_task_group(name, command=f"echo $SITEPILOT_TASK >>{cli.home_directory}/starts; {command}", **keys)


def read_starts(cli):
    return sorted((cli.home_directory / "starts").read_text().split())


def read_text(cli, path):
    return (cli.work_directory / path).read_text()


def list_site_outputs(cli, pattern):
    return sorted(cli.home_directory.glob(f"*/*/outputs/*/{pattern}"))


def test_consumers_get_only_the_outputs_of_successful_predecessors(cli):
    write_files(cli.work_directory, {"p/2.txt": "stale\n", "p/notes.md": "notes\n"})
    inputs = {"group": ["@split"], "glob": ["p/*.txt"], "directory": ["p"], "named": ["p/1.txt", "p/2.txt"]}
    write_config(
        cli,
        make_group(cli, "split", "echo {i} >p/{i}.txt; [ {i} != 2 ]", sweep={"i": [1, 2, 3]}, outputs=["p/{i}.txt"]),
        *(
            make_group(cli, name, f"cat p/* >{name}", after=["split"], allow_failed=True, inputs=paths, outputs=[name])
            for name, paths in inputs.items()
        ),
        policy="retries = 0",
    )
    cli.run("run", "run.toml", expected_exit_code=1)
    assert [read_text(cli, name) for name in inputs] == ["1\n3\n", "1\n3\n", "1\n3\nnotes\n", "1\n"]
    assert not list(cli.home_directory.glob("a/*/inputs/**/1.txt"))


def test_inputs_come_from_anywhere_and_are_reused_by_the_next_run(cli):
    write_files(cli.home_directory, {"data/x": "x", "data/y": "y", "data/z": "z"})
    write_files(cli.work_directory, {"table.csv": "sheet,mate\nlink,\n"})
    (cli.work_directory / "link").symlink_to(cli.home_directory / "data/z")
    write_config(cli, make_group(cli, "t", "cat x y in/sheet >out", table="table.csv", outputs=["out"]))
    with (cli.work_directory / "run.toml").open("a") as file:
        sources = f'"{cli.home_directory}/data/x", "../home/data/y", "{{mate}}"'
        file.write(f'inputs = [{sources}, {{ source = "{{sheet}}", path = "in/sheet" }}]\n')
    for _ in range(2):
        cli.run("run", "run.toml")
    assert read_text(cli, "out") == "xyz"
    first_replica, second_replica = cli.home_directory.glob("a/*/inputs/**/x")
    assert first_replica.samefile(second_replica)


def test_task_waits_for_missing_input_while_others_run(cli):
    write_files(cli.work_directory, {"1": "one", "2": "two"})
    write_config(
        cli,
        make_group(cli, "hide", f"rm {cli.work_directory}/1"),
        make_group(cli, "t", "cp {i} out{i}", after=["hide"], sweep={"i": [1, 2]}, inputs=["{i}"], outputs=["out{i}"]),
    )
    process = cli.start("run", "run.toml")
    cli.wait_for_task_count("done", 2)
    wait_until(lambda: 't.1 waits: input "1" is missing' in cli.run_json("status")["reason"])
    write_files(cli.work_directory, {"1": "restored"})
    assert process.wait(60) == 0
    assert read_text(cli, "out1") == "restored"


def test_task_cannot_corrupt_a_large_input_for_others(cli):
    (cli.work_directory / "db").write_bytes(bytes(LARGE_SIZE))
    write_config(
        cli,
        make_group(cli, "write", "chmod u+w db; echo x 1<>db; echo >done", inputs=["db"], outputs=["done"]),
        make_group(cli, "read", "tr -d '\\0' <db | wc -c >count", after=["write"], inputs=["db"], outputs=["count"]),
    )
    cli.run("run", "run.toml")
    assert read_text(cli, "count").strip() == "0"
    assert (cli.work_directory / "db").read_bytes() == bytes(LARGE_SIZE)


def test_site_outputs_stay_until_fetched_and_temporary_outputs_until_read(cli):
    keys = {"sweep": {"i": [1, 2]}, "site_outputs": ["qc/{i}"], "temporary_outputs": ["bam/{i}"]}
    write_config(
        cli,
        make_group(cli, "align", "echo {i} >bam/{i}; mkdir qc/{i}; echo ok >qc/{i}/report", **keys),
        make_group(cli, "merge", "cat bam/* >all", after=["align"], inputs=["bam"], outputs=["all"]),
    )
    cli.run("run", "run.toml")
    assert read_text(cli, "all") == "1\n2\n"
    assert sorted(os.listdir(cli.work_directory)) == ["all", "run.toml"]
    assert not list_site_outputs(cli, "bam/*")
    assert str(list_site_outputs(cli, "qc/1")[0]) in " ".join(cli.run_json("why", "align.1")["evidence"])
    cli.run("fetch", "align.1")
    listing = cli.run("clean", expected_exit_code=2).stderr
    assert "qc/2/report" in listing
    assert "qc/1/report" not in listing
    cli.run("fetch")
    assert read_files(cli.work_directory / "qc") == {"1/report": "ok\n", "2/report": "ok\n"}
    cli.run("clean")


def test_fetch_of_many_tasks_reports_each_failure_and_downloads_the_rest(cli):
    keys = {"sweep": {"i": {"from": 1, "to": 6}}, "site_outputs": ["qc/{i}/a", "qc/{i}/b"]}
    write_config(cli, make_group(cli, "t", "echo {i} >qc/{i}/a; echo same >qc/{i}/b", **keys))
    cli.run("run", "run.toml")
    list_site_outputs(cli, "qc/2/a")[0].unlink()
    (cli.work_directory / "qc/3/a").mkdir(parents=True)
    result = cli.run("fetch", expected_exit_code=1)
    output = " ".join((result.stdout + result.stderr).split())
    assert 't.2: not fetched: "qc/2/a" is on no site any more' in output
    assert 't.3: not fetched: output "qc/3/a" is a file' in output
    assert output.count("downloaded 2 files") == 4
    expected_files = {f"{i}/a": f"{i}\n" for i in (1, 4, 5, 6)} | {f"{i}/b": "same\n" for i in (1, 2, 4, 5, 6)}
    assert read_files(cli.work_directory / "qc") == expected_files


def test_fetch_downloads_the_files_of_a_failed_attempt(cli):
    write_config(cli, make_group(cli, "t", "mkdir d; echo dump >d/core; false"), policy="retries = 0")
    cli.run("run", "run.toml", expected_exit_code=1)
    assert "1 file" in cli.run("fetch", "t").stdout
    assert [path.read_text() for path in cli.home_directory.glob("**/fetched/*/d/core")] == ["dump\n"]


@pytest.mark.parametrize("size", [5, LARGE_SIZE])
def test_site_output_is_streamed_to_another_site(cli, size):
    write_config(
        cli,
        make_group(
            cli,
            "make",
            f"head -c {size} /dev/urandom >f; cksum f >sum1",
            sites=["a"],
            site_outputs=["f"],
            outputs=["sum1"],
        ),
        make_group(cli, "read", "cksum f >sum2", sites=["b"], after=["make"], inputs=["f"], outputs=["sum2"]),
        sites="ab",
    )
    cli.run("run", "run.toml")
    assert read_text(cli, "sum1") == read_text(cli, "sum2")
    assert not (cli.work_directory / "f").exists()


def test_consumers_run_beside_their_inputs(cli):
    keys = {"sweep": {"i": list(range(6))}}
    write_config(
        cli,
        make_group(cli, "make", "head -c 15000001 /dev/zero >f{i}", site_outputs=["f{i}"], **keys),
        make_group(cli, "read", "test -s f{i}", after=["make"], inputs=["f{i}"], **keys),
        sites="ab",
    )
    cli.run("run", "run.toml")
    assert not list(cli.home_directory.glob("*/*/inputs/**/f?"))


def test_purged_file_is_recomputed_without_repeating_its_readers(cli):
    keys = {"sweep": {"i": [1, 2]}}
    write_config(
        cli,
        make_group(cli, "make", "echo {i} >f{i}", site_outputs=["f{i}"], **keys),
        make_group(cli, "read", "test -s f{i}", after=["make"], inputs=["f{i}"], **keys),
        make_group(cli, "purge", f"rm -f {cli.home_directory}/a/*/outputs/*/f2", after=["read"]),
        make_group(cli, "merge", "cat f1 f2 >all", after=["purge"], inputs=["f*"], outputs=["all"]),
    )
    cli.run("run", "run.toml")
    assert read_text(cli, "all") == "1\n2\n"
    assert read_starts(cli) == ["make.1", "make.2", "make.2", "merge", "purge", "read.1", "read.2"]
    assert "running make.2 again for merge" in " ".join(cli.run_json("why", "make.2")["evidence"])
