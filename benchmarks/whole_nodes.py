"""One-core tasks of 2 to 4 s, with no site setting, on a real Slurm partition that allocates whole nodes."""

import tempfile
from datetime import datetime
from pathlib import Path

from benchmarks.measurement import print_result_row, scale_count
from tests.support.clusters import create_cluster_fixture, make_task_group


def main():
    with (
        tempfile.TemporaryDirectory(prefix="benchmark-") as directory,
        create_cluster_fixture(Path(directory)) as harness,
    ):
        slurm = harness.add_site("slurm", nodes=("n1", "n2"))
        slurm.config = {key: slurm.config[key] for key in ("scheduler", "workdir")}
        slurm.server.run_shell("scontrol update partition=main oversubscribe=exclusive")
        harness.write_run_file(make_task_group("sleep $((2 + {n} % 3))", scale_count(640)))
        harness.start_engine()
        harness.wait_for_exit(timeout_seconds=3600)
        busy_seconds = sum(each["ended"] - each["started"] for task in harness.get_attempts().values() for each in task)
        jobs = slurm.server.run_shell("squeue --noheader --array --states=all --format='%C %S %e'").text.splitlines()
    allocated_seconds = sum(
        int(cores) * (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()
        for cores, start, end in map(str.split, jobs)
    )
    print_result_row("allocated cores busy", 100 * busy_seconds / allocated_seconds, "%", minimum=90)
