"""Whole nodes, jobs with a worker on each node, MPI tasks and the enclosing allocation, on real Slurm."""

import shlex
import shutil
import subprocess
from collections import Counter

import pytest

from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group
from tests.support.packing import get_tasks_by_job, list_allocations
from tests.support.servers import require_or_skip
from tests.support.waiting import wait_until

# Open MPI refuses root by default, and its shared memory transport assumes that nodes are separate machines.
MPI_ENV = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1, "OMPI_MCA_btl": "tcp,self"}
MPI_ENV |= {"OMPI_MCA_btl_tcp_if_include": "lo", "OMPI_MCA_oob_tcp_if_include": "lo", "OMPI_MCA_mpi_yield_when_idle": 1}
MPI_PROGRAM = """
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int main(void) {
    int one = 1, size;
    MPI_Init(NULL, NULL);
    MPI_Allreduce(&one, &size, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%s/%d\\n", getenv("SLURMD_NODENAME"), size);
    return MPI_Finalize();
}
"""


@pytest.fixture
def slurm(harness):
    """Four nodes of four cores."""
    return harness.add_site("slurm", nodes=("n1", "n2", "n3", "n4"), settings=f"TmpFS={harness.shared_directory}/%n")


def count_output_words(harness, filename="out"):
    return Counter((harness.work_directory / filename).read_text().split())


def count_attempts_by_node(harness):
    return Counter(attempt["node"] for attempts in harness.get_attempts().values() for attempt in attempts)


def run_in_allocation(harness, slurm, options, *groups):
    """Run the engine in a batch job, on `--site allocation` with no site file. Return its exit code and output."""
    harness.sites.clear()
    env = {"SHARED_DIR": str(harness.shared_directory)}
    harness.write_run_file(*({"env": env} | group for group in groups))
    variables = [f"{name}={value}" for name, value in harness.env.items() if name in ("HOME", "PYTHONPATH")]
    command = shlex.join(["env", *variables, *harness.command, "run", "run.toml", "--site", "allocation", "--headless"])
    script = shlex.quote(f"{command} >engine.out 2>&1; echo $? >exit_code")
    slurm.server.run_shell(f"cd {shlex.quote(str(harness.work_directory))} && sbatch {options} --wrap {script}")
    exit_code_path = harness.work_directory / "exit_code"
    exit_code = wait_until(lambda: exit_code_path.exists() and exit_code_path.read_text(), 90)
    return int(exit_code), " ".join((harness.work_directory / "engine.out").read_text().split())


@pytest.mark.parametrize("config", [{"retries": 0}, pytest.param({"memory": "3G"}, marks=pytest.mark.long)])
def test_exclusive_nodes_are_filled_without_a_setting(harness, slurm, config):
    slurm.server.run_shell("scontrol update partition=main oversubscribe=exclusive")
    del slurm.config["slots"]
    harness.write_run_file(
        make_task_group(f"srun sh -c '{WAIT_FOR_RELEASE_COMMAND} && mkdir $SHARED_DIR/{{n}}'", 8, **config)
    )
    harness.start_engine()
    harness.wait_until(lambda: len(slurm.server.run_shell("squeue -h -s -o %i | grep -v batch").text.split()) == 8)
    harness.release_tasks()
    harness.wait_for_exit()

    harness.assert_each_ran_once(8)
    assert len(list_allocations(slurm)) == 2


def test_job_nodes_runs_a_worker_on_each_node_and_blames_only_the_faulty_one(harness, slurm):
    slurm.config |= {"job_nodes": 3, "slots": 12}
    harness.run_to_completion(make_task_group('sleep 0.3; [ "$SLURMD_NODENAME" != n2 ]', 60))

    attempts = [attempt for attempts in harness.get_attempts().values() for attempt in attempts]
    assert {attempt["node"] for attempt in attempts} >= {"n1", "n2", "n3"}
    assert {attempt["node"] for attempt in attempts if attempt["blame"] == "node"} == {"n2"}
    assert {job.cores for job in list_allocations(slurm).values()} == {12}


