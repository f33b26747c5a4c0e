"""Commits the core's changes, and blocks dispatch while the local disk cannot store them."""

import sqlite3
import sys
import time
from contextlib import suppress

from sitepilot_engine.core.events import LocalDiskChanged
from sitepilot_engine.core.health.snapshots import capture_health
from sitepilot_engine.core.state.run import Changes, CoreState
from sitepilot_engine.core.state_machine import handle_event
from sitepilot_engine.model.status import Status
from sitepilot_engine.runtime.state_loader import RunCounters
from sitepilot_engine.runtime.status_publisher import StatusPublisher
from sitepilot_engine.site_io.fencing import FencingToken
from sitepilot_engine.store.disk_reserve import DiskReserve
from sitepilot_engine.store.run_directory import RunDirectory
from sitepilot_engine.store.writer import SampleRow, StoreWriter

STATUS_INTERVAL_SECONDS = 0.25
IDLE_STATUS_INTERVAL_SECONDS = 1
MAX_STATUS_CPU_FRACTION = 0.05  # a status with thousands of groups or nodes is stored less often


class StatePersister:
    status: Status  # as of the latest save

    def __init__(self, run_directory: RunDirectory, store: StoreWriter, state: CoreState) -> None:
        self.fencing_token = FencingToken.from_database(store.database)
        self.consecutive_failure_count = 0  # 0 means that every change so far is stored
        self._run_path, self._store, self._state = run_directory.path, store, state
        self._publisher = StatusPublisher(state, run_directory.read_info().started_at)
        self._reserve = DiskReserve(run_directory.path)
        self._disk_error = ""
        self._status_saved_at = self._status_cpu_seconds = 0.0
        self._is_status_stale = True
        self._status_has_jobs = False

    def check_disk_space(self) -> None:
        """Clear the disk error once commits succeed and the reserve can be allocated again."""
        if self._disk_error:
            if not self.consecutive_failure_count and self._reserve.allocate_space():
                self._disk_error = ""
            handle_event(self._state, LocalDiskChanged(self._disk_error), self._state.now)

    def save_changes(self, *, force_status_update: bool = False, is_final: bool = False) -> Changes:
        """Commit `state.changes` and return them. If the commit fails, they stay pending and the result is empty."""
        if not (self._status_saved_at or is_final):
            self._reserve.allocate_space()
        force_status_update |= is_final or self.consecutive_failure_count > 0
        try:
            changes = self._commit_changes(force_status_update=force_status_update, is_final=is_final)
        except sqlite3.OperationalError as error:
            self.consecutive_failure_count += 1
            self._handle_disk_error(f"this machine's disk is full, or {self._run_path} cannot be written ({error})")
            return self.save_changes(is_final=True) if is_final and self.consecutive_failure_count == 1 else Changes()
        self.consecutive_failure_count = 0
        return changes

    def close(self) -> None:
        """Close the database. The disk reserve stays while there are jobs, so that `cancel` can store its result."""
        self._store.database.close()
        if not self._state.jobs:
            self._reserve.release_space()

    def _commit_changes(self, *, force_status_update: bool, is_final: bool) -> Changes:
        state, changes = self._state, self._state.changes
        has_changes = bool(changes.attempts or changes.revoked_attempt_ids or changes.jobs or changes.log_entries)
        has_changes |= bool(state.table_index.dirty_tables or changes.task_resets)
        self._is_status_stale |= has_changes
        metadata: dict[str, object] = {"counters": RunCounters.from_state(state)}
        samples: list[SampleRow] = []
        if force_status_update or self._is_status_due():
            cpu_time_before = time.thread_time()
            self.status = self._publisher.build_status(is_final=is_final)
            self._status_cpu_seconds = time.thread_time() - cpu_time_before
            samples = self._publisher.collect_samples(self.status, is_final=is_final)
            metadata |= {"status": self.status, "settings": state.settings, "health": capture_health(state)}
            self._status_saved_at, self._is_status_stale, self._status_has_jobs = state.now, False, bool(state.jobs)
        elif not has_changes:
            return Changes()
        if has_changes:
            metadata["lineage"] = self.fencing_token.get_next_commit_counts()
        self._store.save_changes(changes, state.table_index.dirty_tables, metadata, samples)
        if has_changes:
            self.fencing_token.record_commit()
        state.changes = Changes()
        return changes

    def _is_status_due(self) -> bool:
        state = self._state
        interval = STATUS_INTERVAL_SECONDS if self._is_status_stale else IDLE_STATUS_INTERVAL_SECONDS
        interval = max(interval, self._status_cpu_seconds / MAX_STATUS_CPU_FRACTION)
        has_first_jobs = state.jobs and not self._status_has_jobs  # after a crash, the status must show that jobs exist
        return bool(has_first_jobs or state.changes.log_entries or state.now - self._status_saved_at >= interval)

    def _handle_disk_error(self, error_message: str) -> None:
        self._reserve.release_space()
        self._store.checkpoint_wal()
        if not self._disk_error:
            with suppress(OSError):  # stderr may be a file on the same disk
                print(f"sitepilot: {error_message}; no task starts until that is fixed", file=sys.stderr, flush=True)
        self._disk_error = error_message
        handle_event(self._state, LocalDiskChanged(error_message), self._state.now)
