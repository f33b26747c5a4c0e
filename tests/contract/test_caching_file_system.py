"""The caching file system has the behaviours of NFS that other tests rely on."""

import errno
import os
import subprocess

import pytest

from tests.support.servers.caching_file_system import CachingFileSystem
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def file_system():
    with CachingFileSystem(cache_seconds=3600) as file_system:
        yield file_system


def get_paths(file_system, name):
    return file_system.mount("login") / name, file_system.mount("node") / name


def test_size_is_cached_until_the_file_is_opened(file_system):
    login_path, node_path = get_paths(file_system, "log")
    node_path.touch()
    assert login_path.stat().st_size == 0
    node_path.write_text("text")
    assert login_path.stat().st_size == 0
    login_path.open().close()
    assert login_path.stat().st_size == 4
    assert login_path.read_text() == "text"


def test_negative_lookup_is_cached_until_the_directory_is_opened(file_system):
    login_path, node_path = get_paths(file_system, "late")
    assert not login_path.exists()
    node_path.touch()
    assert not login_path.exists()
    os.close(os.open(login_path.parent, os.O_RDONLY))
    assert login_path.exists()


def test_exclusive_create_ignores_a_negative_lookup(file_system):
    login_path, node_path = get_paths(file_system, "claim")
    assert not login_path.exists()
    node_path.touch()
    with pytest.raises(FileExistsError):
        login_path.open("x")


def test_removed_file_is_cached_until_it_is_opened(file_system):
    login_path, node_path = get_paths(file_system, "removed")
    login_path.touch()
    assert login_path.exists()
    node_path.unlink()
    assert login_path.exists()
    with pytest.raises(FileNotFoundError):
        login_path.open()


def test_quota_error_is_reported_only_at_close(file_system):
    login_path, node_path = get_paths(file_system, "output")
    descriptor = os.open(node_path, os.O_WRONLY | os.O_CREAT)
    os.write(descriptor, b"x")
    with file_system.exceed_quota():
        assert os.write(descriptor, b"x" * 5000) == 5000
    with pytest.raises(OSError, check=lambda error: error.errno == errno.EDQUOT):
        os.close(descriptor)
    assert login_path.read_bytes() == b"x" * 4096


def test_launcher_binds_the_mount_at_the_shared_directory(file_system):
    subprocess.run([*file_system.get_launcher("node"), "touch", file_system.shared_directory / "bound"], check=True)
    assert (file_system.backing_directory / "bound").exists()
    assert not (file_system.shared_directory / "bound").exists()


def test_cache_entries_expire():
    with CachingFileSystem(cache_seconds=0.2, latency_seconds=0.001) as file_system:
        login_path, node_path = get_paths(file_system, "late")
        assert not login_path.exists()
        node_path.touch()
        assert wait_until(login_path.exists)
        node_path.write_text("text")
        assert wait_until(lambda: login_path.stat().st_size) == 4
