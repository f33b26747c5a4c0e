"""A `resume` with nothing to do, on done tasks with one input and one output each.

The finished run is written directly. Snakemake checks the same files, in the interpreter that $PEERS_PYTHON names.
"""

import os
import time
from contextlib import closing
from unittest.mock import patch

from benchmarks.measurement import create_cli_runner, measure_process, print_result_row, print_skipped_row, scale_count
from benchmarks.short_tasks import build_python_command
from sitepilot_engine.api.runs import create_run
from sitepilot_engine.core.state.records import Attempt
from sitepilot_engine.core.state.task_table import DONE
from sitepilot_engine.runtime.event_loop import Engine
from sitepilot_engine.staging.manifests import Manifest, OutputFile
from sitepilot_engine.store.run_directory import RunDirectory
from tests.support.cli_runner import SITEPILOT_COMMAND

CONFIGURATION = """
[[tasks]]
name = "copy"
sweep = {{ n = {{ from = 1, to = {task_count} }} }}
command = "cp in/{{n}} out/{{n}}"
inputs = ["in/{{n}}"]
outputs = ["out/{{n}}"]
"""
SNAKEFILE = """
rule all:
    input: expand("out/{{n}}", n=range(1, {task_count} + 1))
rule copy:
    input: "in/{{n}}"
    output: "out/{{n}}"
    shell: "cp {{input}} {{output}}"
"""


def write_finished_run(runner, task_count):
    directory = runner.work_directory
    for name in ("in", "out"):
        (directory / name).mkdir()
        for number in range(1, task_count + 1):
            (directory / name / str(number)).write_text(f"{number}\n")
    (directory / "run.toml").write_text(CONFIGURATION.format(task_count=task_count))
    with patch.dict(os.environ, runner.env, clear=True):
        run = create_run([directory / "run.toml"], directory / "state", (), None)
    with closing(Engine(RunDirectory(run.path), is_offline=True)) as engine:
        state, files, now = engine.state, engine.get_files(), time.time()
        group = state.groups["copy"]
        with files.index.open_transaction():
            for number in range(1, task_count + 1):
                [resolved] = files.resolver.resolve_inputs("copy", number)
                version = files.digests.get_version(f"{directory}/out/{number}")
                output = OutputFile(f"out/{number}", version, resolved.files[0].size, 0o644, "local")
                files.index.add_inputs(number, ("copy", number), [resolved], [])
                files.index.add_manifest(number, ("copy", number), Manifest("local", str(directory), (output,)))
                times = {"started_at": now, "ended_at": now + 1}
                state.save_attempt(
                    Attempt(number, group.get_task(number - 1), "local", 1, 1, now, outcome="done", **times)
                )
                group.table.set_state(number - 1, DONE)
        files.digests.save()
        state.next_attempt_id = task_count + 1


def measure_resume(runner, task_count):
    write_finished_run(runner, task_count)
    assert runner.run("resume", "--run", "state", "--dry-run").stdout == "No task would run.\n"
    return measure_process(runner, [*SITEPILOT_COMMAND, "resume", "--run", "state"])


def main():
    task_count = scale_count(100_000)
    with create_cli_runner() as runner:
        wall_seconds, cpu_seconds, megabytes = measure_resume(runner, task_count)
    print_result_row(f"{task_count:,} done tasks", wall_seconds, "s", maximum=3, detail=f"{cpu_seconds:.2f} s of CPU")
    print_result_row("peak memory", megabytes, "MB", maximum=150)
    task_count = scale_count(10_000)
    label = f"speed relative to Snakemake, {task_count:,} tasks"
    if not (peer_command := build_python_command("snakemake", "-m", "snakemake", "--cores", 2)):
        print_skipped_row(label, "Snakemake is not installed")
        return
    with create_cli_runner() as runner:
        wall_seconds = measure_resume(runner, task_count)[0]
        (runner.work_directory / "Snakefile").write_text(SNAKEFILE.format(task_count=task_count))
        peer_seconds = measure_process(runner, peer_command)[0]
    detail = f"{wall_seconds:.2f} s against {peer_seconds:.1f} s"
    print_result_row(label, peer_seconds / wall_seconds, "times", minimum=10, detail=detail)
