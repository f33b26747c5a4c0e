"""The makespan of real processes on local sites with injected faults, against an oracle scheduler."""

import csv
from collections import Counter
from math import inf
from random import Random

import tomli_w

from benchmarks.measurement import create_cli_runner, print_result_row
from sitepilot_engine.model.plan import Policy
from sitepilot_engine.simulator.oracle import compute_ideal_makespan
from sitepilot_engine.simulator.scenario import ClusterSpec, InjectedFault, Scenario, SimulatedTask

# Times are microseconds since the first start. The results are computed from the tasks' log, never from the engine.
TASK_COMMAND = """
now=${EPOCHREALTIME/./}
log_event() { echo "$1 {id} ${EPOCHREALTIME/./}" >> executions; }
log_event start
read -r _ _ first_start < executions
if (( now - first_start >= FAULT_START - 1000000 * (FAULT_START == 0) && now - first_start < FAULT_END )); then
    log_event site_failure; exit 1
fi
if [ {always_fails} = True ]; then log_event permanent_failure; exit 1; fi
sleep "$(( {microseconds} * SLOWDOWN ))e-6"
if (( $(grep -c "^transient_failure {id} " executions) < {transient_failures} )); then
    log_event transient_failure; exit 1
fi
log_event done
"""
TASK_SECONDS = 3


def make_faulty_cluster(slot_count, start_time=0, end_time=inf):
    return ClusterSpec(slot_count=slot_count, faults=(InjectedFault(start_time=start_time, end_time=end_time),))


def make_tasks(task_count, permanent_failure_rate=0, transient_failure_rate=0, long_task_rate=0):
    random = Random(task_count)
    return [
        SimulatedTask(
            TASK_SECONDS * (6 if index < task_count / 3 and random.random() < long_task_rate else 1),
            always_fails=random.random() < permanent_failure_rate,
            transient_failure_count=sum(random.random() < transient_failure_rate**exponent for exponent in (1, 2)),
        )
        for index in range(task_count)
    ]


HEALTHY_CLUSTERS = {"a": ClusterSpec(slot_count=12), "b": ClusterSpec(slot_count=8)}
CASES = {
    "no fault": (make_tasks(200), HEALTHY_CLUSTERS),
    "three sites of four fail everything": (
        make_tasks(40),
        {"a": ClusterSpec(slot_count=4)} | dict.fromkeys("xyz", make_faulty_cluster(8)),
    ),
    "the large site is down for 12 s": (
        make_tasks(220),
        {"a": ClusterSpec(slot_count=6), "x": make_faulty_cluster(24, end_time=12)},
    ),
    "the large site fails after 10 s": (
        make_tasks(150),
        {"a": ClusterSpec(slot_count=8), "x": make_faulty_cluster(16, start_time=10)},
    ),
    "one site is 20 times slower": (
        make_tasks(120),
        {"a": ClusterSpec(slot_count=12), "x": ClusterSpec(slot_count=6, slowdown_factor=20)},
    ),
    "one task in five always fails": (make_tasks(250, permanent_failure_rate=0.2), HEALTHY_CLUSTERS),
    "one task in five fails transiently": (make_tasks(170, transient_failure_rate=0.2), HEALTHY_CLUSTERS),
    "a few tasks are six times longer": (make_tasks(180, long_task_rate=0.06), HEALTHY_CLUSTERS),
}


def write_run_files(directory, scenario):
    with (directory / "tasks.csv").open("w", newline="") as table:
        rows = (
            (index, round(task.duration_seconds * 1e6), task.always_fails, task.transient_failure_count)
            for index, task in enumerate(scenario.groups["t"])
        )
        csv.writer(table).writerows([("id", "microseconds", "always_fails", "transient_failures"), *rows])
    sites = {}
    for name, cluster in scenario.clusters.items():
        fault = cluster.faults[0] if cluster.faults else InjectedFault(start_time=1e6)
        env = {
            "FAULT_START": fault.start_time * 1e6,
            "FAULT_END": min(fault.end_time, 1e6) * 1e6,
            "SLOWDOWN": cluster.slowdown_factor,
        }
        sites[name] = {"slots": cluster.slot_count, "env": {key: str(round(value)) for key, value in env.items()}}
    group = {"name": "t", "command": TASK_COMMAND, "table": "tasks.csv", "directory": str(directory)}
    (directory / "run.toml").write_text(tomli_w.dumps({"sites": sites, "tasks": [group]}))


def run_scenario(scenario):
    """Return an (event, task index, microseconds) tuple for each line that the tasks logged."""
    with create_cli_runner() as runner:
        write_run_files(runner.work_directory, scenario)
        runner.start("run", "run.toml").communicate(timeout=600)
        rows = map(str.split, (runner.work_directory / "executions").read_text().splitlines())
        return [(event, int(task_index), int(microseconds)) for event, task_index, microseconds in rows]


def main():
    for label, (tasks, clusters) in CASES.items():
        scenario = Scenario({"t": tasks}, clusters, Policy())
        execution_log = run_scenario(scenario)
        timestamps = [microseconds for _, _, microseconds in execution_log]
        event_counts = Counter(event for event, _, _ in execution_log)
        success_counts = Counter(task_index for event, task_index, _ in execution_log if event == "done")
        lost_count = sum(
            scenario.can_succeed(group, index) and not success_counts[index]
            for group in scenario.groups
            for index in range(len(tasks))
        )
        duplicate_count = sum(count > 1 for count in success_counts.values())
        required_count = sum(event_counts[event] for event in ("done", "permanent_failure", "transient_failure"))
        start_count = event_counts["start"]
        detail = f"{lost_count} lost, {duplicate_count} twice, {start_count - required_count} of {start_count} wasted"
        makespan_ratio = (max(timestamps) - min(timestamps)) / 1e6 / compute_ideal_makespan(scenario)
        print_result_row(label, makespan_ratio, "x ideal", maximum=1.25, detail=detail)