@pytest.mark.long
def test_task_of_a_killed_worker_runs_again_while_its_job_continues(harness, slurm):
    slurm.config |= {"job_nodes": 2, "slots": 2}
    kill_worker = 'kill -s KILL "$(ps -o ppid= -p "$(ps -o ppid= -p "$PPID" | xargs)" | xargs)"'
    command = (
        f'[ {{n}} = 2 ] || ! mkdir "$SHARED_DIR/once" || {{ {kill_worker}; sleep 600; }}; {WAIT_FOR_RELEASE_COMMAND}'
    )
    harness.write_run_file(make_task_group(command, 2, cores=4))
    harness.start_engine()
    harness.wait_for_starts(3)
    harness.release_tasks()
    harness.wait_for_exit()

    assert harness.start_counts == {"t.1": 2, "t.2": 1}


@pytest.mark.parametrize("launcher", ["mpirun", pytest.param("srun --mpi=pmix", marks=pytest.mark.long)])
def test_mpi_ranks_span_two_nodes(harness, slurm, launcher):
    require_or_skip(shutil.which("mpicc"), "Open MPI")
    for node in slurm.server.nodes:  # PMIx needs a TmpFS for each
        (harness.shared_directory / node).mkdir()
    program = harness.shared_directory / "allreduce"
    subprocess.run(["mpicc", "-x", "c", "-", "-o", program], input=MPI_PROGRAM, text=True, check=True)
    harness.run_to_completion(
        make_task_group(f"{launcher} {program} >out", ranks=4, nodes=2, outputs=["out"], env=MPI_ENV, retries=0)
    )

    assert count_output_words(harness) == {"n1/4": 2, "n2/4": 2}


def test_directives_fix_the_geometry_of_an_unpacked_job(harness, slurm):
    slurm.config["node_cores"] = 4
    directives = ["--nodes=2", "--ntasks-per-node=4"]
    command = "srun printenv SLURMD_NODENAME >out{n}"
    harness.run_to_completion(make_task_group(command, 2, directives=directives, outputs=["out{n}"]))

    assert list(count_output_words(harness, "out1").values()) == [4, 4]
    assert sorted(map(len, get_tasks_by_job(harness).values())) == [1, 1]


def test_mpirun_starts_the_ranks_on_a_plain_host(harness):
    require_or_skip(shutil.which("mpirun"), "Open MPI")
    harness.add_local_site()
    harness.run_to_completion(make_task_group("mpirun echo {ranks} >out", ranks=3, outputs=["out"], env=MPI_ENV))

    assert count_output_words(harness) == {"3": 3}


def test_allocation_uses_every_node_of_the_enclosing_job(harness, slurm):
    barrier = 'until [ "$(wc -l <"$SHARED_DIR/executions")" -ge 8 ]; do sleep 0.2; done'
    exit_code, output = run_in_allocation(
        harness,
        slurm,
        "--nodes=2 --exclusive --time=10",
        make_task_group(f'{barrier}; [ "$(srun printenv SLURMD_NODENAME)" = "$SLURMD_NODENAME" ]', 8),
        make_task_group("srun printenv SLURMD_NODENAME >out", name="mpi", ranks=6, after=["t"], outputs=["out"]),
    )

    assert exit_code == 0, output
    assert count_attempts_by_node(harness) == {"n1": 5, "n2": 4}
    assert count_output_words(harness) == {"n1": 3, "n2": 3}
    assert slurm.server.count_submissions() == 1


@pytest.mark.long
def test_allocation_stops_before_its_walltime(harness, slurm):
    exit_code, output = run_in_allocation(harness, slurm, "--time=1", make_task_group("sleep 600", 2))

    assert (exit_code, "too little walltime left" in output) == (3, True), output
    assert {attempt["blame"] for attempts in harness.get_attempts().values() for attempt in attempts} == {"operator"}


def test_allocation_outside_a_job_is_refused(harness):
    harness.write_run_file(make_task_group(":"), give_up_after="1s")
    harness.start_engine("run", "run.toml", "--site", "allocation")
    assert "not running inside a Slurm or PBS job" in harness.wait_for_exit(3)
