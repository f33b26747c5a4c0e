"""Inspection of the Slurm allocations of a run, and of the tasks that each job executed."""

import re
import sys
from collections import defaultdict
from typing import NamedTuple

from sitepilot_engine.core import thresholds
from tests.support.servers import slurm


class Allocation(NamedTuple):
    cores: int
    megabytes: int
    minutes: int


def list_allocations(site):
    """Return the Allocation of each job id, oldest first, including finished jobs."""
    output = site.server.run_shell("squeue --noheader --array --states=all --sort=V,i --format='%i %C %m %l'").text
    allocations = {}
    for job_id, cores, memory, time_limit in map(str.split, output.splitlines()):
        *hours, minutes, _ = map(int, time_limit.split(":"))
        allocations[job_id] = Allocation(int(cores), int(re.match(r"\d+", memory)[0]), 60 * sum(hours) + minutes)
    return allocations


def get_tasks_by_job(harness):
    tasks_by_job = defaultdict(list)
    for task_id, attempts in harness.get_attempts().items():
        for attempt in attempts:
            tasks_by_job[attempt["job"]].append(task_id)
    return tasks_by_job


def override_thresholds(harness, **overrides):
    """Set constants of core.thresholds in later engines, for rules that otherwise take minutes to apply."""
    assert overrides.keys() <= vars(thresholds).keys(), f"unknown threshold in {overrides}"
    statement = f"from {thresholds.__package__} import thresholds; vars(thresholds).update({overrides})"
    harness.command = [sys.executable, "-c", f"{statement}; import sitepilot.__main__"]


def configure_fake_gpus(monkeypatch):
    """Make the next SlurmServer allocate four character devices as GPUs."""

    def start_daemons_with_gpus(server, start_daemons=slurm.SlurmServer._start_daemons):
        devices = ("null", "zero", "full", "random")
        (server.state_directory / "gres.conf").write_text("".join(f"Name=gpu File=/dev/{name}\n" for name in devices))
        start_daemons(server)

    template = slurm.SLURM_CONFIG_TEMPLATE.replace("{nodes}", "GresTypes=gpu\n{nodes} Gres=gpu:4")
    monkeypatch.setattr(slurm, "SLURM_CONFIG_TEMPLATE", template)
    monkeypatch.setattr(slurm.SlurmServer, "_start_daemons", start_daemons_with_gpus)
