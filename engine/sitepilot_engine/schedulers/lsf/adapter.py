"""The LSF adapter, which uses bsub, bjobs and bkill. It needs `bjobs -json`, from LSF 10.1.0.2.

A scheduler id is `17`, or `17[3]` for an array element. Elements are numbered from 1.
"""

import math
import re
import shlex
from collections.abc import Sequence

from sitepilot_engine.model.batch_jobs import CancelMethod, JobReport, SchedulerLimits, SubmitError
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.schedulers.adapter import (
    MEBIBYTE,
    TOO_MANY_JOBS_PATTERN,
    AcceptedSubmission,
    SchedulerAdapter,
    Submission,
)
from sitepilot_engine.schedulers.lsf.parser import count_node_sizes, format_scheduler_id, iter_queues, parse_jobs
from sitepilot_engine.schedulers.shell_commands import (
    InvalidRequestError,
    build_job_command,
    build_piped_submit_command,
    build_rejection_command,
    build_sections_command,
    split_directives,
    split_sections,
    truncate_usage_text,
)

MAX_ARRAY_SIZE = 1000
_MAX_HOST_LINES = 20_000
# By default, a client blocks indefinitely on an unreachable server or a full queue.
_NO_RETRY = "LSB_NTRIES=1"
_DESCRIBE_QUERIES = (
    "lsid",
    "bparams -a || bparams -l",
    "bqueues -l",
    f"bhosts -w | head -n {_MAX_HOST_LINES}",
    f"lshosts -w | head -n {_MAX_HOST_LINES}",
    'grep ^LSF_UNIT_FOR_LIMITS "${LSF_ENVDIR:-/etc}/lsf.conf"',
)
_BASIC_FIELDS = "JOBID STAT JOB_NAME EXEC_HOST"  # all that volclava has
_ALL_FIELDS = f"{_BASIC_FIELDS} EXIT_CODE EXIT_REASON PEND_REASON RUNTIMELIMIT"
_EXIT_CODE_NO_JOBS = 255  # from volclava's bjobs, and from LSF's with LSB_BJOBS_CONSISTENT_EXIT_CODE

_SUBMITTED_PATTERN = re.compile(r"^Job <(\d+)> is submitted", re.MULTILINE)
_NO_JOBS_PATTERN = re.compile(r"No (?:unfinished |matching )?job found|Job <[^>]*> is not found")
_QUEUE_FULL_PATTERN = re.compile(rf"{TOO_MANY_JOBS_PATTERN}|job threshold reached|job slots? limit reached")
_INDETERMINATE_PATTERN = re.compile(r"timed? ?out|end of file|XDR|protocol|receiv|reset", re.IGNORECASE)
_REJECTED_PATTERN = re.compile(r"Job not submitted|invalid|illegal|usage:|not found", re.IGNORECASE)


