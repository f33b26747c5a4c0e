"""Run ids and job names. A job name is short enough for any PBS, and unique to the run."""

import os


def generate_run_id() -> str:
    return "".join("abcdefghijkmnpqrstuvwxyz23456789"[byte % 32] for byte in os.urandom(6))


def format_job_prefix(run_id: str) -> str:
    return f"sp{run_id}-"


def format_job_name(prefix: str, job_id: int) -> str:
    """An array is named after its first job."""
    return f"{prefix}{job_id:x}"
