"""The Grid Engine adapter, which uses qsub, qstat, qacct and qdel.

A scheduler id is `17`, or `17.3` for an array element. Task ids start at 1.
"""

import re
import shlex
from collections.abc import Iterator, Sequence, Set

from sitepilot_engine.model.batch_jobs import CancelMethod, JobReport, SchedulerLimits, SchedulerQueue, SubmitError
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.schedulers.adapter import TOO_MANY_JOBS_PATTERN, AcceptedSubmission, SchedulerAdapter, Submission
from sitepilot_engine.schedulers.gridengine.cell import DESCRIBE_COMMAND, SINGLE_NODE_RULE, Cell, parse_cell
from sitepilot_engine.schedulers.gridengine.options import build_qsub_options
from sitepilot_engine.schedulers.gridengine.parser import format_scheduler_id, parse_accounting, parse_jobs
from sitepilot_engine.schedulers.shell_commands import (
    SECTION_MARKER,
    InvalidRequestError,
    build_job_command,
    build_piped_submit_command,
    build_rejection_command,
    split_sections,
)

MAX_ARRAY_SIZE = 1000
# qacct reads its whole file for each query, and a site's file can have gigabytes. It gets only the end.
_ACCOUNTING_TAIL_BYTES = 64 * 2**20
_ACCOUNTING_PATH = '"${SGE_ROOT:-/var/lib/gridengine}/${SGE_CELL:-default}/common/accounting"'
_ERROR_JOBS_PROGRAM = '$2 == "JB_job_number" { number = $3 } $2 == "state" && $3 ~ /E/ { print number }'

_SUBMITTED_PATTERN = re.compile(r"^(?:Your job(?:-array)? )?(\d+)(\.1-\d+:1)?(?: \(.*submitted)?[ \r]*$", re.MULTILINE)
_QUEUE_FULL_PATTERN = re.compile(rf"{TOO_MANY_JOBS_PATTERN}|only \d+ jobs are allowed", re.IGNORECASE)
_INDETERMINATE_PATTERN = re.compile(r"failed receiving|timeout|timed out|read error", re.IGNORECASE)
_REJECTED_PATTERN = re.compile(r"unable to run job|qsub: |invalid|denied|reject|SGE_ROOT|not found", re.IGNORECASE)


