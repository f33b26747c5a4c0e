"""Starts each job as a detached launcher on this host, which runs its worker on the nodes that the core chose."""

import re
from collections import Counter
from collections.abc import Sequence
from shlex import quote

from sitepilot_engine import clock
from sitepilot_engine.model.batch_jobs import (
    CancelMethod,
    EnclosingAllocation,
    JobReport,
    NodeType,
    SchedulerLimits,
    SubmitError,
)
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.schedulers.adapter import MEBIBYTE, AcceptedSubmission, SchedulerAdapter, Submission
from sitepilot_engine.schedulers.pbs.parser import parse_records, parse_seconds
from sitepilot_engine.schedulers.shell_commands import (
    SECTION_MARKER,
    build_rejection_command,
    build_sections_command,
    split_sections,
)
from sitepilot_engine.schedulers.slurm.parser import parse_time_limit

_MARKER = "SITEPILOT_LAUNCHER"  # in the environment of a job's processes on this host; its value is the scheduler id
_QUERIES = (
    "env | grep -E '^(SLURM_(JOB_ID|JOB_CPUS_PER_NODE|MEM_PER_|GPUS_ON_NODE)|PBS_JOBID|NCPUS|CUDA_VISIBLE_DEVICES)'",
    '[ -z "${SLURM_JOB_ID-}" ] || scontrol show hostnames "$SLURM_JOB_NODELIST"',
    '[ -z "${SLURM_JOB_ID-}" ] || (unset SQUEUE_PARTITION SQUEUE_NAMES; squeue -h -j "$SLURM_JOB_ID" -o %L)',
    '[ -z "${PBS_JOBID-}" ] || cut -d . -f 1 "$PBS_NODEFILE"',
    '[ -z "${PBS_JOBID-}" ] || PATH=$PATH:${PBS_O_PATH:-/opt/pbs/bin} qstat -f "$PBS_JOBID"',
    # PBS writes the node file when the job starts, and updates resources_used only every few minutes.
    '[ -z "${PBS_JOBID-}" ] || echo $(($(date +%s) - $(stat -c %Y "$PBS_NODEFILE")))',
    "getconf _PHYS_PAGES; getconf PAGESIZE",
    "nvidia-smi -L",
)


