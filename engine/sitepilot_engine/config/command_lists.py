"""Parses a list with one command per line. Lines run independently and in any order, so shell scripts are rejected."""

import re
from collections.abc import Iterable, Iterator

from sitepilot_engine.errors import ConfigError

_SCRIPT_ONLY_WORDS = {"done", "fi", "esac", "wait"}
# A line that only changes the shell state for the lines after it.
_match_state_change = re.compile(
    r"(?:(?:cd|pushd|export|source|\.|module|conda activate|set)\s[^;&|]*|\w+=\S*)"
).fullmatch
_match_disbatch_directive = re.compile(
    r"#DISBATCH\b|(?i:#disbatch\s+(?:barrier|prefix|suffix|repeat|perengine)\b)"
).match
# Case-sensitive and without a space after "#": `#sbatch -p gpu job.sh` and `# SBATCH -p gpu` are comments to Slurm too.
_match_scheduler_directive = re.compile(
    r"#(?:SBATCH|PBS|BSUB|SWARM|COBALT|MSUB|QSUB|JSUB|DSUB|YHBATCH|OAR|PJM|NQS|HQ|\$)\s*-"
    r"|#(?:SBATCH\s+(?:hetjob|packjob)|DW\s+\w+|BB\s+\w+_\w+)\b"
    r"|#\s*(?i:flux):\s*-"
    r"|#\s*@\s*(?:\w+\s*=|queue$)"  # LoadLeveler
).match


def parse_command_list(lines: Iterable[str]) -> Iterator[str]:
    """Yield the commands in `lines`, skipping blank lines and comments."""
    has_shebang = False
    for line_number, line in enumerate(lines, 1):
        stripped_line = line.strip()
        if stripped_line[:1] in ("", "#"):
            _reject_directive(stripped_line, line_number)
            has_shebang = has_shebang or (line_number == 1 and stripped_line.startswith("#!"))
            continue
        line = line.removesuffix("\n")
        has_continuation = line[-1] == "\\" and (len(line) - len(line.rstrip("\\"))) % 2
        if (
            has_continuation
            or stripped_line in _SCRIPT_ONLY_WORDS
            or (has_shebang and _match_state_change(stripped_line))
        ):
            raise ConfigError(
                f"line {line_number} ({stripped_line[:40]}) is part of a script, "
                "but the lines of a command list run independently, in any order. "
                "Put each complete command on one line, or name the script in a [[tasks]] group's `command`."
            )
        yield line


def _reject_directive(comment: str, line_number: int) -> None:
    """Raise ConfigError if `comment` is another tool's directive, since skipping it would change what the list does."""
    if _match_disbatch_directive(comment):
        if "BARRIER" in comment.upper():
            fix_hint = "Make each stage a [[tasks]] group, and order the groups with `after`."
        else:
            fix_hint = "Write each command out in full, or use a [[tasks]] group with `sweep` and `setup`."
    elif _match_scheduler_directive(comment):
        fix_hint = "Set `cores`, `memory` and `walltime` in a [[tasks]] group, or `directives` in the site's table."
    else:
        return
    raise ConfigError(
        f"line {line_number} ({comment[:60]}) is another tool's directive, which sitepilot does not apply. {fix_hint} "
        'To ignore the line, start it with "##".'
    )
