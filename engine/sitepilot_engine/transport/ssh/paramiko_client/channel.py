"""Adapts a paramiko session to the Channel protocol."""

import threading
from contextlib import suppress

import paramiko

from sitepilot_engine.transport.interface import ConnectionFailure

CONNECTION_ERRORS = (paramiko.SSHException, OSError, EOFError)  # paramiko's exceptions for a lost connection
_READ_SIZE_BYTES = 1 << 20
_MAX_WRITE_BYTES = 1 << 15
_WRITE_POLL_SECONDS = 0.05  # interval between checks for unread output while the send window is full


class _DataReadyEvent(threading.Event):
    """Shared by the stdout and stderr buffers. `clear` is a no-op, or an empty buffer would mask the other."""

    def clear(self) -> None:
        pass

    def reset(self) -> None:
        super().clear()


class SessionChannel:
    def __init__(self, session: paramiko.Channel) -> None:
        self._session = session
        self._is_closed = False
        self._data_ready = _DataReadyEvent()
        session.in_buffer.set_event(self._data_ready)
        session.in_stderr_buffer.set_event(self._data_ready)

    def write(self, data: memoryview, timeout_seconds: float) -> int:
        self._raise_if_closed()
        self._session.settimeout(min(timeout_seconds, _WRITE_POLL_SECONDS))
        if not self._session.send_ready() and (self._session.recv_ready() or self._session.recv_stderr_ready()):
            return 0
        try:
            written_count = self._session.send(bytes(data[:_MAX_WRITE_BYTES]))
        except TimeoutError:
            return 0
        except CONNECTION_ERRORS:
            written_count = 0
        if not written_count:
            raise BrokenPipeError  # the next read distinguishes an exited shell from a lost connection
        return written_count

    def read(self, timeout_seconds: float) -> tuple[bytes, bytes]:
        self._data_ready.reset()
        if any(output := self._read_buffered_output()):
            return output
        self._data_ready.wait(timeout_seconds)
        return self._read_buffered_output()

    def end_input(self) -> None:
        with suppress(*CONNECTION_ERRORS):
            self._session.shutdown_write()

    def close(self) -> None:
        self._is_closed = True
        self._data_ready.set()
        with suppress(*CONNECTION_ERRORS):
            self._session.close()

    def _read_buffered_output(self) -> tuple[bytes, bytes]:
        self._raise_if_closed()
        session = self._session
        is_at_eof = (
            session.eof_received or session.closed
        )  # sampled before the buffers, so that no final data is missed
        try:
            stdout = session.recv(_READ_SIZE_BYTES) if session.recv_ready() else b""
            stderr = session.recv_stderr(_READ_SIZE_BYTES) if session.recv_stderr_ready() else b""
        except CONNECTION_ERRORS as error:
            raise ConnectionFailure("the connection was lost") from error
        if is_at_eof and not stdout and not stderr:
            raise EOFError if session.eof_received else ConnectionFailure("the connection was lost")
        return stdout, stderr

    def _raise_if_closed(self) -> None:
        if self._is_closed:
            raise ConnectionFailure("the connection was closed")
