"""Commands that are given on the command line, in GNU parallel's syntax, or on stdin."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import override
lazy import shutil
lazy import sys
lazy import tempfile

import click

from sitepilot_engine.model.parallel_syntax import SEPARATORS
lazy from sitepilot_engine.api.argument_parsing import expand_parallel_arguments


class ParallelSyntaxCommand(click.Command):
    """Accepts `COMMAND ::: ARGUMENTS`, in which a word that starts with a dash need not be an option."""

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if any(word in SEPARATORS for word in args):
            args = self._move_options_first(ctx, args)
        return super().parse_args(ctx, args)

    def _move_options_first(self, context: click.Context, arguments: list[str]) -> list[str]:
        known_options = {
            name: option
            for option in self.get_params(context)
            if isinstance(option, click.Option)
            for name in option.opts
        }
        options: list[str] = []
        words: list[str] = []
        remaining_arguments, has_command, has_separator = iter(arguments), False, False
        for word in remaining_arguments:
            name = word.partition("=")[0] if word.startswith("--") else word[:2]
            option = known_options.get(name)
            if word == "--" and not has_command:
                words += remaining_arguments
            elif option and (has_separator or not has_command or name.startswith("--")) and _is_option(word, option):
                options.append(word)
                if word == name and not option.is_flag:
                    options.append(next(remaining_arguments, ""))
            elif word.startswith("-") and not has_command:
                raise click.UsageError(f"{name} is not supported. `sitepilot run --help` lists the options.", context)
            else:
                words.append(word)
                has_command |= not _is_toml_file(word)
                has_separator |= word in SEPARATORS
        return [*options, "--", *words]


@contextmanager
def resolve_file_arguments(words: Sequence[str]) -> Iterator[list[Path]]:
    """Yield the files that `words` stand for. Inline commands are written to a temporary command list."""
    has_separator = any(word in SEPARATORS for word in words)
    if not has_separator and "-" not in words:
        yield list(map(Path, words))
        return
    with tempfile.TemporaryDirectory(prefix="sitepilot-") as directory:
        if has_separator:
            list_path, toml_files = Path(directory, "arguments"), list(takewhile(_is_toml_file, words))
            with list_path.open("w", errors="surrogateescape") as file:
                file.writelines(f"{command}\n" for command in expand_parallel_arguments(words[len(toml_files) :]))
            yield [*map(Path, toml_files), list_path]
        else:
            with (list_path := Path(directory, "stdin")).open("wb") as binary_file:
                shutil.copyfileobj(sys.stdin.buffer, binary_file)
            yield [list_path if word == "-" else Path(word) for word in words]


def _is_option(word: str, option: click.Option) -> bool:
    """A short option may have a number attached, as in -j4. Other words, such as -keep, are arguments."""
    return word.startswith("--") or word in option.opts or (not option.is_flag and word[2:].isdecimal())


def _is_toml_file(word: str) -> bool:
    return word.lower().endswith(".toml") and Path(word).is_file()
