"""Finds the files in a site's attempt directories that have no copy on this machine."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from sitepilot_engine.staging.digest_cache import compute_digest
from sitepilot_engine.staging.file_metadata import FileMetadata, parse_metadata
from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.shell_scripts import quote_word
from sitepilot_engine.staging.stage_out.preexisting_outputs import SNAPSHOT_NAME
from sitepilot_engine.transport.interface import ConnectionFailure

_BOOKKEEPING_FILE = re.compile(rf"attempts/\d+/\d+(\.\w+|/{re.escape(SNAPSHOT_NAME)})")  # claims, logs and snapshots
_ATTEMPT_FILE = re.compile(r"(attempts/\d+/\d+)/(.+)", re.DOTALL)


def find_uncollected_files(script_runner: ScriptRunner, local_directories: Collection[str]) -> list[str]:
    """Return the paths, relative to the run's root, of task files with no equal file below `local_directories`.

    Raise ConnectionFailure if the site cannot list them all.
    """
    shards = _run_in_root(script_runner, ["[ ! -d attempts ] || ls -A attempts"]).splitlines()
    return [path for shard in shards for path in _scan_shard(script_runner, os.fsdecode(shard), local_directories)]


def _scan_shard(script_runner: ScriptRunner, shard: str, local_directories: Collection[str]) -> Iterator[str]:
    listing = _run_in_root(script_runner, [f"print_regular_files {quote_word(f'./attempts/{shard}')}"])
    files = {file.path: file for file in parse_metadata(listing)}
    unverified_copies: dict[str, list[str]] = {}
    for path, file in sorted(files.items()):
        if _BOOKKEEPING_FILE.fullmatch(path):
            continue
        match = _ATTEMPT_FILE.fullmatch(path)
        copies = (
            _stat_same_size([f"{base_directory}/{match[2]}" for base_directory in local_directories], file)
            if match
            else {}
        )
        if not match or not copies:
            yield path
            continue
        # A staged input keeps its local mtime, which precedes the claim. It can be large, so it is not read.
        claim = files.get(f"{match[1]}.claim")
        if not (file.mtime in copies.values() and (not claim or file.mtime < claim.mtime)):
            unverified_copies[path] = list(copies)
    if unverified_copies:
        lines = [
            f'echo "$(sha256sum <{quote_word(path)} || shasum -a 256 <{quote_word(path)})"'
            for path in unverified_copies
        ]
        digests = _run_in_root(script_runner, lines).decode().splitlines()
        for (path, local_paths), digest in zip(unverified_copies.items(), digests, strict=True):
            if not any(digest.startswith(compute_digest(local_path).hex()) for local_path in local_paths):
                yield path


def _stat_same_size(local_paths: list[str], file: FileMetadata) -> dict[str, int]:
    """Return the mtime of each readable regular file among `local_paths` that has the size of `file`."""
    mtimes = {}
    for path in local_paths:
        with suppress(OSError):
            if os.path.isfile(path) and os.access(path, os.R_OK) and (status := os.stat(path)).st_size == file.size:
                mtimes[path] = int(status.st_mtime)
    return mtimes


def _run_in_root(script_runner: ScriptRunner, lines: list[str]) -> bytes:
    result = script_runner.run_script("file_metadata", ['cd "$sp_root" || exit', *lines])
    if result.exit_code:
        raise ConnectionFailure(
            f"cannot list the tasks' files ({result.error_output}); `clean --force` deletes without listing"
        )
    return result.stdout
