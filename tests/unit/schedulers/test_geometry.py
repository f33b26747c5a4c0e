"""The options that shape a job, and the description of a site's nodes."""

import pytest

from sitepilot_engine.model.batch_jobs import JobRequest, NodeType
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.model.directives import has_fixed_geometry
from sitepilot_engine.schedulers.allocation.adapter import AllocationAdapter
from sitepilot_engine.schedulers.pbs import geometry as pbs_geometry
from sitepilot_engine.schedulers.shell_commands import SECTION_MARKER
from sitepilot_engine.schedulers.slurm import geometry as slurm_geometry


@pytest.mark.parametrize(
    ("scheduler", "directive", "is_fixed"),
    [
        *(("slurm", directive, True) for directive in ["--nodes=2", "-N 10", "-n16", "--cpus-per-task=1"]),
        *(("slurm", directive, False) for directive in ["-N 1", "--ntasks=1", "--nodelist=n4", "--qos=a-n2"]),
        *(("pbs", f"-l {value}", True) for value in ["select=2", "select=1:ncpus=4", "nodes=1:ppn=2", "select=1+1"]),
        *(("pbs", f"-l {value}", False) for value in ["select=1:gpu_type=a100", "nodes=1:fast", "place=excl"]),
    ],
)
def test_directive_fixes_geometry(scheduler, directive, is_fixed):
    assert has_fixed_geometry(scheduler, [directive]) == is_fixed


@pytest.mark.parametrize(
    ("argument", "is_torque", "expected_argument"),
    [
        ("select=1:gpu_type=a100", False, "select=1:gpu_type=a100:ncpus=128:mem=1mb:ngpus=4"),
        ("-lselect=ncpus=8,place=excl", False, "-lselect=1:ncpus=8:mem=1mb:ngpus=4,place=excl"),
        ("select=10:ncpus=8", False, "select=10:ncpus=8"),
        ("select=1:ncpus=8+1:ncpus=2", False, "select=1:ncpus=8+1:ncpus=2"),
        ("nodes=1:fast", True, "nodes=1:ppn=128:gpus=4:fast"),
        ("nodes=1:ppn=2", True, "nodes=1:ppn=2"),
    ],
)
def test_single_pbs_chunk_gets_the_missing_resources(argument, is_torque, expected_argument):
    request = JobRequest(cores=128, gpus=4, memory=1)
    assert pbs_geometry.complete_chunk(request, argument, is_torque=is_torque) == expected_argument


def test_pbs_ranks_are_spread_evenly():
    assert pbs_geometry.format_select(JobRequest(nodes=3, ranks=7, cores=2)) == (
        "1:ncpus=6:mpiprocs=3:ompthreads=2+2:ncpus=4:mpiprocs=2:ompthreads=2"
    )


@pytest.mark.parametrize(
    ("sharing", "place", "is_exclusive"),
    [
        ("default_shared", "", False),
        ("force_exclhost", "", True),
        ("", "scatter:excl", True),
        ("ignore_excl", "excl", False),
    ],
)
def test_pbs_exclusive_nodes(sharing, place, is_exclusive):
    nodes = [{"resources_available.ncpus": "8", "sharing": sharing}]
    counts = pbs_geometry.count_node_types(nodes, "main", {"resources_default.place": place})
    assert counts == {NodeType(8, is_exclusive=is_exclusive): 1}


def test_slurm_node_type_counts_physical_cores_and_gpus():
    output = "@type a* EXCLUSIVE 256 2:64:2 1 9 gpu:a100:4(S:0-1),tmp:9\n@type a* EXCLUSIVE 8 1:8:1 1 1 (null)\n"
    node_type = NodeType(128, None, 4, is_exclusive=True)
    assert slurm_geometry.parse_node_types(output, allocates_whole_nodes=False) == {"a": node_type, "": node_type}


def test_sbatch_variables_that_would_override_directives():
    assert slurm_geometry.list_overriding_variables(["#SBATCH -p a --time=5", "#SBATCH --gres=gpu:1"]) == [
        "SBATCH_GRES",
        "SBATCH_PARTITION",
        "SBATCH_TIMELIMIT",
    ]


@pytest.mark.parametrize(
    "sections",
    [
        ["SLURM_JOB_ID=7\nSLURM_JOB_CPUS_PER_NODE=4(x2),2\n", "a\nb\nc\n", "9:00\n"],
        ["PBS_JOBID=7\nNCPUS=4\n", "", "", "a\nb\nc\n", "Job Id: 7\n    exec_host = a.x/0*4+b/0*4+c/1*2\n\n"],
        ["PBS_JOBID=7\n", "", "", "a\n" * 4 + "b\n" * 4 + "c\n" * 2],
    ],
)
def test_allocation_lists_the_cores_of_each_node(sections):
    reply = CommandResult(0, "".join(f"{section}{SECTION_MARKER}\n" for section in sections).encode())
    assert AllocationAdapter().parse_description(reply, "").allocation.cores_by_node == {"a": 4, "b": 4, "c": 2}
