"""Transfers under full disks, dropped connections, engine kills and login banners."""

import os
import resource
import shutil
import tracemalloc
from contextlib import contextmanager

import pytest

from sitepilot_engine.model.plan import Site
from sitepilot_engine.staging.manifests import MAX_COPIED_BYTES
from sitepilot_engine.staging.stage_out.log_paths import get_local_log_path
from sitepilot_engine.staging.stage_out.output_commit import OutputCommit
from sitepilot_engine.staging.stage_out.partial_downloads import remove_partial_downloads
from sitepilot_engine.transport.factory import create_transport
from sitepilot_engine.transport.interface import ConnectionFailure
from sitepilot_engine.transport.stream import ScriptStream
from sitepilot_engine.transport.subprocess_channel import LocalTransport
from tests.support.servers import require_or_skip
from tests.support.servers.sshd import SshServer
from tests.support.staging import StagingFixture, read_files, write_files

LARGE_CONTENT = "0123456789abcdef" * 2**19
BANNER_COMMAND = r"printf 'Welcome 42 \377'; printf 'quota 97\376' >&2"


@pytest.fixture(params=["paramiko", "openssh"])
def ssh_staging(request, tmp_path):
    """A site whose every session starts with a banner."""
    banner_script = tmp_path / "noisy"
    banner_script.write_text(f'{BANNER_COMMAND}\neval "$SSH_ORIGINAL_COMMAND"\n')
    with SshServer(tmp_path / "sshd", extra_config=f"ForceCommand sh {banner_script}") as sshd:
        site = Site(name="site", host=sshd.host, ssh_config=str(sshd.ssh_config), transport=request.param)
        staging = StagingFixture(tmp_path, create_transport(site))
        staging.sshd = sshd
        reconnect(staging)
        yield staging
        staging.transport.close()


def reconnect(staging):
    staging.transport.close()
    staging.transport.connect(lambda prompt: None)


@contextmanager
def inject_fault(monkeypatch, method, call_count, fault):
    """Call `fault` after `call_count` calls of the ScriptStream method named `method`."""
    original, count = getattr(ScriptStream, method), iter(range(10**9))

    def count_call(*arguments):
        if next(count) == call_count:
            fault()
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ScriptStream, method, count_call)
        yield


def test_interrupted_upload_is_repeated(ssh_staging, monkeypatch):
    write_files(ssh_staging.base_directory, {"a": "small", "big": LARGE_CONTENT})
    transfer = ssh_staging.create_transfer(["a", "big"])
    with inject_fault(monkeypatch, "write", 2, ssh_staging.sshd.drop_connections), pytest.raises(ConnectionFailure):
        ssh_staging.upload_inputs(transfer)
    reconnect(ssh_staging)
    assert read_files(ssh_staging.stage_inputs(transfer)) == {"a": "small", "big": LARGE_CONTENT}
    assert ssh_staging.count_site_copies("small") == 1


def test_interrupted_download_leaves_no_visible_files_and_can_be_repeated(ssh_staging, monkeypatch):
    files = {"a": "small", "out/big": LARGE_CONTENT * 4}
    transfer = ssh_staging.create_finished_attempt(files)
    with inject_fault(monkeypatch, "read1", 3, ssh_staging.sshd.drop_connections), pytest.raises(ConnectionFailure):
        ssh_staging.collect_outputs(transfer)
    assert not list(ssh_staging.base_directory.glob("[!.]*"))
    reconnect(ssh_staging)
    assert ssh_staging.collect_outputs(transfer) is None
    assert read_files(ssh_staging.base_directory) == files


def interrupt_download(staging, monkeypatch, transfer, byte_count):
    """Collect `transfer`, fail once `byte_count` bytes have arrived, and restart the engine."""
    with count_downloaded_bytes(monkeypatch, byte_count), pytest.raises(ConnectionFailure):
        staging.collect_outputs(transfer)
    staging.restart_engine()


@contextmanager
def count_downloaded_bytes(monkeypatch, limit=float("inf")):
    original, sizes = ScriptStream.read1, []

    def read_chunk(*arguments):
        if sum(sizes) >= limit:
            raise ConnectionFailure("the connection was lost")
        sizes.append(len(chunk := original(*arguments)))
        return chunk

    with monkeypatch.context() as patch:
        patch.setattr(ScriptStream, "read1", read_chunk)
        yield sizes


def test_interrupted_large_download_continues(staging, monkeypatch):
    files = {"a": "small", "out/first": "1" + LARGE_CONTENT * 2, "out/second": "2" + LARGE_CONTENT * 2, "z": "last"}
    transfer = staging.create_finished_attempt(files, ["a", "out", "z"])
    (staging.get_attempt_path(transfer) / "out/second").chmod(0o700)
    interrupt_download(staging, monkeypatch, transfer, 20 << 20)
    interrupt_download(staging, monkeypatch, transfer, 6 << 20)
    with count_downloaded_bytes(monkeypatch) as sizes:
        assert staging.collect_outputs(transfer) is None
    assert sum(sizes) < 7 << 20
    assert read_files(staging.base_directory) == files
    assert os.access(staging.base_directory / "out/second", os.X_OK)
    assert not list(staging.run_path.glob("partial_downloads/*"))


