import os
import shutil
import subprocess

import pytest

from sitepilot_engine.transport.subprocess_channel import LocalTransport
from tests.support.servers import require_or_skip
from tests.support.staging import StagingFixture


def build_shell_command(name, directory):
    """Return the argv of the shell `name`. For busybox, PATH holds only its applets, linked in `directory`."""
    require_or_skip(shutil.which(name), name)
    if name != "busybox":
        return [name]
    directory.mkdir()
    for applet in subprocess.check_output(["busybox", "--list"], text=True).split():
        os.symlink(shutil.which("busybox"), directory / applet)
    return ["env", f"PATH={directory}", "sh"]


@pytest.fixture(params=["dash", "bash", "busybox"])
def staging(request, tmp_path):
    shell_command = build_shell_command(request.param, tmp_path / "applets")
    transport = LocalTransport(shell_command)
    yield StagingFixture(tmp_path, transport, shell_command)
    transport.close()


@pytest.fixture
def default_staging(tmp_path):
    """A fixture with the default shell, for behaviour that does not depend on the shell."""
    transport = LocalTransport()
    yield StagingFixture(tmp_path, transport)
    transport.close()
