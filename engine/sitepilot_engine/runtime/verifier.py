"""Checks earlier results for the event loop, on a thread of its own, because that reads files."""

import queue
import threading
from collections.abc import Callable, Sequence
from itertools import batched, groupby
from operator import attrgetter

from sitepilot_engine.core.events import TasksVerified
from sitepilot_engine.core.state.task_table import VerificationRequest
from sitepilot_engine.queries.staleness import StalenessChecker
from sitepilot_engine.staging.run_files import RunFiles
from sitepilot_engine.store.reader import open_reader
from sitepilot_engine.store.run_directory import RunDirectory

_BATCH_SIZE = 500  # tasks in one reply, so that the first stale tasks start while the others are checked


class Verifier:
    def __init__(
        self, run_directory: RunDirectory, send_replies: Callable[[Sequence[TasksVerified | BaseException]], None]
    ) -> None:
        self._run_directory, self._send_replies = run_directory, send_replies
        self._batches: queue.Queue[tuple[RunFiles, str, Sequence[VerificationRequest]]] = queue.Queue()
        self._thread = threading.Thread(target=self._verify_batches, name="verifier", daemon=True)
        self._thread.start()

    def submit_requests(self, files: RunFiles, requests: Sequence[VerificationRequest]) -> None:
        """The states and attempts that led to `requests` must be committed."""
        for group, group_requests in groupby(sorted(requests, key=attrgetter("group")), attrgetter("group")):
            for batch in batched(group_requests, _BATCH_SIZE, strict=False):
                self._batches.put((files, group, batch))

    def close(self, timeout_seconds: float) -> None:
        self._batches.shutdown(immediate=True)
        self._thread.join(timeout_seconds)

    def _verify_batches(self) -> None:
        try:
            while True:
                files, group, requests = self._batches.get()
                with open_reader(self._run_directory) as reader:
                    catalog = files.catalog
                    checker = StalenessChecker(reader.database, catalog, catalog, files)
                    results = [
                        (request_id, index, checker.check_task(group, index + 1)) for request_id, _, index in requests
                    ]
                self._send_replies([TasksVerified(group, results)])
        except queue.ShutDown:
            pass
        except Exception as error:  # the event loop raises it
            self._send_replies([error])
