import glob
import os
import shutil
from pathlib import Path

import pytest

from sitepilot_engine.model.plan import Output
from sitepilot_engine.staging.stage_out.log_paths import get_local_log_path
from tests.support.staging import SPECIAL_CHARACTER_NAMES, read_files, write_files


def make_glob(text):
    return Output(text, is_glob=True)


def get_site_log_path(staging, transfer, stream):
    return Path(f"{staging.get_attempt_path(transfer)}.{stream}")


def test_collect_downloads_only_declared_outputs_and_logs(staging):
    expected_files = {"a.txt": "a", "plots/x/1.png": "1", "plots/.meta": "m", "r/fit-1.csv": "f", "empty": ""}
    outputs = ["a.txt", "plots/", "plots/x/1.png", "empty", make_glob("r/fit-?.csv")]
    transfer = staging.create_finished_attempt(expected_files | {"scratch": "s", "r/fit-10.csv": "t"}, outputs)
    (staging.get_attempt_path(transfer) / "a.txt").chmod(0o755)
    (staging.get_attempt_path(transfer) / "plots/none").mkdir()
    get_site_log_path(staging, transfer, "err").write_text("warning")
    get_site_log_path(staging, transfer, "out").touch()
    for _ in range(2):
        assert staging.collect_outputs(transfer) is None
        assert read_files(staging.base_directory) == expected_files
    assert sorted(os.listdir(staging.base_directory)) == ["a.txt", "empty", "plots", "r"]
    assert (staging.base_directory / "plots/none").is_dir()
    assert os.access(staging.base_directory / "a.txt", os.X_OK)
    assert get_local_log_path(staging.run_path, transfer.attempt_id, "err").read_text() == "warning"
    assert not get_local_log_path(staging.run_path, transfer.attempt_id, "out").exists()
    assert not any(path.stat().st_mode & 0o077 for path in [staging.run_path, *staging.run_path.rglob("*")])


@pytest.mark.parametrize("form", ["plain", "escaped", "directory"])
def test_collect_preserves_special_character_names(staging, form):
    files = {name: name for name in SPECIAL_CHARACTER_NAMES} | {
        f"in {name[:20]}/{name}": name for name in SPECIAL_CHARACTER_NAMES
    }
    outputs = {"plain": files, "escaped": [make_glob(glob.escape(name) + "*") for name in files], "directory": ["."]}[
        form
    ]
    assert staging.collect_outputs(staging.create_finished_attempt(files, outputs)) is None
    assert read_files(staging.base_directory) == files


@pytest.mark.parametrize(
    "text", ["*", "*.txt", "?.txt", "[!a].txt", "**/*.txt", "d/**", "*/e/*", ".*", "d/**/c.*", ".*/*"]
)
def test_collect_matches_globs_like_python_glob(staging, text):
    files = dict.fromkeys(["a.txt", "é.txt", "ab.txt", ".h.txt", "d/b.txt", "d/e/c.txt", "d/e/c.csv", ".d/z"], "text")
    transfer = staging.create_finished_attempt(files, [make_glob(text)])
    matches = [Path(match) for match in glob.glob(text, root_dir=staging.get_attempt_path(transfer), recursive=True)]
    assert staging.collect_outputs(transfer) is None
    assert set(read_files(staging.base_directory)) == {
        name for name in files if any(map(Path(name).is_relative_to, matches))
    }


def test_collect_reports_missing_output_until_it_exists(staging):
    transfer = staging.create_finished_attempt({"first": "1", "sub/reslt.txt": "typo"}, ["first", "result.txt"])
    good = staging.create_finished_attempt({"good": "g"})
    results = staging.collector.collect_outputs([transfer, good])
    assert results[good.attempt_id] is None
    assert results[transfer.attempt_id].kind == "output"
    assert (
        results[transfer.attempt_id].reason == 'output "result.txt" is missing; the task wrote "first", "sub/reslt.txt"'
    )
    assert read_files(staging.base_directory) == {"good": "g"}
    write_files(staging.get_attempt_path(transfer), {"result.txt": "late"})
    assert staging.collect_outputs(transfer) is None
    assert read_files(staging.base_directory) == {"good": "g", "first": "1", "result.txt": "late"}


def test_collect_reports_missing_outputs_for_missing_attempt_directory(staging):
    assert (
        staging.collect_outputs(staging.create_transfer(outputs=["a"])).reason
        == 'output "a" is missing; the task wrote no files'
    )


def test_collect_with_allow_missing_outputs_downloads_existing_files(default_staging):
    transfer = default_staging.create_finished_attempt({"a": "a"}, ["a", "b", make_glob("*.c")])
    assert default_staging.collect_outputs(transfer, allow_missing_outputs={transfer.attempt_id}) is None
    assert read_files(default_staging.base_directory) == {"a": "a"}


