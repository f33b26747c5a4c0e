"""The Executor: latency and memory here, and function calls on a real Slurm behind sshd, against submitit."""

import importlib.util
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
import tomli_w

from benchmarks.measurement import (
    create_cli_runner,
    measure_command_cost,
    print_result_row,
    print_skipped_row,
    scale_count,
)
from benchmarks.slurm_throughput import DEFAULT_SCHEDULING, SLOT_COUNT
from tests.support.python_scripts import run_script
from tests.support.servers.slurm import SlurmServer
from tests.support.servers.sshd import SshServer

SEARCH_EXAMPLE = Path(__file__).parents[1] / "examples" / "optuna" / "search.py"
LATENCY_SCRIPT = """
import statistics, time, sitepilot
latencies = []
with sitepilot.Executor() as executor:
    for _ in range(30):
        result = executor.submit_command("sleep 0.2; date +%s.%N").result()
        latencies.append(time.time() - float(result.stdout))
print(statistics.median(latencies))
"""
MEMORY_SCRIPT = """
import resource, sys, sitepilot
with sitepilot.Executor() as executor:
    executor.run.pause()
    futures = [executor.submit(abs, number) for number in range(int(sys.argv[1]))]
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)
    executor.run.cancel()
"""
SITEPILOT_SCRIPT = """
import sys, sitepilot
numbers = range(int(sys.argv[1]))
with sitepilot.Executor("sites.toml") as executor:
    assert list(executor.map(abs, numbers)) == list(numbers)
"""
SUBMITIT_SCRIPT = f"""
import sys, submitit
numbers = range(int(sys.argv[1]))
executor = submitit.SlurmExecutor("submitit")
executor.update_parameters(array_parallelism={SLOT_COUNT}, time=10, use_srun=False)
assert [job.result() for job in executor.map_array(abs, numbers)] == list(numbers)
"""


def write_sites(runner, sshd, **other_sites):
    site = tomllib.loads(sshd.site_toml) | {"scheduler": "slurm", "slots": SLOT_COUNT}
    (runner.work_directory / "sites.toml").write_text(tomli_w.dumps({"sites": {"slurm": site} | other_sites}))


def compare_with_submitit(server, sshd, call_count):
    with create_cli_runner() as runner:
        write_sites(runner, sshd)
        cost = measure_command_cost([sys.executable, "-c", SITEPILOT_SCRIPT, str(call_count)], runner)
        runner.env |= server.env
        peer_cost = measure_command_cost([sys.executable, "-c", SUBMITIT_SCRIPT, str(call_count)], runner)
    detail = f"{cost.wall_seconds:.0f} s against {peer_cost.wall_seconds:.0f} s"
    speedup = peer_cost.wall_seconds / cost.wall_seconds
    print_result_row(f"{call_count:,} calls, against submitit", speedup, "times", minimum=5, detail=detail)


def measure_search(sshd, trial_count):
    """Utilization counts from the first start on Slurm to the last start, after which there is no trial left to run."""
    with create_cli_runner() as runner:
        write_sites(runner, sshd, broken={"python": "false", "slots": 4})
        arguments = ["sites.toml", str(trial_count), str(SLOT_COUNT + 4)]
        measure_command_cost([sys.executable, SEARCH_EXAMPLE, *arguments], runner)
        attempts = [each for task in runner.run_json("tasks") for each in task["attempts"] if each["outcome"] == "done"]
    first_start, last_start = (select(each["started"] for each in attempts) for select in (min, max))
    busy_seconds = sum(min(each["ended"], last_start) - each["started"] for each in attempts)
    utilization = busy_seconds / SLOT_COUNT / (last_start - first_start)
    detail = f"{len(attempts)} of {trial_count} trials done"
    print_result_row("Optuna beside a broken site: utilization", 100 * utilization, "%", minimum=90, detail=detail)


def main():
    with create_cli_runner() as runner:
        print_result_row("result latency", 1000 * float(run_script(runner, LATENCY_SCRIPT)), "ms", maximum=100)
        future_count = scale_count(100_000)
        megabytes = float(run_script(runner, MEMORY_SCRIPT, str(future_count)))
        print_result_row(f"{future_count:,} pending futures", megabytes, "MB", maximum=200)
    if not all(map(importlib.util.find_spec, ("optuna", "submitit"))):
        print_skipped_row("on Slurm", "pip install optuna submitit")
        return
    call_count = scale_count(2000)
    with tempfile.TemporaryDirectory(prefix="benchmark-") as directory:
        try:
            server = SlurmServer(Path(directory), settings=f"{DEFAULT_SCHEDULING}\nMaxArraySize={call_count + 1}")
        except pytest.skip.Exception as skip:
            print_skipped_row("on Slurm", skip.msg)
            return
        with server, SshServer(Path(directory, "sshd"), env=server.env) as sshd:
            measure_search(sshd, scale_count(300))
            compare_with_submitit(server, sshd, call_count)
