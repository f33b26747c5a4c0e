"""Stores two generations of a task's checkpoint in the run directory, since a kill may truncate the latest."""

import filecmp
import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from sitepilot_engine.filesystem import create_private_directory, sync_paths, write_atomically
from sitepilot_engine.model.plan import Input
from sitepilot_engine.staging.path_patterns import iter_ancestors
from sitepilot_engine.staging.transfer_types import TransferSpec


class _CheckpointState(Struct, frozen=True):
    """The content of state.json. A generation is a directory named by attempt id, and is valid only if listed here."""

    latest_generation: int | None = msgspec.field(default=None, name="newest")
    # The last generation from which an attempt advanced. After a fallback it equals `latest_generation`.
    last_valid_generation: int | None = msgspec.field(default=None, name="sound")
    last_evaluated_attempt_id: int | None = msgspec.field(default=None, name="judged")


def get_checkpoint_inputs(run_path: Path, transfer: TransferSpec) -> list[Input]:
    directory = _get_checkpoint_directory(run_path, transfer.task_id)
    if (generation := _load_state(directory).latest_generation) is None:
        return []
    base_directory = f"{directory}/{generation}"
    return [
        Input(base_directory, path)
        for path in transfer.task_spec.checkpoint
        if os.path.exists(f"{base_directory}/{path}")
    ]


def delete_checkpoint(run_path: Path, task_id: str) -> None:
    directory = _get_checkpoint_directory(run_path, task_id)
    (directory / "state.json").unlink(missing_ok=True)
    shutil.rmtree(directory, ignore_errors=True)


def get_recorded_advance(run_path: Path, transfer: TransferSpec) -> bool | None:
    """Return the result of an earlier `select_checkpoint` for this attempt, or None if there was none."""
    state = _load_state(_get_checkpoint_directory(run_path, transfer.task_id))
    return (
        state.latest_generation == transfer.attempt_id
        if state.last_evaluated_attempt_id == transfer.attempt_id
        else None
    )


def create_generation_directory(run_path: Path, transfer: TransferSpec) -> Path:
    generation = _get_checkpoint_directory(run_path, transfer.task_id) / str(transfer.attempt_id)
    shutil.rmtree(generation, ignore_errors=True)
    return create_private_directory(generation)


def select_checkpoint(
    run_path: Path, transfer: TransferSpec, declared_paths: Iterable[str], *, has_crashed: bool
) -> bool:
    """Make the attempt's generation the latest if it has new content, and return whether it does.

    Otherwise, if `has_crashed`, fall back to the last valid generation.
    """
    directory = _get_checkpoint_directory(run_path, transfer.task_id)
    state = _load_state(directory)
    new_directory, previous_directory = directory / str(transfer.attempt_id), directory / str(state.latest_generation)
    old_files = _list_nonempty_files(previous_directory)
    new_files = _list_nonempty_files(new_directory)
    has_advanced = any(
        path not in old_files or not filecmp.cmp(new_directory / path, previous_directory / path, False)
        for path in new_files
    )
    if has_advanced:
        # A declared directory with new content is not merged, since programs delete their older checkpoint files.
        updated_paths = {ancestor for path in new_files for ancestor in iter_ancestors(path)}.intersection(
            declared_paths
        )
        for path in old_files - new_files:
            if (new_directory / path).is_file() or not (
                (new_directory / path).exists() or updated_paths.intersection(iter_ancestors(path))
            ):
                create_private_directory((new_directory / path).parent)
                shutil.copy2(previous_directory / path, new_directory / path)
        sync_paths([str(new_directory), *map(str, new_directory.rglob("*"))])
        state = _CheckpointState(
            latest_generation=transfer.attempt_id,
            last_valid_generation=state.latest_generation,
            last_evaluated_attempt_id=transfer.attempt_id,
        )
    else:
        state = _CheckpointState(
            latest_generation=state.last_valid_generation if has_crashed else state.latest_generation,
            last_valid_generation=state.last_valid_generation,
            last_evaluated_attempt_id=transfer.attempt_id,
        )
    _save_state(directory, state)
    return has_advanced


def _list_nonempty_files(generation: Path) -> set[str]:
    files = (path for path in generation.rglob("*") if path.is_file() and path.stat().st_size)
    return {str(path.relative_to(generation)) for path in files}


def _get_checkpoint_directory(run_path: Path, task_id: str) -> Path:
    digest = hashlib.blake2b(task_id.encode(), digest_size=10).hexdigest()
    return Path(run_path, "checkpoints", digest[:2], digest)


def _load_state(directory: Path) -> _CheckpointState:
    try:
        return msgspec.json.decode((directory / "state.json").read_bytes(), type=_CheckpointState)
    except FileNotFoundError:
        return _CheckpointState()


def _save_state(directory: Path, state: _CheckpointState) -> None:
    write_atomically(directory / "state.json", msgspec.json.encode(state))
    sync_paths([str(ancestor) for ancestor in directory.parents[:3]])
    for generation in directory.iterdir():
        if generation.is_dir() and generation.name not in (
            str(state.latest_generation),
            str(state.last_valid_generation),
        ):
            shutil.rmtree(generation)
