"""The default SSH transport: OpenSSH if the host's options or an open ControlMaster require it, else paramiko."""

import logging
import threading

from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.transport.interface import Channel
from sitepilot_engine.transport.ssh.config import SshConfig
from sitepilot_engine.transport.ssh.openssh import OpenSshTransport, has_open_master
from sitepilot_engine.transport.ssh.options import requires_openssh
from sitepilot_engine.transport.ssh.paramiko_client.transport import ParamikoTransport

_logger = logging.getLogger(__name__)


class AutomaticTransport:
    """Selects the client at each login, since the user may have opened a master or edited the configuration."""

    def __init__(self, host: str, config_path: str = "") -> None:
        self._host = host
        self._config_path = config_path
        self._connect_lock = threading.Lock()
        self._paramiko = ParamikoTransport(host, config_path)
        self._openssh = OpenSshTransport(host, config_path)
        self._selected_transport: ParamikoTransport | OpenSshTransport = self._paramiko

    def connect(self, prompt_user: PromptCallback) -> None:
        with self._connect_lock:
            if self._selected_transport.is_connected():
                return
            self._selected_transport.close()
            config = SshConfig(self._host, self._config_path)
            self._selected_transport = (
                self._openssh if requires_openssh(config) or has_open_master(config) else self._paramiko
            )
            _logger.info("connecting to %s with %s", self._host, type(self._selected_transport).__name__)
            self._selected_transport.connect(prompt_user)

    def open_channel(self) -> Channel:
        return self._selected_transport.open_channel()

    def close(self) -> None:
        self._selected_transport.close()
