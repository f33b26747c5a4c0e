"""The framed protocol: runs one script in a shell and separates its output from banners and start-up output."""

import secrets
import shlex
import time

from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.transport.interface import Channel, ConnectionFailure, ShellTimeoutError
from sitepilot_engine.transport.ssh.errors import format_output_tail

_RECORD_SEPARATOR = b"\x1e"
_EXIT_CODE_DIGITS = 3
_MAX_PREAMBLE_BYTES = 1000
_REQUEST_PREFIX = "\n"  # after a syntax error in `eval`, bash 5.2 misparses the next word


class FrameMarker:
    """A random frame delimiter. The commands that print it do not contain it, so `set -x` cannot forge a frame."""

    def __init__(self) -> None:
        token = secrets.token_hex(12)
        self.delimiter = _RECORD_SEPARATOR + token.encode()
        self.open_command = f"printf '\\036{token}'"
        self.close_command = f"printf '\\036{token}%0{_EXIT_CODE_DIGITS}d'"  # the caller appends the exit code


class FrameReader:
    """Incrementally parses `preamble DELIMITER payload DELIMITER exit_code trailer`."""

    def __init__(self, marker: FrameMarker) -> None:
        self.is_open = False
        self.exit_code: int | None = None
        self._delimiter = marker.delimiter
        self._pending_data = b""

    def feed(self, data: bytes) -> bytes:
        """Consume `data` and return the payload bytes that cannot be part of the closing delimiter."""
        if self.exit_code is not None:
            return b""
        data = self._pending_data + data
        if not self.is_open:
            _, delimiter, payload = data.partition(self._delimiter)
            if not delimiter:
                self._pending_data = data[-len(self._delimiter) :]
                return b""
            self.is_open, data = True, payload
        payload_end = data.find(self._delimiter)
        if payload_end < 0:
            payload_end = self._find_partial_delimiter(data)
        self._pending_data = data[payload_end:]
        digits = self._pending_data[len(self._delimiter) :][:_EXIT_CODE_DIGITS]
        if len(digits) == _EXIT_CODE_DIGITS:
            if not digits.isdigit():
                raise ConnectionFailure("a background process from your shell start-up files writes to the session")
            self.exit_code = int(digits)
        return data[:payload_end]

    def _find_partial_delimiter(self, data: bytes) -> int:
        """Return the index at which `data` ends in a prefix of the delimiter, or `len(data)`."""
        separator_index = data.rfind(_RECORD_SEPARATOR, -len(self._delimiter))
        is_prefix = separator_index >= 0 and self._delimiter.startswith(data[separator_index:])
        return separator_index if is_prefix else len(data)


class ScriptCall:
    """One execution of a script. Each call that sends or receives appends its output to `stdout` and `stderr`."""

    def __init__(self, channel: Channel) -> None:
        self.stdout = bytearray()
        self.stderr = bytearray()
        self._channel = channel
        self._marker = FrameMarker()
        self._stdout_reader = FrameReader(self._marker)
        self._stderr_reader = FrameReader(self._marker)
        self._preamble_output = b""

    @property
    def has_started(self) -> bool:
        return self._stdout_reader.is_open

    @property
    def exit_code(self) -> int | None:
        """The script's exit code, or None until both stdout and stderr are complete."""
        return None if self._stderr_reader.exit_code is None else self._stdout_reader.exit_code

    def start(
        self,
        template: str,
        script: str,
        deadline: float,
        *,
        is_length_prefixed: bool = False,
        exits_shell: bool = False,
    ) -> None:
        """Send the command `template`, with `{}` replaced by `script` as a single word.

        The shell reads the whole request before it runs any of it, so a truncated script never starts.
        `is_length_prefixed` is for bash, which reads a pipe one byte at a time except in `read -N` outside POSIX mode.
        `exits_shell` terminates the shell afterwards, so that unread input is never executed as commands.
        """
        if "\0" in script:
            raise ValueError("script must not contain a NUL character")
        open_command, close_command = self._marker.open_command, self._marker.close_command
        command = template.format('"$_sitepilot_script"' if is_length_prefixed else shlex.quote(script))
        framed_command = (
            f"{{ {open_command}; {open_command} >&2; {command}; _sitepilot_status=$?; "
            f"{close_command} $_sitepilot_status; {close_command} $_sitepilot_status >&2; "
            f"{'exit; ' if exits_shell else ''}}}"
        )
        if is_length_prefixed:
            script_bytes = _encode_text(script)
            read_command = (
                f"{{ set +o posix; LC_ALL=C IFS= read -r -N {len(script_bytes)} _sitepilot_script; }} 2>/dev/null"
            )
            request = (
                _encode_text(f"{_REQUEST_PREFIX}{read_command} && set -o posix && {framed_command}\n") + script_bytes
            )
        else:
            request = _encode_text(f"{_REQUEST_PREFIX}{framed_command}\n")
        unsent_data = memoryview(request)
        while unsent_data:
            unsent_data = unsent_data[self.send_input(unsent_data, deadline) :]

    def send_input(self, data: memoryview, deadline: float) -> int:
        """Write a prefix of `data` and return its length, or read output and return 0, to avoid a pipe deadlock."""
        while self.exit_code is None:
            try:
                if written_count := self._channel.write(data, _get_remaining_seconds(deadline)):
                    return written_count
            except BrokenPipeError:
                self.receive_output(deadline)
                return 0
            if self._read_output(0):
                return 0
        return len(data)  # the script exited without reading the remaining input

    def receive_output(self, deadline: float) -> None:
        """Block until more output arrives. Raise ShellTimeoutError at `deadline`."""
        while not self._read_output(_get_remaining_seconds(deadline)):
            pass

    def wait_for_result(self, deadline: float) -> CommandResult:
        while (exit_code := self.exit_code) is None:
            self.receive_output(deadline)
        return CommandResult(exit_code, bytes(self.stdout), bytes(self.stderr))

    def _read_output(self, timeout_seconds: float) -> bool:
        """Read from the channel once, and return whether any bytes arrived."""
        try:
            stdout, stderr = self._channel.read(timeout_seconds)
        except EOFError:
            output_tail = format_output_tail(
                (self.stderr[-_MAX_PREAMBLE_BYTES:] or self._preamble_output).decode(errors="replace")
            )
            message = "the shell exited before the command completed"
            raise ConnectionFailure(f"{message}: {output_tail}" if output_tail else message) from None
        if not self.has_started:
            self._preamble_output = (self._preamble_output + stdout + stderr)[-_MAX_PREAMBLE_BYTES:]
        self.stdout += self._stdout_reader.feed(stdout)
        self.stderr += self._stderr_reader.feed(stderr)
        if self.has_started:
            self._preamble_output = b""
        return bool(stdout or stderr)


def _encode_text(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _get_remaining_seconds(deadline: float) -> float:
    if (remaining_seconds := deadline - time.monotonic()) <= 0:
        raise ShellTimeoutError
    return remaining_seconds
