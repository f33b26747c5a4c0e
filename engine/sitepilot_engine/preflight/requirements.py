"""The programs and directories that tasks require on a node, and the command that tests for them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from sitepilot_engine.catalog.templates.shell_lexer import ProgramToken, tokenize_command
from sitepilot_engine.errors import UsageError
from sitepilot_engine.model.plan import Site, TaskSpec
from sitepilot_engine.preflight.results import CheckStep
from sitepilot_engine.shell_quoting import quote_site_path

_END_MARKER = "end"
_TEST_TEMPLATES = {
    # dash's `command -v` succeeds for any path that exists.
    "program": 'found=$(command -v -- {0}) && case $found in */*) [ -f "$found" ] && [ -x "$found" ];; esac',
    "directory": "[ -d {0} ]",
}
_SHELL_PROBE = '[ -n "${BASH_VERSION-}" ] || { (set -o pipefail) 2>/dev/null && echo no-bash || echo no-pipefail; }'
_SHELL_LIMITATIONS = {
    "no-bash": "`why` cannot name the command that failed",
    "no-pipefail": "a failed pipeline stage before the last is not detected, and `why` cannot name a failed command",
}


class NodeRequirement(Struct, frozen=True):
    kind: Literal["program", "directory"]
    name: str
    fix_hint: str
    is_mandatory: bool = True  # false: a task may provide it before it is needed


def get_app_requirements(site: Site) -> list[NodeRequirement]:
    return [
        NodeRequirement(
            "program", path, f"Fix sites.{site.name}.apps.{app_name}: it must be an executable file on the nodes."
        )
        for app_name, path in site.apps
    ]


def iter_task_requirements(
    site: Site, group_name: str, spec: TaskSpec, *, has_predecessors: bool
) -> Iterator[NodeRequirement]:
    if spec.directory:
        fix_hint = f"The group {group_name} runs there. Create it, or fix `directory`."
        yield NodeRequirement("directory", spec.directory, fix_hint, is_mandatory=not has_predecessors)
    with suppress(UsageError):  # a command list may contain shell syntax that the lexer does not support
        programs = [token.name for token in tokenize_command(spec.command, None) if isinstance(token, ProgramToken)]
        for name in (name for name in programs if name[0] != "-"):
            fix_hint = (
                f"The group {group_name} runs it. Load it in `setup`, or give its path in sites.{site.name}.apps."
            )
            yield NodeRequirement("program", name, fix_hint, is_mandatory=spec.command.split()[0] == name)


def deduplicate_requirements(requirements: Sequence[NodeRequirement]) -> list[NodeRequirement]:
    unique_requirements: dict[tuple[str, str], NodeRequirement] = {}
    for requirement in sorted(requirements, key=lambda requirement: not requirement.is_mandatory):
        unique_requirements.setdefault((requirement.kind, requirement.name), requirement)
    return list(unique_requirements.values())


def build_check_command(requirements: Sequence[NodeRequirement]) -> str:
    """Return a command that prints each missing requirement's index, the shell's limitations and `_END_MARKER`."""
    test_commands = (
        _TEST_TEMPLATES[requirement.kind].format(quote_site_path(requirement.name)) for requirement in requirements
    )
    return "\n".join(
        [*(f"{test} || echo {index}" for index, test in enumerate(test_commands)), _SHELL_PROBE, f"echo {_END_MARKER}"]
    )


def evaluate_check_output(requirements: Sequence[NodeRequirement], stdout: str) -> Iterator[CheckStep]:
    if _END_MARKER not in stdout.split():
        fix_hint = "Free disk space or quota in the work directory, and check again."
        yield CheckStep("apps", "failed", "the job's stdout is truncated, so its results are unknown", fix_hint)
        return
    missing_requirements = [
        requirement for index, requirement in enumerate(requirements) if str(index) in stdout.split()
    ]
    for marker, limitation in _SHELL_LIMITATIONS.items():
        if marker in stdout.split():
            fix_hint = "`strict_shell` still stops at a failed line. For the rest, the nodes need bash on their PATH."
            yield CheckStep("shell", "warning", f"the node has no bash: {limitation}", fix_hint)
    for requirement in missing_requirements:
        step_name = "apps" if requirement.kind == "program" else "directory"
        yield CheckStep(
            step_name,
            "failed" if requirement.is_mandatory else "warning",
            f"the node has no {requirement.kind} {requirement.name}",
            requirement.fix_hint,
        )
    if not any(requirement.kind == "program" for requirement in missing_requirements):
        program_count = sum(requirement.kind == "program" for requirement in requirements)
        yield CheckStep("apps", "ok", "the node has every program that is named" if program_count else "none are named")
