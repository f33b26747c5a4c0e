"""Turns calls into tasks. Calls with the same code and keys form a group, which has one file for each call."""

import hashlib
import json
import re
import shlex
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sitepilot_engine.errors import ConfigError
from sitepilot_engine.filesystem import write_atomically
from sitepilot_engine.functions import runner
from sitepilot_engine.model.open_groups import NUMBER_PARAMETER, OpenGroup
from sitepilot_engine.model.plan import PYTHON_VARIABLE, Site

_RESERVED_KEYS = ("name", "command", "sweep", "table", "after", "directory")
_MAX_LABEL_LENGTH = 40


def validate_group_keys(keys: Mapping[str, Any]) -> None:
    for key in _RESERVED_KEYS:
        if key in keys:
            raise ConfigError(f'The key "{key}" does not apply to the tasks of an Executor. Remove it.')


def derive_group_name(label: str, keys: Mapping[str, Any], bundle_digest: bytes) -> str:
    """Return a name that changes with the code and the keys, so that no result of other code is reused."""
    digest = hashlib.sha256(json.dumps([label, keys], sort_keys=True).encode() + bundle_digest).hexdigest()
    return f"{re.sub(r'\W', '', label, flags=re.ASCII)[:_MAX_LABEL_LENGTH] or 'call'}-{digest[:10]}"


class CallGroup:
    """The calls of one function, with its module `bundle`, or the commands that have the same keys."""

    def __init__(
        self,
        name: str,
        keys: Mapping[str, Any],
        bundle: bytes | None,
        base_directory: str,
        directory: Path,
        sites: Iterable[Site],
    ) -> None:
        """`directory` is for the run's call files. It is relative to `base_directory`."""
        self.has_results = bundle is not None
        self._directory = Path(base_directory, directory, name)
        self._reusable_numbers: dict[bytes, deque[int]] = {}  # by the digest of the call
        self.definition = OpenGroup(
            name=name,
            keys=_build_function_keys(keys, directory / name, sites)
            if self.has_results
            else _build_command_keys(keys, directory / name),
            base_directory=base_directory,
            has_similar_tasks=self.has_results,
        )
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if bundle is not None and not (self._directory / "modules.zip").exists():
            write_atomically(self._directory / "runner.py", Path(runner.__file__).read_bytes())
            write_atomically(self._directory / "modules.zip", bundle)

    def adopt_tasks(self, task_count: int, reusable_numbers: Iterable[int]) -> None:
        """Continue after the `task_count` tasks that an earlier client has added."""
        self.definition.task_count = task_count
        for number in reusable_numbers:
            if (path := self._directory / f"{number}.call").exists():
                self._reusable_numbers.setdefault(hashlib.sha256(path.read_bytes()).digest(), deque()).append(number)

    def add_call(self, content: bytes) -> int:
        """Return the number of an earlier client's task for the same call, or else of a new task."""
        if self._reusable_numbers and (numbers := self._reusable_numbers.get(hashlib.sha256(content).digest())):
            return numbers.popleft()
        number = self.definition.task_count + 1
        self.write_call(number, content)
        self.definition.task_count = number
        return number

    def write_call(self, number: int, content: bytes) -> None:
        (self._directory / f"{number}.call").write_bytes(content)

    def read_result(self, number: int) -> bytes:
        return (self._directory / f"{number}.result").read_bytes()


def _build_command_keys(keys: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    call_path = f"{directory}/{{{NUMBER_PARAMETER}}}.call"
    return {**keys, "command": f". ./{call_path}", "inputs": _append_paths(keys, "inputs", call_path)}


def _build_function_keys(keys: Mapping[str, Any], directory: Path, sites: Iterable[Site]) -> dict[str, Any]:
    stem = f"{directory}/{{{NUMBER_PARAMETER}}}"
    inputs = (f"{directory}/runner.py", f"{directory}/modules.zip", f"{stem}.call")
    site_keys = dict(keys.get("on", {}))
    for site in sites:  # on this machine, the default is the caller's interpreter, with its packages
        layer = site_keys.get(site.name, {})
        if not (site.host or PYTHON_VARIABLE in dict(site.env) or "container" in {**keys, **layer}):
            site_keys[site.name] = layer | {
                "env": layer.get("env", {}) | {PYTHON_VARIABLE: shlex.quote(sys.executable)}
            }
    return {
        **keys,
        "command": f'eval "${{{PYTHON_VARIABLE}:-python3}}" {" ".join(inputs)} {stem}.result',
        "inputs": _append_paths(keys, "inputs", *inputs),
        "outputs": _append_paths(keys, "outputs", f"{stem}.result"),
        "on": site_keys,
    }


def _append_paths(keys: Mapping[str, Any], key: str, *paths: str) -> list[str]:
    if not isinstance(declared_paths := keys.get(key, []), list):
        raise ConfigError(f"{key} must be a list of paths. Write {key}=[{declared_paths!r}].")
    return [*declared_paths, *paths]
