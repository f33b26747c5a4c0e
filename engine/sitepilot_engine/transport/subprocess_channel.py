"""Channels backed by a child process (a local sh or an ssh client), and the local transport."""

import io
import os
import select
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import cast
from weakref import WeakSet

from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.transport.interface import Channel, ConnectionFailure

_READ_SIZE_BYTES = 1 << 18
_MAX_POLL_SECONDS = 3600


class SubprocessChannel:
    """The child runs in its own session, so Ctrl-C does not reach it. It exits when its stdin is closed."""

    def __init__(self, command: Sequence[str], *, terminates_on_close: bool) -> None:
        self._terminates_on_close = terminates_on_close
        self._is_closed = True  # until the child has started
        self._io_lock = threading.Lock()  # prevents closing and reusing a descriptor during a blocked call
        self._close_lock = threading.Lock()
        try:
            read_descriptor, write_descriptor = os.pipe()
            self._wakeup_reader, self._wakeup_writer = io.FileIO(read_descriptor), io.FileIO(write_descriptor, "w")
            pipe = subprocess.PIPE
            self._process = process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, start_new_session=True
            )
        except OSError as error:
            raise ConnectionFailure(f"cannot start {command[0]}: {error.strerror}") from error
        self._stdin, self._stdout, self._stderr = cast(list[io.FileIO], [process.stdin, process.stdout, process.stderr])
        os.set_blocking(self._stdin.fileno(), False)
        self._is_closed = False

    def __del__(self) -> None:
        self.close()

    def write(self, data: memoryview, timeout_seconds: float) -> int:
        with self._io_lock:
            self._raise_if_closed()
            if self._stdin.closed:
                raise BrokenPipeError
            if self._stdin.fileno() not in self._poll_descriptors(timeout_seconds, is_writing=True):
                return 0
            return self._stdin.write(data) or 0

    def read(self, timeout_seconds: float) -> tuple[bytes, bytes]:
        with self._io_lock:
            self._raise_if_closed()
            if self._stdout.closed and self._stderr.closed:
                raise EOFError
            ready_descriptors = self._poll_descriptors(timeout_seconds, is_writing=False)
            return _read_if_ready(self._stdout, ready_descriptors), _read_if_ready(self._stderr, ready_descriptors)

    def end_input(self) -> None:
        with self._io_lock:
            self._stdin.close()

    def close(self) -> None:
        with self._close_lock:
            if self._is_closed:
                return
            self._is_closed = True
            self._wakeup_writer.close()
            with self._io_lock:
                for pipe in (self._stdin, self._stdout, self._stderr, self._wakeup_reader):
                    pipe.close()
        if self._terminates_on_close:
            self._process.terminate()
        with suppress(RuntimeError):  # raised if the interpreter is shutting down
            threading.Thread(target=self._process.wait, name="reap-channel", daemon=True).start()

    def _poll_descriptors(self, timeout_seconds: float, *, is_writing: bool) -> set[int]:
        poll = select.poll()
        for pipe in (self._stdout, self._stderr, self._wakeup_reader):
            if not pipe.closed:
                poll.register(pipe, select.POLLIN)
        if is_writing:
            poll.register(self._stdin, select.POLLOUT)
        events = poll.poll(min(timeout_seconds, _MAX_POLL_SECONDS) * 1000)
        self._raise_if_closed()
        return {descriptor for descriptor, _ in events}

    def _raise_if_closed(self) -> None:
        if self._is_closed:
            raise ConnectionFailure("the connection was closed")


def _read_if_ready(pipe: io.FileIO, ready_descriptors: set[int]) -> bytes:
    if pipe.closed or pipe.fileno() not in ready_descriptors:
        return b""
    if not (data := pipe.read(_READ_SIZE_BYTES)):
        pipe.close()
    return data


class SubprocessChannelGroup:
    """Opens channels and tracks them, so that they can be closed together."""

    def __init__(self) -> None:
        self._channels: WeakSet[SubprocessChannel] = WeakSet()
        self._lock = threading.Lock()

    def open_channel(self, command: Sequence[str], *, terminates_on_close: bool = False) -> SubprocessChannel:
        """Start `command`. With `terminates_on_close`, closing the channel also sends it SIGTERM."""
        with self._lock:
            channel = SubprocessChannel(command, terminates_on_close=terminates_on_close)
            self._channels.add(channel)
            return channel

    def close(self) -> None:
        with self._lock:
            channels = list(self._channels)
        for channel in channels:
            channel.close()


class LocalTransport:
    """Starts shells on the engine's machine."""

    def __init__(self, shell_command: Sequence[str] = ("/bin/sh",)) -> None:
        self._shell_command = shell_command
        self._channels = SubprocessChannelGroup()

    def connect(self, prompt_user: PromptCallback) -> None:
        """A local shell needs no login."""

    def open_channel(self) -> Channel:
        return self._channels.open_channel(self._shell_command)

    def close(self) -> None:
        self._channels.close()
