import glob
import os
import shutil

import pytest

from sitepilot_engine.model.plan import Input, Output
from sitepilot_engine.staging.replica_store import ReplicaStore
from sitepilot_engine.staging.stage_in.uploader import InputUploader, build_stage_in_command, needs_upload
from tests.support.staging import SPECIAL_CHARACTER_NAMES, read_files, write_files


def test_stage_in_copies_only_declared_inputs_with_modes(staging):
    write_files(
        staging.base_directory, {"run.sh": "r", "data/a.csv": "a", "data/b.csv": "b", "lib/x/y": "y", "lib/.rc": "rc"}
    )
    (staging.base_directory / "run.sh").chmod(0o751)
    (staging.base_directory / "lib/empty").mkdir()
    directory = staging.stage_inputs(
        staging.create_transfer(["run.sh", "./data/a.csv", "lib/", "lib/x/y"], ["out/deep/result"])
    )
    assert read_files(directory) == {"run.sh": "r", "data/a.csv": "a", "lib/x/y": "y", "lib/.rc": "rc"}
    assert (directory / "run.sh").stat().st_mode & 0o777 == 0o751
    assert (directory / "lib/empty").is_dir()
    assert (directory / "out/deep").is_dir()


def test_stage_in_preserves_special_character_names(staging):
    files = {name: name for name in SPECIAL_CHARACTER_NAMES} | {
        f"in {name[:20]}/{name}": name for name in SPECIAL_CHARACTER_NAMES
    }
    write_files(staging.base_directory, files)
    assert read_files(staging.stage_inputs(staging.create_transfer(files))) == files
    transfers = {name: staging.create_transfer([name]) for name in files}
    commands = staging.uploader.upload_inputs(list(transfers.values()))
    for name, transfer in transfers.items():
        assert staging.run_command(transfer, commands[transfer.attempt_id]) == 0
        assert read_files(staging.get_attempt_path(transfer)) == {name: files[name]}


def test_stage_in_accepts_base_directory_as_input(staging):
    write_files(staging.base_directory, {"a": "a", "b/c": "c"})
    assert read_files(staging.stage_inputs(staging.create_transfer([".", "a"]))) == {"a": "a", "b/c": "c"}


def test_upload_sends_shared_input_once_and_isolates_copies(default_staging):
    write_files(default_staging.base_directory, {"genome": "ACGT"})
    default_staging.uploader.upload_inputs([default_staging.create_transfer(["genome"]) for _ in range(50)])
    (default_staging.stage_inputs(default_staging.create_transfer(["genome"])) / "genome").write_text("modified")
    default_staging.restart_engine()
    assert read_files(default_staging.stage_inputs(default_staging.create_transfer(["genome"]))) == {"genome": "ACGT"}
    assert default_staging.count_site_copies("ACGT") == 1


def test_changed_input_is_pinned_until_the_next_engine(default_staging):
    write_files(default_staging.base_directory, {"data/a": "old"})
    early = default_staging.create_transfer(["data"])
    command = default_staging.upload_inputs(early)
    write_files(default_staging.base_directory, {"next": "new"})
    (default_staging.base_directory / "next").replace(default_staging.base_directory / "data/a")
    assert read_files(default_staging.stage_inputs(default_staging.create_transfer(["data"]))) == {"data/a": "old"}
    assert default_staging.uploader.edited_paths == [f"{default_staging.base_directory}/data/a"]
    default_staging.restart_engine()
    assert read_files(default_staging.stage_inputs(default_staging.create_transfer(["data"]))) == {"data/a": "new"}
    assert default_staging.run_command(early, command) == 0
    assert read_files(default_staging.get_attempt_path(early)) == {"data/a": "old"}


def test_upload_resends_input_to_new_or_purged_site(default_staging):
    write_files(default_staging.base_directory, {"a": "text"})
    store = ReplicaStore(
        "other",
        default_staging.transport,
        str(default_staging.temporary_directory / "other site"),
        default_staging.files.index,
    )
    InputUploader(store, default_staging.files, {}.get).upload_inputs([default_staging.create_transfer(["a"])])
    assert read_files(default_staging.stage_inputs(default_staging.create_transfer(["a"]))) == {"a": "text"}
    shutil.rmtree(default_staging.site_root / "inputs")
    assert read_files(default_staging.stage_inputs(default_staging.create_transfer(["a"]))) == {"a": "text"}


