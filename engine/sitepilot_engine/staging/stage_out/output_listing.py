"""Lists the files of attempts on a site, and matches them against the declared outputs."""

import os
import posixpath
import re
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from sitepilot_engine.model.plan import Output, Retention
from sitepilot_engine.model.site_layout import WRITE_PROBE_SUFFIX, get_attempt_directory
from sitepilot_engine.staging.path_patterns import (
    TEMPORARY_PREFIX,
    build_superset_shell_glob,
    compile_glob,
    get_parent,
    iter_ancestors,
    normalize_relative_path,
)
from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.shell_scripts import quote_path_below_root, quote_site_directory, quote_word
from sitepilot_engine.staging.transfer_types import (
    PathRejectedError,
    SiteOperationError,
    TransferSpec,
    format_path,
)

FILE_KIND, DIRECTORY_KIND, _WORKING_DIRECTORY_KIND, _ABSENT_KIND = "f", "d", "@", "-"
_EMPTY_PROBE_KIND = "q"
_REJECTION_BY_KIND = {
    "o": "resolves to a path outside the attempt's directory",
    "b": "is a broken symbolic link",
    "c": "is a symbolic link to one of its ancestors",
    "u": "is not readable",
    "s": "is neither a regular file nor a directory",
}
_DOT_COMPONENT_PATTERN = re.compile(r"(\A|/)\.\.?(/|\Z)")

type PathKinds = dict[str, str]  # the record kind of each path (see output_files.sh), in pre-order


class OutputListing(Struct, frozen=True):
    directory: str  # the resolved working directory on the site; empty if it does not exist
    outputs: dict[Output, PathKinds]
    log_paths: list[str]  # relative to the root
    has_write_probe_failed: bool  # the disk or quota was full when the command exited

    def get_validated_entries(self) -> PathKinds:
        """Return the entries of all outputs. Raise PathRejectedError if one cannot be downloaded."""
        entries = {path: kind for kinds in self.outputs.values() for path, kind in kinds.items()}
        for path, kind in entries.items():
            if kind in _REJECTION_BY_KIND:
                raise PathRejectedError("output", f"output {format_path(path)} {_REJECTION_BY_KIND[kind]}")
        return entries

    def get_retentions(self) -> dict[str, Retention]:
        """Return the retention of each entry. One that several outputs match has the most lasting of theirs."""
        outputs = sorted(self.outputs, key=lambda output: ("temporary", "site", "local").index(output.retention))
        return {path: output.retention for output in outputs for path in self.outputs[output]}


