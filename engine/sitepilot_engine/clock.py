"""The engine's clock: the wall clock, except that it never goes back, which would extend every timeout."""

import time

_monotonic_offset = time.time() - time.monotonic()


def get_time() -> float:
    """Return the seconds since the epoch."""
    global _monotonic_offset
    wall_time, monotonic_time = time.time(), time.monotonic()
    _monotonic_offset = max(_monotonic_offset, wall_time - monotonic_time)  # it grows while this machine is suspended
    return monotonic_time + _monotonic_offset
