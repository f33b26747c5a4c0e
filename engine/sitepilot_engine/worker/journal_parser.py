"""Parses the journals that workers write (sh/journal.sh), as `sp_poll_journals` prints them."""

from collections.abc import Iterator

from sitepilot_engine.core.events import AttemptEnded, AttemptStarted, UsageSampled, WorkerReported, WorkerStarted

type JournalRecord = AttemptStarted | AttemptEnded | UsageSampled | WorkerStarted | WorkerReported

_CLOCK_TICKS_PER_SECOND = 100  # USER_HZ, the unit of CPU time in /proc


def split_poll_output(stdout: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each job's id and its new, complete lines.

    NFS can show bytes that another host has not flushed yet as NULs. The lines stop before those, so that the next
    poll reads them again.
    """
    for section in stdout.split(b"\x1e")[1:]:
        job_id, _, content = section.partition(b"\n")
        # A hole before the worker's latest start or rewrite was left by a crash or a failed write, and is permanent.
        boundary = max(0, content.rfind(b"\nup "), content.rfind(b"\nrewrite \n"))
        content = content[:boundary].replace(b"\0", b"\n") + content[boundary:].partition(b"\0")[0]
        if job_id.isdigit() and (complete_length := content.rfind(b"\n") + 1):
            yield int(job_id), content[:complete_length]


def parse_records(job_id: int, lines: bytes, clock_offset: float) -> Iterator[JournalRecord]:
    """Yield the well-formed, complete records in `lines`, with `clock_offset` subtracted from their times."""
    for line in lines.decode(errors="replace").split("\n"):
        if line.endswith(" ."):
            try:
                yield from _parse_line(job_id, line[:-2], clock_offset)
            except ValueError, OverflowError:
                continue


def _parse_line(job_id: int, line: str, clock_offset: float) -> list[JournalRecord]:
    record_type, microseconds, *remainder = line.split(" ", 2)
    timestamp, fields = int(microseconds) / 1e6 - clock_offset, "".join(remainder)
    match record_type:
        case "start":
            return [AttemptStarted(int(fields), timestamp)]
        case "end":
            attempt_usage, exit_code, cause, stderr_tail = fields.split(" ", 3)
            attempt_id, *usage = attempt_usage.split(":", 2)
            cpu_seconds, peak_bytes = _parse_usage(*usage)
            stderr_tail = stderr_tail.replace("\x1f", "\n")
            match cause:
                case (
                    "-"
                    | "walltime"
                    | "idle"
                    | "kill"
                    | "prepare"
                    | "container"
                    | "lost"
                    | "full"
                    | "memory"
                    | "open-output"
                ):
                    result = (int(exit_code), "" if cause == "-" else cause, stderr_tail)
                    return [AttemptEnded(int(attempt_id), timestamp, *result, cpu_seconds, peak_bytes)]
        case "usage":
            return [_parse_sample(sample, timestamp) for sample in fields.split()]
        case "up" if fields:
            return [WorkerStarted(job_id, timestamp, fields)]
        case "allocated":
            return [WorkerReported(job_id, timestamp, record_type, str(int(fields)))]
        case "paused" | "alive" | "error" | "signalled" | "exited" | "released":
            return [WorkerReported(job_id, timestamp, record_type, " ".join(fields.split()))]
    raise ValueError(line)


def _parse_sample(sample: str, timestamp: float) -> UsageSampled:
    attempt_id, cpu_ticks, peak_kibibytes, idle_microseconds = sample.split(":")
    usage = _parse_usage(cpu_ticks, peak_kibibytes)
    return UsageSampled(int(attempt_id), timestamp, *usage, int(idle_microseconds) / 1e6)


def _parse_usage(cpu_ticks: str = "", peak_kibibytes: str = "") -> tuple[float | None, int | None]:
    """Return the CPU seconds and the peak in bytes. An empty field is unknown."""
    return (
        int(cpu_ticks) / _CLOCK_TICKS_PER_SECOND if cpu_ticks else None,
        int(peak_kibibytes) * 1024 if peak_kibibytes else None,
    )
