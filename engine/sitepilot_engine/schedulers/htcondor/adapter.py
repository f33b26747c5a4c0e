"""The HTCondor adapter, which uses condor_submit, condor_q, condor_history and condor_rm.

A scheduler id is `ClusterId.ProcId`.
"""

import math
import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from sitepilot_engine.model.batch_jobs import CancelMethod, JobReport, SchedulerLimits, SubmitError
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.schedulers.adapter import (
    MEBIBYTE,
    TOO_MANY_JOBS_PATTERN,
    AcceptedSubmission,
    SchedulerAdapter,
    Submission,
)
from sitepilot_engine.schedulers.htcondor.parser import (
    JOB_ATTRIBUTES,
    START_ONCE_HOLD_REASON,
    ClassAd,
    build_job_report,
    get_integer_attribute,
    parse_ads,
)
from sitepilot_engine.schedulers.shell_commands import build_job_command

MAX_ARRAY_SIZE = 1000
# condor_history scans a file of all users' jobs backwards, so the scan needs a bound.
MAX_HISTORY_RECORDS = 50_000
# From SIGTERM to SIGKILL. A job that uses file transfer keeps the pool's default, usually 10 minutes.
KILL_DELAY_SECONDS = 60

# Submit files have no quoting, so they contain only these names, relative to the job directory, and no user path.
_LAUNCHER_NAME = "launch.sh"
_INPUT_LINKS_DIRECTORY = "send"
_NO_SHARED_FILES_REASON = "no node shares a file system with the login node: set shared_files = false for this site"
# The node holds the unpacked inputs, the task's copy of them and the result archive. The base size is for outputs.
_DISK_INPUT_FACTOR, _DISK_BASE_KIBIBYTES = 3, 2**20
_INPUT_FILES_PATTERN = re.compile(r"\s*transfer_input_files\s*=(.*)", re.IGNORECASE)

# Unlike -json, -xml prints a closing tag even if no job matches.
_OUTPUT_OPTIONS = f"-xml -attributes {JOB_ATTRIBUTES}"
_CONFIG_VARIABLES = ("MAX_JOBS_PER_SUBMISSION", "MAX_JOBS_PER_OWNER", "FLOCK_TO", "FILESYSTEM_DOMAIN")
_SLOTS_ROW_PATTERN = re.compile(r"^ *(\d+) (\d+)(?:\.0)? (\d+)(?:\.0)? (\S+) (\S+)$", re.MULTILINE)
_SUBMITTED_PATTERN = re.compile(r"^(\d+)\.0 - \1\.(\d+)\s*$", re.MULTILINE)

_QUEUE_FULL_PATTERN = re.compile(rf"{TOO_MANY_JOBS_PATTERN}|MAX_JOBS_(PER_OWNER|SUBMITTED)")
_SERVER_DOWN_PATTERN = re.compile(r"Can't find address|Failed to connect to (local )?queue manager")
_ACCESS_DENIED_PATTERN = re.compile(r"AUTHENTICATE|PERMISSION DENIED")
# Submission is one transaction, so only a connection error or an unexplained commit failure is indeterminate.
_INDETERMINATE_PATTERN = re.compile(
    r"timed? ?out|connection|Failed to commit job submission into the queue\.$", re.IGNORECASE
)


class _SlotType(NamedTuple):
    cores: int
    memory_mebibytes: int
    gpus: int
    file_system_domain: str


