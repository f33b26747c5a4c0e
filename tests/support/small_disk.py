"""An 8 MB tmpfs in a private mount namespace, which a test can fill."""

import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.servers import require_or_skip


class SmallDisk:
    """Mounted at `path` inside the namespace, and accessible at `external_path` from outside it."""

    def __init__(self, path):
        self.path = path

    def __enter__(self):
        self.path.mkdir()
        script = 'mount -t tmpfs -o size=8m none "$1" && echo mounted && exec cat'
        self._namespace_process = subprocess.Popen(
            ["unshare", "-rm", "sh", "-c", script, "sh", self.path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        require_or_skip(self._namespace_process.stdout.readline(), "a mount namespace")
        self.external_path = Path(f"/proc/{self._namespace_process.pid}/root{self.path}")
        return self

    def __exit__(self, *_):
        self._namespace_process.communicate()

    def get_launcher(self, working_directory):
        """Return the argument prefix that runs a command inside the namespace, in `working_directory`."""
        pid = str(self._namespace_process.pid)
        return ["nsenter", "-t", pid, "-U", "-m", "--preserve-credentials", "env", "-C", str(working_directory)]

    def fill_space(self):
        with (self.external_path / "filler").open("ab", buffering=0) as filler_file, suppress(OSError):
            while True:
                filler_file.write(bytes(4096))

    def free_space(self):
        (self.external_path / "filler").unlink()
