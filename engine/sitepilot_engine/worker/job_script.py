"""The files that start a worker in a job: `job.sh`, `settings` and, with no shared file system, the input archive."""

import os
import re
from collections.abc import Sequence
from shlex import quote

from msgspec import Struct

from sitepilot_engine.model.batch_jobs import QUIET_AFTER_SECONDS, QUIET_POLL_INTERVAL_SECONDS
from sitepilot_engine.model.plan import Pairs, Site
from sitepilot_engine.model.site_layout import (
    STARTED_JOBS_DIRECTORY,
    get_assignments_path,
    get_control_path,
    get_job_directory,
)
from sitepilot_engine.schedulers.adapter import SchedulerAdapter
from sitepilot_engine.worker.protocol import (
    WORKER_IDLE_TIMEOUT_SECONDS,
    build_write_command,
    convert_to_microseconds,
    get_worker_filename,
    read_shell_source,
)

# The scheduler transfers these to and from a node that has no shared file system.
INPUT_ARCHIVE_NAME = "work.tar"
RESULTS_ARCHIVE_NAME = "results.tar"
# Files that a directive had the scheduler transfer are beside the archive. Such a job has one attempt.
_LINK_EXTRA_INPUTS_COMMAND = (
    'eval "set -- ${SITEPILOT_EXTRA_INPUTS-}" && for name; do ln -s "${PWD%/*}/$name" attempts/*/*/; done'
)


class WorkerSettings(Struct, frozen=True, kw_only=True):
    """The settings of one submission, which every element of a job array shares."""

    first_job_id: int
    job_name: str
    slot_count: int = 1
    cores_per_rank: int = 1  # for each slot, if the tasks have no ranks
    rank_count: int = 0
    gpus_per_slot: int = 0
    has_fixed_geometry: bool = False  # a directive sizes the job, so the scheduler's variables describe its task
    fills_node: bool = False
    binds_cpus: bool = False
    worker_count: int = 1  # the nodes of each job that run a worker
    is_shared: bool = False  # whether a slot runs more than one attempt
    walltime_limit: float | None = None
    max_consecutive_failures: int = 3
    setup: str = ""
    env: Pairs = ()


def build_job_script(site: Site, scheduler: SchedulerAdapter, root: str, settings: WorkerSettings) -> str:
    """Return the script that is submitted. It enters the run's `root` and execs the worker, in bash if there is one."""
    enter_command = (
        f"cd {quote(root)}"
        if site.shared_files
        else f": >{RESULTS_ARCHIVE_NAME} && mkdir run && cd run && tar xf ../{INPUT_ARCHIVE_NAME} && "
        f"rm -f ../{INPUT_ARCHIVE_NAME} && {_LINK_EXTRA_INPUTS_COMMAND}"
    )
    # A restart on the same node must not share its process marker with the earlier worker, which kills by it.
    restart_marker = "p$$:" if site.is_batch else ""
    launcher, variables = "", f"index={scheduler.array_index_expression} node={scheduler.node_name_expression}"
    if settings.worker_count > 1 or site.is_allocation:
        launch_command = f"sp_launch_workers {quote(root)} {settings.first_job_id} {settings.worker_count}"
        launcher = f"{read_shell_source('node_launcher')}\n[ $# != 0 ] || {launch_command}\n"
        variables = "index=$1 node=${2%%,*}"
    return (
        f"#!/bin/sh\n{launcher}{variables} job_id={scheduler.job_id_expression}\n"
        f'export SITEPILOT_JOB="{settings.job_name}:$index:{restart_marker}"\n'
        f'{enter_command} || {{ echo "sitepilot: $(uname -n) cannot see the work directory" >&2; exit 1; }}\n'
        f'exec "$(command -v bash || echo sh)" {get_worker_filename()} '
        f'{get_job_directory(settings.first_job_id)}/settings "$index" "$node" "$job_id" '
        f'"SITEPILOT_JOB=$SITEPILOT_JOB"{' "$2"' if launcher else ""}\n'
    )


