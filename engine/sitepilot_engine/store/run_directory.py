"""A run's directory, and the lock that admits one engine at a time."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from io import FileIO
from pathlib import Path
lazy import shutil
lazy import socket

import msgspec

from sitepilot_engine.errors import NotFoundError, RunStateError
from sitepilot_engine.store.records import FORMAT_VERSION, RunInfo, read_metadata
lazy from sitepilot_engine.filesystem import write_atomically
lazy from sitepilot_engine.store.migrations import create_migrated_snapshot, migrate_run

RESERVED_NAMES = (
    "checkpoints",
    "cleaned",
    "diagnostic.log",
    "engine.log",
    "files",
    "lock",
    "logs",
    "notify.log",
    "reserve",
    "sites",
)

_DATABASE_NAMES = ("run.db", "site_inputs.db", "staging.db")
_URI_ESCAPES = str.maketrans({"%": "%25", "?": "%3F", "#": "%23"})  # `Path.as_uri` is slow to import
_SQLITE_HEADER_BYTES = 100
_USER_VERSION_BYTES = slice(60, 64)  # in the SQLite header
_LOCK_RETRY_COUNT = 20
_LOCK_RETRY_INTERVAL_SECONDS = 0.05


class LockOwner(msgspec.Struct, frozen=True):
    pid: int
    host: str
    socket_path: str = msgspec.field(name="socket")
    control_protocol: int = 1  # the version that `socket_path` serves; version 1 did not record it


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.catalog_directory = self.path / "files"
        self.database_path = self.path / "run.db"
        self.diagnostic_log_path = self.path / "diagnostic.log"
        self.engine_log_path = self.path / "engine.log"  # the engine's stderr
        self.lock_path = self.path / "lock"
        self._is_header_checked = False

    def open_database(self) -> sqlite3.Connection:
        """Open `run.db` for reading. An older format is left unchanged, and read through a migrated snapshot."""
        database, version = self._open_read_only()
        if version == FORMAT_VERSION:
            return database
        with closing(database):
            return create_migrated_snapshot(database)

    def get_format_version(self) -> int:
        """Return the stored format. Raise UsageError if the directory has no run that this version can open."""
        database, version = self._open_read_only()
        database.close()
        return version

    def read_info(self) -> RunInfo:
        with closing(self._open_read_only()[0]) as database:
            info = read_metadata(database, "run", RunInfo)
        assert info
        return info

    def describe_lock_owner(self) -> str | None:
        """Return a description of the process that holds the lock, or None if the lock is free."""
        try:
            with self.lock_path.open("rb") as lock_file:
                fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            owner = self.read_last_lock_owner()
            return f"process {owner.pid} on {owner.host}" if owner else "an engine that is starting"
        except FileNotFoundError:
            pass
        return None

    def read_last_lock_owner(self) -> LockOwner | None:
        """Return the process that acquired the lock last, which may have exited since."""
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(self.lock_path.read_bytes(), type=LockOwner)
        return None

    @contextmanager
    def acquire_lock(self, socket_path: str = "", control_protocol: int = 0) -> Iterator[None]:
        """Lock the run and migrate it to the current format. The kernel releases the lock when its owner exits."""
        with FileIO(open_owner_only(self.lock_path, os.O_RDWR | os.O_CREAT), "r+") as lock_file:
            self._lock_exclusively(lock_file)
            if (previous_owner := self.read_last_lock_owner()) and previous_owner.socket_path:
                _remove_stale_socket(Path(previous_owner.socket_path))
            owner = LockOwner(os.getpid(), os.uname().nodename, socket_path, control_protocol)
            lock_file.write(msgspec.json.encode(owner))
            lock_file.truncate()
            if self.database_path.exists():
                self.get_format_version()
                migrate_run(self.database_path)
            yield

    def read_cleanup_markers(self) -> dict[str, int]:
        """Return, by site, the id of the last attempt whose files `clean` has removed."""
        return {marker.name: int(marker.read_text() or 0) for marker in self.path.glob("cleaned/*")}

    def mark_cleaned(self, site: str, last_attempt_id: int) -> None:
        (self.path / "cleaned").mkdir(mode=0o700, exist_ok=True)
        write_atomically(self.path / "cleaned" / site, str(last_attempt_id).encode())

    def get_modification_time(self) -> float:
        """Return when the run last changed. Readers create an empty write-ahead log, which does not count."""
        statuses = [path.stat() for path in self.path.glob("run.db*") if path.name in ("run.db", "run.db-wal")]
        return max((status.st_mtime for status in statuses if status.st_size), default=0)

    def delete_files(self) -> None:
        """Delete the run's own files, and then the directory unless it has others. The caller holds the lock."""
        for path in [*self.path.glob("*.db*"), *(self.path / name for name in RESERVED_NAMES)]:
            if path.name in RESERVED_NAMES and path.is_dir(follow_symlinks=False):
                shutil.rmtree(path)
            elif path.name in RESERVED_NAMES or path.name.partition("-")[0] in _DATABASE_NAMES:
                path.unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    def _lock_exclusively(self, lock_file: FileIO) -> None:
        for _ in range(_LOCK_RETRY_COUNT):
            try:
                return fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # `describe_lock_owner` in another process takes the lock briefly
                time.sleep(_LOCK_RETRY_INTERVAL_SECONDS)
            except OSError as error:
                raise RunStateError(
                    f"{self.lock_path} cannot be locked: {error.strerror}. "
                    "Use --run to store the run on another file system."
                ) from None
        owner = self.describe_lock_owner() or "another engine"
        raise RunStateError(f"The run is held by {owner}. `sitepilot attach` opens it.")

    def _open_read_only(self) -> tuple[sqlite3.Connection, int]:
        """Return a connection to `run.db`, and its format version."""
        if not self.database_path.is_file():
            raise NotFoundError(f"{self.path} holds no run. `sitepilot runs` lists the known runs.")
        self._validate_header()
        try:
            uri = f"file://{str(self.database_path).translate(_URI_ESCAPES)}?mode=ro"
            database = sqlite3.connect(uri, uri=True, timeout=30, check_same_thread=False)
            (version,) = database.execute("PRAGMA user_version").fetchone()
        except sqlite3.Error as error:
            raise RunStateError(f"{self.database_path} cannot be read: {error}.") from None
        if 1 <= version <= FORMAT_VERSION:
            return database, version
        database.close()
        self._validate_not_newer(version)
        raise RunStateError(f"{self.database_path} is not a run's database.")

    def _validate_header(self) -> None:
        """Reject a newer format before SQLite opens the database, which would create files beside it."""
        # Closing any descriptor of a file drops this process's POSIX locks on it, so read only an unopened database.
        if not self._is_header_checked and not self.database_path.with_name("run.db-wal").exists():
            with self.database_path.open("rb") as file:
                header = file.read(_SQLITE_HEADER_BYTES)
            if header.startswith(b"SQLite"):
                self._validate_not_newer(int.from_bytes(header[_USER_VERSION_BYTES]))
        self._is_header_checked = True

    def _validate_not_newer(self, version: int) -> None:
        if version > FORMAT_VERSION:
            raise RunStateError(
                f"The run in {self.path} was stored by a newer sitepilot (format {version}; this version reads up to "
                f"{FORMAT_VERSION}). Upgrade sitepilot to open it."
            )


def open_owner_only(path: str | Path, flags: int) -> int:
    """An `opener` for `open` that creates files with mode 0600."""
    return os.open(path, flags, 0o600)


def _remove_stale_socket(socket_path: Path) -> None:
    """Remove the socket of a killed engine. In a copy of a live run, the lock file names a socket that is in use."""
    with suppress(OSError):
        if socket_path.is_socket():
            with socket.socket(socket.AF_UNIX) as connection:
                if connection.connect_ex(str(socket_path)):
                    socket_path.unlink()
                    socket_path.parent.rmdir()
