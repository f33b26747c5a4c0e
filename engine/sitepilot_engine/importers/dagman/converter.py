"""Writes groups of jobs as TOML, with a table for the text that differs between their jobs."""

import csv
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from shlex import quote
from typing import Any

import tomli_w

from sitepilot_engine.importers.conversion import Conversion, format_comment
from sitepilot_engine.importers.dagman.dag_parser import DagNode, DagParser
from sitepilot_engine.importers.dagman.grouping import JobGroup, group_jobs
from sitepilot_engine.importers.dagman.job_translation import translate_node
from sitepilot_engine.importers.dagman.source_lines import Findings, SourceLine

UNRESOLVED_KEY = "RESOLVE_THESE_THEN_DELETE_THIS_KEY"  # no such key exists, so the file does not load
_SPECIAL_CHARACTERS = re.compile(r"[{}*?\[\]\0]|^@")  # literal only as a table's value
_RESERVED_NAMES = ("cores", "ranks", "username")


def convert_dag_file(path: Path, output_directory: Path) -> Conversion:
    """Return the TOML text and tables for the workflow in `path`. Paths are relative to `output_directory`."""
    findings = Findings()
    nodes = DagParser(findings).parse_dag(str(path), str(path.parent))
    if not nodes:
        raise SourceLine(str(path), 1, "").build_error("there is no JOB line. Is this a DAG file?")
    base_directory = os.path.abspath(output_directory)
    groups = group_jobs(
        {node: list(translate_node(node, position, base_directory, findings)) for position, node in enumerate(nodes, 1)}
    )
    tables = {group: _GroupTable(group, position) for position, group in enumerate(groups, 1)}
    _link_tables(tables)
    sections = [format_comment(f"Imported from {path.name}."), *map(format_comment, findings.notes)]
    if any(group.jobs[0].directory for group in groups):
        sections.append(
            format_comment("A group with `directory` transfers no files: that path must exist on its site.")
        )
    if findings.unresolved:
        sections.append(tomli_w.dumps({UNRESOLVED_KEY: list(findings.unresolved)}))
    table_files = {}
    for group, table in tables.items():
        keys = table.build_group_keys()
        if table.columns:
            keys["table"] = f"{path.stem}-{group.name}.csv"
            table_files[keys["table"]] = table.format_csv()
        env = keys.pop("env", None)
        sections.append(f"\n[[tasks]]\n{tomli_w.dumps(keys, multiline_strings=True)}")
        sections.append(tomli_w.dumps({"tasks": {"env": env}}) if env else "")
    return Conversion("".join(sections), table_files, list(findings.unresolved))