@pytest.mark.parametrize("new_content", ["x" * (MAX_COPIED_BYTES + 1), "short"], ids=["same size", "shorter"])
def test_partial_download_of_changed_file_is_discarded(default_staging, monkeypatch, new_content):
    transfer = default_staging.create_finished_attempt({"big": "1" + LARGE_CONTENT * 2})
    interrupt_download(default_staging, monkeypatch, transfer, 4 << 20)
    write_files(default_staging.get_attempt_path(transfer), {"big": new_content})
    assert default_staging.collect_outputs(transfer) is None
    assert read_files(default_staging.base_directory) == {"big": new_content}


def test_abandoned_partial_download_is_removed(default_staging, monkeypatch):
    transfer = default_staging.create_finished_attempt({"out/big": "1" + LARGE_CONTENT * 2})
    interrupt_download(default_staging, monkeypatch, transfer, 4 << 20)
    assert len(os.listdir(default_staging.base_directory)) == 1
    remove_partial_downloads(default_staging.run_path)
    assert os.listdir(default_staging.base_directory) == []


def test_collect_expands_tilde_in_task_directory(ssh_staging):
    write_files(ssh_staging.sshd.home, {"my work/a": "a"})
    assert ssh_staging.collect_outputs(ssh_staging.create_transfer(outputs=["a"], directory="~/my work")) is None
    assert read_files(ssh_staging.base_directory) == {"a": "a"}


def test_upload_truncated_between_members_is_rejected(staging, monkeypatch):
    write_files(staging.base_directory, {"a": "text"})
    with monkeypatch.context() as patch:
        patch.setattr(
            "sitepilot_engine.staging.stage_in.input_bundle.InputBundle.write_trailer",
            lambda self, writer: writer.finish_archive(),
        )
        assert staging.upload_inputs(staging.create_transfer(["a"])).kind == "site"
    assert read_files(staging.stage_inputs(staging.create_transfer(["a"]))) == {"a": "text"}


def test_input_truncated_during_upload_defers_only_its_attempt(default_staging, monkeypatch):
    write_files(default_staging.base_directory, {"big": "x" * (MAX_COPIED_BYTES + 1), "good": "good"})
    bad, good = default_staging.create_transfer(["big"]), default_staging.create_transfer(["good"])
    with inject_fault(monkeypatch, "write", 1, lambda: os.truncate(default_staging.base_directory / "big", 10)):
        results = default_staging.uploader.upload_inputs([bad, good])
    assert results[bad.attempt_id].kind == "unavailable"
    assert default_staging.run_command(good, results[good.attempt_id]) == 0
    assert read_files(default_staging.get_attempt_path(good)) == {"good": "good"}


def test_interrupted_large_upload_continues(ssh_staging, monkeypatch):
    content = os.urandom(MAX_COPIED_BYTES + 1)
    (ssh_staging.base_directory / "big").write_bytes(content)
    transfer = ssh_staging.create_transfer(["big"])
    with inject_fault(monkeypatch, "write", 14, ssh_staging.sshd.drop_connections), pytest.raises(ConnectionFailure):
        ssh_staging.upload_inputs(transfer)
    reconnect(ssh_staging)
    with inject_fault(monkeypatch, "write", 14, lambda: pytest.fail("the upload started again")):
        assert (ssh_staging.stage_inputs(transfer) / "big").read_bytes() == content


def test_output_deleted_during_download_fails_only_its_attempt(staging, monkeypatch):
    transfers = [staging.create_finished_attempt({f"{index}/a": "a", f"{index}/b": "b"}) for index in range(5)]
    original = ScriptStream.__init__

    def delete_then_open(*arguments):
        (staging.get_attempt_path(transfers[3]) / "3/b").unlink(missing_ok=True)
        original(*arguments)

    monkeypatch.setattr(ScriptStream, "__init__", delete_then_open)
    results = staging.collector.collect_outputs(transfers)
    assert [error and error.kind for error in results.values()] == [None, None, None, "site", None]
    assert sorted(os.listdir(staging.base_directory)) == ["0", "1", "2", "4"]


