"""A real sshd on a free loopback port, with its own keys, home directory, known_hosts and client configuration."""

import json
import os
import pwd
import re
import shutil
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.servers import require_or_skip
from tests.support.servers.latency_relay import LatencyRelay
from tests.support.waiting import wait_until

SSHD_PATH = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin")


def generate_key_pair(path, key_type="ed25519", passphrase=""):
    """Write a key pair to `path` and `path`.pub, and return the public key line."""
    fast_options = ["-a", "1", *(["-b", "2048"] if key_type == "rsa" else [])]
    subprocess.run(
        ["ssh-keygen", "-q", "-t", key_type, *fast_options, "-N", passphrase, "-C", "", "-f", path], check=True
    )
    return Path(f"{path}.pub").read_text()


def _list_processes():
    output = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,comm="], text=True)
    return [
        (int(pid), int(parent_pid), "".join(name)) for pid, parent_pid, *name in map(str.split, output.splitlines())
    ]


def _kill_processes(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return bool(pids)


class SshServer:
    """`env` is added to each session. Lines of `extra_config` override the sshd options of the same name.

    Setting `user` requires root; the account must exist and have access to `directory`.
    """

    def __init__(self, directory, *, env=None, extra_config="", user=None, round_trip_seconds=None, host="cluster"):
        require_or_skip(SSHD_PATH, "OpenSSH's sshd")
        self.directory = Path(directory).absolute()
        self.host = host
        self.user = user or pwd.getpwuid(os.getuid()).pw_name
        require_or_skip(not pwd.getpwnam(self.user).pw_shell.endswith(("nologin", "false")), "a login shell")
        self.home = self.directory / "home"
        self.key = self.directory / "client_key"
        self.host_key = self.directory / "host_key"
        self.authorized_keys = self.directory / "authorized_keys"
        self.known_hosts = self.directory / "known_hosts"
        self.ssh_config = self.directory / "ssh_config"
        self.log = self.directory / "sshd.log"
        self.site_toml = f'host = "{host}"\nssh_config = {json.dumps(str(self.ssh_config))}\n'
        self.launcher = []  # a command prefix that execs its arguments, such as `unshare`
        self._process = None

        # A bound socket that does not listen reserves the port while sshd is stopped.
        self._port_reservation = socket.socket()
        self._port_reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port_reservation.bind(("127.0.0.1", 0))
        self._listen_port = self._port_reservation.getsockname()[1]
        self.relay = None if round_trip_seconds is None else LatencyRelay(self._listen_port, round_trip_seconds)
        self.port = self.relay.port if self.relay else self._listen_port

        self.home.mkdir(parents=True, exist_ok=True)
        if user:
            shutil.chown(self.home, user)
        self.log.touch()
        generate_key_pair(self.key)
        self.accept_key()
        self.known_hosts.write_text(f"[127.0.0.1]:{self.port} {generate_key_pair(self.host_key)}")
        self.configure_client()
        self._configure_server({"HOME": self.home, **(env or {})}, extra_config)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._port_reservation.close()
        if self.relay:
            self.relay.close()

    def start(self):
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        start_count = self._count_log_lines("Server listening")
        command = [*self.launcher, SSHD_PATH, "-D", "-f", self.directory / "sshd_config", "-E", self.log]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        wait_until(lambda: self._count_log_lines("Server listening") > start_count or self._process.poll() is not None)
        assert self._process.poll() is None, self.log.read_text()

    def stop(self):
        """Stop listening and drop all connections."""
        if self._process:
            self._process.send_signal(signal.SIGSTOP)  # prevents a new connection between the next two steps
            self.drop_connections()
            self._process.kill()
            self._process.wait()
            self._process = None

    def drop_connections(self):
        """Kill each connection's sshd process, but not its descendants. Return whether there was any."""
        return _kill_processes(self.list_connection_pids())

    def kill_sessions(self):
        """Kill each connection's shells, as a login node's process limiter does. Return whether there was any."""
        connection_pids = self.list_connection_pids()
        return _kill_processes(
            [
                pid
                for pid, parent_pid, _ in _list_processes()
                if parent_pid in connection_pids and pid not in connection_pids
            ]
        )

    def list_connection_pids(self):
        """Return the pids of the sshd processes that serve connections."""
        if not self._process:
            return []
        processes = _list_processes()
        sshd_pids = [self._process.pid]
        for parent_pid in sshd_pids:
            sshd_pids += [pid for pid, ppid, name in processes if ppid == parent_pid and "sshd" in name]
        return sshd_pids[1:]

    def count_logins(self):
        return self._count_log_lines(r"Accepted \S+ for ")

    def count_failed_logins(self):
        """Return the number of keys, passwords and one-time codes that sshd has rejected."""
        return self._count_log_lines("Failed (?!none)")

    def accept_key(self):
        shutil.copy(f"{self.key}.pub", self.authorized_keys)

    def refuse_key(self):
        self.authorized_keys.write_text("")

    def configure_client(self, **options):
        """Rewrite `ssh_config` with the default options, extended or overridden by `options`."""
        defaults = {
            "HostName": "127.0.0.1",
            "Port": self.port,
            "User": self.user,
            "IdentityFile": f'"{self.key}"',
            "IdentitiesOnly": "yes",
            "IdentityAgent": "none",
            "UserKnownHostsFile": f'"{self.known_hosts}"',
            "GlobalKnownHostsFile": "/dev/null",
            "UpdateHostKeys": "no",
        }
        lines = "".join(f"  {name} {value}\n" for name, value in (defaults | options).items())
        self.ssh_config.write_text(f"Host {self.host}\n{lines}")

    def _configure_server(self, env, extra_config):
        defaults = {
            "ListenAddress": f"127.0.0.1:{self._listen_port}",
            "HostKey": f'"{self.host_key}"',
            "PidFile": "none",
            "AuthorizedKeysFile": f'"{self.authorized_keys}"',
            "AllowUsers": self.user,
            "UsePAM": "no",
            "PasswordAuthentication": "no",
            "KbdInteractiveAuthentication": "no",
            "StrictModes": "no",
            "PermitUserRC": "no",
            "ForceCommand": 'cd && eval "$SSH_ORIGINAL_COMMAND"',  # sshd starts in the account's real home
            "LogLevel": "VERBOSE",
            "SetEnv": " ".join(json.dumps(f"{name}={value}", ensure_ascii=False) for name, value in env.items()),
        }
        if (
            b"persourcepenalties" in Path(SSHD_PATH).read_bytes()
        ):  # from 9.8, sshd blocks an address after failed logins
            defaults["PerSourcePenalties"] = "no"
        overridden_names = {line.split()[0].lower() for line in extra_config.splitlines() if line.strip()}
        lines = "".join(f"{name} {value}\n" for name, value in defaults.items() if name.lower() not in overridden_names)
        (self.directory / "sshd_config").write_text(f"{lines}{extra_config}\n")

    def _count_log_lines(self, prefix_pattern):
        return sum(bool(re.match(prefix_pattern, line)) for line in self.log.read_text(errors="replace").splitlines())
