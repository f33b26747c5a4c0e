"""The socket that paramiko uses: a TCP connection, or the standard streams of a ProxyJump or ProxyCommand process."""

import socket
from contextlib import suppress

from sitepilot_engine.transport.interface import ConnectionFailure
from sitepilot_engine.transport.ssh.config import SshConfig
from sitepilot_engine.transport.ssh.helper_process import SshHelperProcess

_READ_SIZE_BYTES = 1 << 18
_POLL_INTERVAL_SECONDS = 0.5
_ADDRESS_FAMILIES = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}


class BufferedSocket:
    """Adds read buffering, which paramiko lacks, and raises EOFError after `timeout_seconds` without traffic."""

    def __init__(self, config: SshConfig) -> None:
        self.helper_process: SshHelperProcess | None = None
        self.timeout_seconds: float | None = None  # None during the login, which may wait for the user
        self._buffer = b""
        self._offset = 0
        self._closed = False  # paramiko reads this attribute by name
        # Counted in poll intervals, so that time for which the engine is suspended does not count.
        self._receive_idle_seconds = self._send_idle_seconds = 0.0
        self._config = config
        self._socket = socket.socket()  # placeholder until `connect` selects the socket type

    def connect(self) -> None:
        config = self._config
        if command := _build_proxy_command(config):
            self.helper_process = SshHelperProcess(config)
            self.helper_process.start(command)
            self._replace_socket(self.helper_process.socket)
        else:
            try:
                self._connect_tcp()
            except (OSError, UnicodeError) as error:
                reason = getattr(error, "strerror", None) or error
                raise ConnectionFailure(f"cannot reach {config.hostname} port {config.port}: {reason}") from error
        self._socket.settimeout(_POLL_INTERVAL_SECONDS)

    def settimeout(self, timeout_seconds: float | None) -> None:
        """Ignore paramiko's timeout: idle time is counted in units of _POLL_INTERVAL_SECONDS."""

    def recv(self, size: int) -> bytes:
        if self._offset == len(self._buffer):
            try:
                self._buffer, self._offset = self._socket.recv(_READ_SIZE_BYTES), 0
            except TimeoutError:
                self._receive_idle_seconds += _POLL_INTERVAL_SECONDS
                self._enforce_idle_timeout(self._receive_idle_seconds)
                raise
            self._receive_idle_seconds = 0
        data = self._buffer[self._offset : self._offset + size]
        self._offset += len(data)
        return data

    def send(self, data: bytes) -> int:
        try:
            sent_count = self._socket.send(data)
        except TimeoutError:
            self._send_idle_seconds += _POLL_INTERVAL_SECONDS
            self._enforce_idle_timeout(self._send_idle_seconds)
            raise
        self._send_idle_seconds = 0
        return sent_count

    def close(self) -> None:
        """Shut down the socket, which wakes blocked calls. The descriptor stays open until `release_resources`."""
        self._closed = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def release_resources(self) -> None:
        self.close()
        self._socket.close()
        if self.helper_process:
            self.helper_process.close()

    def _connect_tcp(self) -> None:
        """Connect like socket.create_connection, except that `close` interrupts the attempt."""
        config = self._config
        family = _ADDRESS_FAMILIES.get(config["addressfamily"], socket.AF_UNSPEC)
        addresses = socket.getaddrinfo(config.hostname, config.port, family, socket.SOCK_STREAM)
        for attempt_number, (family, *_, address) in enumerate(addresses, 1):
            try:
                self._replace_socket(socket.socket(family))
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._socket.settimeout(config.connect_timeout_seconds)
                self._socket.connect(address)
                return
            except OSError:
                if attempt_number == len(addresses):
                    raise

    def _replace_socket(self, new_socket: socket.socket) -> None:
        self._socket.close()
        self._socket = new_socket
        if self._closed:
            raise ConnectionFailure("the connection was closed")

    def _enforce_idle_timeout(self, idle_seconds: float) -> None:
        if self.timeout_seconds is not None and idle_seconds > self.timeout_seconds:
            self.close()
            raise EOFError


def _build_proxy_command(config: SshConfig) -> list[str]:
    if jump_hosts := config.expand_tokens(config["proxyjump"]):
        # Use `ssh -W` as OpenSSH does, so that each hop has its own options, master and Kerberos ticket.
        earlier_hops, _, last_hop = jump_hosts.rpartition(",")
        jump_options = ["-J", earlier_hops] if earlier_hops else []
        target = f"[{config.hostname}]:{config.port}"
        options = ["-oLogLevel=ERROR", "-oNumberOfPasswordPrompts=1"]
        return [*config.ssh_command, *options, *jump_options, "-W", target, "--", _format_destination(last_hop)]
    if command := config["proxycommand"]:
        return ["/bin/sh", "-c", config.expand_tokens(command)]
    return []


def _format_destination(hop: str) -> str:
    return f"ssh://{hop}" if ":" in hop and not hop.startswith("ssh://") else hop
