"""A binary file object for bulk transfers to and from a script."""

import io
from collections.abc import Buffer

from sitepilot_engine import formatting
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.transport.interface import ConnectionFailure, Transport
from sitepilot_engine.transport.remote_shell import ShellProcess

_MAX_STDERR_BYTES = 1 << 20
_MAX_UNREAD_STDOUT_BYTES = 64 << 20


class ScriptStream(io.BufferedIOBase):
    """Writes go to the script's stdin, and reads come from its stdout. Not thread-safe.

    `timeout_seconds` is an idle timeout. Writes after the script has exited are discarded; `finish` returns its exit
    code and stderr.
    """

    def __init__(self, transport: Transport, script: str, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._process: ShellProcess | None = None
        self._process = process = ShellProcess(transport, timeout_seconds)
        with process.enforce_timeout(timeout_seconds) as deadline:
            self._call = process.start_script("(eval {})", script, deadline, exits_shell=True)
        while not self._call.has_started:  # before that, the shell could buffer data together with its commands
            self._receive_output()

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def write(self, data: Buffer, /) -> int:
        unsent_data = all_data = memoryview(data).cast("B")
        while unsent_data:
            with self._get_open_process().enforce_timeout(self._timeout_seconds) as deadline:
                unsent_data = unsent_data[self._call.send_input(unsent_data, deadline) :]
                self._enforce_buffer_limits()
        return len(all_data)

    def end_input(self) -> None:
        self._get_open_process().channel.end_input()

    def read(self, size: int | None = -1, /) -> bytes:
        """Return `size` bytes, or fewer if the script has exited."""
        if size is None or size < 0:
            return b"".join(iter(self.read1, b""))
        chunks = []
        while size and (chunk := self.read1(size)):
            chunks.append(chunk)
            size -= len(chunk)
        return b"".join(chunks)

    def read1(self, size: int = -1, /) -> bytes:
        stdout = self._call.stdout
        while not stdout and self._call.exit_code is None:
            self._receive_output()
        chunk = bytes(stdout if size < 0 else stdout[:size])
        del stdout[: len(chunk)]
        return chunk

    def finish(self) -> CommandResult:
        """Close stdin and wait for the script to exit. The result's `stdout` is the output that was not read."""
        self.end_input()
        while (exit_code := self._call.exit_code) is None:
            self._receive_output()
        return CommandResult(exit_code, bytes(self._call.stdout), bytes(self._call.stderr))

    def close(self) -> None:
        if self._process:
            self._process.channel.close()
        self._process = None
        super().close()

    def _get_open_process(self) -> ShellProcess:
        if self._process is None:
            raise ConnectionFailure("the stream was closed")
        return self._process

    def _receive_output(self) -> None:
        with self._get_open_process().enforce_timeout(self._timeout_seconds) as deadline:
            self._call.receive_output(deadline)
            self._enforce_buffer_limits()

    def _enforce_buffer_limits(self) -> None:
        del self._call.stderr[:-_MAX_STDERR_BYTES]
        if len(self._call.stdout) > _MAX_UNREAD_STDOUT_BYTES:
            raise ConnectionFailure(
                f"the script produced more than {formatting.format_size(_MAX_UNREAD_STDOUT_BYTES)} of unread output"
            )