def test_upload_separates_equal_paths_from_different_base_directories(default_staging):
    write_files(default_staging.temporary_directory, {"one/a": "1", "two/a": "2"})
    transfers = [
        default_staging.create_transfer([Input(str(default_staging.temporary_directory / name), "a")])
        for name in ("one", "two")
    ]
    commands = default_staging.uploader.upload_inputs(transfers)
    assert [default_staging.run_command(transfer, commands[transfer.attempt_id]) for transfer in transfers] == [0, 0]
    assert [read_files(default_staging.get_attempt_path(transfer)) for transfer in transfers] == [
        {"a": "1"},
        {"a": "2"},
    ]
    assert (
        "is both"
        in default_staging.upload_inputs(
            default_staging.create_transfer(transfers[0].task_spec.inputs + transfers[1].task_spec.inputs)
        ).reason
    )


def test_stage_in_command_for_many_inputs_is_short_and_reads_only_staged_paths(staging):
    files = {f"part/{'long' * 30}{index}/result": str(index) for index in range(600)}
    write_files(staging.base_directory, files)
    staging.upload_inputs(staging.create_transfer(list(files)[:100]))
    transfer = staging.create_transfer([Input(str(staging.base_directory), "part/*/result", is_glob=True)])
    command = staging.upload_inputs(transfer)
    assert len(command) < 100
    staging.site_root = staging.site_root.rename(staging.temporary_directory / "moved")
    for path in read_files(staging.site_root).keys() - staging.uploader.get_staged_paths(transfer.attempt_id):
        (staging.site_root / path).unlink()
    assert staging.run_command(transfer, command) == 0
    assert read_files(staging.get_attempt_path(transfer)) == files


@pytest.mark.parametrize("count", [1, 10])
def test_stage_in_command_fails_if_uploaded_input_is_missing(staging, count):
    files = {f"{index}/file": "text" for index in range(count)}
    write_files(staging.base_directory, files)
    transfer = staging.create_transfer(files)
    command = staging.upload_inputs(transfer)
    (staging.site_root / staging.uploader.get_staged_paths(transfer.attempt_id)[0]).unlink()
    assert staging.run_command(transfer, command) != 0


def test_upload_dereferences_internal_symlinks(staging):
    write_files(staging.base_directory, {"real/a": "a"})
    (staging.base_directory / "file").symlink_to("real/a")
    (staging.base_directory / "directory").symlink_to("real")
    directory = staging.stage_inputs(staging.create_transfer(["file", "directory"]))
    assert read_files(directory) == {"file": "a", "directory/a": "a"}
    assert not any(path.is_symlink() for path in directory.rglob("*"))


@pytest.mark.parametrize(
    ("path", "expected_message"),
    [
        ("loop", "a symbolic link to one of its ancestors"),
        ("pipe", "neither a regular file nor a directory"),
    ],
)
def test_upload_fails_only_attempt_with_invalid_input(default_staging, path, expected_message):
    write_files(default_staging.base_directory, {"good": "good", "loop/a": ""})
    (default_staging.base_directory / "loop/back").symlink_to(".")
    os.mkfifo(default_staging.base_directory / "pipe")
    bad, good = (
        default_staging.create_transfer([path]),
        default_staging.create_transfer(["good"]),
    )
    results = default_staging.uploader.upload_inputs([bad, good])
    assert results[bad.attempt_id].kind == "input"
    assert expected_message in results[bad.attempt_id].reason
    assert default_staging.run_command(good, results[good.attempt_id]) == 0


def test_upload_defers_glob_without_matches(default_staging):
    assert (
        "matches nothing"
        in default_staging.upload_inputs(
            default_staging.create_transfer([Input(str(default_staging.base_directory), "*.fa", is_glob=True)])
        ).reason
    )


def test_stage_in_without_inputs_creates_output_directories(staging):
    assert build_stage_in_command(staging.create_transfer(outputs=["here"])) == ":"
    transfer = staging.create_transfer(
        outputs=["-a\nb/file", Output(glob.escape("c[1]*") + "/run-*/log", is_glob=True)]
    )
    assert not needs_upload(transfer.task_spec)
    assert staging.run_command(transfer, build_stage_in_command(transfer)) == 0
    assert {path.name for path in staging.get_attempt_path(transfer).rglob("*")} == {"-a\nb", "c[1]*"}
