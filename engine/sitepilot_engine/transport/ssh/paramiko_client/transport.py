"""The paramiko transport: one SSH connection with keepalives, which multiplexes all channels to a site."""

import logging
import threading
from contextlib import suppress

import paramiko
from paramiko.ssh_exception import IncompatiblePeer

from sitepilot_engine import formatting
from sitepilot_engine.model.login_prompts import LoginPrompt, PromptCallback, decline_prompt
from sitepilot_engine.transport.interface import Channel, ConnectionFailure, LoginRequiredError
from sitepilot_engine.transport.ssh.config import START_SHELL_COMMAND, SshConfig
from sitepilot_engine.transport.ssh.options import find_security_options
from sitepilot_engine.transport.ssh.paramiko_client.authentication import Authenticator
from sitepilot_engine.transport.ssh.paramiko_client.buffered_socket import BufferedSocket
from sitepilot_engine.transport.ssh.paramiko_client.channel import CONNECTION_ERRORS, SessionChannel
from sitepilot_engine.transport.ssh.paramiko_client.key_loader import KeyLoader
from sitepilot_engine.transport.ssh.paramiko_client.known_hosts import KnownHosts

_logger = logging.getLogger(__name__)

_WINDOW_BYTES = 8 << 20  # per-channel limit on unread data: 160 MB/s at a round trip of 50 ms
_MAX_PACKET_BYTES = 1 << 17
_OPEN_TIMEOUT_SECONDS = 30
_DISABLED_TIMEOUT_SECONDS = 86400  # paramiko's timeouts would expire during a jump host's prompt

# paramiko logs a traceback for each error that it also raises.
logging.getLogger("paramiko").addHandler(logging.NullHandler())
logging.getLogger("paramiko").propagate = False


class _SshConnection(paramiko.Transport):
    def __init__(self, config: SshConfig) -> None:
        self._host = config.host
        self.known_hosts = KnownHosts(config)
        self.buffered_socket = BufferedSocket(config)
        self.handshake_done = threading.Event()  # set on success and on failure
        self.disconnected = threading.Event()
        self.keepalive_thread: threading.Thread | None = None
        super().__init__(self.buffered_socket, _WINDOW_BYTES, _MAX_PACKET_BYTES)  # type: ignore[arg-type]
        self.banner_timeout = self.handshake_timeout = _DISABLED_TIMEOUT_SECONDS
        options = self.get_security_options()
        # GCM encrypts and authenticates in one pass, at twice the speed. OpenSSH disables CBC by default.
        ciphers = (cipher for cipher in options.ciphers if "cbc" not in cipher)
        options.ciphers = sorted(ciphers, key=lambda cipher: "gcm" not in cipher)

    @property
    def preferred_keys(self) -> tuple[str, ...]:
        return self.known_hosts.sort_algorithms(super().preferred_keys)

    def _parse_disconnect(self, message: paramiko.Message) -> None:
        """Raise a disconnect message during authentication as LoginRequiredError. paramiko only logs it."""
        if self.initial_kex_done and not self.is_authenticated():
            message.get_int()
            reason = formatting.get_last_line(message.get_binary().decode(errors="replace"))
            self.saved_exception = LoginRequiredError(f"{self._host} refused the login: {reason}")

    def send_keepalives(self, interval_seconds: float) -> None:
        """Request a reply every `interval_seconds`, so that an idle socket indicates a lost connection."""
        with suppress(*CONNECTION_ERRORS):
            while not self.disconnected.wait(interval_seconds) and self.is_active():
                self.global_request("keepalive@openssh.com")

    def disconnect(self) -> None:
        self.disconnected.set()
        self.handshake_done.set()
        self.buffered_socket.close()
        self.close()
        if self.is_alive():
            self.join(1)  # the descriptor must not be reused while the reader thread runs
        if self.keepalive_thread:
            self.keepalive_thread.join(1)
        self.buffered_socket.release_resources()


