"""The arguments and results of log searches, and of the inspection of attempts and jobs. No text is sanitized."""

from msgspec import Struct

from sitepilot_engine.model.views import LogStream


class LogPattern(Struct, frozen=True):
    text: str  # a POSIX extended regular expression
    ignores_case: bool = False


class LogLocation(Struct, frozen=True):
    task_id: str
    attempt_number: int  # 1-based, within the task
    attempt_id: int
    site: str
    stream: LogStream


class LogMatch(Struct, frozen=True):
    log: LogLocation
    offset: int  # of the line's first byte
    line: bytes


class AttemptDetails(Struct, frozen=True, kw_only=True):
    """The texts that a user may copy. Each is empty if it does not exist."""

    directory: str  # on the site
    command: str
    error: str


class JobSection(Struct, frozen=True):
    title: str
    text: str
