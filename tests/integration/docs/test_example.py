"""The analysis in examples/, on one SSH site and one faulty site."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.documentation import REPOSITORY_ROOT
from tests.support.servers.sshd import SshServer

EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples/permutation"
GENERATED_NAMES = ("levels", "null", "result.csv")


def read_results(directory):
    paths = [*directory.glob("levels/*"), *directory.glob("null/*"), directory / "result.csv"]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.mark.long
def test_example_produces_same_files_as_shell_loop(cli, tmp_path):
    for directory in (cli.work_directory, loop_directory := tmp_path / "loop"):
        shutil.copytree(
            EXAMPLE_DIRECTORY, directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*GENERATED_NAMES)
        )
    # A bare interpreter starts faster than one in a virtual environment or behind a version manager.
    search_path = f"{Path(sys.executable).resolve().parent}:{os.defpath}"
    with SshServer(tmp_path / "sshd", env={"PATH": search_path}) as sshd:
        (cli.work_directory / "login.toml").write_text(f"[sites.remote]\n{sshd.site_toml}")
        with subprocess.Popen(["./loop.sh"], cwd=loop_directory, env={"PATH": search_path}) as loop:
            process = cli.start("run", "sites.toml", "login.toml", "analysis.toml")
            output = process.communicate(timeout=240)
    assert (process.returncode, loop.returncode) == (0, 0), output

    assert len(read_results(loop_directory)) == 517
    assert read_results(cli.work_directory) == read_results(loop_directory)
    rows = csv.DictReader((cli.work_directory / "result.csv").read_text().splitlines())
    assert [row["gene"] for row in rows if float(row["p"]) < 0.05] == ["gene03", "gene07"]
    sites = cli.run_json("status")["sites"]
    assert (sites["remote"]["done"], sites["broken"]["done"]) == (517, 0)
    assert 0 < sites["broken"]["failed"] < 100
    assert "/opt/retired/bin/python3" in cli.run("why", "broken").stdout
