"""A host's effective OpenSSH configuration. `ssh -G` resolves Include and Match, so no file is parsed here."""

import os
import pwd
import re
import socket
import subprocess
from contextlib import suppress

from sitepilot_engine import formatting
from sitepilot_engine.transport.interface import ConnectionFailure
from sitepilot_engine.transport.ssh.errors import format_output_tail

START_SHELL_COMMAND = "exec /bin/sh"  # the only command that the login shell parses: it may be tcsh or fish

_TOOL_TIMEOUT_SECONDS = 30
_DEFAULT_CONNECT_TIMEOUT_SECONDS = 30
_DEFAULT_KEEPALIVE_INTERVAL_SECONDS = 15


def run_ssh_tool(*command: str) -> subprocess.CompletedProcess[str]:
    """Run `command` without a controlling terminal. Raise ConnectionFailure if it cannot start or times out."""
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="surrogateescape",
            timeout=_TOOL_TIMEOUT_SECONDS,
            start_new_session=True,
        )
    except OSError as error:
        raise ConnectionFailure(
            f"cannot run {command[0]}: {error.strerror}. OpenSSH's client must be installed."
        ) from error
    except subprocess.TimeoutExpired:
        raise ConnectionFailure(
            f"{command[0]} timed out after {formatting.format_duration(_TOOL_TIMEOUT_SECONDS)}"
        ) from None


def _find_config_in_overridden_home() -> str:
    """Return $HOME/.ssh/config if it exists and $HOME is not the account's home directory, else "".

    ssh ignores $HOME, which containers often override.
    """
    config_path = os.path.expanduser("~/.ssh/config")
    with suppress(KeyError):
        if config_path == os.path.join(pwd.getpwuid(os.getuid()).pw_dir, ".ssh/config"):
            return ""
    return config_path if os.path.isfile(config_path) else ""


class SshConfig:
    """The options of one host, indexed by lower-case name."""

    def __init__(self, host: str, config_path: str) -> None:
        if host.startswith("-") or not host.isprintable() or " " in host:
            raise ConnectionFailure(
                f"{host!r} is not a valid host. Use an alias, a host name or user@name; put options in ssh_config."
            )
        self.host = host
        config_path = config_path or _find_config_in_overridden_home()
        self.ssh_command = ("ssh", "-F", config_path) if config_path else ("ssh",)
        result = run_ssh_tool(*self.ssh_command, "-G", "--", host)
        if result.returncode:
            raise ConnectionFailure(
                f"ssh cannot read its configuration for {host}: {format_output_tail(result.stderr)}"
            )
        self._options: dict[str, list[str]] = {}
        for line in result.stdout.splitlines():
            name, _, value = line.partition(" ")
            self._options.setdefault(name.lower(), []).append(value)
        self.hostname = self["hostname"]
        self.port = int(self["port"])
        self.user = self["user"]
        self.connect_timeout_seconds = int(self["connecttimeout"] or 0) or _DEFAULT_CONNECT_TIMEOUT_SECONDS
        self.keepalive_interval_seconds = int(self["serveraliveinterval"]) or _DEFAULT_KEEPALIVE_INTERVAL_SECONDS
        self.max_missed_keepalives = int(self["serveralivecountmax"]) or 3

    def __getitem__(self, name: str) -> str:
        """Return the first value of option `name`, or "" if it is unset or unknown to the installed ssh."""
        value = self._options.get(name, [""])[0]
        return "" if value == "none" else value

    def get_option_names(self) -> list[str]:
        return list(self._options)

    def get_values(self, name: str) -> list[str]:
        return self._options.get(name, [])

    def has_option(self, name: str) -> bool:
        return name in self._options

    def is_enabled(self, name: str) -> bool:
        return self[name] not in ("", "no", "false")

    def get_paths(self, name: str) -> list[str]:
        # `ssh -G` prints several paths on one line, unquoted, and a path may contain a space.
        paths = (path for value in self._options.get(name, []) for path in re.split(r" (?=[/~%])", value))
        return [self._expand_path(path) for path in paths if path != "none"]

    def expand_tokens(self, text: str) -> str:
        """Expand the ssh_config tokens in `text`, such as %h."""
        account, local_hostname = pwd.getpwuid(os.getuid()), socket.gethostname()
        alias = self.host.rpartition("@")[2]
        tokens = {
            "%": "%",
            "d": account.pw_dir,
            "h": self.hostname,
            "i": str(account.pw_uid),
            "k": self["hostkeyalias"] or alias,
            "L": local_hostname.partition(".")[0],
            "l": local_hostname,
            "n": alias,
            "p": str(self.port),
            "r": self.user,
            "u": account.pw_name,
        }
        return re.sub(r"%(.)", lambda token: tokens.get(token[1], token[0]), text)

    def _expand_path(self, text: str) -> str:
        text = re.sub(r"^~(?=/)", "%d", text)  # ssh expands ~ from the password database, not from $HOME
        return os.path.expanduser(os.path.expandvars(self.expand_tokens(text)))
