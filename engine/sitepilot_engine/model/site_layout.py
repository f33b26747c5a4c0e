"""The paths below a run's root on a site. Sharding keeps every directory to a few thousand entries.

worker-2-DIGEST.sh             one for each version of the worker that the run has used; never replaced
avoid                          the nodes on which workers start no attempt
started/17                     created by a worker when it starts, and removed by the engine
jobs/0/17/                     job.sh, settings, assignments, control, journal, owner, log
attempts/4/4711/               the attempt's working directory
attempts/4/4711.claim .out .err
attempts/4/4711.probe          one byte, written at the exit of a command with outputs; empty if the disk was full
inputs/                        one replica of each uploaded file version
outputs/3f9a0c1e/              the outputs that stay here or that later tasks read, for one base directory
"""

import zlib

SHARD_SIZE = 1000
WRITE_PROBE_SUFFIX = ".probe"
STARTED_JOBS_DIRECTORY = "started"
EXCLUDED_NODES_PATH = "avoid"  # protocol 1 workers read the same file, which fixes its name


def get_job_directory(job_id: int) -> str:
    return f"jobs/{job_id // SHARD_SIZE}/{job_id}"


def get_assignments_path(job_id: int) -> str:
    return f"{get_job_directory(job_id)}/assignments"


def get_control_path(job_id: int) -> str:
    return f"{get_job_directory(job_id)}/control"


def get_attempt_directory(attempt_id: int) -> str:
    return f"attempts/{attempt_id // SHARD_SIZE}/{attempt_id}"


def get_output_store_directory(base_directory: str) -> str:
    return f"outputs/{zlib.crc32(base_directory.encode(errors='surrogateescape')):08x}"
