"""Runs a site's cancel commands in a dedicated shell, and reports which ones the scheduler acknowledged."""

import logging
import re
from itertools import batched
from shlex import quote

from sitepilot_engine.core.commands import CancelJobs
from sitepilot_engine.core.events import CancelCompleted
from sitepilot_engine.schedulers.adapter import SchedulerAdapter
from sitepilot_engine.site_io.queue_thread import EventCallback
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.transport.interface import ConnectionFailure

BATCH_SIZE = 100  # job ids per command line
MAX_CONCURRENT_COMMANDS = 8
COMMAND_TIMEOUT_SECONDS = 15  # qdel waits for the job's node, so it hangs if that node does
_TIMEOUT_EXIT_CODES = ("124", "137")

logger = logging.getLogger(__name__)


class CancelClient:
    """Blocks on I/O, and is not thread-safe."""

    def __init__(self, session: SiteSession, scheduler: SchedulerAdapter) -> None:
        self._session, self._scheduler = session, scheduler

    def cancel_jobs(self, command: CancelJobs, report_events: EventCallback) -> None:
        """Report each job of `command` in exactly one CancelCompleted, as soon as its command has ended."""
        scheduler_ids, method = command.scheduler_ids, command.method
        build_command = self._scheduler.build_cancel_command
        if build_command(scheduler_ids[:1], method) == build_command(scheduler_ids[:1], "cancel"):
            method = "cancel"  # the scheduler has no separate command for `command.method`
        batch_size = BATCH_SIZE if command.is_batched and self._session.site.is_batch else 1
        batches = [slice(start, start + batch_size) for start in range(0, len(scheduler_ids), batch_size)]
        connection_error = ""
        for concurrent_batches in batched(batches, MAX_CONCURRENT_COMMANDS, strict=False):
            errors = [f"not sent: {connection_error}"] * len(concurrent_batches)
            if not connection_error:
                # The workers of a job with several nodes share its id.
                scripts = [
                    build_command([*dict.fromkeys(scheduler_ids[batch])], method) for batch in concurrent_batches
                ]
                try:
                    errors = self._run_concurrently(scripts)
                except ConnectionFailure as error:
                    connection_error = f"{command.site} is unreachable: {error}"
                    errors = [connection_error] * len(scripts)
                if any(errors):
                    logger.warning("%s commands on %s failed: %s", method, command.site, errors)
            results = zip(concurrent_batches, errors, strict=True)
            report_events(
                [CancelCompleted(command.site, command.job_ids[batch], method, error) for batch, error in results]
            )

    def _run_concurrently(self, scripts: list[str]) -> list[str]:
        """Return each script's error message, which is empty if it exited 0."""
        # A plain host's script calls this shell's functions, and cannot hang.
        runner = f"sp_run_with_timeout {COMMAND_TIMEOUT_SECONDS}" if self._session.site.is_batch else "eval"
        lines = [f"sp_print_command_result {index} {runner} {quote(script)} &" for index, script in enumerate(scripts)]
        result = self._session.run_script(
            "cancel", "\n".join(["(", *lines, "wait)"]), 3 * COMMAND_TIMEOUT_SECONDS, self._scheduler.required_programs
        )
        errors = ["no exit status was received"] * len(scripts)
        for index, exit_code, output in re.findall(r"^@(\d+) (\d+) (.*)$", result.text, re.MULTILINE):
            if exit_code in _TIMEOUT_EXIT_CODES:
                errors[int(index)] = f"timed out after {COMMAND_TIMEOUT_SECONDS} s"
            else:
                errors[int(index)] = "" if exit_code == "0" else f"exit {exit_code}: {output}".removesuffix(": ")
        return errors
