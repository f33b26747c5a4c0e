"""Detects a login node's scheduler, queues, node sizes and scratch directory."""

import logging
import re

from msgspec import Struct

from sitepilot_engine.errors import UsageError
from sitepilot_engine.formatting import format_duration, format_size
from sitepilot_engine.model.batch_jobs import SchedulerLimits
from sitepilot_engine.model.scheduler_registry import BATCH_SCHEDULER_NAMES, SchedulerName
from sitepilot_engine.preflight.queue_limits import SchedulerUnresponsiveError, find_queue, query_limits
from sitepilot_engine.schedulers.registry import create_adapter
from sitepilot_engine.site_io.session import SiteSession, SiteUnusableError

logger = logging.getLogger(__name__)

_UNCONFIGURED_PATTERN = re.compile(r"configuration (file|source)|CONDOR_CONFIG")  # client programs without a cluster
# Programs that identify a login node on which no adapter got a response. Several schedulers have a qsub, so it is last.
_SCHEDULERS_BY_PROGRAM = {
    "qconf": "Grid Engine",
    "qhost": "Grid Engine",
    "cqsub": "Cobalt",
    "cobalt-mpirun": "Cobalt",
    "partlist": "Cobalt",
    "bsub": "LSF",
    "flux": "Flux",
    "oarsub": "OAR",
    "llsubmit": "LoadLeveler",
    "pjsub": "Fujitsu TCS",
    "msub": "Moab",
    "ccc_msub": "Bridge",
    "jsub": "JHScheduler",
    "yhbatch": "Tianhe's resource manager",
    "qsub": "a scheduler that does not respond as PBS does",
}


class DiscoveryResult(Struct):
    scheduler: SchedulerName
    limits: SchedulerLimits
    workdir: str  # empty to use the default
    warnings: list[str]

    def format_notes(self) -> list[str]:
        """Return the comment lines for the site's table in the configuration file."""
        limits, notes = self.limits, list(self.warnings)
        if limits.dialect and self.scheduler != "local":
            notes.append(f"The scheduler is {limits.dialect}.")
        notes += limits.notes
        for queue in limits.queues:
            limit = f"up to {format_duration(queue.max_walltime)}" if queue.max_walltime else "any walltime"
            notes.append(f'queue = "{queue.name}"  # {limit}{", the default" * queue.default}')
        if limits.queues and not find_queue(limits, ""):
            notes.append("No queue is the default.")
        if limits.node_cores and self.scheduler != "local":
            notes.append(f"node_cores = {limits.node_cores}  # as most nodes have: lets one job fill a node")
            notes += [f'node_memory = "{format_size(limits.node_memory)}"'] if limits.node_memory else []
        return notes


def discover_site(session: SiteSession, scheduler: SchedulerName | None, queue: str) -> DiscoveryResult:
    """Query `scheduler` or, if it is None, each batch scheduler in registry order until one responds."""
    workdir = _find_scratch_workdir(session)
    adapters = {name: create_adapter(name) for name in ((scheduler,) if scheduler else BATCH_SCHEDULER_NAMES)}
    detection_programs = [program for adapter in adapters.values() for program in adapter.detection_programs]
    found_programs = set() if scheduler else _find_programs(session, [*_SCHEDULERS_BY_PROGRAM, *detection_programs])
    warnings: list[str] = []
    down_schedulers: list[SchedulerName] = []
    unresponsive_errors: list[str] = []
    for name, adapter in adapters.items():
        if not scheduler and not adapter.detect_scheduler(found_programs):
            continue
        try:
            return DiscoveryResult(name, query_limits(session, name, queue), workdir, [])
        except SiteUnusableError as error:
            logger.debug("scheduler %s is not installed: %s", name, error)
        except SchedulerUnresponsiveError as error:
            warnings.append(f"The programs of {name} are there, but it did not answer: {str(error)[-200:]}")
            if adapter.server_down_pattern.search(str(error)):
                down_schedulers.append(name)
            if not _UNCONFIGURED_PATTERN.search(str(error)):
                unresponsive_errors.append(warnings[-1])
    # A scheduler whose server is down is still selected: "local" would run tasks on its login node.
    selected_scheduler = scheduler or next(iter(down_schedulers), "local")
    if selected_scheduler == "local":
        if not scheduler:
            _reject_login_node(session.site.host or "This machine", found_programs, unresponsive_errors)
        warnings.append("No scheduler was found, so tasks run on the host itself.")
    return DiscoveryResult(selected_scheduler, SchedulerLimits(), workdir, warnings)


def _find_scratch_workdir(session: SiteSession) -> str:
    """Return a `workdir` in the user's scratch directory, or an empty string if there is no usable one."""
    scratch_path = session.run_script("files", "sp_find_scratch_directory").text
    return f"{scratch_path.rstrip('/')}/sitepilot" if scratch_path and not re.search(r"[{}\n]", scratch_path) else ""


def _find_programs(session: SiteSession, programs: list[str]) -> set[str]:
    """Return those of `programs` that are on the PATH of the session or of a login shell."""
    search_script = f'for name in {" ".join(programs)}; do command -v "$name" >/dev/null && echo "$name"; done'
    reply = session.run_script(
        "files", f"({search_script}; sp_find_programs sitepilot-no-such-program >/dev/null; {search_script})"
    )
    return set(programs).intersection(reply.text.split())


def _reject_login_node(host: str, found_programs: set[str], unresponsive_errors: list[str]) -> None:
    """Raise UsageError if `host` has a scheduler, since `scheduler = "local"` would run tasks on its login node."""
    causes = [
        f"It has `{program}`, which belongs to {name}."
        for program, name in _SCHEDULERS_BY_PROGRAM.items()
        if program in found_programs
    ][:1]
    if causes := causes + unresponsive_errors:
        raise UsageError(
            f"{host} appears to be a login node, but no supported scheduler "
            f"({', '.join(BATCH_SCHEDULER_NAMES)}) responded, "
            f"so no site was added.\n{'\n'.join(causes)}\nIf it has a supported scheduler, name it with --scheduler. "
            "If tasks may run on this host itself, pass --scheduler local."
        )