class HtCondorAdapter(SchedulerAdapter):
    required_programs = ("condor_submit", "condor_q", "condor_rm")
    array_index_expression = "${SITEPILOT_INDEX:-0}"
    node_name_expression = (
        """$(sed -n 's/^Machine = "\\(.*\\)"$/\\1/p' "${_CONDOR_MACHINE_AD:-/dev/null}" 2>/dev/null)"""
    )
    job_id_expression = """$(sed -n 's/^GlobalJobId = "\\(.*\\)"$/\\1/p' "${_CONDOR_JOB_AD:-/dev/null}" 2>/dev/null)"""
    max_array_size = MAX_ARRAY_SIZE
    validation_directive = "hold = true"
    can_exclude = True

    def __init__(self) -> None:
        self._slot_types: list[_SlotType] = []  # all that a job can match; empty if unknown
        self._may_lack_shared_files = False  # no listed slot shares the login node's file system

    def build_describe_command(self, queue: str) -> str:
        return (
            "condor_version; "
            + "".join(f'echo "{name}=$(condor_config_val {name} 2>/dev/null)"; ' for name in _CONFIG_VARIABLES)
            + "condor_status -constraint 'DynamicSlot =!= true' "
            "-af TotalSlotCpus TotalSlotMemory TotalGPUs FileSystemDomain | sort | uniq -c"
        )

    def parse_description(self, reply: CommandResult, queue: str) -> SchedulerLimits:
        output = reply.text
        job_limits = re.findall(r"^MAX_JOBS_PER_\w+=([1-9]\d*)$", output, re.MULTILINE)
        self.max_array_size = min([MAX_ARRAY_SIZE, *map(int, job_limits)])
        slot_counts: Counter[_SlotType] = Counter()
        for slot_count, cores, memory, gpus, domain in _SLOTS_ROW_PATTERN.findall(output):
            slot_counts[_SlotType(int(cores), int(memory), int(gpus) if gpus.isdecimal() else 0, domain.lower())] += (
                int(slot_count)
            )
        flock_match = re.search(r"^FLOCK_TO=\S", output, re.MULTILINE)  # the slots of other pools are not listed
        self._slot_types = [] if flock_match else list(slot_counts)
        domain_match = re.search(r"^FILESYSTEM_DOMAIN=(\S+)", output, re.MULTILINE)
        self._may_lack_shared_files = bool(domain_match and (flock_match or slot_counts)) and all(
            domain_match and slot.file_system_domain != domain_match[1].lower() for slot in slot_counts
        )
        most_common_slot = max(slot_counts, key=slot_counts.__getitem__, default=None)
        version = re.search(r"\$CondorVersion: (\S+)", output)
        return SchedulerLimits(
            dialect=f"HTCondor {version[1]}" if version else "",
            node_cores=most_common_slot.cores if most_common_slot else None,
            node_memory=most_common_slot.memory_mebibytes * MEBIBYTE if most_common_slot else None,
            node_sizes=tuple((slot.cores, slot.memory_mebibytes * MEBIBYTE) for slot in self._slot_types),
            has_shared_files=not self._may_lack_shared_files,
        )

    def build_submit_command(self, submission: Submission) -> str:
        if error_message := _validate_submission(submission):
            return f"echo {shlex.quote(f'ERROR: {error_message}')} >&2; false"
        commands = [f"cd {shlex.quote(submission.job_directory)}"]
        script_path, submit_options = submission.script_path, "-terse"
        if _uses_file_transfer(submission):
            input_paths = dict.fromkeys([script_path, *submission.input_files])
            commands += [
                f"rm -rf {_INPUT_LINKS_DIRECTORY}",
                f"mkdir {_INPUT_LINKS_DIRECTORY}",
                f"ln -s {shlex.join(input_paths)} {_INPUT_LINKS_DIRECTORY}",
            ]
            commands.append(f"ls -dL {shlex.join(input_paths)} >/dev/null")  # HTCondor silently skips a missing file
            # HTCondor's own estimate skips symbolic links. A directive overrides this definition.
            input_size = f"$(wc -c {shlex.join(input_paths)} | awk 'END {{ print $1 }}')"
            submit_options += f" request_disk=$(({input_size} / 1024 * {_DISK_INPUT_FACTOR} + {_DISK_BASE_KIBIBYTES}))K"
            script_path = f"./{posixpath.basename(script_path)}"
        launcher_lines = [
            "#!/bin/sh",
            'export SITEPILOT_INDEX="$1" HOME="${HOME:-$PWD}" PATH="${PATH:-/usr/local/bin:/usr/bin:/bin}"',
            *_iter_extra_input_exports(submission),
            f"exec /bin/sh {shlex.quote(script_path)}",
        ]
        commands += [
            f"printf '%s\\n' {shlex.join(launcher_lines)} >{_LAUNCHER_NAME}",
            f"chmod +x {_LAUNCHER_NAME}",
            f"printf '%s\\n' {shlex.join(_iter_submit_file_lines(submission))} >submit",
        ]
        return (
            f"(if {' && '.join(commands)}; then condor_submit {submit_options} submit </dev/null; "
            "else echo 'ERROR: the job could not be prepared' >&2; false; fi)"
        )

    def parse_submit(self, reply: CommandResult, submission: Submission) -> AcceptedSubmission | SubmitError:
        id_ranges = _SUBMITTED_PATTERN.findall(reply.text)
        if reply.exit_code == 0 and len(id_ranges) == 1 and int(id_ranges[0][1]) == submission.array_size - 1:
            return AcceptedSubmission(tuple(f"{id_ranges[0][0]}.{index}" for index in range(submission.array_size)))
        error_output = reply.error_output or f"condor_submit printed no job id (status {reply.exit_code})"
        if reply.exit_code and not id_ranges:
            if _QUEUE_FULL_PATTERN.search(error_output):
                return SubmitError("full", error_output)
            if _SERVER_DOWN_PATTERN.search(error_output):
                return SubmitError("refused" if _ACCESS_DENIED_PATTERN.search(error_output) else "down", error_output)
            if not _INDETERMINATE_PATTERN.search(error_output) and (
                b"ERROR" in reply.stderr or reply.exit_code in (126, 127)
            ):
                return SubmitError("refused", error_output)
        return SubmitError("indeterminate", error_output)

    def build_status_command(self, prefix: str) -> str:
        constraint = f"substr(SitepilotName, 0, {len(prefix)}) == {_quote_classad_string(prefix)}"
        return f"condor_q {_format_constraint_option(constraint)} {_OUTPUT_OPTIONS}"

    def parse_status(self, reply: CommandResult, prefix: str) -> list[JobReport] | None:
        if reply.exit_code or "<classads>" not in reply.text or not reply.text.rstrip().endswith("</classads>"):
            return None
        return [self._build_status_report(ad) for ad in parse_ads(reply.text) if ad["sitepilotname"].startswith(prefix)]

    def build_history_command(self, scheduler_ids: Sequence[str]) -> str:
        if not scheduler_ids:
            return ":"
        id_list = ",".join(map(_quote_classad_string, scheduler_ids))
        constraint = _format_constraint_option(f'member(strcat(ClusterId, ".", ProcId), {{{id_list}}})')
        limits = f"-match {len(scheduler_ids)} -scanlimit {MAX_HISTORY_RECORDS}"
        return f"condor_history {constraint} {limits} {_OUTPUT_OPTIONS}"

    def parse_history(self, reply: CommandResult) -> list[JobReport]:
        return [build_job_report(ad, is_from_history=True) for ad in parse_ads(reply.text)]

    def build_detail_command(self, scheduler_id: str) -> str:
        # condor_q succeeds with no output for a job that has left the queue.
        history_command = f"condor_history -match 1 -scanlimit {MAX_HISTORY_RECORDS} -long"
        live_query = build_job_command("condor_q -long", [scheduler_id])
        return f"{live_query} | grep . || {build_job_command(history_command, [scheduler_id])}"

    def build_release_command(self, scheduler_ids: Sequence[str]) -> str:
        return f"condor_release {shlex.join(scheduler_ids)}"

    def build_cancel_command(self, scheduler_ids: Sequence[str], method: CancelMethod) -> str:
        # No command signals a removed job: the starter sends SIGKILL itself. -forcex applies only to removed jobs.
        commands = ["condor_rm", "condor_rm -forcex"] if method == "force" else ["condor_rm"]
        return "; ".join(f"{command} {shlex.join(scheduler_ids)}" for command in commands) if scheduler_ids else ":"

    def _build_status_report(self, ad: ClassAd) -> JobReport:
        report = build_job_report(ad, is_from_history=False)
        if (
            report.state == "queued"
            and not report.start_count
            and "lastrejmatchreason" in ad
            and (reason := self._get_unschedulable_reason(ad))
        ):
            return replace(report, state="unschedulable", reason=f"{reason} ({ad['lastrejmatchreason'].strip()})")
        if report.state == "queued" and self._may_lack_shared_files and ad.get("shouldtransferfiles") == "NO":
            return replace(report, reason=f"{report.reason}; {_NO_SHARED_FILES_REASON}")  # another pool's node may
        return report

    def _get_unschedulable_reason(self, ad: ClassAd) -> str:
        """Return why no slot can ever match `ad`, or "". HTCondor also reports "no match" if the pool is busy."""
        cores, memory, gpus = (
            get_integer_attribute(ad, f"request{resource}") for resource in ("cpus", "memory", "gpus")
        )
        matching_slots = [
            slot
            for slot in self._slot_types
            if slot.cores >= cores and slot.memory_mebibytes >= memory and slot.gpus >= gpus
        ]
        if self._slot_types and not matching_slots:
            return "no node of the pool has the cores, memory and GPUs that it requests"
        has_shared_file_system = any(
            slot.file_system_domain == ad.get("filesystemdomain", "").lower() for slot in matching_slots
        )
        if matching_slots and not has_shared_file_system and ad.get("shouldtransferfiles") == "NO":
            return _NO_SHARED_FILES_REASON
        return ""


