"""A generated workflow gives the same files under real DAGMan and, once imported, under sitepilot."""

import shutil

import pytest

from tests.support.servers.htcondor import HtCondorServer
from tests.support.waiting import wait_until

STEP_SCRIPT = """#!/bin/sh
output=$1
shift
printf "[%s]" "$LABEL" "$@" >"$output"
for path in ./*.in; do [ "$path" = "./$output" ] || cat "$path" >>"$output"; done
"""
COMMON_COMMANDS = "executable = step.sh\nshould_transfer_files = YES\n"
SUBMIT_FILES = {
    "prepare.sub": """
        arguments = "$(sample).in '$(note)' ""quoted"" $(DOLLAR)HOME"
        environment = "LABEL='sample $(sample)'"
        transfer_input_files = data/seed.in
        transfer_output_files = $(sample).in
        transfer_output_remaps = "$(sample).in = results/$(sample).in"
        queue""",
    "fit.sub": """
        arguments = $(sample)-$(Process).fit $(options)
        transfer_input_files = results/$(sample).in, results/$(neighbor).in
        transfer_output_files = $(sample)-$(Process).fit
        request_memory = 20
        queue 2""",
}
MERGE_SUBMIT_FILE = (
    "universe = local\nexecutable = /bin/sh\narguments = \"-c 'cat ../*.fit'\"\noutput = all.txt\nqueue\n"
)
FAST_DAGMAN_SETTINGS = """
DAGMAN_USER_LOG_SCAN_INTERVAL = 1
DAGMAN_MAX_SUBMITS_PER_INTERVAL = 500
DAGMAN_USE_STRICT = 0
"""


def write_workflow(directory, sample_count):
    """Write a workflow of 2 * sample_count + 2 nodes, in which each fit depends on two neighboring samples."""
    for name in ("data", "results", "merged"):
        (directory / name).mkdir(parents=True)
    (directory / "data/seed.in").write_text("seed\n")
    (directory / "step.sh").write_text(STEP_SCRIPT)
    (directory / "step.sh").chmod(0o755)
    (directory / "merged/merge.sub").write_text(MERGE_SUBMIT_FILE)
    for name, text in SUBMIT_FILES.items():
        (directory / name).write_text(COMMON_COMMANDS + text + "\n")
    lines = ["JOB start prepare.sub NOOP", "JOB merge merge.sub DIR merged"]
    for index in range(sample_count):
        neighbor = (index + 1) % sample_count
        lines += [
            f"JOB prepare{index} prepare.sub",
            f'VARS prepare{index} sample="s{index}" note="a {{b}} *; {index}"',
            f"JOB fit{index} fit.sub",
            f'VARS fit{index} sample="s{index}" neighbor="s{neighbor}" options="-n {index % 3}"',
        ]
    for index in range(sample_count):
        lines += [
            f"PARENT start CHILD prepare{index}",
            f"PARENT prepare{index} prepare{(index + 1) % sample_count} CHILD fit{index}",
            f"PARENT fit{index} CHILD merge",
        ]
    (directory / "flow.dag").write_text("\n".join([*lines, "RETRY ALL_NODES 1", ""]))


def read_results(directory):
    paths = (path for pattern in ("results/*", "*.fit", "merged/all.txt") for path in directory.glob(pattern))
    return {str(path.relative_to(directory)): path.read_text() for path in paths}


def run_imported_workflow(cli, sample_count):
    write_workflow(cli.work_directory, sample_count)
    cli.run("import", "flow.dag", "-o", "flow.toml")
    cli.run("run", "flow.toml", "--headless")
    return read_results(cli.work_directory)


def test_imported_workflow_passes_arguments_environment_and_files(cli):
    results = run_imported_workflow(cli, 3)
    prepared = [f'[sample s{index}][a {{b}} *; {index}]["quoted"][$HOME]' for index in range(3)]
    assert len(results) == 3 + 6 + 1
    assert results["results/s1.in"].startswith(prepared[1])
    assert results["s2-1.fit"] == "[][-n][2]" + results["results/s0.in"] + results["results/s2.in"]
    assert results["merged/all.txt"] == "".join(results[name] for name in sorted(results) if name.endswith(".fit"))


@pytest.mark.long
def test_imported_workflow_of_200_nodes_matches_real_dagman(cli, tmp_path):
    with HtCondorServer(tmp_path / "logs", settings=FAST_DAGMAN_SETTINGS) as server:
        directory = server.workdir / "flow"
        write_workflow(directory, 99)
        for path in (directory, *directory.rglob("*")):
            shutil.chown(path, server.account.pw_uid, server.account.pw_gid)
        result = server.run_shell(f"cd {directory} && condor_submit_dag flow.dag")
        assert result.exit_code == 0, result.error_output
        wait_until((directory / "flow.dag.metrics").exists, timeout_seconds=900)
        expected = read_results(directory)
        assert len(expected) == 99 * 3 + 1, (directory / "flow.dag.dagman.out").read_text()[-3000:]
    assert run_imported_workflow(cli, 99) == expected
