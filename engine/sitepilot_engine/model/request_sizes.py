"""The request that fits a measured peak: a margin over it, rounded up to one of a few sizes."""

from math import ceil, log2

MEMORY_MARGIN = 1.05
WALLTIME_MARGIN = 1.5
MIN_MEMORY_BYTES = 64 << 20
_WORKER_BYTES = 16 << 20  # the least margin, since the worker is in the same job
_MEMORY_SIZES_PER_DOUBLING = 8  # such as 8G, 9G... 15G, 16G, 18G
_WALLTIME_MINUTES = (5, 10, 15, 20, 30, 45, 60, 90, 120, 180, 240, 360, 480, 720, 1080)
_DAY_SECONDS = 86400


def fit_memory(peak_bytes: float) -> int:
    """Return the memory request, in bytes, for a task whose peak is `peak_bytes`."""
    byte_count = max(peak_bytes * MEMORY_MARGIN, peak_bytes + _WORKER_BYTES, MIN_MEMORY_BYTES)
    step = (1 << int(log2(byte_count))) // _MEMORY_SIZES_PER_DOUBLING
    return ceil(byte_count / step) * step


def fit_walltime(duration: float) -> int:
    """Return the walltime request, in seconds, for a task that takes `duration` seconds."""
    seconds = duration * WALLTIME_MARGIN
    whole_days = ceil(seconds / _DAY_SECONDS) * _DAY_SECONDS
    return next((minutes * 60 for minutes in _WALLTIME_MINUTES if minutes * 60 >= seconds), whole_days)


def fit_cores(busy_cores: float) -> int:
    """Return the core request for a task that keeps `busy_cores` busy on average. A tenth of a core is noise."""
    return max(1, ceil(busy_cores - 0.1))
