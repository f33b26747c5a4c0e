"""Parses a DAG file, with its splices and included files, into nodes and their parents."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise, takewhile

from sitepilot_engine.errors import suggest_nearest
from sitepilot_engine.importers.dagman.source_lines import Findings, SourceLine, read_source_lines

MAX_NODES = 1_000_000
MAX_EDGES = 10_000_000

_VARIABLE_PATTERN = re.compile(r'\s*([+\w.]+)\s*=\s*"((?:[^"\\]|\\.)*)"')
_REPORTING_COMMANDS = {"DOT", "NODE_STATUS_FILE", "JOBSTATE_LOG", "SAVE_POINT_FILE", "PRIORITY", "CATEGORY"}
_FIX_HINTS = {
    "SCRIPT": "add the script to the group's command, or give it a group of its own",
    "SUBDAG": "replace it with SPLICE and import again",
    "FINAL": "use a last group with `allow_failed = true`, or `notify`",
    "MAXJOBS": "limit the site's `slots`",
    "ABORT-DAG-ON": "use `keep_going = false`",
    "REJECT": "DAGMan itself refuses to run this file",
}


@dataclass(eq=False)
class DagNode:
    name: str  # with the names of its splices, as in `outer+inner+node`
    line: SourceLine
    directory: str  # the working directory of its submission
    submit_lines: list[SourceLine]  # empty for a node that runs nothing
    variables: dict[str, SourceLine] = field(default_factory=dict)  # by lowercase name; the line's text is the value
    appended_names: set[str] = field(default_factory=set)  # variables that override the submit file
    retries: int = 0
    no_retry_code: int | None = None
    parents: dict[DagNode, SourceLine] = field(default_factory=dict)


class DagParser:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._node_count = self._edge_count = 0
        self._open_paths: list[str] = []
        self._read_lines = cache(read_source_lines)
        self._submit_lines: dict[str, list[SourceLine]] = {}

    def parse_dag(self, path: str, directory: str, prefix: str = "", line: SourceLine | None = None) -> list[DagNode]:
        """Return the nodes of `path`, which `line` splices. Its relative paths start at `directory`."""
        members: dict[str, list[DagNode]] = {}  # by node or splice name
        descriptions: dict[str, list[SourceLine]] = {}
        statements = []
        for statement, block in self._iter_statements(path, directory, line):
            match statement.text.split():
                case [keyword, name, *_] if keyword.upper() == "SUBMIT-DESCRIPTION":
                    descriptions[name] = block
                case [keyword, name, file, *options] if keyword.upper() in ("JOB", "NODE", "SPLICE"):
                    if name in members:
                        raise statement.build_error(f'"{name}" is already defined. Rename one of them.')
                    subdirectory = os.path.normpath(os.path.join(directory, _get_option(options, "DIR")))
                    file_path = os.path.normpath(os.path.join(subdirectory, file))
                    if keyword.upper() == "SPLICE":
                        members[name] = self.parse_dag(file_path, subdirectory, f"{prefix}{name}+", statement)
                    else:
                        is_skipped = any(option.upper() in ("NOOP", "DONE") for option in options)
                        lines = (
                            []
                            if is_skipped
                            else block or descriptions.get(file) or self._read_submit_file(file_path, statement)
                        )
                        members[name] = [self._create_node(prefix + name, statement, subdirectory, lines)]
                case [keyword, *rest] if (
                    keyword.upper() in ("SUBDAG", "FINAL", "PROVISIONER", "SERVICE") and len(rest) > 1
                ):
                    name = rest[keyword.upper() == "SUBDAG"]
                    members[name] = [self._create_node(prefix + name, statement, directory, [])]
                    statements.append(statement)
                case _:
                    statements.append(statement)
        for statement in statements:  # they may precede the nodes that they name
            self._apply_statement(statement, members)
        return [node for nodes in members.values() for node in nodes]

    def _iter_statements(
        self, path: str, directory: str, line: SourceLine | None
    ) -> Iterator[tuple[SourceLine, list[SourceLine]]]:
        """Yield each statement, with its inline submit description, and those of included files in their place."""
        real_path = os.path.realpath(path)
        if line and real_path in self._open_paths:
            raise line.build_error(f"{path} includes or splices itself. Remove that line.")
        self._open_paths.append(real_path)
        lines = iter(self._read_lines(path, line))
        for statement in lines:
            match statement.text.split():
                case [keyword, file] if keyword.upper() == "INCLUDE":
                    yield from self._iter_statements(os.path.join(directory, file), directory, statement)
                case [*_, "{"]:
                    yield statement, list(takewhile(lambda each: each.text != "}", lines))
                case _:
                    yield statement, []
        self._open_paths.pop()

    def _read_submit_file(self, path: str, line: SourceLine) -> list[SourceLine]:
        if path not in self._submit_lines:
            self._submit_lines[path] = read_source_lines(path, line)
        if not self._submit_lines[path]:
            raise line.build_error(f"{path} has no commands. Add `executable` and `queue`.")
        return self._submit_lines[path]

    def _create_node(self, name: str, line: SourceLine, directory: str, submit_lines: list[SourceLine]) -> DagNode:
        self._node_count += 1
        if self._node_count > MAX_NODES:
            raise line.build_error(f"the workflow has more than the limit of {MAX_NODES:,} nodes.")
        return DagNode(name, line, directory, submit_lines)

    def _apply_statement(self, line: SourceLine, members: dict[str, list[DagNode]]) -> None:
        keyword, *words = line.text.split()
        match keyword.upper(), words:
            case "PARENT", _:
                self._add_edges(line, words, members)
            case "VARS", [name, _, *_]:
                for node in _find_nodes(line, name, members):
                    _add_variables(line, node)
            case "RETRY", [name, count, *options] if count.isdecimal():
                exit_code = _get_option(options, "UNLESS-EXIT")
                if options and not re.fullmatch(r"-?\d+", exit_code):
                    raise line.build_error("expected RETRY NODE COUNT [UNLESS-EXIT CODE].")
                for node in _find_nodes(line, name, members):
                    node.retries, node.no_retry_code = int(count), int(exit_code) if exit_code else None
            case "DONE", [name]:
                for node in _find_nodes(line, name, members):
                    node.submit_lines = []
            case (("JOB" | "NODE" | "SPLICE" | "VARS" | "RETRY" | "INCLUDE"), _):
                raise line.build_error(f"this {keyword.upper()} command is incomplete or malformed.")
            case command, _ if command in _REPORTING_COMMANDS:
                self._findings.add_note(line, "no equivalent; it does not change the results")
            case command, _:
                self._findings.add_unresolved(line, _FIX_HINTS.get(command, "this command has no equivalent"))

    def _add_edges(self, line: SourceLine, words: list[str], members: dict[str, list[DagNode]]) -> None:
        """A splice stands for its final nodes as a parent, and for its initial nodes as a child."""
        keywords = [word.upper() for word in words]
        if "CHILD" not in keywords[1:-1]:
            raise line.build_error("expected PARENT NODE... CHILD NODE...")
        separator = keywords.index("CHILD")
        parents = [node for name in words[:separator] for node in _get_final_nodes(_find_nodes(line, name, members))]
        children = [
            node for name in words[separator + 1 :] for node in _get_initial_nodes(_find_nodes(line, name, members))
        ]
        self._edge_count += len(parents) * len(children)
        if self._edge_count > MAX_EDGES:
            raise line.build_error(f"the workflow has more than the limit of {MAX_EDGES:,} dependencies.")
        for child in children:
            child.parents |= dict.fromkeys(parents, line)


def _get_option(words: list[str], keyword: str) -> str:
    """Return the word after `keyword`, or "" if there is none."""
    return next((value for word, value in pairwise(words) if word.upper() == keyword), "")


def _find_nodes(line: SourceLine, name: str, members: dict[str, list[DagNode]]) -> list[DagNode]:
    if name.upper() == "ALL_NODES":  # which excludes the nodes of splices
        return [node for key, nodes in members.items() for node in nodes if node.name.endswith(key) and len(nodes) == 1]
    if name not in members:
        raise line.build_error(f'there is no node "{name}".{suggest_nearest(name, list(members)[:1000])}')
    return members[name]


def _get_initial_nodes(nodes: list[DagNode]) -> list[DagNode]:
    members = set(nodes)
    return [node for node in nodes if len(nodes) == 1 or members.isdisjoint(node.parents)]


def _get_final_nodes(nodes: list[DagNode]) -> list[DagNode]:
    parents = {parent for node in nodes for parent in node.parents} if len(nodes) > 1 else set()
    return [node for node in nodes if node not in parents]


def _add_variables(line: SourceLine, node: DagNode) -> None:
    assignments = line.text.split(maxsplit=2)[2]
    if mode := re.match(r"(?i)(APPEND|PREPEND)\s+(?!=)", assignments):
        assignments = assignments[mode.end() :]
    if _VARIABLE_PATTERN.sub("", assignments).strip():
        raise line.build_error('expected VARS NODE name="value" ..., with each value in double quotes.')
    for name, value in _VARIABLE_PATTERN.findall(assignments):
        node.variables[name.lower()] = line._replace(text=re.sub(r'\\(["\\])', r"\1", value))
        if mode and mode[1].upper() == "APPEND":
            node.appended_names.add(name.lower())
