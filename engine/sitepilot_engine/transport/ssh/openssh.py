"""The transport that runs the user's `ssh`, for options that paramiko lacks and for an open ControlMaster."""

import threading

from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.transport.interface import Channel, ConnectionFailure
from sitepilot_engine.transport.ssh.config import START_SHELL_COMMAND, SshConfig, run_ssh_tool
from sitepilot_engine.transport.ssh.helper_process import SshHelperProcess
from sitepilot_engine.transport.subprocess_channel import SubprocessChannelGroup

# Override options for interactive sessions that would corrupt a byte stream.
_BYTE_STREAM_OPTIONS = (
    "RequestTTY=no",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
    "PermitLocalCommand=no",
    "ForwardX11=no",
)
_NEWER_BYTE_STREAM_OPTIONS = ("ForkAfterAuthentication=no", "StdinNull=no")  # unknown to older ssh versions
# Without these, ssh opens a new connection if the master has exited.
_MULTIPLEX_ONLY_OPTIONS = ("ControlMaster=no", "ProxyCommand=false", "BatchMode=yes")


class OpenSshTransport:
    def __init__(self, host: str, config_path: str = "") -> None:
        self._host = host
        self._config_path = config_path
        self._connect_lock = threading.Lock()
        self._channels = SubprocessChannelGroup()
        self._master: SshHelperProcess | None = None  # None if disconnected or using the user's master
        self._client_command: list[str] = []

    def connect(self, prompt_user: PromptCallback) -> None:
        with self._connect_lock:
            if self.is_connected():
                return
            self.close()
            config = SshConfig(self._host, self._config_path)
            control_path = config["controlpath"] if has_open_master(config) else self._start_master(config, prompt_user)
            self._client_command = _build_ssh_command(config, *_MULTIPLEX_ONLY_OPTIONS, control_path=control_path)

    def is_connected(self) -> bool:
        client_command = self._client_command
        return bool(client_command) and _is_master_running(client_command, self._host)

    def open_channel(self) -> Channel:
        if not (client_command := self._client_command):
            raise ConnectionFailure(f"not connected to {self._host}")
        return self._channels.open_channel(
            [*client_command, "--", self._host, START_SHELL_COMMAND], terminates_on_close=True
        )

    def close(self) -> None:
        """Close all channels and the private master. A master that the user opened is left running."""
        self._client_command = []
        self._channels.close()
        master, self._master = self._master, None
        if master:
            master.close()

    def _start_master(self, config: SshConfig, prompt_user: PromptCallback) -> str:
        """Start a private ControlMaster, wait for its login, and return its control path."""
        options = [
            "ControlMaster=yes",
            "ControlPersist=no",
            "NumberOfPasswordPrompts=1",
            "LogLevel=ERROR",  # sufficient to distinguish a refused login from a network error
            f"ConnectTimeout={config.connect_timeout_seconds}",
            f"ServerAliveInterval={config.keepalive_interval_seconds}",
            f"ServerAliveCountMax={config.max_missed_keepalives}",
        ]
        if not config.is_enabled("stricthostkeychecking"):
            options.append("StrictHostKeyChecking=accept-new")  # "no" would also accept a changed key
        self._master = master = SshHelperProcess(config)
        control_path = master.directory / "master"
        try:
            master.start(
                [*_build_ssh_command(config, *options, control_path=str(control_path)), "-N", "--", self._host]
            )
            master.relay_prompts(control_path.exists, prompt_user)
        except BaseException:
            master.close()
            raise
        return str(control_path)


def has_open_master(config: SshConfig) -> bool:
    """Return whether a ControlMaster listens at the host's ControlPath."""
    control_path = config["controlpath"]
    return bool(control_path) and _is_master_running(
        _build_ssh_command(config, *_MULTIPLEX_ONLY_OPTIONS, control_path=control_path), config.host
    )


def _is_master_running(client_command: list[str], host: str) -> bool:
    return run_ssh_tool(*client_command, "-O", "check", "--", host).returncode == 0


def _build_ssh_command(config: SshConfig, *options: str, control_path: str) -> list[str]:
    supported_options = [
        option for option in _NEWER_BYTE_STREAM_OPTIONS if config.has_option(option.partition("=")[0].lower())
    ]
    return [
        *config.ssh_command,
        "-S",
        control_path,
        *(f"-o{option}" for option in (*options, *_BYTE_STREAM_OPTIONS, *supported_options)),
    ]
