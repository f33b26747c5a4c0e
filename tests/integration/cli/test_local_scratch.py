import os
import signal
from contextlib import suppress
from pathlib import Path

from tests.support.catalogs import make_task_group
from tests.support.staging import read_files, write_files
from tests.support.waiting import wait_until


def write_config(cli, command, **keys):
    node_directory = cli.home_directory / "node disk"
    group = make_task_group(command=command, local_scratch=True, env={"TMPDIR": str(node_directory)}, **keys)
    (cli.work_directory / "run.toml").write_text(group)
    return node_directory


def find_job_pids(job_marker):
    """Return the processes of one job, to which a scheduler would send its signal."""
    pids = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"SITEPILOT_JOB={job_marker}".encode() in path.read_bytes().split(b"\0"):
                pids.append(int(path.parent.name))
    return pids


def test_only_declared_outputs_leave_the_node(cli):
    write_files(cli.work_directory, {"in.txt": "input"})
    command = "mkdir -p out/d out/e; pwd >out/pwd; cp in.txt out/d/.copy; echo 1 >'out/e/a b.csv'; echo 2 >out/e/extra"
    node_directory = write_config(cli, command, inputs=["in.txt"], outputs=["out/pwd", "out/d", "out/**/*.csv"])
    cli.run("run", "run.toml", "--headless")
    files = read_files(cli.work_directory / "out")
    assert files.pop("pwd").startswith(str(node_directory))
    assert files == {"d/.copy": "input", "e/a b.csv": "1\n"}
    assert read_files(node_directory) == {}


def test_checkpoint_is_saved_at_the_walltime(cli):
    command = "[ -e state ] || { echo saved >state; echo first; sleep 600; }; cp state result"
    write_config(cli, command, checkpoint=["state"], outputs=["result"], walltime=["3s", "10m"])
    cli.run("run", "run.toml", "--headless")
    assert (cli.work_directory / "result").read_text() == "saved\n"


def test_checkpoint_is_saved_when_the_job_is_terminated(cli):
    marker_path = cli.home_directory / "marker"
    command = (
        f"[ -e state ] || {{ echo saved >state; echo $SITEPILOT_JOB >{marker_path}; sleep 600; }}; cp state result"
    )
    write_config(cli, command, checkpoint=["state"], outputs=["result"])
    engine = cli.start("run", "run.toml", "--headless")
    wait_until(lambda: marker_path.exists() and marker_path.read_text())
    for pid in find_job_pids(marker_path.read_text().strip()):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    assert engine.wait(60) == 0
    assert (cli.work_directory / "result").read_text() == "saved\n"
