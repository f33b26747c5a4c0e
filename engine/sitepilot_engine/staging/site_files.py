"""Reads the versions of files that are on a site and are never transferred, and records those that attempts used."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.model.plan import SiteInput
from sitepilot_engine.shell_quoting import get_home_prefix
from sitepilot_engine.staging.file_metadata import FileMetadata, parse_metadata
from sitepilot_engine.staging.path_patterns import build_superset_shell_glob, compile_glob, get_parent, iter_ancestors
from sitepilot_engine.staging.shell_scripts import chunk_arguments, quote_word

_MIN_CACHED_FILE_COUNT = 100  # a larger directory is not listed again for each batch of attempts
_CACHE_SECONDS = 60
_SCHEMA = """
CREATE TABLE IF NOT EXISTS site_input_versions (
    attempt_id INTEGER, name TEXT, size INTEGER, mtime INTEGER, file_count INTEGER, PRIMARY KEY (attempt_id, name)
) WITHOUT ROWID
"""


class SiteFileVersion(NamedTuple):
    """For a directory or a glob, `size` and `mtime` are the sums over its files."""

    size: int
    mtime: int
    file_count: int


type SiteInputVersions = dict[SiteInput, SiteFileVersion | None]  # None: the input is missing
type LibraryRunner = Callable[[str, Iterable[str]], CommandResult]  # like `ScriptRunner.run_script`


class SiteFileReader:
    """One instance per site. It is not thread-safe."""

    def __init__(self, run_script: LibraryRunner) -> None:
        self._run_script = run_script
        self._home_directories: dict[str, str] = {}  # by `~` or `~USER`
        self._cached_versions: dict[SiteInput, tuple[SiteFileVersion, float]] = {}  # with a monotonic expiry time

    def read_versions(self, site_inputs: Iterable[SiteInput]) -> dict[SiteInput, SiteFileVersion]:
        """Return the version of each of `site_inputs` that exists."""
        now = time.monotonic()
        self._cached_versions = {key: entry for key, entry in self._cached_versions.items() if entry[1] > now}
        versions = {key: entry[0] for key, entry in self._cached_versions.items()}
        paths = {each: self._make_relative(each.path) for each in site_inputs if each not in versions}
        literal_files = self._list_literal_paths({path for each, path in paths.items() if not each.is_glob})
        for site_input, path in paths.items():
            matches = self._list_matches(path) if site_input.is_glob else {path: literal_files.get(path, [])}
            if entries := {entry.path: entry for entries in matches.values() for entry in entries}:
                versions[site_input] = version = _sum_versions(entries)
                if version.file_count >= _MIN_CACHED_FILE_COUNT:
                    self._cached_versions[site_input] = version, now + _CACHE_SECONDS
        return versions

    def expand_glob(self, pattern: str) -> list[str]:
        """Return the absolute paths of the files and directories that match `pattern`."""
        return [f"/{path}" for path in self._list_matches(self._make_relative(pattern))]

    def _make_relative(self, path: str) -> str:
        """Return `path` relative to the site's root directory, with its home prefix expanded."""
        if prefix := get_home_prefix(path):
            if prefix not in self._home_directories:
                result = self._run_script("file_metadata", [f"printf %s {prefix}"])
                self._home_directories[prefix] = result.text.rstrip("/")
            path = self._home_directories[prefix] + path.removeprefix(prefix)
        return path.lstrip("/") or "."

    def _list_literal_paths(self, paths: Collection[str]) -> dict[str, list[FileMetadata]]:
        entries = self._list_entries(quote_word(f"./{path}") for path in paths) if paths else []
        entries_by_path = defaultdict(list)
        for entry in entries:
            for ancestor in filter(paths.__contains__, iter_ancestors(entry.path)):
                entries_by_path[ancestor].append(entry)
        return entries_by_path

    def _list_matches(self, pattern: str) -> dict[str, list[FileMetadata]]:
        entries_by_match = defaultdict(list)
        for entry in self._list_entries([build_superset_shell_glob(pattern)]):
            for ancestor in filter(compile_glob(pattern).match, iter_ancestors(entry.path)):
                entries_by_match[ancestor].append(entry)
        return entries_by_match

    def _list_entries(self, words: Iterable[str]) -> list[FileMetadata]:
        lines = ["cd /", *(f"print_metadata {chunk}" for chunk in chunk_arguments(words))]
        return list(parse_metadata(self._run_script("file_metadata", lines).stdout))


def _sum_versions(entries: dict[str, FileMetadata]) -> SiteFileVersion:
    directories = set(map(get_parent, entries))
    files = [entry for path, entry in entries.items() if path not in directories]
    return SiteFileVersion(sum(file.size for file in files), sum(file.mtime for file in files), len(files))


def record_versions(run_path: Path, versions_by_attempt: Mapping[int, SiteInputVersions]) -> None:
    rows = (
        (attempt_id, site_input.name, *version)
        for attempt_id, versions in versions_by_attempt.items()
        for site_input, version in versions.items()
        if version
    )
    with _open_database(run_path) as database:
        database.executemany("INSERT OR REPLACE INTO site_input_versions VALUES (?, ?, ?, ?, ?)", rows)


def read_recorded_versions(run_path: Path) -> dict[int, dict[str, SiteFileVersion]]:
    """Return the versions by attempt id and entry of `site_inputs`."""
    versions: dict[int, dict[str, SiteFileVersion]] = defaultdict(dict)
    with _open_database(run_path) as database:
        for attempt_id, name, *version in database.execute("SELECT * FROM site_input_versions"):
            versions[attempt_id][name] = SiteFileVersion(*version)
    return versions


@contextmanager
def _open_database(run_path: Path) -> Iterator[sqlite3.Connection]:
    if not (path := run_path / "site_inputs.db").exists():
        path.touch(mode=0o600)
    with closing(sqlite3.connect(path, timeout=120)) as database, database:
        database.execute(_SCHEMA)
        yield database
