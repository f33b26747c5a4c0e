"""The base class of real servers that have no package, and so are started by hand on this machine."""

import contextlib
import fcntl
import os
import re
import shutil
import subprocess

from tests.support.servers import require_or_skip
from tests.support.servers.batch_server import BatchServer


class ExternalServer(BatchServer):
    """Jobs run as SITEPILOT_TEST_USER (pbstest by default), an account for these tests alone: its jobs are deleted.

    A subclass calls `_attach_server` in `_start_daemons`, sets `_preexisting_numbers`, and implements `_reset_server`
    and `_read_submitted_numbers`.
    """

    user = os.environ.get("SITEPILOT_TEST_USER", "pbstest")

    def __init__(self, log_directory):
        super().__init__(log_directory)
        self._cleanup = contextlib.ExitStack()

    def __exit__(self, *_):
        try:
            self._cleanup.close()
        finally:
            super().__exit__()

    def count_submissions(self):
        return len(self._read_submitted_numbers() - self._preexisting_numbers)

    def run_as_manager(self, script):
        subprocess.run(script, shell=True, check=True, env=self.env, cwd="/", stdin=subprocess.DEVNULL)

    def _attach_server(self, config_path):
        """Lock the server against concurrent tests until `__exit__`, and return the settings in `config_path`."""
        require_or_skip(os.getuid() == 0, "root, to manage the server")
        shutil.chown(self.workdir, self.user)
        fcntl.flock(self._cleanup.enter_context(config_path.open()), fcntl.LOCK_EX)
        self._cleanup.callback(self._reset_server)
        return dict(re.findall(r"^(\w+)=(.*)", config_path.read_text(), re.MULTILINE))

    def _get_process_options(self):
        return super()._get_process_options() | {"user": self.user}
