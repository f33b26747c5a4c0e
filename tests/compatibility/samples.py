"""Sample runs, one for each format that was ever released. They are never changed or made again.

A sample is a work directory with its run in `run`. It is all text: databases are kept as SQL, and a placeholder stands
for the directory's path. `python -m tests.compatibility.samples` adds the sample of a new format.
"""

import hashlib
import os
import re
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from sitepilot_engine.store.records import FORMAT_VERSION
from tests.support.cli_runner import CliRunner
from tests.support.waiting import wait_until

SAMPLES_DIRECTORY = Path(__file__).parent
PATH_PLACEHOLDER = "/SAMPLE"
_EXCLUDED_PATTERNS = ("lock", "reserve", "*.db-*")  # each engine recreates these
_EMPTY_MARKER = ".empty"  # git stores no empty directory

CONFIGURATION = """\
[policy]
retries = 0

[sites.here]
slots = 1

[[tasks]]
name = "prepare"
command = "echo prepare >>$LEDGER; echo prepared >&2; echo model >model"
outputs = ["model"]

[[tasks]]
name = "fit"
table = "subjects.csv"
command = '''
echo {subject} >>$LEDGER; echo fitting {subject} >&2
case {subject} in broken) exit 3 ;; slow) until [ -e $LEDGER.gate ]; do sleep 0.1; done ;; esac
echo "$(cat model) {subject}" >fit-{subject}
'''
after = ["prepare"]
inputs = ["model"]
outputs = ["fit-{subject}"]

[[tasks]]
name = "merge"
command = "echo merge >>$LEDGER; cat fit-* >merged"
after = ["fit"]
allow_failed = true
inputs = ["@fit"]
outputs = ["merged"]
"""


def unpack_sample(sample, directory):
    """Each copy gets its own run id, since local jobs are found by name and concurrent tests would share them."""
    shutil.copytree(sample, directory, dirs_exist_ok=True)
    stored_id = re.search(r'"id":"(\w+)"', (sample / "run/run.db.sql").read_text())[1]
    run_id = hashlib.blake2b(bytes(directory)).hexdigest()[: len(stored_id)]
    replacements = {stored_id: run_id, f"sp{stored_id}": f"sp{run_id}", PATH_PLACEHOLDER: str(directory)}
    _replace_in_files(directory, replacements)
    for marker in list(directory.rglob(_EMPTY_MARKER)):
        marker.unlink()
    for dump in directory.rglob("*.db.sql"):
        with closing(sqlite3.connect(dump.with_suffix(""))) as database:
            database.executescript(dump.read_text())
        dump.unlink()


def _create_sample(runner):
    """Kill the engine while `slow` runs, then let that task end, so that only its journal has the result."""
    (runner.work_directory / "run.toml").write_text(CONFIGURATION)
    (runner.work_directory / "subjects.csv").write_text("subject\nquick\nbroken\nslow\n")
    execution_log = runner.work_directory.parent / "ledger"
    runner.env["LEDGER"] = str(execution_log)
    engine = runner.start("run", "run.toml", "--run", "run")
    for state, count in {"done": 2, "failed": 1, "running": 1}.items():
        runner.wait_for_task_count(state, count)
    runner.run("retries", "off")
    engine.kill()
    execution_log.with_suffix(".gate").touch()
    wait_until(
        lambda: all(b"\nleft " in journal.read_bytes() for journal in runner.work_directory.rglob("journal")), 90
    )

    store_sample(runner.work_directory, SAMPLES_DIRECTORY / f"format-{FORMAT_VERSION}")


def store_sample(directory, sample):
    """Copy `directory` to `sample` as text, without this machine's paths and host name."""
    for database in directory.rglob("*.db"):
        database.with_suffix(".db.sql").write_text(_dump_as_sql(database))
        database.unlink()
    shutil.copytree(directory, sample, ignore=shutil.ignore_patterns(*_EXCLUDED_PATTERNS))
    _replace_in_files(sample, {str(directory): PATH_PLACEHOLDER, os.uname().nodename: "node1"})
    for empty_directory in [path for path in sample.rglob("*/") if not any(path.iterdir())]:
        (empty_directory / _EMPTY_MARKER).touch()


def _dump_as_sql(database_path):
    def format_blob(blob):
        text = bytes.fromhex(blob[1]).decode("latin-1")
        return f"CAST('{text.replace("'", "''")}' AS BLOB)" if text.isascii() and text.isprintable() else blob[0]

    with closing(sqlite3.connect(database_path)) as database:
        dump = re.sub(r"X'(\w+)'", format_blob, "\n".join(database.iterdump()))
        pragmas = {name: database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("user_version", "journal_mode")}
    return dump + "\n" + "".join(f"PRAGMA {name} = {value};\n" for name, value in pragmas.items())


def _replace_in_files(directory, replacements):
    for path in filter(Path.is_file, directory.rglob("*")):
        text = path.read_bytes().decode("latin-1")
        for old, new in replacements.items():
            text = re.sub(rf"(?<!\w){re.escape(old)}(?!\w)", new, text)
        path.write_bytes(text.encode("latin-1"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        _create_sample(CliRunner(Path(temporary_directory)))