def _validate_submission(submission: Submission) -> str:
    """Return an error message if HTCondor cannot run `submission`, otherwise an empty string."""
    request = submission.request
    if "$$(" in submission.job_directory:
        return "HTCondor cannot run a job in a directory with $$( in its path: choose another workdir"
    if request.queue:
        return f'HTCondor has no queues: remove queue = "{request.queue}", and choose nodes with directives'
    if re.search(r"^\s*queue\b", "\n".join(request.directives), re.IGNORECASE | re.MULTILINE):
        return "a queue statement would create additional jobs: remove it from the directives"
    for item in _list_extra_inputs(submission):
        if item.endswith("/") or "$(" in posixpath.basename(item) or not (item.startswith("/") or "://" in item):
            return f"transfer_input_files has {item}: give a URL or an absolute path that ends in a literal name"
    if not re.fullmatch(r"[\w.@-]*", request.account):
        return f"{request.account!r} cannot be the name of an accounting group"
    return ""


def _list_extra_inputs(submission: Submission) -> list[str]:
    """Return the paths and URLs of every `transfer_input_files` directive."""
    matches = filter(None, map(_INPUT_FILES_PATTERN.fullmatch, submission.request.directives))
    return [item for match in matches for item in map(str.strip, match[1].split(",")) if item]