def test_collect_dereferences_internal_symlinks(staging):
    transfer = staging.create_finished_attempt({"real/a": "a"}, ["real", "file", "directory", "hard", "through/a"])
    directory = staging.get_attempt_path(transfer)
    (directory / "file").symlink_to(directory / "real/a")
    (directory / "directory").symlink_to("real")
    (directory / "through").symlink_to("real")
    (directory / "hard").hardlink_to(directory / "real/a")
    assert staging.collect_outputs(transfer) is None
    assert read_files(staging.base_directory) == dict.fromkeys(
        ["real/a", "file", "directory/a", "hard", "through/a"], "a"
    )
    assert not any(path.is_symlink() for path in staging.base_directory.rglob("*"))


def test_collect_fails_only_attempt_with_invalid_output(staging):
    write_files(staging.temporary_directory, {"elsewhere/a": "private"})
    cases = {
        "../1.claim": "outside",
        str(staging.temporary_directory / "elsewhere/a"): "outside",
        "away": "outside",
        "away/a": "outside",
        make_glob("aw*/*"): "outside",
        "holder": '"holder/away" resolves to a path outside',
        "broken": "a broken symbolic link",
        "loop": "a symbolic link to one of its ancestors",
        "pipe": "neither a regular file nor a directory",
    }
    transfers = [
        staging.create_finished_attempt({"fine": "", "holder/a": "", "loop/a": ""}, ["fine", output])
        for output in cases
    ]
    for directory in map(staging.get_attempt_path, transfers):
        for link in ("away", "holder/away"):
            (directory / link).symlink_to(staging.temporary_directory / "elsewhere")
        (directory / "broken").symlink_to("nothing")
        (directory / "loop/back").symlink_to(".")
        os.mkfifo(directory / "pipe")
    results = staging.collector.collect_outputs([*transfers, staging.create_finished_attempt({"good": "g"})])
    for transfer, expected_message in zip(transfers, cases.values(), strict=True):
        assert results[transfer.attempt_id].kind == "output"
        assert expected_message in results[transfer.attempt_id].reason
    assert read_files(staging.base_directory) == {"good": "g"}


def test_collect_follows_local_symlink_to_directory_but_not_to_file(default_staging):
    write_files(default_staging.temporary_directory, {"elsewhere/a": "private"})
    (default_staging.base_directory / "out").symlink_to(default_staging.temporary_directory / "elsewhere")
    (default_staging.base_directory / "file").symlink_to(default_staging.temporary_directory / "elsewhere/a")
    assert default_staging.collect_outputs(default_staging.create_finished_attempt({"out/b": "new"})) is None
    assert default_staging.collect_outputs(default_staging.create_finished_attempt({"file": "new"})) is None
    assert read_files(default_staging.temporary_directory / "elsewhere") == {"a": "private", "b": "new"}


@pytest.mark.parametrize("is_one_batch", [True, False])
def test_collect_allows_shared_output_path_only_with_equal_content(default_staging, is_one_batch):
    texts = {"1": "first", "2": "other", "3": "first"}
    transfers = [
        default_staging.create_finished_attempt({"new/same": text, f"new/{unique_name}": ""}, [make_glob("new/*")])
        for unique_name, text in texts.items()
    ]
    results = {}
    for batch in [transfers] if is_one_batch else [[transfer] for transfer in transfers]:
        default_staging.restart_engine()
        results |= default_staging.collector.collect_outputs(batch)
    assert (results[1], results[3]) == (None, None)
    assert '"new/same" conflicts with the output of task task.1' in results[2].reason
    assert read_files(default_staging.base_directory) == {"new/same": "first", "new/1": "", "new/3": ""}


def test_collect_after_rerun_replaces_only_own_unmodified_outputs(default_staging):
    write_files(default_staging.base_directory, {"out/notes": "mine"})
    first = {"out/a": "1", "out/stale": "1", "out/edited": "1"}
    assert default_staging.collect_outputs(default_staging.create_finished_attempt(first, ["out"], task="fit")) is None
    write_files(default_staging.base_directory, {"out/edited": "mine"})
    assert (
        default_staging.collect_outputs(default_staging.create_finished_attempt({"out/a": "2"}, ["out"], task="fit"))
        is None
    )
    assert read_files(default_staging.base_directory) == {"out/notes": "mine", "out/edited": "mine", "out/a": "2"}


@pytest.mark.parametrize(("local_path", "remote_path"), [("x/notes", "x"), ("x", "x/result")])
def test_collect_rejects_file_and_directory_conflict(default_staging, local_path, remote_path):
    write_files(default_staging.base_directory, {local_path: "mine"})
    assert (
        default_staging.collect_outputs(default_staging.create_finished_attempt({"a": "", remote_path: "new"})).kind
        == "output"
    )
    assert read_files(default_staging.base_directory) == {local_path: "mine"}