class LsfAdapter(SchedulerAdapter):
    required_programs = ("bsub", "bjobs", "bkill")
    server_down_pattern = re.compile(
        r"(?:LSF|LIM) is down|Cannot connect to LSF|daemon not responding|refused by server"
    )
    first_log_index = 1
    array_index_expression = "$((${LSB_JOBINDEX:-0} > 0 ? ${LSB_JOBINDEX:-0} - 1 : 0))"
    node_name_expression = '$(set -- ${LSB_MCPU_HOSTS:-${LSB_HOSTS:-}}; echo "${1:-}")'
    job_id_expression = "${LSB_JOBID:-}.${LSB_JOBINDEX:-}"
    max_array_size = MAX_ARRAY_SIZE
    validation_directive = "-H"
    can_exclude = True
    can_depend = True
    can_depend_on_element = False  # volclava starts such a job as soon as another element has ended

    def __init__(self) -> None:
        self._is_volclava = False
        self._reserves_per_slot = False
        self._unit_mebibytes = 1.0  # the unit of volclava's memory amounts

    def build_describe_command(self, queue: str) -> str:
        return f"(export {_NO_RETRY}; {build_sections_command(_DESCRIBE_QUERIES)})"

    def parse_description(self, reply: CommandResult, queue: str) -> SchedulerLimits:
        banner, parameters, queues_output, bhosts_output, lshosts_output, unit_setting = split_sections(
            reply.text, len(_DESCRIBE_QUERIES)
        )
        queues = tuple(iter_queues(queues_output))
        if not queues:
            return SchedulerLimits()
        self._is_volclava = "volclava project" in banner
        self._reserves_per_slot = bool(re.search(r"RESOURCE_RESERVE_PER_(?:TASK|SLOT) *= *[Yy]", parameters))
        if unit := re.search(r"=\W*([KMGT])", unit_setting):
            self._unit_mebibytes = 1024 ** ("KMGT".index(unit[1]) - 1)
        if array_limit := re.search(r"MAX_JOB_ARRAY_SIZE *= *([1-9]\d*)", parameters):
            self.max_array_size = min(int(array_limit[1]), MAX_ARRAY_SIZE)
        node_counts = count_node_sizes(bhosts_output, lshosts_output)
        cores, memory = max(node_counts, key=node_counts.__getitem__, default=(None, None))
        version = re.search(r"\d+\.[\d.]*\d", banner)
        return SchedulerLimits(
            dialect=" ".join(["volclava" if self._is_volclava else "LSF", *([version[0]] if version else [])]),
            queues=queues,
            node_cores=cores,
            node_memory=memory,
        )

    def build_submit_command(self, submission: Submission) -> str:
        try:
            options = self._build_options(submission, split_directives(submission.request.directives, "#BSUB"))
        except InvalidRequestError as error:
            return build_rejection_command(str(error))
        bsub_command = shlex.join([_NO_RETRY, "bsub", *options])
        pipeline = build_piped_submit_command(bsub_command, submission, ".%I", self.array_index_expression)
        return f"(unset BSUB_QUIET BSUB_STDERR; {pipeline})"

    def _build_options(self, submission: Submission, directive_arguments: list[str]) -> list[str]:
        request = submission.request
        if reserved_options := {"-J", "-o", "-oo", "-K", "-I", "-r", "-rn"}.intersection(directive_arguments):
            raise InvalidRequestError(f"a directive must not set {min(reserved_options)}")
        memory_mebibytes = math.ceil((request.memory or 0) / MEBIBYTE)
        resource_options = {
            "-q": request.queue,
            "-P": request.account,
            "-n": request.total_cores,
            "-W": request.walltime and str(math.ceil(request.walltime / 60)),
            "-M": memory_mebibytes and self._format_memory(memory_mebibytes),
            "-gpu": request.gpus and f"num={request.gpus}",
            "-w": submission.predecessor_id and f"ended({submission.predecessor_id})",
            "-R": " ".join(self._build_requirements(submission, memory_mebibytes, " ".join(directive_arguments))),
        }
        options = []
        for option, value in resource_options.items():
            if value and (option not in directive_arguments or option == "-R"):
                options += [option, str(value)]
        name = submission.name + (f"[1-{submission.array_size}]" if submission.array_size > 1 else "")
        # volclava's bsub has no -rn, which overrides a queue's RERUNNABLE.
        rerun_options = ["-r"] if request.restarts else [] if self._is_volclava else ["-rn"]
        return [*options, *directive_arguments, "-J", name, *rerun_options]

    def _build_requirements(self, submission: Submission, memory_mebibytes: int, directive_text: str) -> list[str]:
        """Return the sections of `-R`. LSF merges several `-R` options, but only `select` may be repeated."""
        request, sections = submission.request, []
        if submission.excluded_nodes:
            sections.append(f"select[{' && '.join(f"hname!='{node}'" for node in submission.excluded_nodes)}]")
        if memory_mebibytes and "rusage[" not in directive_text:
            reserved_mebibytes = math.ceil(
                memory_mebibytes / (request.cores_per_node if self._reserves_per_slot else 1)
            )
            sections.append(f"rusage[mem={self._format_memory(reserved_mebibytes)}]")
        if "span[" not in directive_text:
            sections.append("span[hosts=1]" if request.nodes == 1 else f"span[ptile={request.cores_per_node}]")
        return sections

    def _format_memory(self, mebibytes: int) -> str:
        # A number without a unit depends on LSF_UNIT_FOR_LIMITS, but volclava accepts no unit.
        return str(math.ceil(mebibytes / self._unit_mebibytes)) if self._is_volclava else f"{mebibytes}MB"

    def parse_submit(self, reply: CommandResult, submission: Submission) -> AcceptedSubmission | SubmitError:
        job_numbers = set(_SUBMITTED_PATTERN.findall(reply.text))
        if reply.exit_code == 0 and len(job_numbers) == 1:
            (job_number,) = job_numbers
            element_numbers = range(1, submission.array_size + 1) if submission.array_size > 1 else (None,)
            return AcceptedSubmission(tuple(format_scheduler_id(job_number, number) for number in element_numbers))
        error_output = truncate_usage_text(reply).error_output or f"bsub printed nothing and exited {reply.exit_code}"
        if reply.exit_code and not job_numbers and not _INDETERMINATE_PATTERN.search(error_output):
            if self.server_down_pattern.search(error_output):
                return SubmitError("down", error_output)
            if _QUEUE_FULL_PATTERN.search(error_output):
                return SubmitError("full", error_output)
            if _REJECTED_PATTERN.search(error_output):
                return SubmitError("refused", error_output.removesuffix(" usage:"))
        return SubmitError("indeterminate", error_output)

    def build_status_command(self, prefix: str) -> str:
        return self._build_bjobs_command()

    def parse_status(self, reply: CommandResult, prefix: str) -> list[JobReport] | None:
        # volclava prints a list with no jobs also if the query failed.
        is_empty = bool(_NO_JOBS_PATTERN.fullmatch(reply.error_output))
        if reply.exit_code and not is_empty and (reply.stderr or reply.exit_code != _EXIT_CODE_NO_JOBS):
            return None
        reports = parse_jobs(reply.text)
        if reports is None:
            return [] if is_empty else None
        return [report for report in reports if report.name.startswith(prefix)]

    def build_history_command(self, scheduler_ids: Sequence[str]) -> str:
        # bjobs lists a finished job for CLEAN_PERIOD, by default one hour.
        return build_job_command(self._build_bjobs_command("-a"), scheduler_ids)

    def parse_history(self, reply: CommandResult) -> list[JobReport]:
        return parse_jobs(reply.text) or []

    def build_detail_command(self, scheduler_id: str) -> str:
        return build_job_command("bjobs -l", [scheduler_id])

    def build_cancel_command(self, scheduler_ids: Sequence[str], method: CancelMethod) -> str:
        command = {"cancel": "bkill", "signal": "bkill -s KILL", "force": "bkill -r"}[method]
        return build_job_command(f"{_NO_RETRY} {command}", scheduler_ids)

    def _build_bjobs_command(self, *options: str) -> str:
        fields = _BASIC_FIELDS if self._is_volclava else _ALL_FIELDS
        return f"{_NO_RETRY} bjobs {shlex.join([*options, '-o', fields, '-json'])}"
