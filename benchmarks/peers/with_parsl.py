"""TASK_COUNT SLOT_COUNT: run trivial tasks on Parsl's high-throughput executor, with two output files each."""

import sys

import parsl
from parsl.executors import HighThroughputExecutor


@parsl.bash_app
def run_trivial_task(number, stdout, stderr):
    return f"/bin/true {number}"


if __name__ == "__main__":
    task_count, slot_count = map(int, sys.argv[1:])
    executor = HighThroughputExecutor(
        address="127.0.0.1", max_workers_per_node=slot_count, prefetch_capacity=slot_count
    )
    with parsl.load(parsl.Config(executors=[executor], initialize_logging=False)):
        futures = [
            run_trivial_task(number, stdout=f"{number}.out", stderr=f"{number}.err") for number in range(task_count)
        ]
        for future in futures:
            future.result()
