"""Resolves the inputs of attempts, brings them to a site, and builds the commands that stage them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from sitepilot_engine.model.plan import TaskSpec
from sitepilot_engine.staging import checkpoints
from sitepilot_engine.staging.input_resolver import validate_same_destination
from sitepilot_engine.staging.manifests import DIRECTORY_VERSION, InputFile, ResolvedInput
from sitepilot_engine.staging.replica_store import ReplicaStore
from sitepilot_engine.staging.run_files import RunFiles
from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.shell_scripts import quote_path_below_root
from sitepilot_engine.staging.stage_in import copy_script, prestaging
from sitepilot_engine.staging.stage_in.input_sources import InputSources, StoreOpener
from sitepilot_engine.staging.stage_in.replica_batch import ReplicaBatch, ReplicaKey, get_replica_key
from sitepilot_engine.staging.stage_out.preexisting_outputs import build_snapshot_command
from sitepilot_engine.staging.transfer_progress import TransferProgress
from sitepilot_engine.staging.transfer_types import (
    DISK_ERRORS,
    InputUnavailableError,
    PathRejectedError,
    TransferError,
    TransferFailure,
    TransferSpec,
    classify_disk_error,
)


class _ResolvedAttempt(NamedTuple):
    transfer: TransferSpec
    inputs: list[ResolvedInput]
    files: dict[str, InputFile]  # by path; with those of its checkpoint
    writable_paths: set[str]

    def list_keys(self) -> list[ReplicaKey]:
        return [get_replica_key(file) for file in self.files.values() if file.version != DIRECTORY_VERSION]


def needs_upload(task_spec: TaskSpec) -> bool:
    return bool(task_spec.inputs or task_spec.checkpoint)


def build_stage_in_command(transfer: TransferSpec) -> str:
    """Return the stage-in command of an attempt for which `needs_upload` is false."""
    try:
        command = copy_script.build_copy_command(transfer.task_spec, copy_script.StagingPlan()) or ":"
        return f"{build_snapshot_command(transfer)} && {command}" if transfer.task_spec.directory else command
    except PathRejectedError:
        return ":"  # creates no directory; collection rejects the output and names it


class InputUploader:
    """One instance per site. It is not thread-safe."""

    def __init__(
        self, store: ReplicaStore, files: RunFiles, open_store: StoreOpener, progress: TransferProgress | None = None
    ) -> None:
        self.edited_paths: list[str] = []  # the pinned inputs that the last `upload_inputs` found changed
        self._store, self._files, self._progress = store, files, progress or TransferProgress()
        self._sources = InputSources(files, open_store)
        self._script_runner = ScriptRunner(store.transport, store.root_directory)
        self._staged_paths: dict[int, list[str]] = {}
        self._plans: dict[int, copy_script.StagingPlan] = {}

    def upload_inputs(self, transfers: Sequence[TransferSpec]) -> dict[int, str | TransferError]:
        """Return, by attempt id, an error or a one-line command that puts the inputs in the current directory."""
        self._staged_paths, self._plans, self.edited_paths = {}, {}, []
        try:
            return self._upload_batch(transfers)
        except TransferFailure as failure:
            error = failure.transfer_error
        except DISK_ERRORS as disk_error:
            error = classify_disk_error(disk_error)
        finally:
            self._progress.end_transfer()
        return {transfer.attempt_id: error for transfer in transfers}

    def get_staged_paths(self, attempt_id: int) -> list[str]:
        """Return the paths below the root that the last `upload_inputs` staged for `attempt_id`."""
        return self._staged_paths[attempt_id]

    def prestage_inputs(self, transfers: Iterable[TransferSpec]) -> dict[int, prestaging.Prestaging]:
        """Copy the small inputs of `transfers`, for which the last `upload_inputs` succeeded. Omit those not copied."""
        results = {
            transfer.attempt_id: result
            for transfer in transfers
            if (result := prestaging.plan_prestaging(transfer.task_spec, self._plans[transfer.attempt_id]))
            and result.files
        }
        replicas = {attempt_id: self._plans[attempt_id].small_copies for attempt_id in results}
        return results if prestaging.copy_inputs(self._script_runner, replicas) else {}

    def is_wait_over(self, transfer: TransferSpec, error: TransferError) -> bool:
        """Return whether another attempt of the task would no longer get the "unavailable" `error`."""
        try:
            self._resolve_attempt(transfer)
        except InputUnavailableError as new_error:
            return new_error.reason != error.reason and not error.lost_producers
        except (PathRejectedError, *DISK_ERRORS):
            return True
        return not error.is_resolved or error.is_resolved()

    def _upload_batch(self, transfers: Sequence[TransferSpec]) -> dict[int, str | TransferError]:
        results: dict[int, str | TransferError] = {}
        attempts = []
        for transfer in transfers:
            try:
                attempts.append(self._resolve_attempt(transfer))
            except TransferFailure as failure:
                results[transfer.attempt_id] = failure.transfer_error
        distinct_files = {file for attempt in attempts for file in attempt.files.values()}
        required_files = {get_replica_key(file): file for file in distinct_files if file.version != DIRECTORY_VERSION}
        self.edited_paths = [file.local_path for file in distinct_files if self._files.local_inputs.detect_edit(file)]

        batch = ReplicaBatch(self._store, self._files, self._sources, self._progress)
        batch.prepare_replicas(required_files)
        for attempt in attempts:
            if not _find_error(attempt, batch):
                plan = self._plans[attempt.transfer.attempt_id] = _plan_staging(attempt, batch)
                results[attempt.transfer.attempt_id] = self._build_copy_command(attempt.transfer, plan, batch)
        site_error = batch.send_bundle()

        with self._files.index.open_transaction():
            self._files.digests.save()
            for attempt in attempts:
                attempt_id = attempt.transfer.attempt_id
                if error := _find_error(attempt, batch):
                    results[attempt_id] = error
                elif site_error and any(
                    path.startswith(batch.bundle.site_directory) for path in self._staged_paths[attempt_id]
                ):
                    results[attempt_id] = site_error
                else:
                    links = list(self._plans[attempt_id].links.values())
                    self._files.index.add_inputs(attempt_id, attempt.transfer.task_key, attempt.inputs, links)
        return results

    def _resolve_attempt(self, transfer: TransferSpec) -> _ResolvedAttempt:
        spec = transfer.task_spec
        inputs = self._files.resolver.resolve_inputs(*transfer.task_key, spec.inputs)
        attempt = _ResolvedAttempt(transfer, inputs, {}, set())
        for declared_input, resolved_input in zip(spec.inputs, inputs, strict=True):
            for file in resolved_input.files:
                validate_same_destination(attempt.files.setdefault(file.path, file), file)
            if declared_input.is_writable:
                attempt.writable_paths.update(file.path for file in resolved_input.files)
        for checkpoint in checkpoints.get_checkpoint_inputs(self._files.run_path, transfer) if spec.checkpoint else ():
            for file in self._files.local_inputs.list_files(checkpoint, is_pinned=False):
                attempt.files[file.path] = file
                attempt.writable_paths.add(file.path)
        return attempt

    def _build_copy_command(
        self, transfer: TransferSpec, plan: copy_script.StagingPlan, batch: ReplicaBatch
    ) -> str | TransferError:
        paths = self._staged_paths[transfer.attempt_id] = [replica.relative_path for replica in plan.list_replicas()]
        try:
            if command := copy_script.build_copy_command(transfer.task_spec, plan):
                return command
            paths.append(batch.bundle.add_script(copy_script.build_copy_script(transfer.task_spec, plan)))
        except PathRejectedError as rejection:
            return rejection.transfer_error
        return f"(. {quote_path_below_root(paths[-1])})"


def _plan_staging(attempt: _ResolvedAttempt, batch: ReplicaBatch) -> copy_script.StagingPlan:
    plan = copy_script.StagingPlan()
    output_paths = {output.path for output in attempt.transfer.task_spec.outputs}
    for path, file in attempt.files.items():
        if file.version == DIRECTORY_VERSION:
            plan.empty_directories.append(path)
            continue
        replica, is_writable = batch.get_replica(file), path in attempt.writable_paths
        if not file.is_large:
            plan.small_copies.append(replica)
            if is_writable and not file.mode & 0o200:
                plan.write_protected_paths.append(path)
        elif is_writable or attempt.transfer.copies_large_inputs or path in output_paths:
            plan.large_copies[path] = replica
            plan.write_protected_paths.append(path)
        else:
            plan.links[path] = replica
    return plan


def _find_error(attempt: _ResolvedAttempt, batch: ReplicaBatch) -> TransferError | None:
    """Return the error of one of the attempt's files, with the lost producers of all of them."""
    errors = [batch.errors[key] for key in attempt.list_keys() if key in batch.errors] if batch.errors else []
    if lost_errors := [error for error in errors if error.lost_producers]:
        producers = {producer for error in lost_errors for producer in error.lost_producers}
        return replace(lost_errors[0], lost_producers=tuple(sorted(producers)))
    return errors[0] if errors else None
