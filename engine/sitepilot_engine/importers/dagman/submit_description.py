"""Evaluates one node's submit description: its assignments, macros and `queue` statement."""

import re

from sitepilot_engine.importers.dagman.dag_parser import DagNode
from sitepilot_engine.importers.dagman.source_lines import Findings, SourceLine

MAX_JOBS_PER_NODE = 1_000_000
_MAX_VALUE_CHARACTERS = 1 << 20
_MAX_MACRO_DEPTH = 32

_ASSIGNMENT_PATTERN = re.compile(r"([+\w.]+)\s*=\s*(.*)")
_MACRO_PATTERN = re.compile(r"(?<!\$)\$\(([\w.+]+)(?::([^()]*))?\)")
_FUNCTION_PATTERN = re.compile(r"\$(?:\$|[A-Z][A-Za-z_]*)\([^)]*\)")  # $$(attribute), $ENV(name) and the like
# VARS may also set submit commands, such as these.
_COMMAND_NAME_PATTERN = re.compile(r"\+|my\.|requirements$|(request|periodic|on_exit|container|docker|max|transfer)_")
_RUN_TIME_MACROS = {"retry", "max_retries", "dagmanjobid", "dag_status", "failed_count", "dag_parent_names"}
_RESULT_NEUTRAL_COMMANDS = {
    *("log", "log_xml", "notification", "notify_user", "priority", "rank", "batch_name", "description", "nice_user"),
    *("stream_output", "stream_error", "when_to_transfer_output", "request_disk", "getenv", "copy_to_spool"),
    *("accounting_group", "accounting_group_user", "+projectname", "max_idle", "max_materialize"),
}


