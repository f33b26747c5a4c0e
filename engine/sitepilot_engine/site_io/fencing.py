"""Prevents a stale copy of a run directory from using the run's sites.

The run's lock protects one directory, not its copies and backups. A stale copy would reuse attempt and job ids, and
read another engine's records as its own. So each engine writes its id and commit count to its sites as a fencing token.
"""

import os
import sqlite3
from shlex import quote
from typing import Self

from sitepilot_engine.errors import RunStateError
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.store.records import read_metadata


class FencingToken:
    """Only the event loop calls `record_commit`, which replaces the counts as a whole. Any thread may read them."""

    def __init__(self, commit_counts: dict[str, int] | None = None) -> None:
        self._commit_counts = commit_counts or {}  # by engine id
        self._engine_id = os.urandom(4).hex()

    @classmethod
    def from_database(cls, database: sqlite3.Connection) -> Self:
        return cls(read_metadata(database, "lineage", dict[str, int]))

    def get_next_commit_counts(self) -> dict[str, int]:
        return self._commit_counts | {self._engine_id: self._commit_counts.get(self._engine_id, 0) + 1}

    def record_commit(self) -> None:
        self._commit_counts = self.get_next_commit_counts()

    def verify_site_token(self, session: SiteSession) -> str:
        """Return the site's fencing token. Raise RunStateError if it names a commit that run.db lacks."""
        result = session.run_script("files", r'sp_read_fencing_token; printf "%s\n%s" "$sp_fencing_token" "$sp_root"')
        site_token, _, root_directory = result.text.partition("\n")
        engine_id, _, commit_count = site_token.partition(" ")
        if commit_count.isdecimal() and self._commit_counts.get(engine_id, 0) < int(commit_count):
            raise RunStateError(
                f"This run directory is stale. Another copy of it has used {session.site.name} since this copy was "
                "made. Resume that copy. If it is lost, wait for its jobs to end, delete "
                f"{root_directory} on the site, and resume this one."
            )
        return site_token

    def build_renewal_command(self, verified_token: str) -> str:
        """Return sh that renews the site's token, or fails if another engine has replaced `verified_token`."""
        commit_count = self._commit_counts.get(self._engine_id)
        new_token = f"{self._engine_id} {commit_count:012}" if commit_count else ""  # fixed width: written in place
        return f"sp_renew_fencing_token {quote(verified_token)} {self._engine_id} {quote(new_token)}"
