"""The login node fills the directories of many short attempts at once."""

import pytest

from sitepilot_engine.model.plan import Input, Output, TaskSpec
from sitepilot_engine.staging.stage_in.prestaging import (
    MAX_TOTAL_BYTES,
    MIN_BATCH_SIZE,
    Prestaging,
    plan_prestaging,
)
from tests.support.staging import SPECIAL_CHARACTER_NAMES, read_files, write_files


def upload_and_prestage(staging, transfers):
    commands = staging.uploader.upload_inputs(transfers)
    return commands, staging.uploader.prestage_inputs(transfers)


def create_transfers(staging, inputs, **options):
    return [staging.create_transfer(inputs, **options) for _ in range(MIN_BATCH_SIZE)]


def test_each_attempt_gets_its_own_copies_with_their_modes_and_times(default_staging):
    staging = default_staging
    write_files(staging.base_directory, {"bin/run": "r"} | {name: name for name in SPECIAL_CHARACTER_NAMES})
    (staging.base_directory / "bin/run").chmod(0o751)
    transfers = {name: staging.create_transfer(["bin/run", name]) for name in SPECIAL_CHARACTER_NAMES}
    _, prestagings = upload_and_prestage(staging, list(transfers.values()))
    node_status = (staging.stage_inputs(staging.create_transfer(["bin/run"])) / "bin/run").stat()
    for name, transfer in transfers.items():
        assert read_files(staging.get_attempt_path(transfer)) == {"bin/run": "r", name: name}
        status = (staging.get_attempt_path(transfer) / "bin/run").stat()
        assert (status.st_nlink, status.st_mode, status.st_mtime) == (1, node_status.st_mode, node_status.st_mtime)
        test_command = prestagings[transfer.attempt_id].format_test()
        assert staging.run_command(transfer, test_command) == 0
        (staging.get_attempt_path(transfer) / name).unlink()
        assert staging.run_command(transfer, test_command) == 1


def test_directory_of_a_running_attempt_is_not_written(default_staging):
    write_files(default_staging.base_directory, {"state": "initial"})
    transfers = create_transfers(default_staging, ["state"])
    running_directory = default_staging.get_attempt_path(transfers[1])
    write_files(running_directory, {"state": "changed by the task"})
    assert upload_and_prestage(default_staging, transfers)[1] == {}
    assert read_files(running_directory) == {"state": "changed by the task"}


def test_node_stages_the_inputs_after_a_failed_copy(staging):
    write_files(staging.base_directory, {"a": "a", "b": "b"})
    transfers = create_transfers(staging, ["a", "b"])
    commands = staging.uploader.upload_inputs(transfers)
    [replica_path] = (staging.site_root / "inputs").rglob("b")
    hidden_path = replica_path.rename(replica_path.with_name("hidden"))
    assert staging.uploader.prestage_inputs(transfers) == {}
    hidden_path.rename(replica_path)
    for transfer in transfers:
        assert staging.run_command(transfer, commands[transfer.attempt_id]) == 0
        assert read_files(staging.get_attempt_path(transfer)) == {"a": "a", "b": "b"}


def test_large_and_write_protected_inputs_are_left_to_the_node(default_staging):
    base_directory = default_staging.base_directory
    write_files(base_directory, {"large": "x" * (MAX_TOTAL_BYTES + 1), "protected": "p"})
    (base_directory / "protected").chmod(0o444)
    for declared_input in ("large", Input(str(base_directory), "protected", is_writable=True)):
        assert upload_and_prestage(default_staging, create_transfers(default_staging, [declared_input]))[1] == {}


@pytest.mark.parametrize(
    ("spec_fields", "expected"),
    [
        ({"outputs": (Output("a/b/c"), Output("d"))}, Prestaging((), ("a", "a/b"))),
        ({"outputs": (Output("d"),)}, None),
        ({"outputs": (Output("../a/b"),)}, None),
        ({"outputs": (Output("a/b"),), "directory": "/data"}, None),
        ({"outputs": (Output("a/b"),), "local_scratch": True}, None),
    ],
)
def test_output_directories_are_listed_parents_first(spec_fields, expected):
    assert plan_prestaging(TaskSpec(command="", **spec_fields)) == expected