def test_upload_to_full_site_is_site_error_and_leaves_no_partial_bundle(staging):
    write_files(staging.base_directory, {"sent": "sent", "big": LARGE_CONTENT})
    staging.upload_inputs(staging.create_transfer(["sent"]))
    limited = LocalTransport(["sh", "-c", 'trap "" XFSZ; ulimit -f 100; exec "$@"', "sh", *staging.shell_command])
    full = StagingFixture(staging.temporary_directory, limited)
    results = full.uploader.upload_inputs([full.create_transfer(["sent"]), full.create_transfer(["big"])])
    limited.close()
    assert isinstance(results[1], str)
    assert results[2].kind == "site"
    assert "tar" in results[2].reason
    assert [text for path, text in read_files(staging.site_root).items() if not path.endswith("complete")] == ["sent"]
    assert read_files(staging.stage_inputs(staging.create_transfer(["big"]))) == {"big": LARGE_CONTENT}


def test_download_to_full_local_disk_is_disk_error(default_staging):
    files = {"small": "s", "big": LARGE_CONTENT}
    big, small = default_staging.create_finished_attempt(files), default_staging.create_finished_attempt({"other": "o"})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(LARGE_CONTENT) // 2, limits[1]))
    try:
        results = default_staging.collector.collect_outputs([big, small])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (results[big.attempt_id].kind, results[small.attempt_id]) == ("disk", None)
    assert os.listdir(default_staging.base_directory) == ["other"]
    assert default_staging.collect_outputs(big) is None
    assert read_files(default_staging.base_directory) == files | {"other": "o"}


def test_unwritable_run_directory_is_disk_error(default_staging):
    write_files(default_staging.base_directory, {"a": "a"})
    default_staging.run_path.touch()
    assert default_staging.upload_inputs(default_staging.create_transfer(["a"])).kind == "disk"
    assert default_staging.collect_outputs(default_staging.create_finished_attempt({"b": "b"})).kind == "disk"
    assert (
        default_staging.collector.collect_checkpoint(
            default_staging.create_finished_attempt({"c": "c"}, checkpoint=("c",)), has_crashed=False
        ).kind
        == "disk"
    )


def test_missing_site_root_is_site_error(default_staging):
    shutil.rmtree(default_staging.site_root)
    assert default_staging.collect_outputs(default_staging.create_transfer(outputs=["a"])).kind == "site"


class SimulatedKill(BaseException):
    pass


@pytest.mark.parametrize("directory_of_other_task", [".", "new", "new/deep"])
@pytest.mark.parametrize("renames", range(4))
def test_collect_is_idempotent_after_kill(default_staging, monkeypatch, renames, directory_of_other_task):
    write_files(default_staging.base_directory, {"old/notes": "mine"})
    files = {"a": "a", "old/b": "b", "new/deep/c": "c"}
    transfer = default_staging.create_finished_attempt(files)
    write_files(default_staging.site_root, {"attempts/0/1.out": "stdout"})
    original, count = os.replace, iter(range(100))

    def replace(*paths):
        if next(count) == renames:
            raise SimulatedKill
        original(*paths)

    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(os, "replace", replace)
        patch.setattr(OutputCommit, "remove_temporary_paths", lambda self: None)
        default_staging.collect_outputs(transfer)
    (default_staging.base_directory / directory_of_other_task).mkdir(parents=True, exist_ok=True)
    default_staging.restart_engine()
    assert default_staging.collect_outputs(transfer) is None
    assert read_files(default_staging.base_directory) == files | {"old/notes": "mine"}
    assert not list(default_staging.base_directory.rglob(".sitepilot*"))
    assert get_local_log_path(default_staging.run_path, 1, "out").read_text() == "stdout"


def test_large_file_transfer_uses_bounded_memory(default_staging):
    with open(default_staging.base_directory / "big", "wb") as file:
        file.truncate(64 << 20)
    transfer = default_staging.create_transfer(["big"], ["big"])
    tracemalloc.start()
    try:
        default_staging.stage_inputs(transfer)
        (default_staging.base_directory / "big").unlink()
        assert default_staging.collect_outputs(transfer) is None
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (default_staging.base_directory / "big").stat().st_size == 64 << 20
    assert peak < 16 << 20


def test_collect_and_delete_handle_permissions_of_unprivileged_user(tmp_path):
    # Root bypasses permission checks unless it drops these capabilities.
    drop_capabilities = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.getuid() == 0 else []
    require_or_skip(not drop_capabilities or shutil.which("setpriv"), "setpriv")
    staging = StagingFixture(tmp_path, LocalTransport([*drop_capabilities, "sh"]))
    secret, locked = (
        staging.create_finished_attempt({"a": "a"}),
        staging.create_finished_attempt({"locked/b": "b"}, ["locked"]),
    )
    (staging.get_attempt_path(secret) / "a").chmod(0)
    (staging.get_attempt_path(locked) / "locked").chmod(0o500)
    results = staging.collector.collect_outputs([secret, locked])
    staging.delete_attempt_files([locked.attempt_id])
    staging.transport.close()
    assert (results[secret.attempt_id].reason, results[locked.attempt_id]) == ('output "a" is not readable', None)
    assert not staging.get_attempt_path(locked).exists()
