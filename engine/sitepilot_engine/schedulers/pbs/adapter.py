"""The adapter for OpenPBS, PBS Pro and Torque, which uses qsub, qstat, qdel and qsig."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Sequence, Set

from sitepilot_engine.model.batch_jobs import (
    CancelMethod,
    JobReport,
    JobRequest,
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
from sitepilot_engine.schedulers.pbs import geometry
from sitepilot_engine.schedulers.pbs.parser import (
    PbsRecord,
    parse_integer,
    parse_jobs,
    parse_records,
    parse_seconds,
)
from sitepilot_engine.schedulers.shell_commands import (
    SAFE_PATH_PATTERN,
    SECTION_MARKER,
    InvalidRequestError,
    build_job_command,
    build_rejection_command,
    build_sections_command,
    split_directives,
    split_sections,
    truncate_usage_text,
)

# `qstat -f` prints about 1.5 kB per array element, including finished ones, until the whole array ends.
MAX_ARRAY_SIZE = 1000
# The first release in which `qstat -f -w -u` prints full records rather than a table.
MIN_VERSION_WITH_USER_FILTER = 19

# Programs of Grid Engine and Cobalt, which also have qsub, qstat and qdel, but no pbsnodes.
_OTHER_QSUB_PROGRAMS = ("qconf", "qhost", "cqsub", "cobalt-mpirun", "partlist")
_EXIT_CODE_JOB_FINISHED = 35  # from qstat, if a requested job has just ended
_MAX_NODE_LINES = 20_000
_USER_FILTER = '-u "$(id -un)"'
_JOB_ID_PATTERN = re.compile(r"^\s*(\d+(?:\[\])?(?:\.[A-Za-z0-9][\w.@-]*)?)\s*$", re.MULTILINE)
# PBS rejects these as job-wide resources if there is a select statement.
_CHUNK_RESOURCES = {"arch", "host", "mem", "mpiprocs", "ncpus", "ngpus", "nodes", "ompthreads", "vmem", "vnode"}

_SERVER_DOWN_PATTERN = re.compile(r"cannot connect to (?:default )?server|unable to communicate with", re.IGNORECASE)
_QUEUE_FULL_PATTERN = re.compile(rf"{TOO_MANY_JOBS_PATTERN}|would exceed .*limit|max_(?:user_)?queu", re.IGNORECASE)
# Only these messages prove that no job was created. Any other failure may follow the server's acceptance.
_REJECTED_PATTERN = re.compile(
    r"unknown (?:queue|resource|job id|node)|illegal|invalid|usage:|unauthori[sz]ed|bad [ug]id|denied|reject"
    r"|violates|exceeds|not enabled|no default queue|cannot be used with|feasible nodes|script file|not found"
    r"|job has finished|\b(?:account|project|allocation)\b",
    re.IGNORECASE,
)
_EXIT_CODE_HOOK_REJECTED = 32  # from qsub; the message is site-specific
_INDETERMINATE_PATTERN = re.compile(
    r"timed? ?out|end of file|protocol|premature|reset|broken pipe|socket", re.IGNORECASE
)
_BAD_OPTION_PATTERN = re.compile(
    r"usage:|conflicting options|(?:illegal|invalid|unknown|unrecogni[sz]ed) (?:opt|arg)", re.I
)
_DOWN_NODE_PATTERN = re.compile(r"^@node ([^\s.]+)\S* +\S*\bdown\b", re.MULTILINE)
_TABLE_HEADER_PATTERN = re.compile(r"^Job ID\s+(?:Username|Name)\s", re.IGNORECASE | re.MULTILINE)


class PbsAdapter(SchedulerAdapter):
    required_programs = ("qsub", "qstat", "qdel")
    detection_programs = ("pbsnodes", *_OTHER_QSUB_PROGRAMS)
    array_index_expression = "${PBS_ARRAY_INDEX:-${PBS_ARRAYID:-0}}"
    node_name_expression = '$(head -n 1 "${PBS_NODEFILE:-/dev/null}" 2>/dev/null | cut -d . -f 1)'
    job_id_expression = "${PBS_JOBID:-}"
    validation_directive = "-h"
    arrays_always_restart = True
    can_depend = True
    can_depend_on_element = False

    def __init__(self) -> None:
        self.max_array_size = 1  # until the dialect is known, because the array option differs
        self._is_torque = False
        self._status_commands = ["qstat -f -t", "qstat -f"]  # cheapest first; dropped if qstat rejects it
        self._server_name = ""  # from a queue named NAME@SERVER; empty for the default server
        self._id_suffix: str | None = None  # the text after the job number, learned from qstat
        self._supports_server_query = False
        self._has_record_terminator = True
        self._accepts_select = True  # some sites accept only job-wide resources

    def detect_scheduler(self, found_programs: Set[str]) -> bool:
        return "pbsnodes" in found_programs or found_programs.isdisjoint(_OTHER_QSUB_PROGRAMS)

    def build_describe_command(self, queue: str) -> str:
        # pbsnodes prints megabytes on a large cluster. A sample suffices to find the most common node size.
        server = queue.partition("@")[2]
        queries = (
            "qstat --version",
            f"qstat -B -f{_format_server_argument(server, '')}",
            f"qstat -Q -f{_format_server_argument(server, '@')}",
            f"pbsnodes -a{_format_server_argument(server, '-s ')} | head -n {_MAX_NODE_LINES}",
        )
        return build_sections_command(queries)

    def parse_description(self, reply: CommandResult, queue: str) -> SchedulerLimits:
        banner, server_output, queues_output, nodes_output = split_sections(reply.text, 4)
        server = next(iter(parse_records(server_output, "Server: ").values()), {})
        queue, _, self._server_name = queue.partition("@")
        dialect = self._detect_dialect(banner, server)
        if not reply.stdout or _SERVER_DOWN_PATTERN.search(server_output) or "not found" in server_output:
            return SchedulerLimits()
        self._supports_server_query = bool(server)
        self._has_record_terminator = server_output.endswith("\n\n")
        for attribute in ("max_array_size", "max_job_array_size"):
            self.max_array_size = min(self.max_array_size, parse_integer(server.get(attribute, "")) or MAX_ARRAY_SIZE)
        queues = tuple(
            SchedulerQueue(
                name=f"{name}@{self._server_name}" if self._server_name else name,
                default=name == server.get("default_queue"),
                max_walltime=parse_seconds((server | record).get("resources_max.walltime", "")),
            )
            for name, record in parse_records(queues_output, "Queue: ").items()
        )
        nodes, default_queue = list(parse_records(nodes_output, "").values()), server.get("default_queue", "")
        queue_records = parse_records(queues_output, "Queue: ")
        type_counts = {
            name: geometry.count_node_types(nodes, own_name, server | queue_records.get(own_name, {}))
            for name in ("", queue, *(each.name for each in queues))
            for own_name in [name.partition("@")[0] or default_queue]
        }
        node_counts = Counter[NodeSize]((each.cores, each.memory) for each in type_counts[queue].elements())
        cores, memory = max(node_counts, key=node_counts.__getitem__, default=(None, None))
        sizes = tuple(node_counts) if nodes_output.count("\n") < _MAX_NODE_LINES else ()
        return SchedulerLimits(
            dialect=dialect,
            queues=queues,
            node_cores=cores,
            node_memory=memory,
            node_sizes=sizes,
            node_types={name: counts.most_common(1)[0][0] for name, counts in type_counts.items() if counts},
        )

    def _detect_dialect(self, banner: str, server: PbsRecord) -> str:
        banner_match = re.search(r"^(pbs_version =|[Vv]ersion:) (\S+)", banner, re.MULTILINE)
        version = server.get("pbs_version") or (banner_match[2] if banner_match else "")
        major_match = re.search(r"\d+", version)
        if not (major_match or banner_match):
            return "PBS"
        major_version = int(major_match[0]) if major_match else 0  # Torque that is built from git has "master"
        self._is_torque = banner_match[1] != "pbs_version =" if banner_match else major_version < 8
        self.max_array_size = MAX_ARRAY_SIZE
        server_argument = _format_server_argument(self._server_name, "@")
        if self._is_torque:
            preferred_command = f"qstat -f -t {_USER_FILTER}{server_argument}"
        elif major_version >= MIN_VERSION_WITH_USER_FILTER:
            preferred_command = f"qstat -f -w -t {_USER_FILTER}{server_argument}"
        else:
            select_command = f"qselect {_USER_FILTER}{_format_server_argument(self._server_name, '-q @')}"
            query_command = f"qstat -f -t $ids || [ $? = {_EXIT_CODE_JOB_FINISHED} ]"
            preferred_command = f'set -f; ids=$({select_command}) && {{ [ -z "$ids" ] || {query_command}; }}'
        self._status_commands = [preferred_command, f"qstat -f -t{server_argument}", f"qstat -f{server_argument}"]
        # OpenPBS versions start at 20. PBS Pro went from 19 to year numbers.
        product = "Torque" if self._is_torque else "OpenPBS" if 20 <= major_version < 2000 else "PBS Pro"
        return f"{product} {version.removeprefix('PBSPro_')}"

    def build_submit_command(self, submission: Submission) -> str:
        request, is_array = submission.request, submission.array_size > 1
        if is_array and not request.restarts and not self._is_torque:
            return build_rejection_command("PBS may restart any element of an array, and restarts are forbidden")
        if request.queue.partition("@")[2] not in ("", self._server_name):
            return build_rejection_command(
                f"{request.queue} is at another server than the site's queue; configure a separate site for it"
            )
        try:
            directive_arguments = split_directives(request.directives, "#PBS")
        except InvalidRequestError as error:
            return build_rejection_command(str(error))
        directive_arguments = [
            geometry.complete_chunk(request, argument, is_torque=self._is_torque) for argument in directive_arguments
        ]
        arguments = ["-S", "/bin/sh", "-m", "n"]
        queue = f"{request.queue.partition('@')[0]}@{self._server_name}" if self._server_name else request.queue
        for option, value in (("-q", queue), ("-A", request.account)):
            if value:
                arguments += [option, value]
        for name, value in self._build_resources(request, _parse_resource_names(directive_arguments)).items():
            arguments += ["-l", f"{name}={value}"]
        # -N and -r follow the directives so that a directive cannot rename the job or allow a restart.
        arguments += [*directive_arguments, "-N", submission.name, "-r", "y" if request.restarts else "n", "-j", "oe"]
        if is_array:
            arguments += ["-t" if self._is_torque else "-J", f"0-{submission.array_size - 1}"]
        qsub_command = f"qsub {shlex.join(arguments)}{self._build_dependency_argument(submission.predecessor_id)}"
        log_path = f"{submission.job_directory}/log"
        if SAFE_PATH_PATTERN.fullmatch(log_path + submission.script_path):
            # Torque appends the array index itself.
            log_path += ".^array_index^" if is_array and not self._is_torque else ""
            return f"{qsub_command} -o {shlex.join([log_path, submission.script_path])}"
        quoted_log_path = shlex.quote(log_path) + (f".{self.array_index_expression}" if is_array else "")
        exec_line = f"exec /bin/sh {shlex.quote(submission.script_path)} >>{quoted_log_path} 2>&1"
        return f"printf '%s\\n' '#!/bin/sh' {shlex.quote(exec_line)} | {qsub_command} -o /dev/null"

    def _build_dependency_argument(self, predecessor_id: str) -> str:
        if not predecessor_id:
            return ""
        # PBS supports a dependency on a whole array, but not on one element.
        quoted_id = shlex.quote(predecessor_id if self._is_torque else re.sub(r"\[\d+\]", "[]", predecessor_id))
        # It accepts a dependency on a job that it has purged, and then silently deletes the dependent job.
        # In that case the redundant option -joe replaces the dependency.
        # A site's qstat may answer from a cache that predates the job, so qselect must confirm the purge.
        server_option = _format_server_argument(self._server_name, "-q @")
        id_pattern = f"^{re.sub(r'\D.*', '', predecessor_id)}[^0-9]"
        is_purged = (
            f"qstat {quoted_id} 2>&1 | grep -q 'Unknown Job' && "
            f"! qselect {_USER_FILTER}{server_option} 2>/dev/null | grep -q '{id_pattern}'"
        )
        return f' "$(if {is_purged}; then echo -joe; else echo -Wdepend=afterany:{quoted_id}; fi)"'

    def _build_resources(self, request: JobRequest, directive_resources: set[str]) -> dict[str, str]:
        """Return the `-l` resources for `request`, except those that `directive_resources` sets or supersedes."""
        chunk = {"ncpus": str(request.total_cores)}
        if request.memory:
            chunk["mem"] = f"{math.ceil(request.memory / MEBIBYTE)}mb"
        if request.gpus:
            chunk["ngpus"] = str(request.gpus)
        if "select" in directive_resources or "-L" in directive_resources:
            resources = {}
        elif directive_resources & {"nodes", "procs"} or (self._is_torque and "ncpus" in directive_resources):
            resources = {"mem": chunk["mem"]} if request.memory else {}
        elif self._is_torque:
            resources = {"nodes": geometry.format_torque_nodes(request)}
            resources |= {"mem": chunk["mem"]} if request.memory else {}
        elif directive_resources & _CHUNK_RESOURCES or not self._accepts_select:
            resources = chunk
        else:
            resources = {"select": geometry.format_select(request)}
        if request.nodes > 1 and not self._is_torque and "select" in {*resources, *directive_resources}:
            resources["place"] = "scatter"  # or several chunks could share a node
        if request.walltime:
            seconds = math.ceil(request.walltime)
            resources["walltime"] = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        return {name: value for name, value in resources.items() if name not in directive_resources}

    def parse_submit(self, reply: CommandResult, submission: Submission) -> AcceptedSubmission | SubmitError:
        printed_ids = set(_JOB_ID_PATTERN.findall(reply.text))
        error_output = truncate_usage_text(reply).error_output or f"qsub printed nothing and exited {reply.exit_code}"
        qualified_ids = {scheduler_id for scheduler_id in printed_ids if "." in scheduler_id}
        if not qualified_ids and self._id_suffix is not None:
            qualified_ids = {number + self._id_suffix for number in printed_ids}  # a wrapper may print only the number
        if reply.exit_code == 0 and len(qualified_ids) == 1:
            (scheduler_id,) = qualified_ids
            if submission.array_size == 1:
                return AcceptedSubmission((scheduler_id,))
            if "[]" in scheduler_id:
                return AcceptedSubmission(
                    tuple(scheduler_id.replace("[]", f"[{index}]") for index in range(submission.array_size))
                )
        if reply.exit_code == 0 or printed_ids:
            return SubmitError("indeterminate", f"qsub gave no clear job id: {error_output}")
        if _INDETERMINATE_PATTERN.search(error_output):
            return SubmitError("indeterminate", error_output)
        if _SERVER_DOWN_PATTERN.search(error_output):
            return SubmitError("down", error_output)
        if _QUEUE_FULL_PATTERN.search(error_output):
            return SubmitError("full", error_output)
        if _REJECTED_PATTERN.search(error_output) or reply.exit_code == _EXIT_CODE_HOOK_REJECTED:
            self._accepts_select &= not re.search(r"\bselect\b", error_output.removesuffix(" usage:"))
            return SubmitError("refused", error_output.removesuffix(" usage:"))
        return SubmitError("indeterminate", error_output)

    def build_status_command(self, prefix: str) -> str:
        # An empty queue and a silently failing qstat both print nothing, so a server query confirms empty output.
        server_query = f"qstat -B -f{_format_server_argument(self._server_name, '')}"
        liveness_check = f'{{ [ "$output" != . ] || {server_query}; }} && ' if self._supports_server_query else ""
        # A job on a node that is down stays in state R.
        node_query = f"pbsnodes -l{_format_server_argument(self._server_name, '-s ')} 2>/dev/null | sed 's/^/@node /'"
        return (
            f"(output=$({self._status_commands[0]} && echo .) && {liveness_check}"
            f"case $output in *'job_state = R'*) {node_query};; esac && "
            f'printf "%s{SECTION_MARKER} %s\\n" "${{output%.}}" "$(id -un)")'
        )

    def parse_status(self, reply: CommandResult, prefix: str) -> list[JobReport] | None:
        output, end_marker, user = reply.text.rpartition(f"{SECTION_MARKER} ")
        is_rejected = reply.exit_code == 127 or (reply.exit_code and _BAD_OPTION_PATTERN.search(reply.error_output))
        if (is_rejected or _TABLE_HEADER_PATTERN.search(output)) and len(self._status_commands) > 1:
            del self._status_commands[0]
            if len(self._status_commands) == 1:
                self.max_array_size = 1
            return None
        if reply.exit_code or not end_marker or not user.endswith("\n"):
            return None
        records = parse_records(output, "Job Id: ")
        if not records:
            is_empty = parse_records(output, "Server: ") if self._supports_server_query else not output.strip()
            return [] if is_empty and not _SERVER_DOWN_PATTERN.search(reply.error_output) else None
        is_complete = output.endswith("\n\n" if self._has_record_terminator else "\n")
        if not is_complete or "job_state" not in next(reversed(records.values())):
            return None
        own_records = {
            scheduler_id: record
            for scheduler_id, record in records.items()
            if record.get("Job_Name", "").startswith(prefix)
            and record.get("Job_Owner", user).partition("@")[0].strip() == user.strip()
        }
        if own_records:
            self._id_suffix = next(iter(own_records)).lstrip("0123456789[]")
        down_nodes = set(_DOWN_NODE_PATTERN.findall(output))
        return parse_jobs(own_records, is_torque=self._is_torque, down_nodes=down_nodes)

    def build_history_command(self, scheduler_ids: Sequence[str]) -> str:
        # Torque's qstat includes retained finished jobs, and its -x option selects XML.
        return build_job_command("qstat -f" if self._is_torque else "qstat -x -f", scheduler_ids)

    def parse_history(self, reply: CommandResult) -> list[JobReport]:
        # One unknown id makes qstat exit nonzero, but the other records are valid.
        return parse_jobs(parse_records(reply.text, "Job Id: "), is_torque=self._is_torque)

    def build_detail_command(self, scheduler_id: str) -> str:
        live_query = build_job_command("qstat -f", [scheduler_id])
        return f"{live_query} || {build_job_command('qstat -x -f', [scheduler_id])}"

    def build_cancel_command(self, scheduler_ids: Sequence[str], method: CancelMethod) -> str:
        force_command = "qdel -p" if self._is_torque else "qdel -W force"
        return build_job_command(
            {"cancel": "qdel", "signal": "qsig -s SIGKILL", "force": force_command}[method], scheduler_ids
        )


def _format_server_argument(server: str, option: str) -> str:
    return f" {option}{shlex.quote(server)}" if server else ""


def _parse_resource_names(arguments: list[str]) -> set[str]:
    """Return the resource names in qsub's `arguments`, plus "-L" if they use Torque's NUMA syntax."""
    directive_resources = set()
    for argument, next_argument in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument.startswith("-l"):
            directive_resources |= {
                item.partition("=")[0].strip().lower() for item in (argument[2:] or next_argument).split(",")
            }
        elif argument.startswith("-L"):
            directive_resources.add("-L")
    return directive_resources
