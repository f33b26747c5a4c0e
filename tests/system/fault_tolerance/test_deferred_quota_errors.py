"""Runs whose work directory caches attributes and reports a full quota only at close(), as NFS does."""

import pytest

from sitepilot_engine.model.plan import Site
from sitepilot_engine.site_io.session import SiteSession
from tests.integration.staging.conftest import build_shell_command
from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group
from tests.support.servers.caching_file_system import CachingFileSystem
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def file_system():
    with CachingFileSystem(cache_seconds=3600) as file_system:
        yield file_system


@pytest.fixture
def session(file_system, tmp_path, monkeypatch):
    """A session on the login node whose utilities are busybox's, which ignore errors from close()."""
    build_shell_command("busybox", tmp_path / "applets")
    monkeypatch.setenv("PATH", str(tmp_path / "applets"))
    session = SiteSession(Site(name="here", workdir=str(file_system.mount("login"))), tmp_path.name, tmp_path)
    session.connect(lambda _: None)
    session.prepare_root_directory()
    yield session
    session.close()


def test_can_write_detects_error_at_close(file_system, session):
    assert session.can_write()
    with file_system.exceed_quota():
        assert not session.can_write()


def test_read_log_bypasses_negative_lookup_cache(file_system, session):
    log_directory = file_system.backing_directory / session.root_directory.rpartition("/")[2] / "attempts/0"
    log_directory.mkdir(parents=True)
    assert session.read_log(1, "out", 0, 100) == (b"", 0)
    (log_directory / "1.out").write_text("result")
    assert session.read_log(1, "out", 0, 100) == (b"result", 6)


def test_output_lost_at_close_is_not_a_success_after_the_quota_is_freed(harness, file_system):
    harness.add_local_site(workdir=str(file_system.mount("login")), slots=1)
    harness.write_run_file(make_task_group(f"{WAIT_FOR_RELEASE_COMMAND}; echo result >out", outputs=["out"]), retries=1)
    harness.start_engine()
    harness.wait_for_starts(1)
    harness.kill_engine()
    with file_system.exceed_quota():
        harness.release_tasks()
        journal_pattern = "*/jobs/*/*/journal"
        wait_until(
            lambda: any(
                "end" in path.read_text().split() for path in file_system.backing_directory.glob(journal_pattern)
            )
        )
    harness.start_engine("resume")
    harness.wait_for_exit()
    assert (harness.work_directory / "out").read_text() == "result\n"
    assert "quota" in harness.get_attempts()["t"][0]["reason"]
