"""Builds staging's scripts. Like all sh sent to a site, they use `$sp_root` and `$sp_newline`."""

import re
import shlex
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from sitepilot_engine.shell_quoting import anchor_at_home, quote_site_path

IDLE_TIMEOUT_SECONDS = 600  # maximum time without output; a loaded parallel file system can be this slow
MAX_ARGUMENT_BYTES = 60_000  # per command: half of the smallest known ARG_MAX


@cache
def read_shell_source(name: str) -> str:
    """Return the file `name`.sh without its comment lines."""
    return re.sub(r"(?m)^ *#.*\n", "", (Path(__file__).parent / f"{name}.sh").read_text())


def build_script(name: str, root_directory: str, lines: Iterable[str]) -> str:
    """Return a script that runs `lines` with the functions of `name`.sh, in a subshell that isolates its state."""
    return "\n".join(
        ["(", "sp_newline='\n'", f"sp_root={quote_word(root_directory)}", read_shell_source(name), *lines, ")\n"]
    )


def quote_word(text: str) -> str:
    """Return `text` as one sh word on a single line, with each newline written as `$sp_newline`."""
    return shlex.quote(text).replace("\n", "'\"$sp_newline\"'")


def quote_path_below_root(path: str) -> str:
    return f'"$sp_root"/{quote_word(path)}'


def quote_site_directory(path: str) -> str:
    """Return a task's `directory` as an sh word. It may start with `~` or `~USER`, or be relative to `$HOME`."""
    return quote_site_path(anchor_at_home(path), quote_word)


def chunk_arguments(words: Iterable[str]) -> Iterator[str]:
    """Join `words` into argument lists of about MAX_ARGUMENT_BYTES each."""
    chunk: list[str] = []
    byte_count = 0
    for word in words:
        chunk.append(word)
        byte_count += len(word) * (1 if word.isascii() else 4) + 9  # 9 bytes for the terminator and the pointer
        if byte_count > MAX_ARGUMENT_BYTES:
            yield " ".join(chunk)
            chunk, byte_count = [], 0
    if chunk:
        yield " ".join(chunk)
