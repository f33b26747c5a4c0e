"""Requested and used resources. Encoded field names are public JSON. None means unknown, or not requested."""

from typing import Literal

from msgspec import Struct

type ResourceName = Literal["memory", "cores", "walltime"]

MIN_CPU_MEASUREMENT_SECONDS = 1  # CPU time has a resolution of 10 ms


def compute_busy_cores(cpu_seconds: float | None, duration: float | None) -> float | None:
    """Return None if either value is unknown, or if `duration` is too short for an accurate result."""
    if cpu_seconds is None or duration is None or duration < MIN_CPU_MEASUREMENT_SECONDS:
        return None
    return cpu_seconds / duration


class AttemptUsage(Struct, kw_only=True):
    task_number: int
    outcome: str  # empty while the attempt is live
    duration: float | None  # None while the attempt is live
    cpu_seconds: float | None
    max_rss_bytes: int | None
    requested_cores: int | None
    requested_memory_bytes: int | None
    requested_walltime_seconds: float | None


class Distribution(Struct, kw_only=True):
    median: float
    p95: float
    maximum: float
    histogram: list[int]  # the number of attempts in equal intervals from 0 to `maximum`


class ResourceUsage(Struct, kw_only=True):
    """One resource of one group: bytes of memory, busy cores, or seconds of walltime."""

    requested: float | None  # the median request
    used: Distribution | None
    suggested: float | None  # a request that fits `used.maximum`
    is_oversized: bool  # `requested` is far above `suggested`


class GroupUsage(Struct, kw_only=True):
    group: str
    sampled_attempt_count: int  # a large group's distributions describe a random sample of its tasks
    memory: ResourceUsage
    cores: ResourceUsage
    walltime: ResourceUsage

    @property
    def resources(self) -> dict[ResourceName, ResourceUsage]:
        return {"memory": self.memory, "cores": self.cores, "walltime": self.walltime}
