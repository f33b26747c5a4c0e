"""An Executor on real Slurm behind sshd, beside a site whose Python is broken."""

from tests.support.python_scripts import SYSTEM_PYTHON, run_script

SCRIPT = """
import os, sitepilot

def get_job_id(_):
    return os.environ["SLURM_JOB_ID"]

if __name__ == "__main__":
    with sitepilot.Executor("run.toml", walltime="10m") as executor:
        job_ids = list(executor.map(get_job_id, range(12)))
        job_ids += [executor.submit(get_job_id, number).result() for number in range(3)]
    print(len(job_ids), set(job_ids[12:]) <= set(job_ids[:12]))
"""


def test_calls_avoid_broken_site_and_reuse_idle_workers(harness):
    harness.add_site("slurm").config |= {"python": SYSTEM_PYTHON, "slots": 1}
    harness.add_local_site("broken", python="false")
    harness.write_run_file()
    assert run_script(harness, SCRIPT) == "15 True\n"
    assert harness.get_task_counts()["done"] == 15
