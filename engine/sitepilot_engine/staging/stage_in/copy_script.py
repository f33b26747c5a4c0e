"""Builds the sh that copies or links replicas into an attempt's directory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct, field

from sitepilot_engine.model.plan import TaskSpec
from sitepilot_engine.staging.manifests import Replica
from sitepilot_engine.staging.path_patterns import get_literal_prefix, get_parent, normalize_relative_path
from sitepilot_engine.staging.shell_scripts import chunk_arguments, quote_path_below_root, quote_word, read_shell_source

MAX_COMMAND_LENGTH = 2000
MAX_COPY_COMMAND_COUNT = 4  # above this, one tar pipeline per store starts fewer processes than cp


class StagingPlan(Struct):
    """What an attempt's directory receives. The keys are paths in that directory."""

    small_copies: list[Replica] = field(default_factory=list)  # each keeps its `path`
    large_copies: dict[str, Replica] = field(default_factory=dict)
    links: dict[str, Replica] = field(default_factory=dict)
    empty_directories: list[str] = field(default_factory=list)
    write_protected_paths: list[str] = field(default_factory=list)  # copies that must be made writable

    def list_replicas(self) -> list[Replica]:
        return [*self.small_copies, *self.large_copies.values(), *self.links.values()]


def build_copy_command(task_spec: TaskSpec, plan: StagingPlan) -> str | None:
    """Return a one-line command for a subshell, or None if `plan` needs `build_copy_script`."""
    if plan.large_copies or plan.links or len(plan.small_copies) >= MAX_COMMAND_LENGTH // 20:
        return None
    if len(copy_commands := _build_cp_commands(plan.small_copies)) > MAX_COPY_COMMAND_COUNT:
        return None
    directories = [*plan.empty_directories, *(get_parent(replica.path) for replica in plan.small_copies)]
    commands = [*_build_mkdir_commands(task_spec, directories), *copy_commands, *_build_chmod_commands(plan)]
    command_line = " && ".join([*commands[:-1], f"exec {commands[-1]}"]) if commands else ":"  # `exec` saves a fork
    return command_line if len(command_line) <= MAX_COMMAND_LENGTH or not directories else None


def build_copy_script(task_spec: TaskSpec, plan: StagingPlan) -> str:
    """Return a script for a subshell to source, for any number of inputs."""
    directories = [*plan.empty_directories, *map(get_parent, [*plan.large_copies, *plan.links])]
    commands = [*_build_mkdir_commands(task_spec, directories), *_build_tar_commands(plan.small_copies)]
    for function, replicas in (("copy_large_input", plan.large_copies), ("link_large_input", plan.links)):
        commands += [
            f"{function} {quote_path_below_root(replica.relative_path)} {_quote_relative_path(path)} "
            f"'{replica.size} {replica.mtime}'"
            for path, replica in replicas.items()
        ]
    commands += [*_build_chmod_commands(plan), *_build_discard_commands(task_spec, plan)]
    return read_shell_source("stage_in/copy_inputs") + "".join(f"{step} || exit\n" for step in commands)


def list_result_directories(task_spec: TaskSpec) -> set[str]:
    """Return the directories in which the task writes its outputs and its checkpoint."""
    directories = {get_parent(normalize_relative_path(path, "output")) for path in task_spec.checkpoint}
    for output in task_spec.outputs:
        directory = get_parent(normalize_relative_path(output.path, "output"))
        directories.add(get_literal_prefix(directory) if output.is_glob else directory)
    return directories


def _quote_relative_path(path: str) -> str:
    return quote_word(f"./{path}")


def _build_mkdir_commands(task_spec: TaskSpec, input_directories: Iterable[str]) -> list[str]:
    directories = {*input_directories, *list_result_directories(task_spec)} - {"."}
    return [f"mkdir -p {chunk}" for chunk in chunk_arguments(map(_quote_relative_path, sorted(directories)))]


def _build_chmod_commands(plan: StagingPlan) -> list[str]:
    return [f"chmod u+w {chunk}" for chunk in chunk_arguments(map(_quote_relative_path, plan.write_protected_paths))]


def _build_discard_commands(task_spec: TaskSpec, plan: StagingPlan) -> list[str]:
    """List the large inputs that a job without shared files need not send back, because no result can contain them."""
    results = [*task_spec.checkpoint, *(output.path for output in task_spec.outputs)]
    top_patterns = {normalize_relative_path(path, "output").partition("/")[0] for path in results}
    top_names = {path: path.partition("/")[0] for path in plan.links}
    return [
        f"discard_after_job {quote_word(_quote_relative_path(path))}"
        for path, name in top_names.items()
        if not any(name == pattern or fnmatchcase(name, pattern) for pattern in top_patterns)
    ]


def _build_cp_commands(replicas: Sequence[Replica]) -> list[str]:
    words_by_directory = defaultdict(list)
    for replica in replicas:
        words_by_directory[get_parent(replica.path)].append(quote_path_below_root(replica.relative_path))
    return [
        f"cp -pf {' '.join(words)} {quote_word(f'./{directory}/')}" for directory, words in words_by_directory.items()
    ]


def _build_tar_commands(replicas: Sequence[Replica]) -> list[str]:
    words_by_store = defaultdict(list)
    for replica in replicas:
        words_by_store[replica.store_directory].append(_quote_relative_path(replica.path))
    return [
        f"copy_inputs {store_directory} {chunk}"
        for store_directory, words in words_by_store.items()
        for chunk in chunk_arguments(words)
    ]