def _iter_extra_input_exports(submission: Submission) -> Iterator[str]:
    """Yield the line that tells the job script which transferred files to link into the task's directory."""
    if names := [posixpath.basename(item.partition("?")[0]) for item in _list_extra_inputs(submission)]:
        yield f"export SITEPILOT_EXTRA_INPUTS={shlex.quote(shlex.join(names))}"


def _uses_file_transfer(submission: Submission) -> bool:
    return bool(submission.input_files or submission.output_files)


def _iter_submit_file_lines(submission: Submission) -> Iterator[str]:
    """Yield the defaults, the user's directives and the mandatory settings, in that order: later lines override."""
    request, uses_file_transfer = submission.request, _uses_file_transfer(submission)
    yield from ("notification = never", f"request_cpus = {request.total_cores}")
    if request.memory:
        yield f"request_memory = {math.ceil(request.memory / MEBIBYTE)}M"
    if request.gpus:
        yield f"request_gpus = {request.gpus}"
    if request.account:
        yield f"accounting_group = {request.account}"
        yield f"+ProjectName = {_quote_classad_string(request.account)}"  # selects the project on the OSPool
    if request.walltime:  # the execute duration excludes file transfer time
        yield f"allowed_{'execute' if uses_file_transfer else 'job'}_duration = {math.ceil(request.walltime)}"
    if not uses_file_transfer:
        yield from ("should_transfer_files = NO", "getenv = HOME, PATH, USER, LOGNAME, LANG")
        yield f"job_max_vacate_time = {KILL_DELAY_SECONDS}"
    # Without a shared file system, workers cannot claim attempts, so only HTCondor can prevent a second start.
    is_restart_forbidden = uses_file_transfer or not request.restarts
    if is_restart_forbidden:
        yield from (
            "periodic_hold = JobStatus == 1 && NumShadowStarts > 0",
            f'periodic_hold_reason = "{START_ONCE_HOLD_REASON}"',
        )

    yield from (*request.directives, "")

    yield from (f"executable = {_LAUNCHER_NAME}", "arguments = $(Process)")
    yield from ("output = log-$(Process)", "error = log-$(Process).err")
    yield from (f"batch_name = {submission.name}", f"+SitepilotName = {_quote_classad_string(submission.name)}")
    constraints = [f"TARGET.Machine != {_quote_classad_string(node)}" for node in submission.excluded_nodes]
    if is_restart_forbidden:  # this constraint prevents a second match; periodic_hold only reports the reason
        yield "+SitepilotOnce = 1"
        constraints.append("(MY.NumShadowStarts ?: 0) == 0")
    if constraints:
        yield f"requirements = ($(requirements:true)) && {' && '.join(constraints)}"
    if submission.is_held:
        yield "hold = true"
    if uses_file_transfer:
        input_list = ", ".join([f"{_INPUT_LINKS_DIRECTORY}/", *_list_extra_inputs(submission)])
        yield from ("should_transfer_files = YES", f"transfer_input_files = {input_list}")
        yield f"transfer_output_files = {','.join(submission.output_files) or '""'}"
        # Also transfer outputs after an eviction or a removal, to the job directory rather than the schedd's spool.
        yield from ("when_to_transfer_output = ON_EXIT_OR_EVICT", "+SpoolOnEvict = false")
    yield f"queue {submission.array_size}"


def _format_constraint_option(constraint: str) -> str:
    return f"""-constraint 'Owner == "'"$(id -un)"'" && '{shlex.quote(constraint)}"""


def _quote_classad_string(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
