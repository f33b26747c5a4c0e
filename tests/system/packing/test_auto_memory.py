"""`memory = "auto"` on a real Slurm."""

import pytest

from tests.support.clusters import make_task_group
from tests.support.packing import list_allocations

# This Slurm enforces no limit, so the last task sends itself the SIGKILL that it would receive below 100M.
COMMAND = 'sleep 2.5; if [ {n} = 4 ] && [ "$SLURM_MEM_PER_NODE" -lt 100 ]; then kill -9 $$; fi'


@pytest.mark.long
def test_jobs_shrink_to_the_measured_peak_and_grow_after_a_kill(harness, slurm):
    slurm.config |= {"slots": 1}
    harness.run_to_completion(make_task_group(COMMAND, 4, memory=["auto", "4000M"]), retries=1)

    assert [job.megabytes for job in list_allocations(slurm).values()] == [4000, 64, 144]
    *_, last_attempts = harness.get_attempts().values()
    assert [attempt["outcome"] for attempt in last_attempts] == ["memory", "done"]
