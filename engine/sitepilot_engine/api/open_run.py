"""An open run: one whose engine waits for the calls that this process adds."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sitepilot_engine.api.launch import EngineProcess
from sitepilot_engine.api.rpc_client import send_request, wait_for_engine_exit
from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.api.runs import store_new_run
from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.errors import ConfigError, RunStateError
from sitepilot_engine.functions.call_groups import CallGroup, derive_group_name, validate_group_keys
from sitepilot_engine.functions.serialization import ModuleBundle
from sitepilot_engine.model.open_groups import OpenGroup
from sitepilot_engine.model.reruns import ResumeOptions
from sitepilot_engine.model.rpc_messages import AddTasksRequest, ReleaseRunRequest
from sitepilot_engine.model.states import TASK_STATES, TaskState
from sitepilot_engine.store.reader import open_reader
from sitepilot_engine.store.run_directory import RunDirectory

_CALLS_DIRECTORY = Path(".sitepilot", "calls")


class OpenRun:
    """`get_group` and `list_grown_groups` need the caller's lock. One thread makes the other calls."""

    def __init__(self, files: Sequence[Path], sites: Sequence[str], path: Path | None, keys: Mapping[str, Any]) -> None:
        """Start an engine on a new run or, if `path` holds one, on that run. `keys` apply to all of its groups."""
        self._keys, self._base_directory = _normalize_keys(keys), os.getcwd()
        catalog = Catalog.load_sites(files, sites=sites)
        if catalog.plan.groups:
            raise ConfigError(f"{', '.join(map(str, files))}: an Executor's files must have no [[tasks]]. Move them.")
        sample_keys = self._keys | {"command": "true"}
        _validate_group(catalog, OpenGroup(name="call", keys=sample_keys, base_directory=self._base_directory))
        self._get_default_name = cache(lambda label, digest: derive_group_name(label, self._keys, digest))
        if path and RunDirectory(path).database_path.exists():
            self.handle = _take_over_run(RunDirectory(path), files, sites)
        else:
            self.handle = store_new_run(path, lambda: catalog)
        self._run_directory = RunDirectory(self.handle.path)
        self._catalog = Catalog.open(self._run_directory.catalog_directory)  # without the tasks that are added here
        self._calls_directory = _CALLS_DIRECTORY / self.handle.get_info().id
        self._groups: dict[str, CallGroup] = {}
        self._stored_counts: dict[str, int] = {}
        self._reported_states: dict[str, bytes] = {}
        self._engine = EngineProcess(self.handle, "open")

    def get_group(self, label: str, keys: Mapping[str, Any], bundle: ModuleBundle | None) -> CallGroup:
        """Return the group for a function's calls or, without `bundle`, for commands. Raise ConfigError for `keys`."""
        all_keys, digest = self._keys, bundle.digest if bundle else b""
        if keys:
            all_keys = all_keys | _normalize_keys(keys)
        name = derive_group_name(label, all_keys, digest) if keys else self._get_default_name(label, digest)
        if name not in self._groups:
            self._groups[name] = self._create_group(name, all_keys, bundle)
        return self._groups[name]

    def list_grown_groups(self) -> list[OpenGroup]:
        definitions = (group.definition for group in self._groups.values())
        return [replace(each) for each in definitions if each.task_count > self._stored_counts[each.name]]

    def add_tasks(self, groups: list[OpenGroup]) -> None:
        """Store the new tasks of `groups` atomically."""
        if send_request(self._run_directory, AddTasksRequest(groups)) is None:
            raise RunStateError(f"The engine has stopped: {self.handle.get_status().reason}.")
        self._stored_counts.update((group.name, group.task_count) for group in groups)

    def iter_state_changes(self, group_names: Sequence[str]) -> Iterator[tuple[str, int, TaskState]]:
        """Yield the group, number and state of each task whose state has changed since the previous call."""
        with open_reader(self._run_directory) as reader:
            states = {name: bytes(reader.read_task_states(name, self._stored_counts[name])) for name in group_names}
        for name, current in states.items():
            previous = self._reported_states.get(name, b"").ljust(len(current), b"\0")
            self._reported_states[name] = current
            difference = (int.from_bytes(previous) ^ int.from_bytes(current)).to_bytes(len(current))
            for match in re.finditer(rb"[^\0]", difference):
                yield name, match.end(), TASK_STATES[current[match.start()]]

    def get_reported_state(self, group_name: str, number: int) -> TaskState:
        """Return the state that `iter_state_changes` last saw."""
        states = self._reported_states.get(group_name, b"")
        return TASK_STATES[states[number - 1]] if number <= len(states) else "waiting"

    def is_engine_running(self) -> bool:
        return self._engine.poll() is None

    def close(self) -> int:
        """Let the engine end once its tasks have, and return its exit status."""
        self._engine.detach()
        return self._engine.wait()

    def remove_call_files(self) -> None:
        directory = Path(self._base_directory, self._calls_directory)
        with suppress(OSError):  # it may not exist, and other runs may use its parents
            shutil.rmtree(directory)
            directory.parent.rmdir()
            directory.parent.parent.rmdir()

    def _create_group(self, name: str, keys: dict[str, Any], bundle: ModuleBundle | None) -> CallGroup:
        sites = self._catalog.plan.sites.values()
        content = bundle.content if bundle else None
        group = CallGroup(name, keys, content, self._base_directory, self._calls_directory, sites)
        if name in self._catalog.plan.groups:
            with open_reader(self._run_directory) as reader:
                states = reader.read_task_states(name, self._catalog.count_tasks(name))
            numbers = (number for number, state in enumerate(states, 1) if TASK_STATES[state] != "cancelled")
            group.adopt_tasks(len(states), numbers)
        else:
            group.write_call(1, b"")  # validation requires the inputs
            _validate_group(self._catalog, group.definition)
        self._stored_counts[name] = group.definition.task_count
        return group


def _normalize_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return `keys` as a TOML file would give them: with lists for tuples, and strings for paths."""
    validate_group_keys(keys)
    normalized_keys: dict[str, Any] = json.loads(json.dumps(keys, default=os.fspath))
    return normalized_keys


def _validate_group(catalog: Catalog, group: OpenGroup) -> None:
    catalog.add_tasks([replace(group, task_count=1)]).validate_groups([group.name])


def _take_over_run(run_directory: RunDirectory, files: Sequence[Path], sites: Sequence[str]) -> RunHandle:
    """Stop the engine that an earlier client left, and reset the stale tasks, as `resume` does."""
    if (start_directory := run_directory.read_info().start_directory) != os.getcwd():
        raise RunStateError(
            f"The run in {run_directory.path} was started in {start_directory}. Continue it from there."
        )
    if send_request(run_directory, ReleaseRunRequest()):
        wait_for_engine_exit(run_directory)
    handle = RunHandle(run_directory)
    handle.prepare_resume(ResumeOptions(files=tuple(files), sites=tuple(sites)))
    return handle
