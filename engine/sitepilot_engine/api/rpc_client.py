"""Sends requests to a running engine over its control socket."""

import os
import socket
import time

import msgspec

from sitepilot_engine.errors import RunStateError, UsageError
from sitepilot_engine.formatting import format_duration
from sitepilot_engine.model.rpc_messages import CONTROL_PROTOCOL_VERSION, RpcEnvelope, RpcRequest, RpcResponse
from sitepilot_engine.store.run_directory import LockOwner, RunDirectory

RESPONSE_TIMEOUT_SECONDS = 60
_RETRY_INTERVAL_SECONDS = 0.05


class ProtocolMismatchError(RunStateError):
    """The running engine uses another version of the control protocol."""


def send_request(run_directory: RunDirectory, request: RpcRequest) -> RpcResponse | None:
    """Return the engine's response, or None if no engine is running. Raise UsageError if it rejects `request`."""
    deadline = time.monotonic() + RESPONSE_TIMEOUT_SECONDS
    envelope = RpcEnvelope(CONTROL_PROTOCOL_VERSION, msgspec.Raw(msgspec.msgpack.encode(request)))
    while owner_description := run_directory.describe_lock_owner():
        owner = run_directory.read_last_lock_owner()
        if owner and owner.host != os.uname().nodename:
            raise RunStateError(f"The run is held by {owner_description}: run this command on that host.")
        if owner and (response := _exchange_messages(owner, envelope)):
            if response.error_message:
                raise UsageError(response.error_message)
            return response
        if time.monotonic() > deadline:
            raise RunStateError(
                f"The run is held by {owner_description}, which does not respond. If it is suspended, resume that "
                "process: it will then handle the request. Or kill it, which loses nothing, and repeat the command."
            )
        time.sleep(_RETRY_INTERVAL_SECONDS)
    return None


def send_optional_request(run_directory: RunDirectory, request: RpcRequest) -> RpcResponse | None:
    """Like `send_request`, but return None for an engine with another protocol, so that read-only commands work."""
    try:
        return send_request(run_directory, request)
    except ProtocolMismatchError:
        return None


def wait_for_engine_exit(run_directory: RunDirectory, timeout_seconds: float | None = None) -> None:
    """Raise TimeoutError if an engine still holds the run after `timeout_seconds`."""
    started_at = time.monotonic()
    while run_directory.describe_lock_owner():
        if timeout_seconds is not None and time.monotonic() - started_at >= timeout_seconds:
            raise TimeoutError(f"The run has not ended within {format_duration(timeout_seconds)}. It continues.")
        time.sleep(_RETRY_INTERVAL_SECONDS)


def _exchange_messages(owner: LockOwner, envelope: RpcEnvelope) -> RpcResponse | None:
    """Return None if no response arrives, as when the engine is starting or exiting."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(RESPONSE_TIMEOUT_SECONDS)
            connection.connect(owner.socket_path)
            # Checked after connecting, because the lock file may still name an engine that has exited.
            if owner.control_protocol != CONTROL_PROTOCOL_VERSION:
                raise ProtocolMismatchError(
                    f"The run's engine (process {owner.pid} on {owner.host}) uses control protocol "
                    f"{owner.control_protocol}, but this sitepilot uses {CONTROL_PROTOCOL_VERSION}. Use the version "
                    f"that started it. Or stop it with `kill {owner.pid}`, which leaves its jobs running, and then "
                    "run `sitepilot resume`."
                )
            connection.sendall(msgspec.msgpack.encode(envelope))
            connection.shutdown(socket.SHUT_WR)
            return msgspec.msgpack.decode(connection.makefile("rb").read(), type=RpcResponse)
    except OSError, msgspec.DecodeError:
        return None
