"""Serves the control socket, with a thread for each connection. These threads never access the core's state."""

import logging
import queue
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import msgspec

from sitepilot_engine.errors import NotFoundError, RunStateError, UsageError, suggest_nearest
from sitepilot_engine.model.rpc_messages import (
    CONTROL_PROTOCOL_VERSION,
    AddTasksRequest,
    AnswerPromptRequest,
    ApplyActionRequest,
    ListPromptsRequest,
    LoginRequest,
    ReleaseRunRequest,
    ReloadRequest,
    RpcEnvelope,
    RpcRequest,
    RpcResponse,
    RunScriptRequest,
)
from sitepilot_engine.runtime.event_loop import Engine, LoopCall
from sitepilot_engine.site_io.session import LOG_SHELL_NAME
from sitepilot_engine.site_io.site_driver import SiteDriver
from sitepilot_engine.transport.interface import ConnectionFailure
lazy from sitepilot_engine.runtime.reload import prepare_reload

_JOIN_TIMEOUT_SECONDS = 2
_SHUTDOWN_POLL_INTERVAL_SECONDS = 0.1

_logger = logging.getLogger(__name__)


@contextmanager
def serve_requests(listener: socket.socket, engine: Engine) -> Iterator[None]:
    """Handle requests inside the block. On exit, send the responses that are ready and join every thread."""
    shutdown_event = threading.Event()
    connections: dict[threading.Thread, socket.socket] = {}

    def accept_connections() -> None:
        with suppress(OSError):  # the listener is shut down on exit
            while True:
                connection = listener.accept()[0]
                for finished_thread in [thread for thread in connections if not thread.is_alive()]:
                    del connections[finished_thread]
                arguments = (connection, engine, shutdown_event)
                thread = threading.Thread(target=_handle_connection, args=arguments, name="rpc", daemon=True)
                thread.start()
                connections[thread] = connection

    accept_thread = threading.Thread(target=accept_connections, name="control", daemon=True)
    accept_thread.start()
    try:
        yield
    finally:
        shutdown_event.set()
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)
        listener.close()
        accept_thread.join(_JOIN_TIMEOUT_SECONDS)
        for thread, connection in list(connections.items()):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RD)
            thread.join(_JOIN_TIMEOUT_SECONDS)


def _handle_connection(connection: socket.socket, engine: Engine, shutdown_event: threading.Event) -> None:
    with connection:
        try:
            response = _handle_message(connection.makefile("rb").read(), engine, shutdown_event)
            connection.sendall(msgspec.msgpack.encode(response))
        except OSError as error:
            _logger.info("control connection closed without a response: %r", error)


def _handle_message(message: bytes, engine: Engine, shutdown_event: threading.Event) -> RpcResponse:
    try:
        return _handle_request(_decode_request(message), engine, shutdown_event)
    except (UsageError, ConnectionFailure) as error:
        return RpcResponse(error_message=str(error))


def _decode_request(message: bytes) -> RpcRequest:
    try:
        envelope = msgspec.msgpack.decode(message, type=RpcEnvelope)
        if envelope.version != CONTROL_PROTOCOL_VERSION:
            raise RunStateError(
                f"The run's engine uses control protocol {CONTROL_PROTOCOL_VERSION}, but this command uses "
                f"{envelope.version}. Use the version of sitepilot that started the engine."
            )
        request: RpcRequest = msgspec.msgpack.decode(envelope.request, type=RpcRequest)
    except msgspec.DecodeError as error:
        raise RunStateError(f"The run's engine cannot decode the request: {error}.") from None
    return request


def _handle_request(request: RpcRequest, engine: Engine, shutdown_event: threading.Event) -> RpcResponse:
    match request:
        case ApplyActionRequest():
            return _call_on_loop(
                engine, partial(engine.apply_action, request.action, request.request_id), shutdown_event
            )
        case ReloadRequest():
            return _call_on_loop(engine, prepare_reload(engine, request), shutdown_event)
        case AddTasksRequest():
            return _call_on_loop(engine, partial(_add_tasks, engine, request), shutdown_event)
        case ReleaseRunRequest():
            return _call_on_loop(engine, partial(_release_run, engine), shutdown_event)
        case RunScriptRequest():
            return _run_site_script(request, _get_site_driver(engine, request.site))
        case ListPromptsRequest():
            return RpcResponse(login_prompts=engine.prompt_relay.poll_prompts())
        case AnswerPromptRequest():
            _get_site_driver(engine, request.site)
            engine.prompt_relay.answer_prompt(request.site, request.text)
        case LoginRequest():
            site_driver = _get_site_driver(engine, request.site)
            engine.prompt_relay.poll_prompts()  # the client will respond to this login's prompts
            site_driver.request_login()
    return RpcResponse()


def _get_site_driver(engine: Engine, site: str) -> SiteDriver:
    if site not in engine.site_drivers:
        raise NotFoundError(f'There is no site "{site}".{suggest_nearest(site, engine.site_drivers)}')
    return engine.site_drivers[site]


def _add_tasks(engine: Engine, request: AddTasksRequest) -> str:
    engine.replace_catalog(engine.catalog.add_tasks(request.groups))
    return ""


def _release_run(engine: Engine) -> str:
    if engine.state.is_open:
        raise RunStateError(f"Another script is using the run in {engine.run_directory.path}. Name another `run`.")
    engine.stop()
    return ""


def _call_on_loop(engine: Engine, call: LoopCall, shutdown_event: threading.Event) -> RpcResponse:
    """Raise ConnectionAbortedError if the engine exits without a result, so that the client retransmits the request."""
    results: queue.SimpleQueue[str | UsageError] = queue.SimpleQueue()
    engine.enqueue_call(call, results.put)
    while not (shutdown_event.is_set() and results.empty()):
        with suppress(queue.Empty):
            result = results.get(timeout=_SHUTDOWN_POLL_INTERVAL_SECONDS)
            return RpcResponse(text=result) if isinstance(result, str) else RpcResponse(error_message=str(result))
    raise ConnectionAbortedError


def _run_site_script(request: RunScriptRequest, site_driver: SiteDriver) -> RpcResponse:
    site_driver.start()
    if not site_driver.wait_until_connected(request.connect_timeout_seconds):
        raise RunStateError(f"{request.site} is unreachable.")
    result = site_driver.session.run_script(LOG_SHELL_NAME, request.script, request.timeout_seconds)
    return RpcResponse(script_result=result)
