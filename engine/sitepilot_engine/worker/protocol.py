"""The current worker protocol: the worker's source, and the sh that the engine sends to it. Every value is quoted."""

import shlex
import zlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from shlex import quote
lazy import hashlib

from sitepilot_engine.catalog.templates.pipelines import wrap_pipeline_stages
from sitepilot_engine.core.commands import ControlMessageType
from sitepilot_engine.model.batch_jobs import WORKER_PROTOCOL
from sitepilot_engine.model.plan import Container, TaskSpec
from sitepilot_engine.model.site_layout import SHARD_SIZE
from sitepilot_engine.shell_quoting import anchor_at_home, quote_site_path
from sitepilot_engine.worker.inlining import inline_functions

WORKER_IDLE_TIMEOUT_SECONDS = 30

_SHELL_DIRECTORY = Path(__file__).with_name("sh")
_WORKER_SOURCE_NAMES = (
    "processes",
    "journal",
    "generations",
    "strict",
    "container",
    "environment",
    "resources",
    "gpus",
    "profile",
    "signals",
    "background",
    "scratch",
    "slot",
    "setup",
    "memory",
    "usage",
    "assignments",
    "control_messages",
    "termination",
    "watchdog",  # these last two call the functions of the others when they are read
    "worker",
)


@cache
def read_shell_source(*names: str) -> str:
    """Return the files `sh/NAME.sh` as one script, which first defines `sp_shard_size`."""
    sources = ((_SHELL_DIRECTORY / f"{name}.sh").read_text() for name in names)
    return "\n".join([f"sp_shard_size={SHARD_SIZE}", *sources])


@cache
def build_worker_script() -> str:
    launcher = quote(read_shell_source("strict", "container_launcher"))
    return f"sp_container_launcher={launcher}\n{inline_functions(read_shell_source(*_WORKER_SOURCE_NAMES))}"


@cache
def get_worker_filename() -> str:
    """Return a name that changes with the script's content, so that no upgrade replaces a script that a job uses."""
    return f"worker-{WORKER_PROTOCOL}-{zlib.crc32(build_worker_script().encode()):08x}.sh"


def build_worker_installation() -> str:
    """Return sh that installs the worker in the current directory, unless an intact copy is there."""
    return f"sp_install_worker {get_worker_filename()} {quote(build_worker_script())}"


def build_write_command(path: str, text: str) -> str:
    """Return sh that writes `text` to `path`, and fails unless it can be read back."""
    return f"sp_write_file {quote(path)} {quote(text)}"


def build_append_command(path: str, lines: Iterable[str]) -> str:
    """Return sh that appends `lines` to `path`, and fails unless they can be read back."""
    text = "\n".join(lines)
    return f"sp_append_lines {path} {quote(text)} {_count_bytes(text)}"


def format_assignment(
    attempt_id: int,
    task_id: str,
    spec: TaskSpec,
    stage_in_command: str,
    walltime: float | None,
    min_remaining_walltime: float,
    idle_timeout: float | None = None,
    prestaging_test: str = "",
) -> str:
    """Return the line of a job's `assignments` file that runs `spec`. The durations are in seconds.

    The slot skips `stage_in_command` if the sh `prestaging_test` succeeds.
    """
    variables = _format_attempt_variables(task_id, spec, stage_in_command, prestaging_test)
    single_line = quote(variables).replace("\n", "'\"$sp_newline\"'")
    durations = " ".join(
        str(convert_to_microseconds(each)) for each in (walltime, min_remaining_walltime, idle_timeout)
    )
    return f"sp_claim_attempt {attempt_id} {durations} {single_line} {_count_bytes(variables)}"


def format_control_message(message_type: ControlMessageType, argument: int) -> str:
    """Return a line of a job's `control` file."""
    return f"sp_apply_control_message {message_type} {argument} ."


def convert_to_microseconds(seconds: float | None) -> int:
    """Return the worker's encoding of a duration, in which 0 means no limit."""
    return round((seconds or 0) * 1e6)


def _format_attempt_variables(task_id: str, spec: TaskSpec, stage_in_command: str, prestaging_test: str) -> str:
    """Return the variable assignments that the worker stores in the claim, and that the slot then reads from it."""
    wrapped_command = wrap_pipeline_stages(spec.command) if spec.strict_shell else spec.command
    values = {  # an empty value is omitted, which leaves the slot's default
        "SITEPILOT_TASK": task_id,
        "sp_command": spec.command,
        "sp_is_strict": "1" if spec.strict_shell else "",
        "sp_wrapped_command": "" if wrapped_command == spec.command else wrapped_command,
        "sp_outputs": shlex.join(output.path for output in spec.outputs if not output.is_glob),
        # In a `case` pattern, `*` matches slashes too.
        "sp_output_patterns": shlex.join(
            output.path.replace("\\", "\\\\").replace("**/", "*") for output in spec.outputs if output.is_glob
        ),
        "sp_uses_scratch": "1" if spec.local_scratch else "",
        "sp_checkpoint": shlex.join(spec.checkpoint) if spec.local_scratch else "",
        "sp_stage_in_command": "" if stage_in_command == ":" else stage_in_command,
        "sp_prestaging_test": prestaging_test,
        "sp_writes_probe": "1" if spec.outputs or spec.checkpoint else "",
    }
    if spec.container:  # the launcher applies `strict_shell` inside
        arguments = [values.pop(name) for name in ("sp_is_strict", "sp_command", "sp_wrapped_command")]
        values |= {"sp_uses_container": "1", "sp_command": _format_launcher_command(spec.container, arguments)}
    words = [f"{name}={quote(value)}" for name, value in values.items() if value]
    if spec.directory:
        words.append(f"sp_work_directory={quote_site_path(anchor_at_home(spec.directory))}")
    return " ".join(words)


def _format_launcher_command(container: Container, command_arguments: list[str]) -> str:
    """Return the command that calls `sp_start_container` in container_launcher.sh."""
    cache_name = f"{hashlib.sha256(container.image.encode()).hexdigest()[:16]}.sif" if "://" in container.image else ""
    bind_paths = " ".join(map(quote_site_path, container.bind_paths))
    return (
        f'exec /bin/sh "$SITEPILOT_SLOT_PATH.launcher" sp_start_container {quote_site_path(container.image)} '
        + shlex.join([cache_name, "1" if container.has_gpus else ""])
        + (f""" "$(printf '%s\\n' {bind_paths})" """ if bind_paths else " '' ")
        + shlex.join(command_arguments)
    )


def _count_bytes(text: str) -> int:
    return len(text.encode(errors="surrogateescape"))
