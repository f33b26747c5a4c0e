"""Runs staging's short scripts in a dedicated shell, so that they never delay a journal poll."""

import logging
from collections.abc import Iterable

from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.staging.shell_scripts import IDLE_TIMEOUT_SECONDS, build_script
from sitepilot_engine.transport.interface import ConnectionFailure, Transport
from sitepilot_engine.transport.remote_shell import RemoteShell

logger = logging.getLogger(__name__)


class ScriptRunner:
    def __init__(self, transport: Transport, root_directory: str) -> None:
        self._transport = transport
        self._root_directory = root_directory
        self._shell: RemoteShell | None = None

    def run_script(
        self, library_name: str, lines: Iterable[str], timeout_seconds: float = IDLE_TIMEOUT_SECONDS
    ) -> CommandResult:
        """Run `lines`, which must be idempotent, with the functions of `library_name`.sh defined."""
        script = build_script(library_name, self._root_directory, lines)
        if self._shell:
            try:
                return self._shell.run(script, timeout_seconds)
            except ConnectionFailure as error:
                logger.info("retrying %s in a new shell: %s", library_name, error)
                self._shell = None  # it may belong to a connection that has since been replaced
        self._shell = RemoteShell(self._transport)
        return self._shell.run(script, timeout_seconds)
