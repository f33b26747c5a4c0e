import pytest

from sitepilot_engine.staging.checkpoints import delete_checkpoint
from tests.support.staging import read_files, write_files


def run_attempt(staging, writes=None, *, has_crashed=False, deletes=(), inputs=()):
    """Simulate a failed attempt. Return its initial files and whether its checkpoint advanced."""
    transfer = staging.create_transfer(inputs, task="fit", checkpoint=("state", "more/rng", "saves"))
    directory = staging.stage_inputs(transfer)
    initial_files = read_files(directory)
    write_files(directory, writes or {})
    for path in deletes:
        (directory / path).unlink()
    has_advanced = staging.collector.collect_checkpoint(transfer, has_crashed=has_crashed)
    staging.restart_engine()
    assert staging.collector.collect_checkpoint(transfer, has_crashed=has_crashed) == has_advanced
    return initial_files, has_advanced


def test_checkpoint_is_staged_into_next_attempt(staging):
    assert run_attempt(staging) == ({}, False)
    assert run_attempt(staging, {"state": "1", "more/rng": "r", "undeclared": "j"}) == ({}, True)
    assert run_attempt(staging) == ({"state": "1", "more/rng": "r"}, False)
    assert run_attempt(staging, {"state": "2"}) == ({"state": "1", "more/rng": "r"}, True)
    assert run_attempt(staging)[0] == {"state": "2", "more/rng": "r"}
    assert read_files(staging.base_directory) == {}


def test_checkpoint_falls_back_one_generation_after_crash(default_staging):
    for text in ("1", "2", "truncated"):
        run_attempt(default_staging, {"state": text})
    assert sorted(
        text for path, text in read_files(default_staging.run_path / "checkpoints").items() if path.endswith("state")
    ) == [
        "2",
        "truncated",
    ]
    assert run_attempt(default_staging, has_crashed=True) == ({"state": "truncated"}, False)
    assert run_attempt(default_staging, has_crashed=True) == ({"state": "2"}, False)
    assert run_attempt(default_staging, {"state": "3"}, has_crashed=True) == ({"state": "2"}, True)
    assert run_attempt(default_staging)[0] == {"state": "3"}


def test_checkpoint_is_discarded_if_first_generation_crashes(default_staging):
    run_attempt(default_staging, {"state": "truncated"})
    run_attempt(default_staging, has_crashed=True)
    assert run_attempt(default_staging)[0] == {}


@pytest.mark.parametrize("loss", [{"writes": {"state": ""}}, {"deletes": ["state"]}])
def test_checkpoint_keeps_previous_file_if_new_one_is_empty_or_missing(default_staging, loss):
    run_attempt(default_staging, {"state": "1", "more/rng": "1"})
    assert not run_attempt(default_staging, **loss)[1]
    assert run_attempt(default_staging, {"more/rng": "2"} | loss.get("writes", {}), deletes=loss.get("deletes", ()))[1]
    assert run_attempt(default_staging)[0] == {"state": "1", "more/rng": "2"}


def test_checkpoint_directory_does_not_restore_deleted_files(default_staging):
    run_attempt(default_staging, {"saves/100": "a"})
    run_attempt(default_staging, {"saves/200": "b"}, deletes=["saves/100"])
    assert run_attempt(default_staging)[0] == {"saves/200": "b"}


def test_checkpoint_overrides_input_with_same_path(staging):
    write_files(staging.base_directory, {"state": "0"})
    assert run_attempt(staging, {"state": "1"}, inputs=["state"]) == ({"state": "0"}, True)
    assert run_attempt(staging, inputs=["state"]) == ({"state": "1"}, False)


def test_delete_checkpoint_removes_all_generations(default_staging):
    run_attempt(default_staging, {"state": "1"})
    delete_checkpoint(default_staging.run_path, "fit")
    delete_checkpoint(default_staging.run_path, "never had one")
    assert read_files(default_staging.run_path / "checkpoints") == {}
    assert run_attempt(default_staging)[0] == {}
