"""A sample run with a queued job, a running job and a half-collected attempt, each on a site of that name.

`python -m tests.compatibility.active_sample PYTHON` made it, where PYTHON is an interpreter that has sitepilot 0.1.0.
The sample includes that release's worker script. It is never changed or made again.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.compatibility.samples import SAMPLES_DIRECTORY, store_sample
from tests.support.cli_runner import CliRunner
from tests.support.waiting import wait_until

ACTIVE_SAMPLE_DIRECTORY = SAMPLES_DIRECTORY / "format-1-active"

CONFIGURATION = """\
[policy]
retries = 0

[sites.queued]
slots = 1

[sites.running]
slots = 1

[sites.collecting]
slots = 1

[[tasks]]
name = "queued"
sites = ["queued"]
sweep = { n = [1, 2, 3] }
command = 'echo queued-{n} >>$EXECUTION_LOG; cat seed >queued-{n}'
inputs = ["seed"]
outputs = ["queued-{n}"]

[[tasks]]
name = "running"
sites = ["running"]
sweep = { n = [1, 2, 3] }
command = '''
echo running-{n} >>$EXECUTION_LOG
until [ -e $EXECUTION_LOG.running ]; do sleep 0.1; done
echo running {n} >running-{n}
'''
outputs = ["running-{n}"]

[[tasks]]
name = "collecting"
sites = ["collecting"]
command = '''
echo collecting >>$EXECUTION_LOG
until [ -e $EXECUTION_LOG.collecting ]; do sleep 0.1; done
echo first >collected-1; echo second >collected-2
'''
outputs = ["collected-1", "collected-2"]

[[tasks]]
name = "merge"
sites = ["running"]
command = 'echo merge >>$EXECUTION_LOG; cat collected-* queued-* running-* >merged'
after = ["queued", "running", "collecting"]
inputs = ["@queued", "@running", "@collecting"]
outputs = ["merged"]
"""

_ENGINE_KILLED_AT_SECOND_OUTPUT = """
import os, signal, sys
from sitepilot.cli.main import main

def replace_or_exit(source, destination, replace=os.replace):
    if str(destination).endswith("collected-2"):
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, destination)

os.replace = replace_or_exit
main(sys.argv[1:])
"""

_WRAPPERS = {
    "bash": 'case $PWD in */sites/queued) exec sleep 300 ;; esac; exec {program} "$@"',  # the job's worker never starts
    "uname": '[ "$1" != -n ] || exec echo node1; exec {program} "$@"',  # keeps the stored journal offsets valid
}


def start_job(site_root, job_script, environment, start_condition="true"):
    """Start a stored job as the local scheduler does. Its script runs once `start_condition` succeeds."""
    job_marker = job_script.read_text().partition('SITEPILOT_JOB="')[2].partition("$index")[0] + "0:"
    return subprocess.Popen(
        ["sh", "-c", f'until {start_condition}; do sleep 0.1; done; exec sh "$0"', job_script],
        cwd=site_root,
        env=environment | {"SITEPILOT_JOB": job_marker},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )


def kill_processes_of(execution_log):
    """Kill the workers and tasks that have `execution_log` in their environment."""
    for environment_path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"EXECUTION_LOG={execution_log}".encode() in environment_path.read_bytes().split(b"\0"):
                os.kill(int(environment_path.parent.name), signal.SIGKILL)


def _create_sample(directory, released_python):
    runner = CliRunner(directory)
    (runner.work_directory / "run.toml").write_text(CONFIGURATION)
    (runner.work_directory / "seed").write_text("seed\n")
    for name, script in _WRAPPERS.items():
        (directory / name).write_text(f"#!/bin/sh\n{script.format(program=shutil.which(name))}\n")
        (directory / name).chmod(0o755)
    runner.env |= {"EXECUTION_LOG": str(directory / "log"), "PATH": f"{directory}:{runner.env['PATH']}"}
    runner.command = [released_python, "-c", _ENGINE_KILLED_AT_SECOND_OUTPUT]
    try:
        engine = runner.start("run", "run.toml", "--run", "run")
        runner.wait_for_task_count("running", 2)
        wait_until(lambda: list(runner.work_directory.glob("run/sites/queued/jobs/0/*/log")))
        (directory / "log.collecting").touch()
        assert engine.wait(60) == -signal.SIGKILL
        [journal_path] = runner.work_directory.glob("run/sites/collecting/jobs/0/*/journal")
        wait_until(lambda: "\nleft " in journal_path.read_text(), 90)
        store_sample(runner.work_directory, ACTIVE_SAMPLE_DIRECTORY)
    finally:
        kill_processes_of(directory / "log")
    for site in ("running", "collecting"):
        (worker_path := ACTIVE_SAMPLE_DIRECTORY / "run/sites" / site / "worker.sh").unlink()
        worker_path.symlink_to("../queued/worker.sh")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        _create_sample(Path(temporary_directory), sys.argv[1])