class GridEngineAdapter(SchedulerAdapter):
    required_programs = ("qsub", "qstat", "qdel")
    detection_programs = ("qconf",)
    server_down_pattern = re.compile(r"unable to (?:send message to|contact) qmaster")
    # Outside an array, SGE_TASK_ID is the word "undefined".
    first_log_index = 1
    array_index_expression = "$(case ${SGE_TASK_ID-} in ([1-9]*) echo $((SGE_TASK_ID - 1));; (*) echo 0;; esac)"
    node_name_expression = "${HOSTNAME:-}"
    job_id_expression = "${JOB_ID:-}.${SGE_TASK_ID:-}"
    max_array_size = MAX_ARRAY_SIZE
    validation_directive = "-h"
    can_exclude = True
    can_depend = True
    can_depend_on_element = False

    def __init__(self) -> None:
        self._cell = Cell()

    def detect_scheduler(self, found_programs: Set[str]) -> bool:
        return "qconf" in found_programs

    def build_describe_command(self, queue: str) -> str:
        return DESCRIBE_COMMAND

    def parse_description(self, reply: CommandResult, queue: str) -> SchedulerLimits:
        cell = parse_cell(reply.text)
        if not cell.version:
            return SchedulerLimits()
        self._cell, self.max_array_size = cell, min(cell.max_array_size or MAX_ARRAY_SIZE, MAX_ARRAY_SIZE)
        # A job that names no queue may run in any, so the longest limit applies to it.
        walltimes = cell.queue_walltimes
        longest_queue = max(walltimes, key=lambda name: walltimes[name] or float("inf"), default="")
        node_counts = cell.count_node_sizes(queue)
        cores, memory = max(node_counts, key=node_counts.__getitem__, default=(None, None))
        return SchedulerLimits(
            dialect=f"Grid Engine {cell.version.removeprefix('SGE ')}",
            queues=tuple(
                SchedulerQueue(name=name, default=name == longest_queue, max_walltime=walltime)
                for name, walltime in walltimes.items()
            ),
            node_cores=cores,
            node_memory=memory,
            node_sizes=tuple(node_counts) if cell.has_all_hosts else (),
            notes=tuple(self._iter_notes(queue)),
        )

    def _iter_notes(self, queue: str) -> Iterator[str]:
        if environment := self._cell.find_environment(queue, SINGLE_NODE_RULE):
            yield f'`cores` uses the parallel environment {environment}. For another: directives = ["-pe NAME"]'
        if memory := self._cell.find_memory_resource():
            unit = ", divided among the slots" if memory.is_per_slot else ""
            yield f'`memory` is requested as {memory.name}{unit}. For another resource: directives = ["-l NAME"]'

    def build_submit_command(self, submission: Submission) -> str:
        if not self._cell.version:  # without the cell's resources, the job would be submitted with no memory request
            return "qconf -sconf >/dev/null; echo 'unable to contact qmaster: qconf -sconf failed' >&2; false"
        try:
            qsub_command = shlex.join(["qsub", *build_qsub_options(submission, self._cell)])
        except InvalidRequestError as error:
            return build_rejection_command(str(error))
        return build_piped_submit_command(qsub_command, submission, ".$TASK_ID", self.array_index_expression)

    def parse_submit(self, reply: CommandResult, submission: Submission) -> AcceptedSubmission | SubmitError:
        submitted_jobs = set(_SUBMITTED_PATTERN.findall(reply.text))
        error_output = reply.error_output or f"qsub printed nothing and exited {reply.exit_code}"
        if reply.exit_code == 0 and len(submitted_jobs) == 1:
            job_number, task_range = submitted_jobs.pop()
            if task_range or submission.array_size == 1:
                task_ids = range(1, submission.array_size + 1) if task_range else (None,)
                return AcceptedSubmission(tuple(format_scheduler_id(job_number, task_id) for task_id in task_ids))
        if reply.exit_code and not submitted_jobs and not _INDETERMINATE_PATTERN.search(error_output):
            if self.server_down_pattern.search(error_output):
                return SubmitError("down", error_output)
            if _QUEUE_FULL_PATTERN.search(error_output):
                return SubmitError("full", error_output)
            if _REJECTED_PATTERN.search(error_output):
                return SubmitError("refused", error_output.removesuffix(" Exiting."))
        return SubmitError("indeterminate", error_output)

    def build_status_command(self, prefix: str) -> str:
        # -s overrides a filter in the user's .sge_qstat. Only `qstat -j` has the reason for an error state.
        return f"""(xml=$(qstat -xml -r -s prs -u "$(id -un)") || exit
printf '%s\\n' "$xml" {SECTION_MARKER}
numbers=$(printf '%s\\n' "$xml" | awk -F '[<>]' {shlex.quote(_ERROR_JOBS_PROGRAM)} | sort -u | paste -s -d , -)
[ -z "$numbers" ] || qstat -j "$numbers" | grep -E '^(job_number:|error reason)'
echo {SECTION_MARKER}
case $xml in *'"running"'*) qselect -qs u 2>/dev/null ;; esac
echo {SECTION_MARKER})"""

    def parse_status(self, reply: CommandResult, prefix: str) -> list[JobReport] | None:
        xml, error_details, unknown_queues = split_sections(reply.text, 3)
        is_complete = reply.text.count(f"{SECTION_MARKER}\n") == 3 and re.search(r"^</job_info>", xml, re.MULTILINE)
        if reply.exit_code or not is_complete:
            return None
        return list(parse_jobs(xml, prefix, error_details, set(re.findall(r"@(\S+)", unknown_queues))))

    def build_history_command(self, scheduler_ids: Sequence[str]) -> str:
        job_numbers = "|".join(sorted({scheduler_id.partition(".")[0] for scheduler_id in scheduler_ids}))
        pattern = shlex.quote(f"^([^:]*:){{5}}({job_numbers}):")
        return (
            f'(file=$(mktemp) && tail -c {_ACCOUNTING_TAIL_BYTES} {_ACCOUNTING_PATH} | grep -E {pattern} >"$file" && '
            'qacct -f "$file" -j; rm -f "$file")'
        )

    def parse_history(self, reply: CommandResult) -> list[JobReport]:
        return parse_accounting(reply.text, self._cell.queue_walltimes)

    def build_detail_command(self, scheduler_id: str) -> str:
        live_query = build_job_command("qstat -j", [scheduler_id.partition(".")[0]])
        return f"{live_query} || {self.build_history_command([scheduler_id])}"

    def build_cancel_command(self, scheduler_ids: Sequence[str], method: CancelMethod) -> str:
        # qdel sends SIGKILL, so "signal" repeats it.
        return build_job_command("qdel -f" if method == "force" else "qdel", scheduler_ids)
