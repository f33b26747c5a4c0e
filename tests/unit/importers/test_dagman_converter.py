"""Converts DAG files, and loads the result as a catalog."""

import re
import shlex
import tomllib
from random import Random

import pytest

from sitepilot_engine.api.importing import import_files
from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.errors import ConfigError, InvalidActionError
from sitepilot_engine.importers.dagman.source_lines import SourceLine
from sitepilot_engine.importers.dagman.submit_description import split_arguments, split_environment

ECHO_JOB = "executable = /bin/echo\narguments = $(JOB) $(sample)\nqueue\n"
LINE = SourceLine("job.sub", 1, "")


@pytest.fixture
def convert(tmp_path):
    def convert_files(dag_text, files=None):
        for name, text in {"flow.dag": dag_text, "job.sub": ECHO_JOB, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        (tmp_path / "sites.toml").write_text("[sites.local]\n")
        return import_files([tmp_path / "flow.dag"], tmp_path / "flow.toml")

    return convert_files


def load_catalog(directory):
    return Catalog.load([directory / "sites.toml", directory / "flow.toml"])


def get_parents_by_node(directory):
    """Return the dependencies of the imported tasks, each named by the first argument of its command."""
    catalog = load_catalog(directory)

    def list_node_names(group):
        specs = (catalog.build_task_spec(group, number + 1, "local") for number in range(catalog.count_tasks(group)))
        return [shlex.split(spec.command)[1] for spec in specs]

    parents_by_node = {}
    for name, group in catalog.plan.groups.items():
        nodes = list_node_names(name)
        parents_by_node |= {node: set() for node in nodes}
        for predecessor in group.after:
            keys, predecessor_keys = catalog.get_dependency_keys(name, predecessor)
            parents = list(zip(list_node_names(predecessor), predecessor_keys, strict=True))
            for node, key in zip(nodes, keys, strict=True):
                parents_by_node[node] |= {parent for parent, parent_key in parents if parent_key == key}
    return parents_by_node


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("one  two 'three", ["one", "two", "'three"]),
        (r"a \"b\"", ["a", '"b"']),
        ("\"one \"\"two\"\" 'spacey ''quoted'' argument'\"", ["one", '"two"', "spacey 'quoted' argument"]),
        ("\"a '' b' 'c\"", ["a", "", "b c"]),
    ],
)
def test_split_arguments_reads_both_syntaxes(text, expected):
    assert split_arguments(text, LINE) == expected


def test_split_environment_reads_both_syntaxes():
    assert split_environment("A=1; B=x y", LINE) == split_environment("\"A=1 B='x y'\"", LINE) == {"A": "1", "B": "x y"}


def test_nodes_that_differ_in_variables_become_one_group(convert, tmp_path):
    job = "Executable = /bin/echo\nbase = out\narguments = $(base)/$(Sample).txt\n"
    job += "request_memory = 2 GB\nrequest_cpus=2\nQueue"
    nodes = "".join(f'job n{name} job.sub\nvars n{name} sample="{name}"\n' for name in "xyz")
    conversion = convert(nodes + "RETRY ALL_NODES 3 UNLESS-EXIT 2\n", {"job.sub": job})
    [group] = tomllib.loads(conversion.toml_text)["tasks"]
    assert group == {
        "name": "job",
        "command": "/bin/echo out/{sample}.txt",
        "table": "flow-job.csv",
        "directory": str(tmp_path),
        "cores": 2,
        "memory": "2G",
        "retries": 3,
        "no_retry_on": [2],
    }
    assert load_catalog(tmp_path).count_tasks("job") == 3


@pytest.mark.parametrize("seed", range(25))
def test_random_dag_keeps_exactly_its_dependencies(convert, tmp_path, seed):
    random, expected, lines = Random(seed), {}, []
    for number in range(24):
        previous_layer = [f"n{other}" for other in range(number // 6 * 6)][-random.choice((6, 6, 12)) :]
        parent_count = min(len(previous_layer), random.choice((1, 1, 1, 2, 6)))
        expected[f"n{number}"] = parents = set(random.sample(previous_layer, parent_count))
        lines += [f"JOB n{number} job.sub", f'VARS n{number} sample="s{random.choice((number % 6, 0))}"']
        lines += [f"PARENT {parent} CHILD n{number}" for parent in sorted(parents)]
    convert("\n".join(lines))
    assert get_parents_by_node(tmp_path) == expected


def test_splice_connects_its_initial_and_final_nodes(convert, tmp_path):
    files = {
        "inner/part.dag": "JOB x job.sub\nJOB y job.sub\nPARENT x CHILD y\n",
        "inner/job.sub": ECHO_JOB,
        "edges.dag": "PARENT a CHILD s\nPARENT s \\\n CHILD b\n",
    }
    convert("JOB a job.sub\nSPLICE s part.dag DIR inner\nJOB b job.sub\nINCLUDE edges.dag\n", files)
    assert get_parents_by_node(tmp_path) == {"a": set(), "s+x": {"a"}, "s+y": {"s+x"}, "b": {"s+y"}}


@pytest.mark.parametrize(
    ("dag_line", "submit_line", "expected"),
    [
        ("SCRIPT POST a check.sh", "", "flow.dag, line 2"),
        ("SUBDAG EXTERNAL b other.dag", "", "flow.dag, line 2"),
        ("", "requirements = Memory > 5", "job.sub, line 2"),
        ("", "arguments = $(RETRY)", "job.sub, line 2"),
        ("", "arguments = $$([Name])", "job.sub, line 2"),
        ("", "request_memory = MemoryUsage * 2", "job.sub, line 2"),
        ("", "universe = docker", "job.sub, line 2"),
        ("", "queue name in a b", "job.sub, line 2"),
    ],
)
def test_unconvertible_line_is_named_and_blocks_loading(convert, tmp_path, dag_line, submit_line, expected):
    conversion = convert(f"JOB a job.sub\n{dag_line}", {"job.sub": f"executable = /bin/true\n{submit_line}\nqueue"})
    assert expected in conversion.unresolved[0]
    with pytest.raises(ConfigError, match="RESOLVE_THESE"):
        load_catalog(tmp_path)


@pytest.mark.parametrize(
    ("dag_text", "submit_text", "expected"),
    [
        ("JOB a job.sub\nJOB b job.sub\nPARENT a CHILD b\nPARENT b CHILD a", ECHO_JOB, "form a cycle"),
        ("JOB a job.sub\nPARENT a CHILD bb", ECHO_JOB, 'line 2 (PARENT a CHILD bb): there is no node "bb"'),
        ("JOB a other.sub", ECHO_JOB, "line 1 (JOB a other.sub)"),
        ("JOB a job.sub\nVARS a x=1", ECHO_JOB, "double quotes"),
        ("SPLICE a flow.dag", ECHO_JOB, "splices itself"),
        ("JOB a job.sub", "x = $(y)\ny = $(x)\nexecutable = $(x)\nqueue", "refer to each other"),
        ("# empty", ECHO_JOB, "no JOB line"),
    ],
)
def test_invalid_dag_is_refused_with_its_line(convert, tmp_path, dag_text, submit_text, expected):
    with pytest.raises(ConfigError, match=re.escape(expected)):
        convert(dag_text, {"job.sub": submit_text})
    assert not (tmp_path / "flow.toml").exists()


def test_existing_table_is_not_overwritten(convert, tmp_path):
    with pytest.raises(InvalidActionError, match="already exists"):
        convert("JOB a job.sub\nJOB b job.sub", {"flow-job.csv": "mine"})
    assert (tmp_path / "flow-job.csv").read_text() == "mine"
