"""Parts of sh commands, and of the parsing of their results, that several adapters share."""

import re
import shlex
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.schedulers.adapter import Submission

SECTION_MARKER = "--sitepilot--"
# A path that a submit program, its variable expansion and the copy that returns the output all treat literally.
SAFE_PATH_PATTERN = re.compile(r"[\w/.+-]+", re.ASCII)


class InvalidRequestError(ValueError):
    """A submission cannot be expressed on this site."""


def build_rejection_command(reason: str) -> str:
    """Return a submit command that fails with "invalid request: `reason`"."""
    return f"echo {shlex.quote(f'invalid request: {reason}')} >&2; false"


def build_job_command(command: str, scheduler_ids: Sequence[str]) -> str:
    return f"{command} {shlex.join(scheduler_ids)}" if scheduler_ids else ":"


def build_sections_command(queries: Iterable[str]) -> str:
    """Return a command that runs all `queries`, also after a failure, and delimits their output."""
    return "; ".join(f"{{ {query}; }} 2>&1; echo {SECTION_MARKER}" for query in queries)


def split_sections(text: str, section_count: int) -> list[str]:
    """Return the output of each query of `build_sections_command`. A missing section is empty."""
    return (text.split(f"{SECTION_MARKER}\n") + [""] * section_count)[:section_count]


def truncate_usage_text(reply: CommandResult) -> CommandResult:
    """Return `reply` with stderr ending at "usage:". The text after that would displace the error in `error_output`."""
    return replace(reply, stderr=re.sub(rb"(?is)\nusage:.*", b"\nusage:", reply.stderr))


def split_directives(directives: Sequence[str], prefix: str) -> list[str]:
    """Return `directives` as arguments of a submit program. Each may start with `prefix`, such as "#PBS"."""
    try:
        return [argument for line in directives for argument in shlex.split(line.strip().removeprefix(prefix))]
    except ValueError as error:
        raise InvalidRequestError(f"a directive cannot be read: {error}") from None


def build_piped_submit_command(
    submit_command: str, submission: Submission, index_placeholder: str, index_expression: str
) -> str:
    """Return `submit_command` with the job script on its stdin, and with `-o` for the job's log.

    The scheduler expands `index_placeholder` in the log path of an array. A path with special characters is opened by
    the job script instead, which expands `index_expression`.
    """
    is_array, log_path = submission.array_size > 1, f"{submission.job_directory}/log"
    exec_line = f"exec /bin/sh {shlex.quote(submission.script_path)}"
    if SAFE_PATH_PATTERN.fullmatch(log_path):
        log_path += index_placeholder if is_array else ""
    else:
        exec_line += f" >>{shlex.quote(log_path)}{f'.{index_expression}' if is_array else ''} 2>&1"
        log_path = "/dev/null"
    return f"printf '%s\\n' '#!/bin/sh' {shlex.quote(exec_line)} | {submit_command} -o {shlex.quote(log_path)}"
