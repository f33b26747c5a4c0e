"""Expands GNU parallel's `COMMAND ::: A B ::: 1 2` to one shell command for each combination of arguments."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, product
from math import prod
from shlex import quote

from sitepilot_engine.config import limits
from sitepilot_engine.config.source_location import SourceLocation
from sitepilot_engine.config.text_files import iter_lines, open_text_file
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.model.parallel_syntax import SEPARATORS

_REPLACEMENT_PATTERN = re.compile(r"\{(-?[1-9]\d*)?(|\.|/|//|/\.)\}|\{#\}")
_UNSUPPORTED_PATTERN = re.compile(r"\{%\}|\{-?\d*=.*?=\}")

type _Source = list[tuple[str, ...]]  # a row has one value, or several if sources are linked by `:::+`


def _remove_extension(path: str) -> str:
    return re.sub(r"\.[^/.]*$", "", path)


def _get_base_name(path: str) -> str:
    return path.rpartition("/")[2]


_MODIFIERS: dict[str, Callable[[str], str]] = {
    "": str,
    ".": _remove_extension,
    "/": _get_base_name,
    "//": lambda path: posixpath.dirname(path.rstrip("/") or path) or ".",
    "/.": lambda path: _remove_extension(_get_base_name(path)),
}


def expand_parallel_arguments(words: Sequence[str]) -> Iterator[str]:
    """Return the commands for `words`, which contain a separator. The last source varies fastest."""
    separator_index = next(index for index, word in enumerate(words) if word in SEPARATORS)
    template, sources = " ".join(words[:separator_index]), _parse_sources(words[separator_index:])
    if unsupported := _UNSUPPORTED_PATTERN.search(template):
        raise ConfigError(f"GNU parallel's replacement string {unsupported[0]} is not supported.")
    if "\n" in template:
        raise ConfigError("The command has several lines. Join them with `;`, or use a [[tasks]] group.")
    if (task_count := prod(map(len, sources))) > limits.MAX_ROWS:
        raise ConfigError(f"The arguments have {task_count:,} combinations; the limit is {limits.MAX_ROWS:,}.")
    combinations = (tuple(chain.from_iterable(rows)) for rows in product(*sources))
    if not template:  # the arguments are the commands
        return map(" ".join, combinations)
    if not _REPLACEMENT_PATTERN.search(template):
        template += " {}"
    return (_substitute_arguments(template, values, number) for number, values in enumerate(combinations, 1))


def _parse_sources(words: Sequence[str]) -> list[_Source]:
    sections: list[tuple[str, list[str]]] = []
    for word in words:
        if word in SEPARATORS:
            sections.append((word, []))
        else:
            sections[-1][1].append(word)
    sources: list[_Source] = []
    for separator, arguments in sections:
        if not arguments:
            raise ConfigError(f"{separator} has no arguments after it. Check for a glob or variable that is empty.")
        for values in map(_read_argument_file, arguments) if separator.startswith("::::") else [arguments]:
            if separator.endswith("+") and sources:  # as in GNU parallel, excess values are ignored
                sources[-1] = [(*row, value) for row, value in zip(sources[-1], values, strict=False)]
            else:
                sources.append([(value,) for value in values])
    return sources


def _read_argument_file(path: str) -> list[str]:
    with open_text_file(SourceLocation("/dev/stdin" if path == "-" else path), limits.MAX_TABLE_BYTES) as file:
        return [line.removesuffix("\n") for line in iter_lines(file)]


def _substitute_arguments(template: str, values: tuple[str, ...], task_number: int) -> str:
    def render_replacement(match: re.Match[str]) -> str:
        if match[0] == "{#}":
            return str(task_number)
        position = int(match[1] or 0)
        if abs(position) > len(values):
            raise ConfigError(f"{match[0]} refers to argument source {abs(position)}, but there are {len(values)}.")
        selected_values = [values[position - (position > 0)]] if position else values
        return " ".join(_quote_argument(_MODIFIERS[match[2]](value)) for value in selected_values)

    return _REPLACEMENT_PATTERN.sub(render_replacement, template)


def _quote_argument(value: str) -> str:
    """Quote `value` on one line."""
    return quote(value).replace("\n", "'$'\\n''").replace("\r", "'$'\\r''")