class OutputLister:
    """Each method takes one round trip, for any number of attempts."""

    def __init__(self, script_runner: ScriptRunner) -> None:
        self._script_runner = script_runner
        self._is_same_by_paths: dict[tuple[str, str], bool] = {}

    def list_outputs(self, expected_outputs: Sequence[tuple[TransferSpec, Sequence[Output]]]) -> list[OutputListing]:
        """Return one listing per attempt. The outputs must come from `normalize_outputs`."""
        lines = []
        for transfer, outputs in expected_outputs:
            directory = get_attempt_directory(transfer.attempt_id)
            lines.append(f'cd "$sp_root" || exit; list_logs {directory}.out {directory}.err')
            if outputs:
                lines.append(f"check_write_probe {directory}{WRITE_PROBE_SUFFIX}")
                commands = "; ".join(
                    [
                        _render_revalidations(outputs),
                        *(f"list_output {format_output_word(output)}" for output in outputs),
                    ]
                )
                lines.append(f"if enter_directory {_quote_working_directory(transfer)}; then {commands}; fi")
        sections = iter(self._query_sections(lines))
        listings = []
        for _, outputs in expected_outputs:
            records = next(sections)
            log_paths = [path for path, kind in records.items() if kind == FILE_KIND]
            directory = next(iter(next(sections)), "") if outputs else ""
            entries_by_output = {
                output: _filter_matches(output, next(sections)) if directory else {} for output in outputs
            }
            listings.append(
                OutputListing(directory, entries_by_output, log_paths, _EMPTY_PROBE_KIND in records.values())
            )
        return listings

    def sample_new_files(self, transfers: Sequence[TransferSpec]) -> list[list[str]]:
        """Return a sample of the files that each attempt wrote."""
        claims = (
            quote_path_below_root(f"{get_attempt_directory(transfer.attempt_id)}.claim") for transfer in transfers
        )
        lines = [
            f"enter_directory {_quote_working_directory(transfer)} && sample_new_files {claim}"
            for transfer, claim in zip(transfers, claims, strict=True)
        ]
        return [
            [path for path, kind in section.items() if kind == FILE_KIND] for section in self._query_sections(lines)
        ]

    def list_all_logs(self) -> list[list[str]]:
        """Return the paths of all nonempty logs, one list per shard."""
        loop = 'for shard in attempts/*; do list_logs "$shard"/*.out "$shard"/*.err; done'
        return [
            list(section)
            for section in self._query_sections([f'[ -e "$sp_root" ] || exit 0; cd "$sp_root" || exit; {loop}'])
        ]

    def is_same_directory(self, directory: str, base_directory: str) -> bool:
        """Return whether the remote `directory` is the local `base_directory`, by looking for a marker file."""
        if (directory, base_directory) not in self._is_same_by_paths:
            marker = Path(base_directory, TEMPORARY_PREFIX + secrets.token_hex(8))
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch(mode=0o600)
            try:
                [section] = self._query_sections(
                    [f"print_record '#' ''; [ ! -e {quote_word(f'{directory}/{marker.name}')} ] || print_record f same"]
                )
            finally:
                marker.unlink()
            self._is_same_by_paths[directory, base_directory] = bool(section)
        return self._is_same_by_paths[directory, base_directory]

    def _query_sections(self, lines: Iterable[str]) -> list[PathKinds]:
        result = self._script_runner.run_script("stage_out/output_files", [*lines, ":"])
        if result.exit_code:
            raise SiteOperationError("list an attempt's files", result)
        sections: list[PathKinds] = []
        for record in os.fsdecode(result.stdout).split("\0")[:-1]:
            kind, path = record[0], record[1:].removeprefix("./")
            if kind == "#":
                sections.append({})
            elif kind == _ABSENT_KIND:
                sections[-1].pop(path, None)
            elif kind == _WORKING_DIRECTORY_KIND or not path.startswith("/"):
                sections[-1][path] = kind
        return sections


def normalize_outputs(outputs: Iterable[Output]) -> list[Output]:
    return list(
        dict.fromkeys(replace(output, path=normalize_relative_path(output.path, "output")) for output in outputs)
    )


def _quote_working_directory(transfer: TransferSpec) -> str:
    directory = transfer.task_spec.directory
    return (
        quote_site_directory(directory)
        if directory
        else quote_path_below_root(get_attempt_directory(transfer.attempt_id))
    )


def format_output_word(output: Output) -> str:
    return (
        build_superset_shell_glob(output.path)
        if output.is_glob
        else quote_word(posixpath.join(".", output.path).removesuffix("/."))
    )


def _render_revalidations(outputs: Sequence[Output]) -> str:
    """Return sh that revalidates each ancestor directory of `outputs`, parents first, unless all are visible files."""
    ancestors = (
        Output(path, output.is_glob)
        for output in outputs
        for path in reversed([*iter_ancestors(get_parent(output.path))])
    )
    command = f"revalidate_directories {' '.join(dict.fromkeys(map(format_output_word, ancestors)))}"
    if any(output.is_glob for output in outputs):
        return command
    return f"{' && '.join(f'[ -f {format_output_word(output)} ]' for output in outputs)} || {command}"


def _filter_matches(output: Output, entries: PathKinds) -> PathKinds:
    if not output.is_glob:
        return entries
    matches = compile_glob(output.path).match
    matched_entries: PathKinds = {}
    for path, kind in entries.items():
        if not _DOT_COMPONENT_PATTERN.search(path) and (get_parent(path) in matched_entries or matches(path)):
            matched_entries[path] = kind
    return matched_entries
