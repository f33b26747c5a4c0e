"""A shared file system with the caching and the deferred errors of NFS."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.servers import require_or_skip
from tests.support.waiting import wait_until

BIND_AND_EXECUTE = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'


def _succeeds(*command):
    return shutil.which(command[0]) and subprocess.run(command, capture_output=True).returncode == 0


class CachingFileSystem:
    """One `backing_directory`, with a separate mount, and so a separate cache, for each host.

    - Attributes and look-ups, also negative ones, are cached for `cache_seconds`.
    - Opening a file revalidates its attributes and data. Opening a directory drops its negative entries.
    - Each request to the server takes `latency_seconds`.
    - Over quota, a write that needs a new 4096-byte block succeeds, its data is lost, and close() fails with EDQUOT.

    Unlike on NFS, a write reaches the server at once, and appends from two hosts do not overwrite each other.
    """

    def __init__(self, cache_seconds=60, latency_seconds=0):
        require_or_skip(os.getuid() == 0 and os.access("/dev/fuse", os.W_OK), "root and /dev/fuse")
        require_or_skip(_succeeds("unshare", "--mount", "true"), "permission to mount")
        require_or_skip(
            shutil.which("cc") and _succeeds("pkg-config", "fuse3"), "a C compiler, pkg-config and libfuse3's headers"
        )
        self.cache_seconds, self.latency_seconds = cache_seconds, latency_seconds

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            self._directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="caching-", dir="/tmp")))
            self.backing_directory = self._directory / "backing"
            self.shared_directory = self._directory / "shared"  # empty, except under `get_launcher`
            self._quota_flag = self._directory / "quota-exceeded"
            self._program = self._directory / "client"
            self.backing_directory.mkdir()
            self.shared_directory.mkdir()
            flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True).split()
            source = Path(__file__).with_suffix(".c")
            # libgcc_s cannot be loaded after chroot(), and pthread_cancel() needs it.
            subprocess.run(["cc", source, "-o", self._program, *flags, "-Wl,--no-as-needed", "-lgcc_s"], check=True)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def mount(self, host):
        """Return the mount point of `host`, which is mounted on first use."""
        mount_point = self._directory / f"host-{host}"
        if not mount_point.exists():
            mount_point.mkdir()
            arguments = self.backing_directory, self._quota_flag, self.cache_seconds, self.latency_seconds, mount_point
            with (self._directory / f"requests-{host}").open("a") as log:
                client = subprocess.Popen([self._program, *map(str, arguments)], stdout=log, start_new_session=True)
            self._cleanup.callback(subprocess.run, ["umount", "--lazy", mount_point])
            self._cleanup.callback(client.wait)
            self._cleanup.callback(client.kill)
            wait_until(lambda: client.poll() is not None or mount_point.is_mount())
            assert client.poll() is None, f"mounting {mount_point} failed with exit status {client.returncode}"
        return mount_point

    def get_launcher(self, host):
        """Return a command prefix that runs its arguments with the mount of `host` at `shared_directory`."""
        paths = str(self.mount(host)), str(self.shared_directory)
        return ["unshare", "--mount", "sh", "-c", BIND_AND_EXECUTE, "sh", *paths]

    def read_requests(self):
        """Return a line with the operation and the path of each request so far, by host."""
        logs = self._directory.glob("requests-*")
        return {log.name.removeprefix("requests-"): log.read_bytes().splitlines() for log in logs}

    @contextlib.contextmanager
    def exceed_quota(self):
        self._quota_flag.touch()
        try:
            yield
        finally:
            self._quota_flag.unlink()
