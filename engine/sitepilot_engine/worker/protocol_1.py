"""Everything that the engine sends to, or reads from, a worker that sitepilot 0.1.0 submitted.

Such a worker gets no new assignments, so only control messages, claim revocation and its journal are needed. The
strings here are fixed by that release's `worker.sh`: never rename them, and share no format with the current protocol.
"""

from collections.abc import Iterable, Iterator

from sitepilot_engine.core.events import AttemptEnded, AttemptStarted, WorkerReported, WorkerReportType, WorkerStarted
from sitepilot_engine.model.site_layout import get_job_directory
from sitepilot_engine.worker import protocol

VERSION = 1

_CONTROL_WORDS = {  # by the message type that the core uses
    "resume": "go",
    "walltime": "span",
    "kill": "kill",
    "keep_alive": "stay",
    "drain": "leave",
    "stop": "stop",
    "ping": "ping",
}
_REPORT_TYPES: dict[str, WorkerReportType] = {  # by protocol 1's record type
    "waiting": "paused",
    "alive": "alive",
    "fault": "error",
    "signalled": "signalled",
    "left": "exited",
}


def build_control_script(job_id: int, message_type: str, argument: int) -> str:
    """Return sh that sends a control message to the worker, or a no-op if protocol 1 lacks `message_type`."""
    if message_type not in _CONTROL_WORDS:
        return ":"
    line = f"sp_order {_CONTROL_WORDS[message_type]} {argument} ."
    return f"printf '\\n%s\\n' '{line}' >>{get_job_directory(job_id)}/orders"


def build_revocation_script(attempt_ids: Iterable[int], *, has_worker_exited: bool) -> str:
    """Return sh that revokes the assignments, and prints `revoked ID` or `claimed ID` for each."""
    arguments = " ".join(map(str, [int(has_worker_exited), *attempt_ids]))
    return f"{protocol.read_shell_source('protocol_1')}\nsp_revoke_protocol_1_assignments {arguments}"


def parse_records(
    job_id: int, lines: bytes, clock_offset: float
) -> Iterator[AttemptStarted | AttemptEnded | WorkerStarted | WorkerReported]:
    """Yield the journal records in `lines`, skipping those that are truncated or malformed."""
    for line in lines.decode(errors="replace").split("\n"):
        if line.endswith(" ."):
            try:
                yield _parse_record(job_id, line[:-2], clock_offset)
            except ValueError, OverflowError:
                continue


def _parse_record(
    job_id: int, line: str, clock_offset: float
) -> AttemptStarted | AttemptEnded | WorkerStarted | WorkerReported:
    record_type, microseconds, *remainder = line.split(" ", 2)
    timestamp, fields = int(microseconds) / 1e6 - clock_offset, "".join(remainder)
    match record_type:
        case "start":
            return AttemptStarted(int(fields), timestamp)
        case "end":
            attempt_id, exit_code, cause, stderr_tail = fields.split(" ", 3)
            stderr_tail = stderr_tail.replace("\x1f", "\n")
            match cause:
                case "-":
                    return AttemptEnded(int(attempt_id), timestamp, int(exit_code), "", stderr_tail)
                case "walltime" | "kill" | "prepare" | "lost":
                    return AttemptEnded(int(attempt_id), timestamp, int(exit_code), cause, stderr_tail)
        case "up" if fields:
            return WorkerStarted(job_id, timestamp, fields)
        case _ if record_type in _REPORT_TYPES:
            return WorkerReported(job_id, timestamp, _REPORT_TYPES[record_type], " ".join(fields.split()))
    raise ValueError(line)
