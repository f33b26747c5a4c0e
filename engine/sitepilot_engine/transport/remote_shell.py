"""Shell processes on a transport: initialization, running scripts, and termination after a timeout."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from sitepilot_engine import formatting
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.transport.framing import ScriptCall
from sitepilot_engine.transport.interface import ConnectionFailure, ShellTimeoutError, Transport

_logger = logging.getLogger(__name__)

_START_TIMEOUT_SECONDS = 60  # a login shell's start-up files can be slow
_EVAL_TEMPLATE = "command eval {} </dev/null"  # `command` prevents a syntax error from terminating the shell
_KILL_TIMEOUT_SECONDS = 20
_KILL_JOIN_TIMEOUT_SECONDS = 2
# Start-up files can export options, such as errexit, to every descendant bash, so this resets them.
# It prints the shell's pid, and succeeds only if the shell has `read -N`.
_INIT_SCRIPT = """
set +aefuvxC; unset CDPATH TMOUT; echo $$
if [ -z "${BASH_VERSION-}" ]; then unset SHELLOPTS BASHOPTS; false; else
    export -n SHELLOPTS BASHOPTS; set +o pipefail; shopt -u failglob nullglob; echo x | read -r -N 1 _
fi
"""


class ShellProcess:
    """One initialized shell on its own channel. It is killed if a script times out."""

    def __init__(self, transport: Transport, timeout_seconds: float) -> None:
        self.channel = transport.open_channel()
        self._transport = transport
        self._pid: int | None = None
        self._supports_length_prefix = False
        self._is_synchronized = True
        with self.enforce_timeout(timeout_seconds) as deadline:
            result = self.start_script("eval {}", _INIT_SCRIPT, deadline).wait_for_result(deadline)
        # A background process from the start-up files may corrupt the printed pid.
        self._pid = int(result.stdout) if result.stdout.strip().isdigit() else None
        self._supports_length_prefix = result.exit_code == 0

    def start_script(self, template: str, script: str, deadline: float, *, exits_shell: bool = False) -> ScriptCall:
        call = ScriptCall(self.channel)
        call.start(template, script, deadline, is_length_prefixed=self._supports_length_prefix, exits_shell=exits_shell)
        return call

    @contextmanager
    def enforce_timeout(self, timeout_seconds: float) -> Iterator[float]:
        """Yield a monotonic deadline. Any exception desynchronizes the protocol, and so closes the channel."""
        if not self._is_synchronized:
            raise ConnectionFailure("the shell was closed after an earlier error")
        self._is_synchronized = False
        try:
            yield time.monotonic() + timeout_seconds
            self._is_synchronized = True
        except ShellTimeoutError:
            _logger.warning("killing shell with pid=%s after timeout_seconds=%s", self._pid, timeout_seconds)
            kill_thread = threading.Thread(target=self._kill_process_group, name="kill-shell", daemon=True)
            kill_thread.start()
            kill_thread.join(_KILL_JOIN_TIMEOUT_SECONDS)
            raise ShellTimeoutError(f"timed out after {formatting.format_duration(timeout_seconds)}") from None
        except BaseException:
            self.channel.close()
            raise

    def _kill_process_group(self) -> None:
        """Kill the shell's process group from a second shell. Workers run in other process groups."""
        with closing(self.channel), suppress(ConnectionFailure, EOFError):
            if self._pid is None:
                return
            with closing(self._transport.open_channel()) as kill_channel:
                self.channel.read(0)  # raises if the shell or its connection is closed, since the pid may be reused
                self.channel.close()
                deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
                call = ScriptCall(kill_channel)
                call.start("eval {}", f"kill -KILL -{self._pid}", deadline)
                call.wait_for_result(deadline)


class RemoteShell:
    """A persistent shell that runs scripts serially. Functions, variables and the working directory persist."""

    def __init__(self, transport: Transport) -> None:
        self._process = ShellProcess(transport, _START_TIMEOUT_SECONDS)
        self._lock = threading.Lock()

    def run(self, script: str, timeout_seconds: float) -> CommandResult:
        """Run `script`. A timeout or an `exit` raises ConnectionFailure and closes this shell, not the transport."""
        with self._lock, self._process.enforce_timeout(timeout_seconds) as deadline:
            return self._process.start_script(_EVAL_TEMPLATE, script, deadline).wait_for_result(deadline)

    def close(self) -> None:
        self._process.channel.close()