class SubmitDescription:
    def __init__(self, node: DagNode, cluster_id: int, findings: Findings) -> None:
        self.job_count = 0
        self.process_id = 0  # the job that `get_value` evaluates
        self._node, self._cluster_id, self._findings = node, cluster_id, findings
        self._values = {name: line.text for name, line in node.variables.items()}
        self._lines = dict(node.variables)
        self._used_names: set[str] = set()
        for line in node.submit_lines:
            self._parse_line(line)
        if not self.job_count:
            raise node.line.build_error("its submit description has no `queue` statement. Add one.")

    def get_value(self, *names: str) -> str:
        """Return the first of the synonyms `names` that is set, with its macros expanded, or ""."""
        self._used_names.update(names)
        name = next((name for name in names if name in self._values), None)
        return self._expand_macros(self._values[name], self._lines[name], 0).strip() if name else ""

    def expand_variables(self) -> dict[str, str]:
        """Return the node's VARS that can name a column, with their macros expanded."""
        variables = {name: line for name, line in self._node.variables.items() if name.isidentifier()}
        return {name: self._expand_macros(line.text, line, 0) for name, line in variables.items()}

    def get_line(self, name: str) -> SourceLine:
        return self._lines.get(name, self._node.line)

    def report_unused_commands(self) -> None:
        """Report each assignment that is neither converted nor used as a macro, so that none is dropped silently."""
        for name, line in self._lines.items():
            if name in _RESULT_NEUTRAL_COMMANDS:
                self._findings.add_note(line, "no equivalent; it does not change the results")
            elif name in self._used_names:
                continue
            elif name not in self._node.variables:
                self._findings.add_unresolved(line, "no equivalent; on HTCondor, it can go in `directives`")
            elif _COMMAND_NAME_PATTERN.match(name):
                self._findings.add_unresolved(line, f"{name} has no equivalent; on HTCondor, it can go in `directives`")
            else:
                self._findings.add_note(
                    self._node.submit_lines[0], f"this submit file does not use the variable {name}"
                )

    def _parse_line(self, line: SourceLine) -> None:
        if self.job_count:
            self._findings.add_unresolved(line, "only one `queue` statement, at the end, is converted")
        elif match := _ASSIGNMENT_PATTERN.fullmatch(line.text):
            name = match[1].lower()
            if name not in self._node.appended_names:
                # A reference to the macro itself means its previous value.
                previous_value = self._values.get(name, "")
                self._values[name] = re.sub(rf"(?i)\$\({re.escape(name)}\)", lambda _: previous_value, match[2])
                self._lines[name] = line
        elif match := re.fullmatch(r"(?i)queue\b\s*(.*)", line.text):
            count = self._expand_macros(match[1], line, 0) or "1"
            is_supported = count.isdecimal() and 0 < int(count[:9]) <= MAX_JOBS_PER_NODE
            self.job_count = int(count) if is_supported else 1
            if not is_supported:
                self._findings.add_unresolved(line, "only `queue N` is converted; use a `table` or `sweep`")
        else:
            self._findings.add_unresolved(line, "only assignments and `queue N` are converted")

    def _expand_macros(self, text: str, line: SourceLine, depth: int) -> str:
        if depth > _MAX_MACRO_DEPTH or len(text) > _MAX_VALUE_CHARACTERS:
            raise line.build_error("its macros refer to each other, or expand without limit.")
        for function in _FUNCTION_PATTERN.findall(text):
            self._findings.add_unresolved(line, f"{function} is evaluated by HTCondor; replace it in the result")
        expanded = _MACRO_PATTERN.sub(lambda match: self._expand_macro(match, line, depth), text)
        if len(expanded) > _MAX_VALUE_CHARACTERS:
            raise line.build_error(f"it expands to more than {_MAX_VALUE_CHARACTERS:,} characters.")
        return expanded

    def _expand_macro(self, match: re.Match[str], line: SourceLine, depth: int) -> str:
        name = match[1].lower()
        self._used_names.add(name)
        if name in self._values and not (name == "job" and self._values[name].lower() == "$(job)"):
            return self._expand_macros(self._values[name], self._lines[name], depth + 1)
        match name:
            case "job" | "node_name" | "dag_node_name":
                return self._node.name
            case "process" | "procid" | "step":
                return str(self.process_id)
            case "cluster" | "clusterid":
                self._findings.add_note(line, f"{match[0]} is replaced by the node's position in the DAG file")
                return str(self._cluster_id)
            case "dollar":
                return "$"
            case _ if name in _RUN_TIME_MACROS:
                self._findings.add_unresolved(line, f"{match[0]} is set by DAGMan; replace it in the result")
                return match[0]
        if match[2] is None:
            self._findings.add_note(line, f"{match[0]} is not defined, and so is empty")
        return match[2] or ""


def split_arguments(text: str, line: SourceLine) -> list[str]:
    """Split the value of `arguments`. It has the new syntax if it is in double quotes, and otherwise the old one."""
    if not text.startswith('"'):
        return text.replace('\\"', '"').split()
    if not re.fullmatch(r'"(?:[^"]|"")*"', text):
        raise line.build_error('the closing double quote is missing, or an inner one is not doubled ("").')
    body = text[1:-1].replace('""', '"')
    if body.count("'") % 2:
        raise line.build_error("a single quote is not closed. Inside single quotes, write '' for one.")
    words = re.findall(r"(?:'(?:[^']|'')*'|[^\s'])+", body)
    return [re.sub(r"'((?:[^']|'')*)'", lambda quoted: quoted[1].replace("''", "'"), word) for word in words]


def split_environment(text: str, line: SourceLine) -> dict[str, str]:
    """Split the value of `environment`: quoted like new-syntax arguments, or separated by semicolons."""
    entries = split_arguments(text, line) if text.startswith('"') else filter(None, map(str.lstrip, text.split(";")))
    environment = {}
    for entry in entries:
        name, separator, value = entry.partition("=")
        if not (separator and name.isidentifier()):
            raise line.build_error(f'"{entry}" is not NAME=VALUE.')
        environment[name] = value
    return environment
