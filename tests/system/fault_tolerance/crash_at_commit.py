"""Run the command line with an engine that receives SIGKILL immediately before or after its Nth commit.

Usage: crash_at_commit.py before|after N ARGUMENT...
"""

import os
import signal
import sys

from sitepilot.cli.main import main
from sitepilot_engine.store.writer import StoreWriter

crash_side, remaining_commit_count = sys.argv[1], int(sys.argv[2])
save_changes = StoreWriter.save_changes


def save_changes_and_crash(store, changes, *arguments):
    global remaining_commit_count
    remaining_commit_count -= bool(changes.attempts or changes.revoked_attempt_ids or changes.jobs)
    if remaining_commit_count or crash_side == "after":
        save_changes(store, changes, *arguments)
    if not remaining_commit_count:
        os.kill(os.getpid(), signal.SIGKILL)


StoreWriter.save_changes = save_changes_and_crash
main(sys.argv[3:])
