"""Runs each job as a detached process, which the SITEPILOT_JOB marker in its environment identifies."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from shlex import join, quote

from msgspec.structs import replace

from sitepilot_engine.model.batch_jobs import CancelMethod, JobReport, NodeType, SchedulerLimits, SubmitError
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.schedulers.adapter import AcceptedSubmission, SchedulerAdapter, Submission

_END_MARKER = "end of job list"


class LocalAdapter(SchedulerAdapter):
    required_programs = ("sh",)
    array_index_expression = "${SITEPILOT_INDEX:-0}"
    node_name_expression = ""
    job_id_expression = "$$"  # a local job is never restarted
    max_array_size = 1000

    def build_describe_command(self, queue: str) -> str:
        return (
            "uname -s; OMP_NUM_THREADS= OMP_THREAD_LIMIT= nproc 2>/dev/null || getconf _NPROCESSORS_ONLN; "
            "getconf _PHYS_PAGES; getconf PAGESIZE"
        )

    def parse_description(self, reply: CommandResult, queue: str) -> SchedulerLimits:
        system_name, *lines = reply.text.strip().split("\n")
        core_count, page_count, page_size, *_ = [int(line) for line in lines if line.isdecimal()] + [0] * 3
        return SchedulerLimits(
            dialect=f"plain {system_name} processes",
            node_cores=core_count or None,
            node_types={"": NodeType(core_count, page_count * page_size or None)},
        )

    def build_submit_command(self, submission: Submission) -> str:
        arguments = (submission.name, submission.script_path, submission.job_directory, str(submission.array_size))
        return f"{_load_shell_functions()}\nsp_submit_local_jobs {join(arguments)}"

    def parse_submit(self, reply: CommandResult, submission: Submission) -> AcceptedSubmission | SubmitError:
        if reply.exit_code:
            return SubmitError("indeterminate", reply.error_output)
        return AcceptedSubmission(tuple(f"{submission.name}_{index}" for index in range(submission.array_size)))

    def build_status_command(self, prefix: str) -> str:
        return f"{_load_shell_functions()}\nsp_list_local_jobs {prefix}; sp_list_other_host_jobs; echo {_END_MARKER}"

    def parse_status(self, reply: CommandResult, prefix: str) -> list[JobReport] | None:
        if reply.stderr or not reply.text.endswith(f"{_END_MARKER}\n"):
            return None
        return [
            _build_job_report(*marker)
            for marker in re.findall(r"^SITEPILOT_JOB=([\w-]+):(\d+):(.*)$", reply.text, re.MULTILINE)
        ]

    def build_history_command(self, scheduler_ids: Sequence[str]) -> str:
        return ":"

    def parse_history(self, reply: CommandResult) -> list[JobReport]:
        return []

    def build_cancel_command(self, scheduler_ids: Sequence[str], method: CancelMethod) -> str:
        markers = " ".join(quote(f"SITEPILOT_JOB={scheduler_id.replace('_', ':')}:") for scheduler_id in scheduler_ids)
        signals = ("TERM", "CONT") if method == "cancel" else ("KILL",)
        return "; ".join(f"kill -s {signal} $(sp_find_pids_by_marker {markers})" for signal in signals)


def _build_job_report(name: str, index: str, other_host: str) -> JobReport:
    report = JobReport(scheduler_id=f"{name}_{index}", name=name, array_index=int(index), state="running")
    if not other_host:
        return report
    reason = f"Its worker is on {other_host}, but this login reached another machine: name that one in `host`."
    return replace(report, state="other", raw_state="unseen", reason=reason)


@cache
def _load_shell_functions() -> str:
    return Path(__file__).with_suffix(".sh").read_text()
