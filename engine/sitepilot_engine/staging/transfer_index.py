"""staging.db, which stores the run's file versions, manifests and replicas. schema.sql describes its tables."""

import json  # unlike msgspec, it can encode a path that is not valid Unicode
import os
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from sitepilot_engine.filesystem import create_private_directory
from sitepilot_engine.staging.manifests import AttemptRecord, Manifest, Replica, ResolvedInput, TaskKey

_PAGE_ROW_COUNT = 2000
_RECORD_QUERY = "SELECT attempt_id, task_number, inputs, manifest FROM attempt_files"
_INPUTS_DECODER = msgspec.json.Decoder(tuple[tuple[str, str], ...])
_MANIFEST_DECODER = msgspec.json.Decoder(Manifest)


class TransferIndex:
    """One connection, opened at its first use, which the transfer threads of all sites share."""

    def __init__(self, run_path: Path, *, is_read_only: bool = False) -> None:
        self.manifest_counts = Counter[str]()  # by group, since this object was created
        self._path, self._is_read_only = run_path / "staging.db", is_read_only
        self._lock = threading.RLock()
        self._database: sqlite3.Connection | None = None

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection, and commit durably afterwards. A nested block joins the outer transaction."""
        with self._lock:
            database = self._get_database()
            if database.in_transaction:
                yield database
                return
            with database:
                database.execute("BEGIN IMMEDIATE")
                yield database

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
            self._database = None

    def get_digest(self, path: str) -> tuple[str, str] | None:
        """Return the signature and version that are cached for `path`."""
        rows = self._query_rows("SELECT signature, version FROM file_digests WHERE path = ?", os.fsencode(path))
        return rows[0] if rows else None

    def read_digests(self) -> dict[str, tuple[str, str]]:
        with self._lock:
            rows = self._get_database().execute("SELECT * FROM file_digests")
            return {os.fsdecode(path): (signature, version) for path, signature, version in rows}

    def add_digests(self, entries: dict[str, tuple[str, str]]) -> None:
        rows = ((os.fsencode(path), *entry) for path, entry in entries.items())
        self._write_rows("INSERT OR REPLACE INTO file_digests VALUES (?, ?, ?)", rows)

    def add_inputs(
        self, attempt_id: int, task: TaskKey, inputs: Sequence[ResolvedInput], links: Sequence[Replica]
    ) -> None:
        versions = json.dumps([(each.name, each.version) for each in inputs])
        with self.open_transaction() as database:
            row = attempt_id, *task, versions, json.dumps(links) if links else None
            database.execute("INSERT OR REPLACE INTO attempt_files VALUES (?, ?, ?, ?, ?, NULL)", row)
            for each in inputs:
                if not (each.is_single_file or self._query_rows("SELECT 1 FROM listings WHERE version = ?", each[1])):
                    listing = json.dumps({file.path: file.version for file in each.files})
                    database.execute("INSERT INTO listings VALUES (?, ?)", (each.version, listing))

    def add_manifest(self, attempt_id: int, task: TaskKey, manifest: Manifest) -> None:
        with self.open_transaction() as database:
            database.execute(
                "INSERT INTO attempt_files VALUES (?, ?, ?, '[]', NULL, ?) "
                "ON CONFLICT DO UPDATE SET manifest = excluded.manifest",
                (attempt_id, *task, json.dumps(manifest)),
            )
            self.manifest_counts[task[0]] += 1

    def get_manifest(self, group: str, task_number: int) -> Manifest | None:
        """Return the task's latest manifest."""
        rows = self._query_rows(
            "SELECT manifest FROM attempt_files WHERE task_group = ? AND task_number = ? AND manifest IS NOT NULL "
            "ORDER BY attempt_id DESC LIMIT 1",
            group,
            task_number,
        )
        return _decode_json(_MANIFEST_DECODER, rows[0][0]) if rows else None

    def get_attempt_record(self, attempt_id: int) -> AttemptRecord | None:
        rows = self._query_rows(f"{_RECORD_QUERY} WHERE attempt_id = ?", attempt_id)
        return _decode_record(*rows[0]) if rows else None

    def iter_attempt_records(self, group: str) -> Iterator[AttemptRecord]:
        """Yield the records of `group` by task number, and those of one task by attempt id."""
        position = 0, 0
        while rows := self._query_rows(
            f"{_RECORD_QUERY} WHERE task_group = ? AND (task_number, attempt_id) > (?, ?) "
            f"ORDER BY task_number, attempt_id LIMIT {_PAGE_ROW_COUNT}",
            group,
            *position,
        ):
            position = rows[-1][1], rows[-1][0]
            yield from (_decode_record(*row) for row in rows)

    def get_listing(self, version: str) -> dict[str, str] | None:
        """Return the version of each file of the directory, glob or group input with `version`."""
        rows = self._query_rows("SELECT files FROM listings WHERE version = ?", version)
        return json.loads(rows[0][0]) if rows else None

    def get_staged_paths(self, attempt_id: int) -> set[str] | None:
        """Return the paths of the attempt's input files, or None if it has no record."""
        if not (record := self.get_attempt_record(attempt_id)):
            return None
        return {path for name, version in record.inputs for path in self.get_listing(version) or [name]}

    def get_linked_replicas(self, attempt_id: int) -> list[Replica]:
        rows = self._query_rows("SELECT links FROM attempt_files WHERE attempt_id = ? AND links NOT NULL", attempt_id)
        return [Replica(*fields) for (links,) in rows for fields in json.loads(links)]

    def is_output_path(self, path: str) -> bool:
        return bool(self._query_rows("SELECT 1 FROM output_owners WHERE path = ?", os.fsencode(path)))

    def get_output_paths(self, task_id: str) -> set[str]:
        rows = self._query_rows("SELECT path FROM output_owners WHERE task_id = ?", task_id)
        return {os.fsdecode(path) for (path,) in rows}

    def find_replicas(self, version: str, path: str | None = None) -> list[Replica]:
        """Return the replicas of `version` on all sites: with `path`, only those that are stored under that name."""
        if path is None:
            return self._query_replicas("version = ?", version)
        return self._query_replicas("version = ? AND path = ?", version, os.fsencode(path))

    def find_output_replicas(self, path: str, store_directory: str) -> list[Replica]:
        return self._query_replicas("path = ? AND store_directory = ?", os.fsencode(path), store_directory)

    def add_replicas(self, replicas: Iterable[Replica]) -> None:
        rows = ((replica.version, os.fsencode(replica.path), *replica[2:]) for replica in replicas)
        self._write_rows("INSERT OR REPLACE INTO replicas VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def remove_replicas(self, replicas: Iterable[Replica]) -> None:
        rows = ((os.fsencode(each.path), each.site, each.store_directory, each.version) for each in replicas)
        self._write_rows(
            "DELETE FROM replicas WHERE path = ? AND site = ? AND store_directory = ? AND version = ?", rows
        )

    def remove_site_replicas(self, site: str) -> None:
        self._write_rows("DELETE FROM replicas WHERE site = ?", [(site,)])

    def _query_replicas(self, condition: str, *values: object) -> list[Replica]:
        rows = self._query_rows(f"SELECT * FROM replicas WHERE {condition}", *values)
        return [Replica(version, os.fsdecode(path), *fields) for version, path, *fields in rows]

    def _query_rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._get_database().execute(query, values).fetchall()

    def _write_rows(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        if row_list := list(rows):
            with self.open_transaction() as database:
                database.executemany(statement, row_list)

    def _get_database(self) -> sqlite3.Connection:
        if not self._database:
            self._database = self._connect()
        return self._database

    def _connect(self) -> sqlite3.Connection:
        if self._is_read_only:
            return sqlite3.connect(f"{self._path.as_uri()}?mode=ro", uri=True, check_same_thread=False)
        create_private_directory(self._path.parent)
        if not self._path.exists():  # closing a descriptor of an existing file would release this process's POSIX locks
            self._path.touch(mode=0o600)
        database = sqlite3.connect(self._path, timeout=120, check_same_thread=False, isolation_level=None)
        try:
            schema = Path(__file__).with_name("schema.sql").read_text()
            database.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; BEGIN; {schema} COMMIT;")
        except sqlite3.Error:
            database.close()
            raise
        return database


def _decode_record(attempt_id: int, task_number: int, inputs: str, manifest: str | None) -> AttemptRecord:
    versions = _decode_json(_INPUTS_DECODER, inputs)
    return AttemptRecord(
        attempt_id, task_number, versions, _decode_json(_MANIFEST_DECODER, manifest) if manifest else None
    )


def _decode_json[T](decoder: msgspec.json.Decoder[T], text: str) -> T:
    try:
        return decoder.decode(text)
    except msgspec.DecodeError:  # a path is not valid Unicode, which only the slower `json` accepts
        value: T = msgspec.convert(json.loads(text), decoder.type)
        return value
