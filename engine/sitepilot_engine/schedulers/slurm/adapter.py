"""The Slurm adapter, which uses sbatch, squeue, sacct and scancel.

A scheduler id is `17`, or `17_3` for an array element. The suffix `;east` names a cluster other than the login node's.
"""

import math
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from sitepilot_engine.model.batch_jobs import (
    CancelMethod,
    JobReport,
    NodeSize,
    SchedulerLimits,
    SchedulerQueue,
    SubmitError,
)
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.schedulers.adapter import (
    MEBIBYTE,
    TOO_MANY_JOBS_PATTERN,
    AcceptedSubmission,
    SchedulerAdapter,
    Submission,
)
from sitepilot_engine.schedulers.slurm import geometry
from sitepilot_engine.schedulers.slurm.parser import (
    FINAL_STATES,
    RESERVED_NODES_PATTERN,
    parse_final_state,
    parse_pending_reason,
    parse_time_limit,
)

# A user's profile may set these variables. They would filter out jobs or make a command block.
_SUBMIT_ENV_OVERRIDES = "SBATCH_WAIT SBATCH_ARRAY_INX SBATCH_ERROR SLURM_ARRAY_TASK_ID SLURM_RESTART_COUNT"
_STATUS_ENV_OVERRIDES = (
    "SQUEUE_ACCOUNT SQUEUE_FORMAT SQUEUE_FORMAT2 SQUEUE_LICENSES SQUEUE_NAMES SQUEUE_PARTITION SQUEUE_QOS "
    "SQUEUE_PRIORITY SLURM_CLUSTERS SLURM_JSON SLURM_YAML"
)
_CANCEL_ENV_OVERRIDES = (
    "SCANCEL_ACCOUNT SCANCEL_BATCH SCANCEL_INTERACTIVE SCANCEL_NAME SCANCEL_PARTITION SCANCEL_QOS SCANCEL_STATE "
    "SCANCEL_USER SCANCEL_WCKEY SLURM_CLUSTERS"
)

