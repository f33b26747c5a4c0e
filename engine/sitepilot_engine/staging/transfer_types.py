"""The request and error types of file transfers."""

import errno
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from msgspec import Struct

from sitepilot_engine.formatting import sanitize_text
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.model.plan import TaskSpec
from sitepilot_engine.staging.manifests import TaskKey

DISK_ERRORS = (OSError, sqlite3.OperationalError)

type TransferErrors = dict[int, TransferError]


class TransferSpec(Struct, frozen=True):
    attempt_id: int
    task_id: str
    task_spec: TaskSpec
    base_directory: str  # the absolute local directory that receives the outputs
    group_name: str = ""  # empty for a job of sitepilot's own
    task_number: int = 0
    copies_large_inputs: bool = False  # instead of linking them

    @property
    def task_key(self) -> TaskKey:
        return self.group_name, self.task_number


class TransferError(Struct, frozen=True):
    """A failed transfer. `kind` attributes it to the task (input, output), the site, or the local disk.

    "unavailable" is not attributed: an input cannot be read at present, so its task waits.
    """

    kind: Literal["input", "output", "site", "disk", "unavailable"]
    reason: str
    is_final: bool = False  # a retry cannot succeed
    is_path_specific: bool = False  # a `disk` error that does not affect other paths, such as EACCES
    lost_producers: tuple[TaskKey, ...] = ()  # the tasks that must run again to make the inputs available
    is_resolved: Callable[[], bool] | None = None  # tests whether an unavailable file can be read again


class TransferFailure(Exception):
    """Aborts a transfer. Callers outside this package receive its `transfer_error`."""

    def __init__(self, transfer_error: TransferError) -> None:
        super().__init__(transfer_error.reason)
        self.transfer_error, self.reason = transfer_error, transfer_error.reason


class PathRejectedError(TransferFailure):
    def __init__(self, kind: Literal["input", "output"], reason: str) -> None:
        super().__init__(TransferError(kind, reason))


class InputUnavailableError(TransferFailure):
    def __init__(self, reason: str) -> None:
        super().__init__(TransferError("unavailable", reason))


class SiteOperationError(TransferFailure):
    def __init__(self, operation: str, result: CommandResult) -> None:
        super().__init__(build_site_error(operation, result))


@contextmanager
def record_errors(errors: TransferErrors, *keys: int) -> Iterator[None]:
    """Catch a transfer or disk exception, and record it in `errors` for each of `keys` that has no error yet."""
    try:
        yield
        return
    except TransferFailure as failure:
        error = failure.transfer_error
    except DISK_ERRORS as disk_error:
        error = classify_disk_error(disk_error)
    for key in keys:
        errors.setdefault(key, error)


def format_path(path: str) -> str:
    """Return `path` for a message: quoted, on one line, and valid Unicode."""
    return '"' + sanitize_text(path.replace("\n", "\\n").encode(errors="replace").decode()) + '"'


def classify_disk_error(error: Exception) -> TransferError:
    """Classify an OSError or SQLite error on this machine by its `errno`."""
    reason, error_number = f"this machine could not store files: {error}", getattr(error, "errno", None)
    if error_number in (errno.ENAMETOOLONG, errno.EILSEQ):
        return TransferError("output", reason, is_final=True)
    return TransferError("disk", reason, is_path_specific=error_number not in (None, errno.ENOSPC, errno.EDQUOT))


def build_site_error(operation: str, result: CommandResult) -> TransferError:
    error_output = (
        CommandResult(result.exit_code, stderr=result.stderr).error_output or f"exit status {result.exit_code}"
    )
    return TransferError("site", f"the site could not {operation}: {error_output}")
