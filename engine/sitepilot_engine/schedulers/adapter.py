"""The adapter interface: `build_*_command` returns a POSIX sh command, and the matching `parse_*` reads its result."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence, Set

from msgspec import Struct
from msgspec.structs import replace

from sitepilot_engine.model.batch_jobs import CancelMethod, JobReport, JobRequest, SchedulerLimits, SubmitError
from sitepilot_engine.model.command_result import CommandResult

MEBIBYTE = 2**20
# Sites also limit queued jobs with wrappers around the submit program, which print their own messages.
TOO_MANY_JOBS_PATTERN = (
    r"(?i:too many (?:\w+ )?jobs|maximum number of (?:\w+ )?jobs|queue is full"
    r"|(?:jobs?|queue|submit|submission) limit (?:\w+ ){0,2}(?:reached|exceeded))"
)


class Submission(Struct, frozen=True, kw_only=True):
    """One job, or an array of identical jobs, that runs `script_path` without arguments."""

    name: str  # unique, at most 15 characters of [a-z0-9-], and starting with the run's job prefix
    script_path: str  # absolute, with any characters; the file exists on the site and starts with `#!/bin/sh`
    job_directory: str  # exists; receives the job's stdout and stderr in files whose names start with `log`
    request: JobRequest
    array_size: int = 1  # above 1, an array
    excluded_nodes: tuple[str, ...] = ()  # requires `can_exclude`
    predecessor_id: str = ""  # the scheduler id of a job that must end first; requires `can_depend`
    assigned_nodes: tuple[tuple[str, ...], ...] = ()  # for each array element, if the core chooses the nodes
    input_files: tuple[str, ...] = ()  # with file transfer: paths to copy to the job's directory on the node
    output_files: tuple[str, ...] = ()  # with file transfer: file names to copy back to `job_directory`
    is_held: bool = False  # with file transfer: the job starts only after `build_release_command`


class AcceptedSubmission(Struct, frozen=True):
    scheduler_ids: tuple[str, ...]  # in array index order, formatted as `parse_status` formats them
    warning: str = ""


def mark_node_down(report: JobReport, node: str) -> JobReport:
    """Return `report` for a started job whose `node` the scheduler cannot reach. The job may still be alive."""
    return replace(report, state="other", reason=f"node {node} is down", down_node=node)


class SchedulerAdapter(ABC):
    """The commands of one site's scheduler.

    An adapter is stateful: a `parse_*` method may record the server's dialect, which changes later commands.
    Array indexes are 0-based throughout this interface. An adapter whose scheduler counts from 1 converts them in
    `array_index_expression`, `AcceptedSubmission.scheduler_ids` and `JobReport.array_index`.
    """

    required_programs: tuple[str, ...]  # must be on PATH: the submit, status and cancel programs, in that order
    detection_programs: tuple[str, ...] = ()  # the programs that `detect_scheduler` inspects
    # Matches the status command's error output if the scheduler is configured but its server is down.
    server_down_pattern = re.compile(r"(?i)unable to contact|cannot connect|failed to connect|can't find address")

    # Shell expressions that are expanded inside a job.
    array_index_expression: str  # the array index, or 0 outside an array
    node_name_expression: str  # the scheduler's name for the node, or an empty string
    job_id_expression: str  # an id that only restarts of the same job share

    validation_directive = ""  # makes the scheduler validate a submission without starting it
    max_array_size: int = 1  # 1 disables arrays
    arrays_always_restart = False  # an array cannot be marked as not restartable
    first_log_index = 0  # in the log file name of an array's first element
    can_exclude = False
    can_depend = False
    can_depend_on_element = True  # false: a dependency on one array element covers the whole array

    def detect_scheduler(self, found_programs: Set[str]) -> bool:
        """Return False if `found_programs` shows that `required_programs` belong to a different scheduler."""
        return True

    def track_jobs(self, scheduler_ids: Sequence[str]) -> None:  # noqa: B027
        """Make the next status query cover `scheduler_ids`, which an earlier engine may have submitted."""

    def build_detail_command(self, scheduler_id: str) -> str:
        """Return the command that describes one job for a user, also after its end. Empty if there is none."""
        return ""

    def build_release_command(self, scheduler_ids: Sequence[str]) -> str:
        """Return the command that lets jobs start that were submitted with `Submission.is_held`."""
        raise NotImplementedError

    @abstractmethod
    def build_describe_command(self, queue: str) -> str:
        """Return the query for the version, the queues and their limits. It runs first, once per connection."""

    @abstractmethod
    def parse_description(self, reply: CommandResult, queue: str) -> SchedulerLimits:
        """Return the limits for `queue`. Never raises: a value that cannot be parsed keeps its default."""

    @abstractmethod
    def build_submit_command(self, submission: Submission) -> str: ...

    @abstractmethod
    def parse_submit(self, reply: CommandResult, submission: Submission) -> AcceptedSubmission | SubmitError:
        """Return the ids or an error, whose kind is "indeterminate" unless `reply` proves that no job was created."""

    @abstractmethod
    def build_status_command(self, prefix: str) -> str:
        """Return a single query for all of this user's jobs whose names start with `prefix`."""

    @abstractmethod
    def parse_status(self, reply: CommandResult, prefix: str) -> list[JobReport] | None:
        """Return None if the query failed or its output is truncated. Skip malformed rows; keep unknown states."""

    @abstractmethod
    def build_history_command(self, scheduler_ids: Sequence[str]) -> str:
        """Return the query for the final states of jobs that are no longer in the queue."""

    @abstractmethod
    def parse_history(self, reply: CommandResult) -> list[JobReport]:
        """Return the jobs that the history has, or an empty list if it is disabled."""

    @abstractmethod
    def build_cancel_command(self, scheduler_ids: Sequence[str], method: CancelMethod) -> str:
        """Return the command that terminates the jobs. Only a later status query confirms that they ended."""