# Name is last because an unrelated job's name may contain the delimiter.
_STATUS_FIELDS = ("JobArrayID", "State", "Reason", "exit_code", "RestartCnt", "TimeLimit", "NodeList", "Name")
_STATUS_ROW_PATTERN = re.compile(r"(\d+(?:_\d+)?)\|([^|]*)\|(.*?)\|(\d+(?::\d+)?|)\|(\d+)\|([^|]*)\|([^|]*)\|([^|]*)\|")
_ACTIVE_ROW_PATTERN = re.compile(r"^[\d_+]+\|(RUNNING|COMPLETING|CONFIGURING|SUSPENDED)\|", re.MULTILINE)
_USER_LIMIT_PATTERN = re.compile(r"\(QOSMax(Cpu|Node|Memory|GRES|Billing)PerUser")
_SEARCH_TIMEOUT_SECONDS = 8  # for a cluster that has no known job
_HISTORY_FIELDS = "JobID,State,ExitCode,Timelimit,NodeList,JobName"
_HISTORY_ROW_PATTERN = re.compile(r"(\d+(?:_\d+)?)\|(\w+)[^|]*\|(\d+:\d+)\|([^|]*)\|([^|]*)\|([^|]*)")
_NODES_ROW_PATTERN = re.compile(r"^([^|*\n]+)(\*?)\|([^|\n]+)\|(\d+)\+?\|(\d+)\+?\|(\d+)$", re.MULTILINE)
_SECTION_PATTERN = re.compile(r"^@cluster (\S*)\n(.*?)^@end$", re.MULTILINE | re.DOTALL)
_SUBMITTED_PATTERN = re.compile(r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?[ \r]*$", re.MULTILINE)

# sbatch rejects these directives beside --gres=gpu or --mem. --mem=0 requests all of a node's memory.
_GPU_DIRECTIVE_PATTERN = re.compile(r"(?:^|\s)(?:--gpus|-G)")
_MEMORY_DIRECTIVE_PATTERN = re.compile(r"--mem-per-|--mem[= ]0\b")

_QUEUE_FULL_PATTERN = re.compile(
    rf"{TOO_MANY_JOBS_PATTERN}|(Max|Grp)Submit|MaxJobCount|Rate limit exceeded|Resource temporarily unavailable"
)
_SERVER_DOWN_PATTERN = re.compile(
    r"\(connect failure\)|in standby mode|submissions disabled|establish a configuration source"
)
_INDETERMINATE_PATTERN = re.compile(
    r"timed out|Zero Bytes|\((send|receive|shutdown) failure\)|Communication|Connection|Unexpected message|"
    r"Transport endpoint|Insane message|Broken pipe|Protocol authentication"
)
_REJECTED_PATTERN = re.compile(r"sbatch: (error|fatal|unrecognized|invalid|option)|Invalid |allocation failure|\bcd: ")


class SlurmAdapter(SchedulerAdapter):
    required_programs = ("sbatch", "squeue", "scancel")
    array_index_expression = "${SLURM_ARRAY_TASK_ID:-0}"
    node_name_expression = "${SLURMD_NODENAME:-}"
    job_id_expression = "${SLURM_JOB_ID:-}"
    max_array_size = 1000
    validation_directive = "--test-only"
    can_exclude = True
    can_depend = True

    def __init__(self) -> None:
        self._local_cluster = ""
        self._has_accounting = True  # remote clusters are unreachable without slurmdbd
        self._remote_clusters: frozenset[str] = frozenset()
        self._clusters_with_jobs: frozenset[str] = frozenset()
        self._clusters_to_search: frozenset[str] = frozenset()  # may hold a job whose id is unknown; may be down
        self._oversized_ids: set[str] = set()  # jobs that a per-user limit blocked in the previous status reply

    def track_jobs(self, scheduler_ids: Sequence[str]) -> None:
        self._clusters_with_jobs |= _group_ids_by_cluster(scheduler_ids).keys()

    def build_describe_command(self, queue: str) -> str:
        return (
            "(unset SINFO_PARTITION SLURM_CLUSTERS; sinfo --version\n"
            "sinfo --noheader --exact --format='%P|%l|%c|%m|%D'\n"
            f"{geometry.NODE_TYPES_QUERY}\n"
            "scontrol show config | grep -E '^(SelectType|"
            "ClusterName|AccountingStorageType|MaxArraySize|SchedulerParameters) '\n"
            "sacctmgr --noheader --parsable2 list clusters format=Cluster,ControlPort | sed 's/^/@cluster /')"
        )

    def parse_description(self, reply: CommandResult, queue: str) -> SchedulerLimits:
        output = reply.text
        settings = dict(re.findall(r"^(\w+) += (.*)$", output, re.MULTILINE))
        self._local_cluster = settings.get("ClusterName", self._local_cluster)
        if storage_type := settings.get("AccountingStorageType"):
            self._has_accounting = "slurmdbd" in storage_type
        if array_limits := re.findall(r"(?:MaxArraySize += |max_array_tasks=)(\d+)", output):
            self.max_array_size = max(1, min(map(int, array_limits)))
        self._remote_clusters = frozenset(re.findall(r"^@cluster (\S+)\|[1-9]", output, re.MULTILINE)) - {
            self._local_cluster
        }
        self._clusters_to_search = self._remote_clusters

        queues: dict[str, SchedulerQueue] = {}
        node_counts: Counter[NodeSize] = Counter()
        for name, default_marker, time_limit, cores, memory, node_count in _NODES_ROW_PATTERN.findall(output):
            queues[name] = SchedulerQueue(
                name=name, default=bool(default_marker), max_walltime=parse_time_limit(time_limit)
            )
            if name in queue.split(",") or (default_marker and not queue):
                # sinfo reports 1 MiB for a node whose memory is not configured.
                node_counts[int(cores), int(memory) * MEBIBYTE if int(memory) > 1 else None] += int(node_count)
        cores, memory = max(node_counts, key=node_counts.__getitem__, default=(None, None))
        version = re.search(r"^slurm\S* (\d\S*)", output, re.MULTILINE)
        return SchedulerLimits(
            dialect=f"Slurm {version[1]}" if version and (queues or settings) else "",
            queues=tuple(queues.values()),
            node_cores=cores,
            node_memory=memory,
            node_sizes=tuple(node_counts),
            node_types=geometry.parse_node_types(
                output, allocates_whole_nodes=settings.get("SelectType") == "select/linear"
            ),
        )

    def build_submit_command(self, submission: Submission) -> str:
        request = submission.request
        # User directives follow these lines and so override them. They cannot override command-line options.
        resource_options = geometry.list_geometry_options(request)
        if request.gpus and not _GPU_DIRECTIVE_PATTERN.search(" ".join(request.directives)):
            resource_options.append(f"--gres=gpu:{request.gpus}")
        directives = [
            line.strip().removeprefix("#SBATCH") for directive in request.directives for line in directive.splitlines()
        ]
        script_lines = [
            "#!/bin/sh",
            *(f"#SBATCH {line}" for line in (*resource_options, *directives)),
            f"exec /bin/sh {shlex.quote(submission.script_path)}",
        ]
        overrides = " ".join([_SUBMIT_ENV_OVERRIDES, *geometry.list_overriding_variables(script_lines[1:-1])])
        return (
            f"(unset {overrides}; cd {shlex.quote(submission.job_directory)} && "
            f"printf '%s\\n' {shlex.join(script_lines)} | sbatch {shlex.join(_iter_sbatch_options(submission))})"
        )

    def parse_submit(self, reply: CommandResult, submission: Submission) -> AcceptedSubmission | SubmitError:
        submitted_jobs = {
            (job_number, self._normalize_cluster(cluster))
            for job_number, cluster in _SUBMITTED_PATTERN.findall(reply.text)
        }
        if reply.exit_code == 0 and len(submitted_jobs) == 1:
            job_number, cluster = submitted_jobs.pop()
            self._clusters_with_jobs |= {cluster}
            element_ids = (
                [f"{job_number}_{index}" for index in range(submission.array_size)]
                if submission.array_size > 1
                else [job_number]
            )
            return AcceptedSubmission(
                tuple(_format_scheduler_id(element_id, cluster) for element_id in element_ids),
                warning=" ".join(re.findall(r"(?im)^sbatch: warning: (.*)$", reply.stderr.decode(errors="replace"))),
            )
        error_output = reply.error_output or f"sbatch printed no job id (status {reply.exit_code})"
        if reply.exit_code and not submitted_jobs and not _INDETERMINATE_PATTERN.search(error_output):
            if _QUEUE_FULL_PATTERN.search(error_output):
                return SubmitError("full", error_output)
            if _SERVER_DOWN_PATTERN.search(error_output):
                return SubmitError("down", error_output)
            if "job submit limit" in error_output and not re.search(r"(QOS|Assoc)[A-Z]|Max\w+Per", error_output):
                return SubmitError("full", error_output)  # Slurm's generic policy message, with no limit named
            if _REJECTED_PATTERN.search(error_output) or reply.exit_code in (126, 127):
                return SubmitError("refused", error_output)
        self._clusters_to_search = self._remote_clusters
        for clusters in _find_directive_value(submission.request.directives, "--clusters?", "-M"):
            self._clusters_with_jobs |= self._remote_clusters.intersection(clusters.split(","))
        return SubmitError("indeterminate", error_output)

    def build_status_command(self, prefix: str) -> str:
        # squeue cannot filter by name prefix. The header line distinguishes an empty result from a failed query.
        fields = ",".join(f"{field}:|" for field in _STATUS_FIELDS)
        command = f'squeue --all --array --states=all --user="$(id -u)" --Format={shlex.quote(fields)}'
        sections = [_build_section_command(command, cluster) for cluster in sorted({"", *self._clusters_with_jobs})]
        for cluster in sorted(self._clusters_to_search - self._clusters_with_jobs):
            search_command = _build_section_command(f"timeout {_SEARCH_TIMEOUT_SECONDS} {command}", cluster)
            sections.append(f'{{ if output=$({search_command}); then printf "%s\\n" "$output"; fi; }}')
        return f"(unset {_STATUS_ENV_OVERRIDES}; {' && '.join(sections)} && echo @done)"

    def parse_status(self, reply: CommandResult, prefix: str) -> list[JobReport] | None:
        sections = _SECTION_PATTERN.findall(reply.text)
        if reply.exit_code or not sections or not reply.text.endswith("@end\n@done\n"):
            return None
        reports = []
        for cluster, section_output in sections:
            if not re.search(r"^JOBID\|.*\|NAME\|$", section_output, re.MULTILINE) or _is_truncated(section_output):
                return None
            rows = (row for line in section_output.split("\n") if (row := _STATUS_ROW_PATTERN.fullmatch(line)))
            if own_reports := [self._parse_status_row(row, cluster) for row in rows if row[8].startswith(prefix)]:
                self._clusters_with_jobs |= {cluster}
                reports += own_reports
        self._clusters_to_search = frozenset()
        return self._mark_oversized_jobs(reports, is_user_idle=not _ACTIVE_ROW_PATTERN.search(reply.text))

    def _mark_oversized_jobs(self, reports: list[JobReport], *, is_user_idle: bool) -> list[JobReport]:
        """A job that a per-user limit blocks while none of the user's jobs runs exceeds that limit by itself.

        The reason may predate the end of the user's last job, so two consecutive replies must show it.
        """
        blocked_ids = {
            each.scheduler_id for each in reports if is_user_idle and _USER_LIMIT_PATTERN.search(each.reason)
        }
        confirmed_ids, self._oversized_ids = blocked_ids & self._oversized_ids, blocked_ids
        return [
            replace(each, state="unschedulable") if each.scheduler_id in confirmed_ids else each for each in reports
        ]

    def build_history_command(self, scheduler_ids: Sequence[str]) -> str:
        command = (
            f'sacct --noheader --parsable2 --allocations --duplicates --user="$(id -u)" --format={_HISTORY_FIELDS}'
        )
        sections = [
            _build_section_command(f"{command} --jobs={shlex.quote(','.join(job_numbers))}", cluster)
            for cluster, job_numbers in _group_ids_by_cluster(scheduler_ids).items()
        ]
        return f"(unset SLURM_CLUSTERS; {'; '.join(sections) or ':'})"

    def parse_history(self, reply: CommandResult) -> list[JobReport]:
        reports = []
        for cluster, section_output in _SECTION_PATTERN.findall(reply.text):
            # sacct prints one row per start, oldest first, and rows for earlier jobs that had the same id.
            rows_by_job = defaultdict(list)
            for line in section_output.split("\n"):
                if row := _HISTORY_ROW_PATTERN.fullmatch(line):
                    rows_by_job[row[1], row[6]].append(row)
            for rows in rows_by_job.values():
                job_number, state, exit_status, time_limit, node, name = rows[-1].groups()
                if state in FINAL_STATES:
                    cause, reason = parse_final_state(state, exit_status)
                    report = _build_job_report(
                        job_number, cluster, name, state, time_limit, "" if node == "None assigned" else node
                    )
                    start_count = sum(row[5] != "None assigned" for row in rows)
                    reports.append(
                        replace(report, state="ended", termination_cause=cause, reason=reason, start_count=start_count)
                    )
        return reports

    def build_detail_command(self, scheduler_id: str) -> str:
        job_number, _, cluster = scheduler_id.partition(";")
        cluster_options = _get_cluster_options(cluster)
        live_query = shlex.join(["scontrol", *cluster_options, "show", "job", job_number])
        history_query = shlex.join(["sacct", *cluster_options, f"--jobs={job_number}"])
        return f"(unset SLURM_CLUSTERS; {live_query} || {history_query})"

    def build_cancel_command(self, scheduler_ids: Sequence[str], method: CancelMethod) -> str:
        # "force" equals "signal": only an administrator can release a job from a dead node.
        command = ["scancel"] if method == "cancel" else ["scancel", "--full", "--signal=KILL"]
        lines = [
            shlex.join([*command, *_get_cluster_options(cluster), *job_numbers])
            for cluster, job_numbers in _group_ids_by_cluster(scheduler_ids).items()
        ]
        return f"(unset {_CANCEL_ENV_OVERRIDES}; {' && '.join(lines) or ':'})"

    def _normalize_cluster(self, cluster: str) -> str:
        """Return `cluster` if commands need `--clusters` to reach it, otherwise an empty string."""
        return cluster if self._has_accounting and cluster != self._local_cluster else ""

    def _parse_status_row(self, row: re.Match[str], cluster: str) -> JobReport:
        job_number, raw_state, raw_reason, exit_status, restart_field, time_limit, node, name = row.groups()
        restart_count = int(restart_field)
        report = replace(
            _build_job_report(job_number, cluster, name, raw_state, time_limit, node),
            start_count=restart_count + bool(node),
        )
        if raw_state in FINAL_STATES:
            cause, reason = parse_final_state(raw_state, exit_status)
            if raw_state == "FAILED" and not node:  # sbatch rejected the job but still recorded it
                cause, reason = "launch", parse_pending_reason(raw_reason)[1]
            return replace(report, state="ended", termination_cause=cause, reason=reason)
        if raw_state == "PENDING":
            # Without accounting, some versions report InvalidAccount for jobs that then start normally.
            state, reason = parse_pending_reason(
                "None" if raw_reason == "InvalidAccount" and not self._has_accounting else raw_reason
            )
            if restart_count:
                reason = f"Slurm requeued it; {reason}"
            return replace(
                report,
                state=state,
                reason=reason,
                termination_cause="launch" if state == "failed_held" else "",
                overlaps_downtime=bool(re.match(RESERVED_NODES_PATTERN, raw_reason)),
            )
        if raw_state == "RUNNING":
            return replace(report, state="running", reason="Slurm requeued it" if restart_count else "")
        if raw_state in ("REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD"):
            return replace(report, state="held", reason=f"held by Slurm ({raw_state}, {raw_reason})")
        if raw_state == "COMPLETING":  # RestartCnt already includes a requeue while the previous run is cleaned up
            report = replace(report, start_count=max(restart_count, 1))
        return replace(report, reason="" if raw_reason == "None" else raw_reason)


def _iter_sbatch_options(submission: Submission) -> Iterator[str]:
    request = submission.request
    yield from (
        "--parsable",
        f"--job-name={submission.name}",
        f"--output={_format_log_path(submission)}",
        "--open-mode=append",
    )
    if submission.array_size > 1:
        yield f"--array=0-{submission.array_size - 1}"
    if request.queue:
        yield f"--partition={request.queue}"
    if request.account:
        yield f"--account={request.account}"
    if request.walltime:
        yield f"--time={math.ceil(request.walltime / 60)}"
    if request.memory and not _MEMORY_DIRECTIVE_PATTERN.search(" ".join(request.directives)):
        yield f"--mem={math.ceil(request.memory / MEBIBYTE)}M"
    if not request.restarts:
        yield "--no-requeue"
    # These options override a directive with the same name, so they include its value.
    if submission.excluded_nodes:
        yield "--exclude=" + ",".join(
            [*_find_directive_value(request.directives, "--exclude", "-x"), *submission.excluded_nodes]
        )
    if submission.predecessor_id:
        dependency = f"afterany:{submission.predecessor_id.partition(';')[0]}"
        yield "--dependency=" + ",".join([*_find_directive_value(request.directives, "--dependency", "-d"), dependency])


def _format_log_path(submission: Submission) -> str:
    if "\\" in submission.job_directory:  # a backslash disables `%` expansion, so array elements share one file
        return submission.job_directory.replace("\\", "\\\\") + "/log"
    return submission.job_directory.replace("%", "%%") + ("/log-%a" if submission.array_size > 1 else "/log")


def _find_directive_value(directives: Sequence[str], long_option: str, short_option: str) -> list[str]:
    """Return the last value that `directives` give the option, as a list of at most one item."""
    return re.findall(rf"""(?:^|\s)(?:{long_option}[= ]|{short_option}) *["']?([^\s"']+)""", " ".join(directives))[-1:]


def _build_job_report(
    job_number: str, cluster: str, name: str, raw_state: str, time_limit: str, node: str
) -> JobReport:
    index = int(job_number.partition("_")[2] or 0)
    return JobReport(
        scheduler_id=_format_scheduler_id(job_number, cluster),
        name=name,
        array_index=index,
        state="other",
        raw_state=raw_state,
        node=node,
        walltime=parse_time_limit(time_limit),
    )


def _is_truncated(section_output: str) -> bool:
    """Return whether the last row is incomplete. The tail of a multi-line job name is short too, but has no id."""
    last_line = section_output.removesuffix("\n").rpartition("\n")[2]
    return last_line[:1].isdigit() and (last_line.count("|") < len(_STATUS_FIELDS) or not last_line.endswith("|"))


def _build_section_command(command: str, cluster: str) -> str:
    return f"echo @cluster {shlex.quote(cluster)} && {command} {shlex.join(_get_cluster_options(cluster))} && echo @end"


def _get_cluster_options(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _format_scheduler_id(job_number: str, cluster: str) -> str:
    return f"{job_number};{cluster}" if cluster else job_number


def _group_ids_by_cluster(scheduler_ids: Sequence[str]) -> dict[str, list[str]]:
    job_numbers = defaultdict(list)
    for scheduler_id in scheduler_ids:
        job_number, _, cluster = scheduler_id.partition(";")
        job_numbers[cluster].append(job_number)
    return job_numbers