def build_job_preparation_command(
    site: Site, scheduler: SchedulerAdapter, root: str, settings: WorkerSettings, job_count: int
) -> str:
    """Return sh that creates the directories of `job_count` jobs. It fails rather than leave a truncated script."""
    job_ids = range(settings.first_job_id, settings.first_job_id + job_count)
    first_directory = get_job_directory(settings.first_job_id)
    return " && ".join(
        [
            f"mkdir -p {STARTED_JOBS_DIRECTORY} {' '.join(map(get_job_directory, job_ids))}",
            # The newline allocates a block, so that control messages can still be appended when the quota is full.
            *(
                f"true >>{get_assignments_path(job_id)} >>{get_job_directory(job_id)}/journal"
                f" && echo >>{get_control_path(job_id)}"
                for job_id in job_ids
            ),
            build_write_command(f"{first_directory}/settings", _build_settings_file(site, settings)),
            build_write_command(f"{first_directory}/job.sh", build_job_script(site, scheduler, root, settings)),
            f"chmod +x {first_directory}/job.sh",
        ]
    )


def build_input_archive_command(job_id: int, paths: Sequence[str]) -> str:
    """Return sh that archives the worker, the job's files and `paths`, for a node that cannot access the run's root."""
    job_directory = get_job_directory(job_id)
    job_paths = [f"{job_directory}/settings", get_assignments_path(job_id), get_control_path(job_id)]
    manifest = "".join(f"{path}\n" for path in [get_worker_filename(), *job_paths, *paths])
    manifest_path = f"{job_directory}/manifest"
    return (
        f"{build_write_command(manifest_path, manifest)} && "
        # GNU tar exits 1 if a ctime changes, as when another link to a replica is removed.
        f"{{ tar cf {job_directory}/{INPUT_ARCHIVE_NAME} -T {manifest_path} || "
        "{ [ $? = 1 ] && tar --version 2>&1 | grep -q 'GNU tar'; }; }"
    )


def _build_settings_file(site: Site, settings: WorkerSettings) -> str:
    """Return the sh that the worker reads first. Its last line lets the worker detect truncation."""
    values = {
        "sp_first_job_id": settings.first_job_id,
        "sp_slot_count": settings.slot_count,
        "sp_cores_per_rank": settings.cores_per_rank,
        "sp_rank_count": settings.rank_count,
        "sp_gpus_per_slot": settings.gpus_per_slot,
        "sp_has_fixed_geometry": "1" if settings.has_fixed_geometry else "",
        "sp_fills_node": "1" if settings.fills_node else "",
        "sp_binds_cpus": "1" if settings.binds_cpus else "",
        "sp_is_batch": "1" if site.is_batch else "",
        "sp_quiet_after": convert_to_microseconds(QUIET_AFTER_SECONDS),
        "sp_quiet_interval": convert_to_microseconds(QUIET_POLL_INTERVAL_SECONDS),
        "sp_inherits_engine_environment": "" if site.host else "1",
        "sp_exported_functions": "" if site.host else _format_exported_functions(),
        "sp_is_shared": "1" if settings.is_shared else "",
        "sp_uses_file_transfer": "" if site.shared_files else "1",
        "sp_walltime_limit": convert_to_microseconds(settings.walltime_limit),
        "sp_max_consecutive_failures": settings.max_consecutive_failures,
        "sp_tick_seconds": _get_tick_seconds(site, settings),
        "sp_idle_timeout": convert_to_microseconds(WORKER_IDLE_TIMEOUT_SECONDS if site.shared_files else 0),
        "sp_kill_grace": convert_to_microseconds(site.kill_grace),
        "sp_file_grace": convert_to_microseconds(site.file_grace),
        "sp_is_on_engine_host": "" if site.is_batch or site.host else "1",
        "sp_setup": settings.setup,
    }
    exports = [f"export {name}={quote(value)}" for name, value in (("SITEPILOT_SITE", site.name), *settings.env)]
    lines = [f"{name}={quote(str(value))}" for name, value in values.items()]
    return "\n".join([*lines, "sp_export_site_variables() {", *exports, "}", "sp_has_settings=1", ""])


def _format_exported_functions() -> str:
    """Return bash that defines the engine's exported functions, such as `module`, which dash does not pass on."""
    return "".join(
        f"{match[1]} {body}\nexport -f {match[1]}\n"
        for name, body in os.environ.items()
        if (match := re.fullmatch(r"BASH_FUNC_(\w+)(?:%%|\(\))", name)) and body.startswith("() {")
    )


def _get_tick_seconds(site: Site, settings: WorkerSettings) -> float:
    """Return the worker's polling interval. Each tick on a batch site costs requests to a shared file system."""
    if site.is_batch:
        return 0.2 if settings.is_shared else 1
    return 0.05 if settings.is_shared else 0.25
