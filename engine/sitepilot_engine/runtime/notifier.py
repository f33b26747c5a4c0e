"""Runs the `policy.notify` command when the run ends or needs an operator."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal
lazy import subprocess

from sitepilot_engine.model.plan import Policy
from sitepilot_engine.store.run_directory import open_owner_only

MIN_ALERT_INTERVAL_SECONDS = 60  # alerts within this interval are sent together, at its end
_MAX_ALERTS_PER_MESSAGE = 20
_FINAL_COMMAND_TIMEOUT_SECONDS = 30


class Notifier:
    def __init__(self, policy: Policy, run_path: Path) -> None:
        self.policy, self._run_path = policy, run_path
        self._log_path = run_path / "notify.log"
        self._pending_alerts: list[str] = []
        self._next_alert_at = 0.0
        self._processes: list[subprocess.Popen[bytes]] = []
        self._errors: list[str] = []

    def send_alerts(self, alerts: list[str]) -> None:
        """Queue `alerts`, and run the command for all queued alerts if the minimum interval has elapsed."""
        if self.policy.notify:
            self._pending_alerts += alerts
            if self._pending_alerts and time.monotonic() >= self._next_alert_at:
                self._next_alert_at = time.monotonic() + MIN_ALERT_INTERVAL_SECONDS
                self._start_command("attention", "\n".join(self._pending_alerts[:_MAX_ALERTS_PER_MESSAGE]))
                self._pending_alerts = []

    def notify_run_ended(self, run_state: Literal["finished", "stopped"], message: str) -> None:
        """Run the command, and wait for it with a timeout."""
        if process := self._start_command(run_state, message):
            with suppress(subprocess.TimeoutExpired):
                process.wait(_FINAL_COMMAND_TIMEOUT_SECONDS)

    def take_failures(self) -> list[str]:
        """Return a message for each way in which the command has failed since the last call."""
        exit_codes = {process.poll() for process in self._processes}
        self._processes = [process for process in self._processes if process.returncode is None]
        errors = [*self._errors, *(f"exit {exit_code}: see {self._log_path}" for exit_code in exit_codes if exit_code)]
        self._errors = []
        return [f"the notify command failed with {error}" for error in errors]

    def _start_command(self, event: str, message: str) -> subprocess.Popen[bytes] | None:
        variables = {
            "SITEPILOT_EVENT": event,
            "SITEPILOT_MESSAGE": message.replace("\0", ""),
            "SITEPILOT_RUN": str(self._run_path),
        }
        try:
            with open(self._log_path, "ab", opener=open_owner_only) as log_file:
                process = subprocess.Popen(
                    self.policy.notify,
                    shell=True,
                    cwd=self.policy.notify_directory or None,
                    env=os.environ | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log_file,
                    stderr=log_file,
                    start_new_session=True,
                )
        except OSError as error:
            self._errors.append(str(error))
            return None
        self._processes.append(process)
        return process
