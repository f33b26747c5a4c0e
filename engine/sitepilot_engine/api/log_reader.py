"""Reads an attempt's log from the downloaded copy, or else from its site."""

import os
from functools import partial

from sitepilot_engine.api.site_client import SiteClient
from sitepilot_engine.model.views import AttemptView, LogChunk, LogStream
from sitepilot_engine.staging.stage_out.log_paths import get_local_log_path
lazy from sitepilot_engine.site_io.session import read_site_log


def read_log_chunk(
    site_client: SiteClient, attempt: AttemptView, stream: LogStream, offset: int, limit: int
) -> LogChunk:
    """Read at most `limit` bytes from `offset`, which is relative to the end if it is negative."""
    run_directory = site_client.run_directory
    local_path = get_local_log_path(run_directory.path, attempt.id, stream)
    data, size = b"", 0
    if not local_path.exists() and attempt.id > run_directory.read_cleanup_markers().get(attempt.site, 0):
        data, size = read_site_log(partial(site_client.run_script, attempt.site), attempt.id, stream, offset, limit)
    if local_path.exists():  # checked again, because the log may have been downloaded and deleted meanwhile
        with local_path.open("rb") as log_file:
            size = log_file.seek(0, os.SEEK_END)
            log_file.seek(_resolve_offset(offset, size))
            data = log_file.read(limit)
    end_offset = _resolve_offset(offset, size) + len(data)
    return LogChunk(data=data, end_offset=end_offset, is_complete=attempt.ended_at is not None and end_offset >= size)


def _resolve_offset(offset: int, size: int) -> int:
    return offset if offset >= 0 else max(0, size + offset)
