"""Staging on a file system that caches attributes and look-ups, and reports quota errors only at close()."""

import shutil

import pytest

from sitepilot_engine.model.plan import Output
from sitepilot_engine.model.site_layout import WRITE_PROBE_SUFFIX, get_attempt_directory
from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.stage_in.uploader import build_stage_in_command
from sitepilot_engine.staging.stage_out.collector import OutputCollector
from sitepilot_engine.staging.stage_out.log_paths import get_local_log_path
from sitepilot_engine.staging.uncollected_files import find_uncollected_files
from tests.support.servers.caching_file_system import CachingFileSystem
from tests.support.staging import read_files, write_files


@pytest.fixture(scope="module")
def file_system():
    with CachingFileSystem(cache_seconds=3600) as file_system:
        yield file_system


@pytest.fixture
def node_root(staging, file_system, tmp_path):
    """Move `staging.site_root` to the login node's mount, and return the same directory on a compute node's mount."""
    staging.site_root = file_system.mount("login") / tmp_path.name
    staging.site_root.mkdir()
    staging.restart_engine()
    return file_system.mount("node") / tmp_path.name


def cache_attributes(path):
    """Look up `path` on its mount, as an earlier poll would."""
    path.exists()


@pytest.mark.parametrize("is_created", [True, False], ids=["cached size 0", "cached as missing"])
@pytest.mark.parametrize("is_cleanup", [False, True], ids=["collect", "clean"])
def test_log_with_stale_attributes_is_downloaded(staging, node_root, is_created, is_cleanup):
    transfer = staging.create_finished_attempt({})
    log = f"{get_attempt_directory(transfer.attempt_id)}.out"
    if is_created:
        write_files(node_root, {log: ""})
    cache_attributes(staging.site_root / log)
    write_files(node_root, {log: "result"})
    assert (staging.collect_logs() if is_cleanup else staging.collect_outputs(transfer)) is None
    assert get_local_log_path(staging.run_path, transfer.attempt_id, "out").read_text() == "result"


@pytest.mark.parametrize("cached_content", [None, "", "first"])
@pytest.mark.parametrize("output", ["a/b/out", "a", Output("*/*/out", is_glob=True)], ids=["file", "directory", "glob"])
def test_output_with_stale_attributes_is_downloaded_in_full(staging, node_root, cached_content, output):
    transfer = staging.create_finished_attempt({}, [output])
    node_directory = node_root / get_attempt_directory(transfer.attempt_id)
    if cached_content is not None:
        write_files(node_directory, {"a/b/out": cached_content})
    cache_attributes(staging.get_attempt_path(transfer) / "a/b/out")
    write_files(node_directory, {"a/b/out": "first and last"})
    assert staging.collect_outputs(transfer) is None
    assert read_files(staging.base_directory) == {"a/b/out": "first and last"}


def test_linked_output_with_stale_size_is_downloaded_in_full(staging, node_root):
    transfer = staging.create_finished_attempt({"target": ""}, ["link"])
    (staging.get_attempt_path(transfer) / "link").symlink_to("target")
    cache_attributes(staging.get_attempt_path(transfer) / "link")
    write_files(node_root / get_attempt_directory(transfer.attempt_id), {"target": "result"})
    assert staging.collect_outputs(transfer) is None
    assert read_files(staging.base_directory) == {"link": "result"}


def test_checkpoint_cached_as_missing_is_collected(staging, node_root):
    transfer = staging.create_finished_attempt({}, checkpoint=("state",))
    cache_attributes(staging.get_attempt_path(transfer) / "state")
    write_files(node_root / get_attempt_directory(transfer.attempt_id), {"state": "step 1"})
    assert staging.collector.collect_checkpoint(transfer, has_crashed=False) is True


def test_input_purged_by_another_host_is_uploaded_again(staging, node_root):
    write_files(staging.base_directory, {"data": "input"})
    staging.stage_inputs(staging.create_transfer(["data"]))
    shutil.rmtree(node_root / "inputs")
    staging.upload_inputs(staging.create_transfer(["data"]))
    assert "input" in read_files(node_root / "inputs").values()


@pytest.mark.usefixtures("node_root")
def test_upload_lost_at_close_is_rejected(staging, file_system):
    write_files(staging.base_directory, {"data": "input"})
    with file_system.exceed_quota():
        assert staging.upload_inputs(staging.create_transfer(["data"])).kind == "site"
    assert read_files(staging.stage_inputs(staging.create_transfer(["data"]))) == {"data": "input"}


@pytest.mark.usefixtures("node_root")
@pytest.mark.parametrize("directory_count", [1, 6], ids=["cp", "tar"])
def test_input_copy_lost_at_close_fails_the_preparation(staging, file_system, directory_count):
    files = {f"{index}/nested/.data": "input" for index in range(directory_count)}
    write_files(staging.base_directory, files)
    transfer = staging.create_transfer([f"{index}/nested" for index in range(directory_count)])
    command = staging.upload_inputs(transfer)
    with file_system.exceed_quota():
        assert staging.run_command(transfer, command) != 0
    assert staging.run_command(transfer, command) == 0
    assert read_files(staging.get_attempt_path(transfer)) == files


@pytest.mark.parametrize(
    ("probe_content", "output_size", "is_truncated"),
    [("", 0, True), ("", 4096, True), ("", 5, False), ("\n", 0, False)],
)
def test_write_probe_identifies_output_truncated_by_an_earlier_quota_error(
    staging, node_root, probe_content, output_size, is_truncated
):
    transfer = staging.create_finished_attempt({"out": "x" * output_size})
    write_files(node_root, {get_attempt_directory(transfer.attempt_id) + WRITE_PROBE_SUFFIX: probe_content})
    assert (staging.collect_outputs(transfer) is not None) == is_truncated
    assert (staging.base_directory / "out").exists() != is_truncated


def test_checkpoint_truncated_by_the_quota_does_not_replace_the_previous_one(default_staging):
    def create_transfer(files):
        return default_staging.create_finished_attempt(files, task="task", checkpoint=("state",))

    assert default_staging.collector.collect_checkpoint(create_transfer({"state": "step 1"}), has_crashed=False) is True
    collector = OutputCollector(default_staging.store, default_staging.files, lambda: False)
    assert collector.collect_checkpoint(create_transfer({"state": "x" * 4096}), has_crashed=False).kind == "site"
    assert read_files(default_staging.stage_inputs(create_transfer({}))) == {"state": "step 1"}


def test_input_copy_modified_on_a_node_is_an_only_copy(staging, node_root):
    write_files(staging.base_directory, {"data": "input"})
    transfer = staging.create_transfer(["data"])
    cache_attributes(staging.stage_inputs(transfer) / "data")
    path = f"{get_attempt_directory(transfer.attempt_id)}/data"
    write_files(node_root, {path: "input and result"})
    assert find_uncollected_files(
        ScriptRunner(staging.transport, str(staging.site_root)), [str(staging.base_directory)]
    ) == [path]


@pytest.mark.usefixtures("node_root")
def test_output_snapshot_lost_at_close_fails_the_preparation(staging, file_system):
    transfer = staging.create_finished_attempt({"out": "old"}, directory="unused")
    with file_system.exceed_quota():
        assert staging.run_command(transfer, build_stage_in_command(transfer)) != 0
    assert staging.run_command(transfer, build_stage_in_command(transfer)) == 0
