"""Fills the directories of many short attempts at once, on the login node, so that their slots start no process.

A slot checks the result with builtins. If a path is missing, as after a purge, it runs the stage-in command instead.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from sitepilot_engine.model.plan import TaskSpec
from sitepilot_engine.model.site_layout import get_attempt_directory
from sitepilot_engine.staging.manifests import Replica
from sitepilot_engine.staging.path_patterns import get_parent, iter_ancestors
from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.shell_scripts import chunk_arguments, quote_word
from sitepilot_engine.staging.stage_in.copy_script import StagingPlan, list_result_directories
from sitepilot_engine.staging.transfer_types import PathRejectedError

# One login node serves all the slots, so it copies only what costs less than the processes that it saves.
MAX_FILE_COUNT = 8
MAX_TOTAL_BYTES = 64 << 10
MIN_BATCH_SIZE = 4


class Prestaging(Struct, frozen=True):
    """What an attempt's directory has before its assignment is written. The paths are relative to that directory."""

    files: tuple[str, ...]  # already copied, into a directory that therefore exists
    directories: tuple[str, ...]  # still to be created, parents first

    def format_test(self) -> str:
        """Return sh that succeeds if the current directory has all the paths."""
        tests = [("-f", path) for path in self.files] + [("-d", path) for path in self.directories]
        return " && ".join(f"[ {option} {quote_word(f'./{path}')} ]" for option, path in tests)


def plan_prestaging(task_spec: TaskSpec, plan: StagingPlan | None = None) -> Prestaging | None:
    """Return None if the attempt has nothing to stage, or must be staged on its node."""
    plan = plan or StagingPlan()
    files = tuple(replica.path for replica in plan.small_copies)
    if (
        task_spec.directory
        or task_spec.local_scratch
        or plan != StagingPlan(plan.small_copies)
        or len(files) > MAX_FILE_COUNT
        or sum(replica.size for replica in plan.small_copies) > MAX_TOTAL_BYTES
    ):
        return None
    try:
        directories = {ancestor for path in list_result_directories(task_spec) for ancestor in iter_ancestors(path)}
    except PathRejectedError:
        return None
    directories -= {".", *(ancestor for path in files for ancestor in iter_ancestors(get_parent(path)))}
    return Prestaging(files, tuple(sorted(directories))) if files or directories else None


def copy_inputs(script_runner: ScriptRunner, replicas_by_attempt: Mapping[int, Sequence[Replica]]) -> bool:
    """Create each attempt's directory with copies of its replicas. Return whether all of them are complete."""
    if len(replicas_by_attempt) < MIN_BATCH_SIZE:
        return False
    directories = list(map(get_attempt_directory, replicas_by_attempt))
    # A directory that exists may belong to an attempt that an earlier engine assigned, and that is running.
    commands = [f"mkdir -p {' '.join(set(map(get_parent, directories)))}"]
    commands += (f"mkdir {chunk}" for chunk in chunk_arguments(directories))
    paths = (
        quote_word(f"{directory}/../../../{replica.store_directory}/./{replica.path}")
        for directory, replicas in zip(directories, replicas_by_attempt.values(), strict=True)
        for replica in replicas
    )
    commands += (f"copy_into_attempts {chunk}" for chunk in chunk_arguments(paths))
    lines = [f"{command} || exit" for command in ['cd "$sp_root"', *commands]]
    return not script_runner.run_script("stage_in/prestage_inputs", lines).exit_code
