"""The supported schedulers. Every list of scheduler names derives from `SCHEDULERS`.

Adapters are named by import path, so that validating a configuration or printing `--help` imports none of them.
"""

from typing import TYPE_CHECKING, Literal, NamedTuple


class SchedulerEntry(NamedTuple):
    adapter_path: str  # "module:class", relative to sitepilot_engine.schedulers
    swift_providers: tuple[str, ...] = ()  # the provider and job manager names that Swift's sites.xml uses for it
    supports_file_transfer: bool = False  # whether a site may set `shared_files = false`
    supports_multiple_nodes: bool = True  # whether a task may set `nodes`
    supports_job_nodes: bool = False  # whether a job can start a worker on each of its nodes


# In detection order. Slurm precedes PBS because it ships wrappers named qsub, qstat and qdel.
SCHEDULERS = {
    "slurm": SchedulerEntry("slurm.adapter:SlurmAdapter", ("slurm",), supports_job_nodes=True),
    "pbs": SchedulerEntry("pbs.adapter:PbsAdapter", ("pbs", "torque"), supports_job_nodes=True),
    "gridengine": SchedulerEntry("gridengine.adapter:GridEngineAdapter", ("sge",)),
    "lsf": SchedulerEntry("lsf.adapter:LsfAdapter", ("lsf",)),
    "htcondor": SchedulerEntry(
        "htcondor.adapter:HtCondorAdapter", ("condor",), supports_file_transfer=True, supports_multiple_nodes=False
    ),
    "local": SchedulerEntry("local.adapter:LocalAdapter", ("local", "fork"), supports_multiple_nodes=False),
    "allocation": SchedulerEntry("allocation.adapter:AllocationAdapter"),
}
BATCH_SCHEDULER_NAMES = tuple(name for name in SCHEDULERS if name not in ("local", "allocation"))
FILE_TRANSFER_SCHEDULER_NAMES = tuple(name for name, entry in SCHEDULERS.items() if entry.supports_file_transfer)

if TYPE_CHECKING:
    type SchedulerName = str
else:  # msgspec validates against the computed Literal, which a type checker cannot evaluate
    type SchedulerName = Literal[*SCHEDULERS]
