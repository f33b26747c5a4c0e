import shutil
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from sitepilot_engine.model.login_prompts import decline_prompt
from sitepilot_engine.model.plan import Site
from sitepilot_engine.transport.factory import create_transport
from sitepilot_engine.transport.subprocess_channel import LocalTransport
from tests.support.servers import require_or_skip
from tests.support.servers.sshd import SshServer

SHELL_COMMANDS = {"dash": ["dash"], "bash": ["bash", "--posix"], "busybox": ["busybox", "sh"]}
SSH_TRANSPORT_NAMES = ["paramiko", "openssh"]


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def short_directory():
    """A world-readable directory whose path is short enough for Unix sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def start_sshd(tmp_path, exit_stack):
    return lambda host="cluster", **options: exit_stack.enter_context(SshServer(tmp_path / host, host=host, **options))


@pytest.fixture
def sshd(start_sshd):
    return start_sshd()


@pytest.fixture(params=SSH_TRANSPORT_NAMES)
def transport_name(request):
    return request.param


def _create_server_transport(server, transport_name, host=None):
    return create_transport(
        Site(name="s", host=host or server.host, ssh_config=str(server.ssh_config), transport=transport_name)
    )


@pytest.fixture
def create_ssh_transport(transport_name, exit_stack):
    """A factory of unconnected transports to a server, parametrized over the SSH clients."""
    return lambda server, host=None: exit_stack.enter_context(
        closing(_create_server_transport(server, transport_name, host))
    )


@pytest.fixture(scope="module", params=[*SHELL_COMMANDS, *SSH_TRANSPORT_NAMES])
def transport(request, tmp_path_factory):
    """A connected transport, parametrized over the local shells and the SSH clients."""
    with ExitStack() as stack:
        if command := SHELL_COMMANDS.get(request.param):
            require_or_skip(shutil.which(command[0]), command[0])
            transport = LocalTransport(command)
        else:
            transport = _create_server_transport(
                stack.enter_context(SshServer(tmp_path_factory.mktemp("sshd"))), request.param
            )
        transport.connect(decline_prompt)
        yield stack.enter_context(closing(transport))
