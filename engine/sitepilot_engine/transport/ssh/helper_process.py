"""A child process that provides an SSH connection: a private ControlMaster, `ssh -W` or a ProxyCommand."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from sitepilot_engine import formatting
from sitepilot_engine.model.login_prompts import LoginPrompt, PromptCallback
from sitepilot_engine.transport.interface import ConnectionFailure, LoginRequiredError
from sitepilot_engine.transport.ssh.config import SshConfig
from sitepilot_engine.transport.ssh.errors import (
    build_changed_key_error,
    build_unanswered_prompt_error,
    build_unknown_key_error,
    format_output_tail,
    is_affirmative,
)

_SCRIPT_DIRECTORY = Path(__file__).parent
_MAX_TEMP_PATH_LENGTH = 60  # a socket path is limited to about 100 bytes, and ssh appends 17
_LOGIN_REFUSED_PATTERN = re.compile(
    r"Permission denied \(|Too many authentication failures|Host key verification failed|Authentication failed"
)


class SshHelperProcess:
    """Runs an SSH program whose prompts go to a PromptCallback, and which exits when the engine does."""

    def __init__(self, config: SshConfig) -> None:
        self._config = config
        self._has_sent_secret = False
        self._process: subprocess.Popen[bytes] | None = None
        temporary_directory = tempfile.gettempdir()
        self.directory = Path(
            tempfile.mkdtemp(
                prefix="sitepilot-",
                dir=temporary_directory if len(temporary_directory) < _MAX_TEMP_PATH_LENGTH else "/tmp",
            )
        )
        self.socket, self._child_socket = socket.socketpair()  # the child's stdin and stdout
        self._askpass_listener = socket.create_server(str(self.directory / "askpass"), family=socket.AF_UNIX)

    def start(self, command: Sequence[str]) -> None:
        environment = {"DISPLAY": "none"} | os.environ.copy()  # before 8.4, ssh uses askpass only if DISPLAY is set
        environment |= {
            "SSH_ASKPASS": str(_SCRIPT_DIRECTORY / "askpass.sh"),
            "SSH_ASKPASS_REQUIRE": "force",
            "SITEPILOT_ASKPASS": str(self.directory / "askpass"),
            "SITEPILOT_PYTHON": sys.executable,
        }
        with self._child_socket, open(self.directory / "stderr", "wb") as stderr_file:
            self._process = subprocess.Popen(
                ["/bin/sh", str(_SCRIPT_DIRECTORY / "exit_with_parent.sh"), str(self.directory), *command],
                stdin=subprocess.PIPE,
                stdout=self._child_socket.fileno(),
                stderr=stderr_file,
                env=environment,
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def relay_prompts(self, is_ready: Callable[[], bool], prompt_user: PromptCallback) -> None:
        """Relay prompts to `prompt_user` until `is_ready()`. The timeout restarts after each response."""
        timeout_seconds = 2 * self._config.connect_timeout_seconds  # ssh's own, more specific timeout expires first
        deadline = time.monotonic() + timeout_seconds
        with self._askpass_listener:
            self._askpass_listener.settimeout(0.02)
            while not is_ready():
                if not self.is_alive:
                    raise self.build_exit_error()
                if time.monotonic() > deadline:
                    raise self._build_connection_error(f"timed out after {formatting.format_duration(timeout_seconds)}")
                with suppress(TimeoutError, ConnectionError), self._askpass_listener.accept()[0] as askpass_socket:
                    self._relay_prompt(askpass_socket, prompt_user)
                    deadline = time.monotonic() + timeout_seconds

    def build_exit_error(self) -> ConnectionFailure:
        """Classify the exit of the process by its stderr."""
        stderr_text = ""
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
        with suppress(OSError):
            stderr_text = (self.directory / "stderr").read_text(errors="replace")
        if "HOST IDENTIFICATION HAS CHANGED" in stderr_text:
            host_match = re.search(r"key for (\S+) has changed", stderr_text)
            removal_match = re.search(r"ssh-keygen -f .*", stderr_text)
            host_name = host_match[1] if host_match else self._config.hostname
            return build_changed_key_error(
                host_name, removal_match[0] if removal_match else shlex.join(["ssh-keygen", "-R", host_name])
            )
        if "host key is known for" in stderr_text:
            return build_unknown_key_error(self._config.host, self._config.ssh_command)
        if _LOGIN_REFUSED_PATTERN.search(stderr_text):
            return LoginRequiredError(f"cannot log in to {self._config.host}: {format_output_tail(stderr_text)}")
        return self._build_connection_error(format_output_tail(stderr_text) or "the connection was closed")

    def close(self) -> None:
        self.socket.close()
        if self._process and self._process.stdin:
            self._process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2)

    def _build_connection_error(self, detail: str) -> ConnectionFailure:
        # After a secret was sent, the failure may be a wrong password, which must not be retried automatically.
        error_type = LoginRequiredError if self._has_sent_secret else ConnectionFailure
        return error_type(f"cannot reach {self._config.host}: {detail}")

    def _relay_prompt(self, askpass_socket: socket.socket, prompt_user: PromptCallback) -> None:
        with askpass_socket.makefile("rb") as prompt_file:
            text = formatting.sanitize_text(prompt_file.read().decode(errors="replace")).strip()
        is_host_key_prompt = "(yes/no" in text
        response = None
        try:
            response = prompt_user(LoginPrompt(text, is_secret=not is_host_key_prompt))
            if is_host_key_prompt:
                response = "yes" if is_affirmative(response) else None
            elif response is None and text.startswith("Enter passphrase"):
                response = ""  # skips the key without a failed authentication attempt
        finally:
            if response is None and self._process:
                # If askpass fails, ssh sends an empty password, which counts as a failed login.
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                shutil.rmtree(self.directory, ignore_errors=True)
        if response is None:
            host = self._config.host
            raise (
                build_unknown_key_error(host, self._config.ssh_command)
                if is_host_key_prompt
                else build_unanswered_prompt_error(host, text)
            )
        self._has_sent_secret |= bool(response) and not is_host_key_prompt
        askpass_socket.sendall(os.fsencode(response + "\n"))
