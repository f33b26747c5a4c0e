"""The manual's site files, behind filters that enforce each centre's documented submission rules."""

import tomllib

import pytest

from tests.support.clusters import SUBMIT_COMMANDS, make_task_group
from tests.support.documentation import REPOSITORY_ROOT, extract_code_blocks
from tests.support.scheduler_adapters import DATA_DIRECTORY

SITE_TABLES = {
    name: table
    for text in extract_code_blocks(REPOSITORY_ROOT / "docs" / "centres.md", "toml")
    for name, table in tomllib.loads(text)["sites"].items()
}
# For each centre, a key without which its filter rejects the job, and the filter's message.
REQUIRED_KEYS = {
    "stampede3": ("omit_requests", "--mem is not available"),
    "derecho": ("max_walltime", "a walltime is required"),
    "polaris": ("directives", "the file systems are required"),
    "archer2": ("directives", "a QoS is required"),
    "ospool": ("shared_files", "the nodes share no file system"),
}


def add_centre(harness, name):
    """Start the centre's scheduler with its filter, and return a site with the manual's keys."""
    omitted_keys = ("host", "workdir", "min_status_interval")
    table = {key: value for key, value in SITE_TABLES[name].items() if key not in omitted_keys}
    kind, options = table["scheduler"], {}
    if kind == "slurm":
        options["settings"] = f"PartitionName={table['queue']} Nodes=ALL MaxTime=4-0 OverSubscribe=EXCLUSIVE"
    site = harness.add_site(kind, name, **options)
    filter_paths = (DATA_DIRECTORY / "centres" / f"{each}.sh" for each in ("common", name))
    site.wrap_command(SUBMIT_COMMANDS[kind], "".join(path.read_text() for path in filter_paths))
    test_node = {key: value for key, value in {"node_cores": 16, "node_memory": "8G"}.items() if key in table}
    site.config = table | test_node | site.config
    return site


@pytest.mark.parametrize("name", SITE_TABLES)
def test_site_file_satisfies_centre_rules(harness, name):
    site = add_centre(harness, name)
    group = make_task_group(":", 3, memory="500M", **({} if name == "derecho" else {"walltime": "10m"}))
    harness.run_to_completion(group, retries=0)
    harness.assert_each_ran_once(3)

    required_key, expected_error = REQUIRED_KEYS[name]
    del site.config[required_key]
    harness.write_run_file(group)
    assert expected_error in " ".join(harness.run("check", "run.toml", expected_exit_code=1).stdout.split())


def test_max_array_size_limits_arrays(harness):
    site = harness.add_site("pbs")
    site.config |= {"max_array_size": 2, "pack": False}
    site.record_calls("qsub", 'real "$@"')
    harness.run_to_completion(make_task_group(":", 4))
    assert ["-J 0-1" in call for call in site.get_calls("qsub")] == [True, True]
