"""Translates each job of a node to a shell command with its files and resource requests."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from sitepilot_engine.importers.dagman.dag_parser import DagNode
from sitepilot_engine.importers.dagman.source_lines import Findings
from sitepilot_engine.importers.dagman.submit_description import SubmitDescription, split_arguments, split_environment

_SUBMIT_HOST_UNIVERSES = ("local", "scheduler")
_MEMORY_PATTERN = re.compile(r"(?i)(\d+(?:\.\d+)?)\s*(?:([KMGT])B?)?")


@dataclass
class TranslatedJob:
    """The text of `command` alternates between shell syntax, at even indexes, and words that need quoting."""

    node: DagNode
    variables: dict[str, str]
    command: list[str] = field(default_factory=lambda: [""])
    env: dict[str, str] = field(default_factory=dict)
    directory: str = ""
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    output_globs: tuple[str, ...] = ()
    group_keys: dict[str, int | str | tuple[int, ...]] = field(default_factory=dict)

    def append_command(self, syntax: str, *words: str) -> None:
        """Append `syntax`, and then `words` separated by spaces."""
        self.command[-1] += syntax
        for index, word in enumerate(words):
            self.command[-1] += " " * bool(index)
            self.command += [word, ""]


def translate_node(node: DagNode, position: int, base_directory: str, findings: Findings) -> Iterator[TranslatedJob]:
    """Yield one job for each that `node` queues. Transferred paths are made relative to `base_directory`."""
    if not node.submit_lines:
        yield TranslatedJob(node, {}, ["true"])
        return
    description = SubmitDescription(node, position, findings)
    for process_id in range(description.job_count):
        description.process_id = process_id
        variables = description.expand_variables()
        if description.job_count > 1:
            variables["process"] = str(process_id)
        job = TranslatedJob(node, variables)
        _JobTranslator(job, description, base_directory, findings).translate_job()
        yield job
    description.report_unused_commands()


class _JobTranslator:
    def __init__(
        self, job: TranslatedJob, description: SubmitDescription, base_directory: str, findings: Findings
    ) -> None:
        self._job, self._description, self._base_directory, self._findings = job, description, base_directory, findings
        self._get_value = description.get_value
        self._directory = os.path.abspath(
            os.path.join(job.node.directory, self._get_value("initialdir", "initial_dir"))
        )

    def translate_job(self) -> None:
        job, description = self._job, self._description
        if not (executable := self._get_value("executable")):
            raise job.node.line.build_error("its submit description has no `executable`. Add one.")
        universe = self._get_value("universe").lower() or "vanilla"
        if universe not in ("vanilla", *_SUBMIT_HOST_UNIVERSES):
            self._findings.add_unresolved(description.get_line("universe"), "use `container`, or `ranks` for MPI")
        job.env = split_environment(self._get_value("environment"), description.get_line("environment"))
        self._translate_requests()
        transfer_mode = self._get_value("should_transfer_files").upper()
        file_lists = [self._get_value("transfer_input_files"), self._get_value("transfer_output_files")]
        is_transferred = transfer_mode == "YES" or (transfer_mode != "NO" and any(file_lists))
        transfers_executable = self._get_value("transfer_executable").lower() != "false"
        executable_path = os.path.abspath(os.path.join(job.node.directory, executable))  # `initialdir` does not apply
        if is_transferred and universe not in _SUBMIT_HOST_UNIVERSES:
            is_installed = os.path.isabs(executable) or not transfers_executable
            self._translate_transferred_job(executable if is_installed else executable_path, is_installed=is_installed)
        else:
            job.directory = self._directory
            self._append_program(executable_path, self._get_value("input"))

    def _translate_requests(self) -> None:
        keys, node = self._job.group_keys, self._job.node
        for key, command in (("cores", "request_cpus"), ("gpus", "request_gpus"), ("memory", "request_memory")):
            value = self._get_value(command, command.replace("_", ""))
            if key == "memory" and (size := _MEMORY_PATTERN.fullmatch(value)):
                keys[key] = size[1] + (size[2] or "M").upper()
            elif value.isdecimal():
                keys[key] = int(value)
            elif value:
                self._findings.add_unresolved(self._description.get_line(command), f"set `{key}` to a constant")
        keys["retries"] = node.retries
        if node.no_retry_code is not None:
            keys["no_retry_on"] = (node.no_retry_code,)

    def _translate_transferred_job(self, executable: str, *, is_installed: bool) -> None:
        """HTCondor puts each input in the job's directory under its base name, which links imitate here."""
        job = self._job
        standard_input = self._get_value("input")
        sources = [*_split_list(self._get_value("transfer_input_files")), *_split_list(standard_input)]
        paths = [self._resolve_input(source) for source in [*sources, *([] if is_installed else [executable])]]
        job.inputs = [self._make_relative(path) for path in dict.fromkeys(paths)]
        links = [path for path in dict.fromkeys(paths) if os.path.dirname(path) != self._directory]
        if (relative_directory := self._make_relative(self._directory)) != ".":
            job.append_command("mkdir -p -- ", relative_directory)
            job.append_command("\ncd -- ", relative_directory)
            job.append_command("\n")
        if links:
            job.append_command("ln -s -- ", *(os.path.relpath(path, self._directory) for path in links))
            job.append_command(" .\n")
        program = executable if is_installed else f"./{os.path.basename(executable)}"
        if not is_installed and not os.access(executable, os.X_OK):
            job.append_command("chmod +x ", program)
            job.append_command("\n")
        self._append_program(program, os.path.basename(standard_input))
        if links:
            job.append_command("\nrm -- ", *map(os.path.basename, links))
        self._translate_outputs(relative_directory)

    def _translate_outputs(self, relative_directory: str) -> None:
        job = self._job
        remap_entries = self._get_value("transfer_output_remaps").strip('"').split(";")
        remaps = {
            name.strip(): path.strip() for name, _, path in (entry.partition("=") for entry in remap_entries) if path
        }
        sources = _split_list(self._get_value("transfer_output_files"))
        if not sources and self._description.get_line("transfer_output_files") is job.node.line:
            job.output_globs = (os.path.normpath(f"{relative_directory}/*"),)  # HTCondor returns every new file
            sources = list(remaps)
        destinations = [
            remaps.get(source) or remaps.get(os.path.basename(source), os.path.basename(source)) for source in sources
        ]
        for source, destination in zip(sources, destinations, strict=True):
            if source.endswith("/") or "://" in destination:
                self._findings.add_unresolved(
                    self._description.get_line("transfer_output_files"), f"correct the `outputs` for {source}"
                )
            elif os.path.normpath(source) != os.path.normpath(destination):
                job.append_command("\nmv -- ", source, destination)
        paths = (os.path.join(self._directory, path) for path in (*destinations, *self._get_log_paths()) if path)
        job.outputs = list(dict.fromkeys(map(self._make_relative, paths)))

    def _append_program(self, program: str, standard_input: str) -> None:
        arguments = split_arguments(self._get_value("arguments", "args"), self._description.get_line("arguments"))
        self._job.append_command("", program, *arguments)
        output_path, error_path = self._get_log_paths()
        if standard_input:
            self._job.append_command(" < ", standard_input)
        if output_path:
            self._job.append_command(" > ", output_path)
        if error_path and error_path == output_path:
            self._job.append_command(" 2>&1")
        elif error_path:
            self._job.append_command(" 2> ", error_path)

    def _get_log_paths(self) -> list[str]:
        """Return the paths of stdout and stderr. A discarded stream has "", and stays in sitepilot's own log."""
        return [path * (path != os.devnull) for path in (self._get_value("output"), self._get_value("error"))]

    def _resolve_input(self, source: str) -> str:
        if "://" in source or source.endswith("/"):
            line = self._description.get_line("transfer_input_files")
            self._findings.add_unresolved(line, f"{source} is a URL or a directory's contents; correct the `inputs`")
        return os.path.normpath(os.path.join(self._directory, source))

    def _make_relative(self, path: str) -> str:
        relative_path = os.path.relpath(path, self._base_directory)
        if relative_path.partition("/")[0] == "..":
            message = (
                f"{path} is outside the TOML file's directory; move it, or write the TOML file to a parent directory"
            )
            self._findings.add_unresolved(self._job.node.line, message)
        return relative_path


def _split_list(text: str) -> list[str]:
    return [entry for entry in map(str.strip, text.strip('"').split(",")) if entry]