class ParamikoTransport:
    def __init__(self, host: str, config_path: str = "") -> None:
        self._host = host
        self._config_path = config_path
        self._connect_lock = threading.Lock()
        self._key_loader = KeyLoader()
        self._connection: _SshConnection | None = None
        self._overflow_transport: ParamikoTransport | None = None  # a second login, for sessions beyond MaxSessions
        self._has_opened_channel = False

    def connect(self, prompt_user: PromptCallback) -> None:
        with self._connect_lock:
            if self.is_connected():
                return
            self.close()
            config = SshConfig(self._host, self._config_path)
            if options := find_security_options(config):
                raise LoginRequiredError(
                    f'the SSH configuration of {self._host} sets {", ".join(options)}, which transport = "paramiko" '
                    "cannot enforce. Remove `transport` from the site, so that OpenSSH is used."
                )
            self._connection = connection = _SshConnection(config)
            self._overflow_transport = ParamikoTransport(self._host, self._config_path)

            def prompt_and_disable_overflow(prompt: LoginPrompt) -> str | None:
                if prompt.is_secret:
                    self._overflow_transport = None
                return prompt_user(prompt)

            try:
                connection.known_hosts.verify_host_key(
                    self._perform_handshake(connection, config, prompt_and_disable_overflow), prompt_user
                )
                Authenticator(connection, config, self._key_loader, prompt_and_disable_overflow).authenticate()
            except BaseException:
                connection.disconnect()
                raise
            connection.buffered_socket.timeout_seconds = config.keepalive_interval_seconds * (
                config.max_missed_keepalives + 1
            )
            thread = threading.Thread(
                target=connection.send_keepalives, args=[config.keepalive_interval_seconds], daemon=True
            )
            thread.start()
            connection.keepalive_thread = thread

    def is_connected(self) -> bool:
        connection = self._connection
        return connection is not None and connection.is_authenticated()

    def open_channel(self) -> Channel:
        connection = self._connection
        if not connection or not connection.is_authenticated():
            raise ConnectionFailure(f"not connected to {self._host}")
        try:
            session = connection.open_session(timeout=_OPEN_TIMEOUT_SECONDS)
            session.exec_command(START_SHELL_COMMAND)
        except paramiko.ChannelException:
            return self._open_overflow_channel()
        except CONNECTION_ERRORS as error:
            raise ConnectionFailure(f"cannot start a shell on {self._host}: {_describe_error(error)}") from error
        self._has_opened_channel = True
        return SessionChannel(session)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.disconnect()
        if overflow_transport := self._overflow_transport:
            overflow_transport.close()

    def _open_overflow_channel(self) -> Channel:
        """Open a channel on a second connection, unless its login needs a secret or has been refused."""
        if self._has_opened_channel and (overflow_transport := self._overflow_transport):
            try:
                overflow_transport.connect(decline_prompt)
                return overflow_transport.open_channel()
            except LoginRequiredError as error:
                _logger.warning("additional login to %s failed: %s", self._host, error)
                self._overflow_transport = None
        raise ConnectionFailure(f"{self._host} refused an additional session; its MaxSessions may be too low")

    def _perform_handshake(
        self, connection: _SshConnection, config: SshConfig, prompt_user: PromptCallback
    ) -> paramiko.PKey:
        connection.buffered_socket.connect()
        connection.start_client(connection.handshake_done)
        if helper_process := connection.buffered_socket.helper_process:
            helper_process.relay_prompts(connection.handshake_done.is_set, prompt_user)
        elif not connection.handshake_done.wait(config.connect_timeout_seconds):
            raise ConnectionFailure(
                f"cannot reach {self._host}: "
                f"timed out after {formatting.format_duration(config.connect_timeout_seconds)}"
            )
        try:
            return connection.get_remote_server_key()
        except CONNECTION_ERRORS as error:
            cause = connection.get_exception()
            if helper_process and not isinstance(cause, IncompatiblePeer):
                raise helper_process.build_exit_error() from error
            raise ConnectionFailure(f"cannot reach {self._host}: {_describe_error(cause)}") from error


def _describe_error(error: BaseException | None) -> str:
    if isinstance(error, IncompatiblePeer):
        return f'{error}. Try transport = "openssh".'
    return formatting.get_last_line(str(error or "")) or "the connection was closed"
