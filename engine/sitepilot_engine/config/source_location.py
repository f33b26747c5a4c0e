"""The file and key that a value came from, for error messages and relative paths."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager

from msgspec import Struct

from sitepilot_engine.errors import ConfigError, UsageError
from sitepilot_engine.formatting import sanitize_text

type KeyLocator = Callable[[str], SourceLocation]  # maps a key of one table to the location that last set it


class SourceLocation(Struct, frozen=True):
    file: str  # an absolute path
    key: str = ""  # dotted, such as "sites.a.slots"

    def __truediv__(self, key: str) -> SourceLocation:
        return SourceLocation(self.file, f"{self.key}.{key}" if self.key else key)

    def __str__(self) -> str:
        file = self.file.removeprefix(os.getcwd() + os.sep)
        return f"{file}: {self.key}" if self.key else file

    @property
    def directory(self) -> str:
        return os.path.dirname(self.file)

    def resolve_path(self, raw_path: str) -> str:
        """Return the absolute local path for `raw_path`, which is relative to the directory of `file`."""
        return os.path.normpath(os.path.join(self.directory, os.path.expanduser(raw_path)))

    def build_error(self, message: str) -> ConfigError:
        return ConfigError(sanitize_text(f"{self}: {message}"))

    def annotate_errors(self) -> AbstractContextManager[None, None]:
        """Prefix this location to the message of a UsageError raised in the block."""
        return _ErrorAnnotator(self)


class _ErrorAnnotator(Struct):
    """Not a generator, which costs four times as much: a file with thousands of groups enters a dozen for each."""

    location: SourceLocation

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, UsageError):
            raise self.location.build_error(str(error)) from None
