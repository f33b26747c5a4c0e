"""Which files on a site have no copy on this machine."""

import os

from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.uncollected_files import find_uncollected_files
from tests.support.staging import SPECIAL_CHARACTER_NAMES, write_files


def test_find_uncollected_files_lists_files_without_equal_local_copy(staging):
    unique_files = dict.fromkeys(
        [*SPECIAL_CHARACTER_NAMES, *(f"many/{index}" for index in range(250)), "different"], "site"
    )
    write_files(staging.site_root / "attempts/0", {"1.claim": "claim", "1.err": "log"})
    directory = staging.get_attempt_path(staging.create_finished_attempt(unique_files | {"equal": "text"}))
    (directory / "link").symlink_to("equal")
    write_files(staging.base_directory, {"different": "here", "equal": "text"})
    site_status = (directory / "different").stat()
    os.utime(staging.base_directory / "different", ns=(site_status.st_atime_ns, site_status.st_mtime_ns))
    paths = find_uncollected_files(
        ScriptRunner(staging.transport, str(staging.site_root)), [str(staging.base_directory)]
    )
    assert sorted(paths) == sorted(f"attempts/0/1/{name}" for name in unique_files)