class AllocationAdapter(SchedulerAdapter):
    required_programs = ("setsid", "grep")
    array_index_expression = node_name_expression = ""  # the launcher passes both as arguments
    job_id_expression = "${SLURM_JOB_ID:-${PBS_JOBID:-}}"
    max_array_size = 1000

    def __init__(self) -> None:
        self._cores_by_node: dict[str, int] = {}

    def build_describe_command(self, queue: str) -> str:
        return build_sections_command(_QUERIES)

    def parse_description(self, reply: CommandResult, queue: str) -> SchedulerLimits:
        environment, hosts, time_left, node_file, pbs_job, pbs_age, pages, gpus = split_sections(
            reply.text, len(_QUERIES)
        )
        variables = dict(re.findall(r"(?m)^(\w+)=(.*)$", environment))
        if "SLURM_JOB_ID" in variables:
            dialect, remaining_seconds = f"Slurm job {variables['SLURM_JOB_ID']}", parse_time_limit(time_left.strip())
            self._cores_by_node = _parse_slurm_nodes(hosts, variables.get("SLURM_JOB_CPUS_PER_NODE", ""))
        elif "PBS_JOBID" in variables:
            record = next(iter(parse_records(pbs_job, "Job Id: ").values()), {})
            walltime = parse_seconds(record.get("Resource_List.walltime", ""))
            dialect, remaining_seconds = f"PBS job {variables['PBS_JOBID']}", walltime and walltime - _to_count(pbs_age)
            self._cores_by_node = _parse_pbs_nodes(node_file, record.get("exec_host", ""), variables.get("NCPUS", ""))
        if not self._cores_by_node:
            return SchedulerLimits(allocation=EnclosingAllocation({}))
        cores = max(self._cores_by_node.values())
        ends_at = None if remaining_seconds is None else clock.get_time() + remaining_seconds
        return SchedulerLimits(
            dialect=dialect,
            node_cores=cores,
            node_types={"": _parse_node_type(cores, variables, pages, gpus)},
            allocation=EnclosingAllocation(self._cores_by_node, ends_at),
        )

    def build_submit_command(self, submission: Submission) -> str:
        request = submission.request
        if not self._cores_by_node:
            return build_rejection_command("sitepilot is not running inside a Slurm or PBS job; start it from one")
        first_node = next(iter(self._cores_by_node))
        if not submission.assigned_nodes and (
            request.nodes > 1 or request.cores_per_node > self._cores_by_node[first_node]
        ):
            return build_rejection_command(
                f"a task needs {request.cores_per_node} cores on {request.nodes} node(s), "
                f"and the job that sitepilot runs in has {len(self._cores_by_node)} with at most "
                f"{max(self._cores_by_node.values())}"
            )
        return "\n".join(
            f"{_MARKER}={submission.name}_{index} SITEPILOT_INDEX={index} SITEPILOT_NODES={quote(','.join(nodes))} "
            f"setsid setsid sh {quote(submission.script_path)} </dev/null >>{quote(submission.job_directory)}/log 2>&1"
            for index, nodes in enumerate(submission.assigned_nodes or [(first_node,)] * submission.array_size)
        )

    def parse_submit(self, reply: CommandResult, submission: Submission) -> AcceptedSubmission | SubmitError:
        if reply.exit_code:
            is_refused = reply.error_output.startswith("invalid request")
            return SubmitError("refused" if is_refused else "indeterminate", reply.error_output)
        return AcceptedSubmission(tuple(f"{submission.name}_{index}" for index in range(submission.array_size)))

    def build_status_command(self, prefix: str) -> str:
        return (
            f"grep -ahsz '^{_MARKER}={prefix}' /proc/[0-9]*/environ | tr '\\000' '\\n' | sort -u; echo {SECTION_MARKER}"
        )

    def parse_status(self, reply: CommandResult, prefix: str) -> list[JobReport] | None:
        if reply.stderr or not reply.text.endswith(f"{SECTION_MARKER}\n"):
            return None
        return [
            JobReport(scheduler_id=f"{name}_{index}", name=name, array_index=int(index), state="running")
            for name, index in re.findall(rf"(?m)^{_MARKER}=([\w-]+)_(\d+)$", reply.text)
        ]

    def build_history_command(self, scheduler_ids: Sequence[str]) -> str:
        return ":"

    def parse_history(self, reply: CommandResult) -> list[JobReport]:
        return []

    def build_cancel_command(self, scheduler_ids: Sequence[str], method: CancelMethod) -> str:
        patterns = " ".join(f"-e {quote(f'{_MARKER}={scheduler_id}')}" for scheduler_id in scheduler_ids)
        pids = f"$(grep -lszxF {patterns} /proc/[0-9]*/environ | cut -d / -f 3)"
        return f"kill -s {'TERM' if method == 'cancel' else 'KILL'} {pids} 2>/dev/null; :"


def _to_count(text: str) -> int:
    return int(text) if text.strip().isdecimal() else 0


def _parse_slurm_nodes(hosts: str, cpus_per_node: str) -> dict[str, int]:
    """`cpus_per_node` is run-length encoded, as in `4(x2),2`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", cpus_per_node)
    counts = [int(cores) for cores, repeat_count in runs for _ in range(int(repeat_count or 1))]
    return dict(zip(hosts.split(), counts, strict=True)) if len(hosts.split()) == len(counts) else {}


def _parse_pbs_nodes(node_file: str, exec_host: str, first_chunk_cores: str) -> dict[str, int]:
    """Torque's node file has a line for each core. Other dialects give the cores in `exec_host`, as in `n1/0*4`."""
    chunk_cores: Counter[str] = Counter()
    for node, cores in re.findall(r"([^+./]+)[^+/]*/[^+*]*(?:\*(\d+))?", exec_host):
        chunk_cores[node] += int(cores or 1)
    return {
        node: max(line_count, chunk_cores[node] or _to_count(first_chunk_cores))
        for node, line_count in Counter(node_file.split()).items()
    }


def _parse_node_type(cores: int, variables: dict[str, str], pages: str, gpu_listing: str) -> NodeType:
    """Describe this host's share of the job, which the other nodes are assumed to match."""
    mebibytes = _to_count(variables.get("SLURM_MEM_PER_NODE", "")) or cores * _to_count(
        variables.get("SLURM_MEM_PER_CPU", "")
    )
    page_count, page_size, *_ = [*map(_to_count, pages.split()), 0, 0]
    gpu_count = (
        _to_count(variables.get("SLURM_GPUS_ON_NODE", ""))
        or len(re.findall(r"[^,]+", variables.get("CUDA_VISIBLE_DEVICES", "")))
        or len(re.findall(r"(?m)^GPU ", gpu_listing))
    )
    return NodeType(cores, mebibytes * MEBIBYTE or page_count * page_size or None, gpu_count, is_exclusive=True)
