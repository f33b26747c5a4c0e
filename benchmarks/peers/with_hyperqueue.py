"""TASK_COUNT SLOT_COUNT: run trivial tasks on a local HyperQueue, with two output files each."""

import sys
from pathlib import Path

from hyperqueue import Job
from hyperqueue.cluster import LocalCluster, WorkerConfig

task_count, slot_count = map(int, sys.argv[1:])
with LocalCluster(str(Path("server").absolute()), WorkerConfig(cores=slot_count)) as cluster:
    client, job = cluster.client(), Job()
    for number in range(task_count):
        job.program(["/bin/true", str(number)], stdout=f"{number}.out", stderr=f"{number}.err")
    assert client.wait_for_jobs([client.submit(job)])
