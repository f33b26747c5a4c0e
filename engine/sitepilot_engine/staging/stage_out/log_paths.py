"""Local paths of downloaded stdout and stderr logs."""

from pathlib import Path
from typing import Literal

from sitepilot_engine.model.site_layout import SHARD_SIZE

type LogStream = Literal["out", "err"]


def get_local_log_path(run_path: Path, attempt_id: int, stream: LogStream) -> Path:
    """Return the log's path, which does not exist if `stream` was empty or has not been downloaded."""
    return Path(run_path, "logs", str(attempt_id // SHARD_SIZE), f"{attempt_id}.{stream}")