def test_collect_glob_neither_matches_nor_overwrites_inputs(default_staging):
    write_files(default_staging.base_directory, {"in.txt": "given"})
    before = (default_staging.base_directory / "in.txt").stat().st_ino

    def collect_outputs(files, output):
        return default_staging.collect_outputs(
            default_staging.create_finished_attempt(files, [output], inputs=["in.txt"])
        )

    assert collect_outputs({"in.txt": "given"}, make_glob("*.txt")).reason.endswith("missing; the task wrote no files")
    assert (
        "an input that the task changed"
        in collect_outputs({"in.txt": "modified", "a.txt": ""}, make_glob("*.txt")).reason
    )
    assert collect_outputs({"in.txt": "given", "b.txt": ""}, make_glob("*.txt")) is None
    assert (default_staging.base_directory / "in.txt").stat().st_ino == before
    assert collect_outputs({"in.txt": "sorted"}, "in.txt") is None
    assert read_files(default_staging.base_directory) == {
        "in.txt": "sorted",
        "b.txt": "",
        ".sitepilot/replaced/run/in.txt": "given",
    }


def test_collect_from_task_directory_keeps_remote_files(staging):
    remote_directory = staging.temporary_directory / "there"
    write_files(remote_directory, {"1.txt": "1", "2.txt": "2"})
    transfers = [
        staging.create_finished_attempt({}, [make_glob("*.txt")], directory=str(remote_directory)) for _ in range(2)
    ]
    assert staging.collector.collect_outputs(transfers) == {1: None, 2: None}
    staging.delete_attempt_files([1, 2])
    assert read_files(staging.base_directory) == read_files(remote_directory) == {"1.txt": "1", "2.txt": "2"}


def test_collect_skips_download_if_task_directory_is_base_directory(staging):
    write_files(staging.base_directory, {"a": "a"})
    (staging.temporary_directory / "alias").symlink_to(staging.base_directory)
    before = (staging.base_directory / "a").stat().st_ino
    assert (
        staging.collect_outputs(
            staging.create_finished_attempt({}, ["a"], directory=str(staging.temporary_directory / "alias"))
        )
        is None
    )
    assert (
        "missing"
        in staging.collect_outputs(
            staging.create_finished_attempt({}, ["b"], directory=str(staging.base_directory))
        ).reason
    )
    assert os.listdir(staging.base_directory) == ["a"]
    assert (staging.base_directory / "a").stat().st_ino == before


def test_delete_attempt_files_keeps_claims_and_other_attempts(staging):
    done, kept = staging.create_finished_attempt({"locked/a": "a"}), staging.create_finished_attempt({"b": "b"})
    (staging.get_attempt_path(done) / "link").symlink_to(staging.get_attempt_path(kept))
    (staging.get_attempt_path(done) / "locked").chmod(0o500)
    for stream in ("out", "err", "claim"):
        get_site_log_path(staging, done, stream).write_text(stream)
    staging.delete_attempt_files([done.attempt_id, 999_999])
    assert read_files(staging.site_root) == {"attempts/0/1.claim": "claim", "attempts/0/2/b": "b"}


def test_collect_logs_downloads_nonempty_logs(staging):
    assert staging.collect_logs() is None
    write_files(
        staging.site_root / "attempts", {"0/1.err": "one", "0/1.out": "", "4/4711.out": "two", "4/4711.claim": "job"}
    )
    assert staging.collect_logs() is None
    assert read_files(staging.run_path / "logs") == {"0/1.err": "one", "4/4711.out": "two"}


def test_collect_recursive_glob_does_not_follow_external_symlink(staging):
    write_files(staging.temporary_directory, {"elsewhere/sub/a.txt": "private"})
    transfer = staging.create_finished_attempt({}, [make_glob("away/sub/**/*.txt")])
    (staging.get_attempt_path(transfer) / "away").symlink_to(staging.temporary_directory / "elsewhere")
    assert staging.collect_outputs(transfer).kind == "output"
    assert read_files(staging.base_directory) == {}


def test_deletion_follows_no_link_that_replaced_an_input_directory(staging):
    write_files(staging.base_directory, {"data/deep/table": "input"})
    outside_directory = staging.temporary_directory / "outside"
    write_files(outside_directory, {"deep/table": "the user's file"})
    transfer = staging.create_transfer(["data/deep/table"], ["out/result"])
    directory = staging.stage_inputs(transfer)
    shutil.rmtree(directory / "data")
    (directory / "data").symlink_to(outside_directory)
    write_files(directory, {"out/result": "r", "out/scratch/undeclared": "s"})
    assert staging.collect_outputs(transfer) is None
    staging.delete_attempt_files([transfer.attempt_id])
    assert not directory.exists()
    assert read_files(outside_directory) == {"deep/table": "the user's file"}