class _GroupTable:
    """The columns of one group's table, and the templates that refer to them."""

    def __init__(self, group: JobGroup, position: int) -> None:
        self.group = group
        self.columns: dict[str, list[str]] = {}
        self._suffix = f"__{position}"  # `after` pairs tasks by shared column names, so other names must be unique
        self.has_private_variables = False
        self._variable_names: list[str] = []
        for name in group.jobs[0].variables:
            values = [job.variables[name] for job in group.jobs]
            if len(set(values)) > 1 and name not in _RESERVED_NAMES and name.isascii():
                self.columns[name] = values
                self._variable_names.append(name)

    def make_variables_private(self) -> None:
        """Rename the columns of the DAG's variables, so that they pair no tasks."""
        self.has_private_variables = True
        self.columns = {name + self._suffix: values for name, values in self.columns.items()}
        self._variable_names = list(self.columns)

    def build_group_keys(self) -> dict[str, Any]:
        jobs = self.group.jobs
        if len(jobs) > 1:
            self.columns[f"dag_node{self._suffix}"] = [job.node.name for job in jobs]
        command = "".join(
            self._build_template(texts, is_shell_word=True) if index % 2 else texts[0]
            for index, texts in enumerate(zip(*(job.command for job in jobs), strict=True))
        )
        optional_keys = {
            "after": [predecessor.name for predecessor in self.group.parent_sets],
            "directory": self._build_template([job.directory for job in jobs]),
            "inputs": list(map(self._build_template, zip(*(job.inputs for job in jobs), strict=True))),
            "outputs": [
                *map(self._build_template, zip(*(job.outputs for job in jobs), strict=True)),
                *jobs[0].output_globs,
            ],
            "env": {name: self._build_template([job.env[name] for job in jobs]) for name in jobs[0].env},
        }
        set_keys = {key: value for key, value in optional_keys.items() if value}
        return {"name": self.group.name, "command": command, **set_keys, **jobs[0].group_keys}

    def format_csv(self) -> str:
        output = io.StringIO()
        writer = csv.writer(output, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerows([self.columns, *zip(*self.columns.values(), strict=True)])
        return output.getvalue()

    def _build_template(self, texts: Sequence[str], *, is_shell_word: bool = False) -> str:
        """Return a template that gives each job its entry of `texts`, from variables or else from a new column."""
        parts = self._factor_variables(texts)
        if parts is None:
            column = next((name for name, values in self.columns.items() if values == list(texts)), None)
            column = column or f"value{len(self.columns) + 1}{self._suffix}"
            self.columns[column] = list(texts)
            return f"{{{column}}}"
        if is_shell_word:
            parts[::2] = [quote(literal) if literal or len(parts) == 1 else "" for literal in parts[::2]]
        return "".join(f"{{{part}}}" if index % 2 else part for index, part in enumerate(parts))

    def _factor_variables(self, texts: Sequence[str]) -> list[str] | None:
        """Return alternating literals and variable names that produce all of `texts`, or None if there are none."""
        if any(map(_SPECIAL_CHARACTERS.search, texts)):
            return None
        for row in dict.fromkeys((len(texts) - 1, 0)):  # a short value, such as "1", may also occur in a literal
            names_by_value = {self.columns[name][row]: name for name in self._variable_names if self.columns[name][row]}
            pattern = "|".join(map(re.escape, sorted(names_by_value, key=len, reverse=True)))
            parts = re.split(f"({pattern})", texts[row]) if pattern and len(set(texts)) > 1 else [texts[row]]
            parts[1::2] = [names_by_value[value] for value in parts[1::2]]
            has_shell_variable = any(literal.endswith("$") for literal in parts[:-1:2])  # `${name}` is no placeholder
            if not has_shell_variable and all(
                self._render_parts(parts, index) == text for index, text in enumerate(texts)
            ):
                return parts
        return None

    def _render_parts(self, parts: list[str], row: int) -> str:
        return "".join(self.columns[part][row] if index % 2 else part for index, part in enumerate(parts))


def _link_tables(tables: dict[JobGroup, _GroupTable]) -> None:
    """Make the columns that two groups share pair their tasks exactly as the DAG's dependencies do."""
    edges = [(tables[predecessor], table) for group, table in tables.items() for predecessor in group.parent_sets]
    while tables_to_rename := {
        table
        for predecessor, table in edges
        if not table.has_private_variables
        and _share_columns(predecessor, table)
        and not _are_paired_exactly(predecessor, table)
    }:
        for table in tables_to_rename:
            table.make_variables_private()
    for number, (predecessor, table) in enumerate(edges, 1):
        if not _are_paired_exactly(predecessor, table):
            parent_sets = table.group.parent_sets[predecessor.group]
            keys = {parents: str(key) for key, parents in enumerate(dict.fromkeys(parent_sets.values()), 1)}
            predecessor.columns[f"link{number}"] = [
                keys.get(parent_sets.get(job.node, frozenset()), "0") for job in predecessor.group.jobs
            ]
            table.columns[f"link{number}"] = [keys[_get_parent_set(job.node, parent_sets)] for job in table.group.jobs]


def _share_columns(predecessor: _GroupTable, table: _GroupTable) -> bool:
    return not predecessor.columns.keys().isdisjoint(table.columns)


def _get_parent_set(node: DagNode, parent_sets: dict[DagNode, frozenset[DagNode]]) -> frozenset[DagNode]:
    return next(parent_sets[parent] for parent in node.parents if parent in parent_sets)


def _are_paired_exactly(predecessor: _GroupTable, table: _GroupTable) -> bool:
    shared_names = [name for name in table.columns if name in predecessor.columns]
    parent_sets = table.group.parent_sets[predecessor.group]
    keys_by_set: dict[frozenset[DagNode], set[tuple[str, ...]]] = {}
    for row, job in enumerate(table.group.jobs):
        key = tuple(table.columns[name][row] for name in shared_names)
        keys_by_set.setdefault(_get_parent_set(job.node, parent_sets), set()).add(key)
    sets_by_key = {key: parents for parents, keys in keys_by_set.items() for key in keys}
    if not len(sets_by_key) == len(keys_by_set) == sum(map(len, keys_by_set.values())):
        return False
    return all(
        sets_by_key.get(tuple(predecessor.columns[name][row] for name in shared_names)) is parent_sets.get(job.node)
        for row, job in enumerate(predecessor.group.jobs)
    )
