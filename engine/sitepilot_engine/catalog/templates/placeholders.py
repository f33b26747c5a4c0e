"""Recognizes placeholders among the braces of a template, and substitutes them in paths."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import repeat
from posixpath import basename, splitext
lazy import difflib
lazy import glob

from msgspec import Struct

from sitepilot_engine.catalog.parameters.parameter_space import ParameterSpace, format_value
from sitepilot_engine.catalog.placeholder_syntax import BRACES_PATTERN, FORMAT_SPEC_PATTERN, NAME_PATTERN
from sitepilot_engine.errors import ConfigError, suggest_nearest
from sitepilot_engine.model.plan import Value
from sitepilot_engine.shell_quoting import normalize_path

_AWK_KEYWORDS = {"print", "printf", "next", "nextfile", "exit", "getline", "break", "continue", "return"}
_PATH_PARTS = ("name", "stem")


class Placeholder(Struct, frozen=True):
    name: str
    part: str = ""

    def __str__(self) -> str:
        return f"{{{self.name}.{self.part}}}" if self.part else f"{{{self.name}}}"

    def render(self, parameters: Mapping[str, Value]) -> str:
        text = format_value(parameters[self.name])
        return self._extract_path_part(text) if self.part else text

    def render_all(self, space: ParameterSpace) -> Iterator[str]:
        """Yield the rendered value for each task of `space`."""
        texts = space.iter_texts(self.name)
        return map(self._extract_path_part, texts) if self.part else texts

    def _extract_path_part(self, path: str) -> str:
        name = basename(path.rstrip("/"))
        return name if self.part == "name" else splitext(name)[0]


def parse_braces(match: re.Match[str], names: Collection[str]) -> Placeholder | str | None:
    """Return a Placeholder, the literal text for doubled braces, or None for braces that belong to the command."""
    preceding_text = match.string[max(0, match.start() - 2) : match.start()]
    if preceding_text.endswith("$") and preceding_text != "$$":
        return None
    if match[1]:
        return match[1]
    content = match[2]
    name, _, part = content.rpartition(".")
    if content in names:
        return Placeholder(content)
    if name in names and part in _PATH_PARTS:
        return Placeholder(name, part)
    if (format_match := re.fullmatch(f"(.+){FORMAT_SPEC_PATTERN}", content)) and format_match[1] in names:
        raise ConfigError(
            f'{match[0]}: a placeholder takes no format. Give the range one, such as `format = "03d"`. '
            f"For literal braces, write {{{match[0]}}}."
        )
    if re.fullmatch(NAME_PATTERN, content):
        if content in _AWK_KEYWORDS or preceding_text.endswith(
            ("%", "@", "^", "$")
        ):  # curl's %{size}, git's @{u} and ^{tree}
            return None
    elif not difflib.get_close_matches(content, [name for name in names if not name.isidentifier()], cutoff=0.8):
        return None
    choices = [f"{name}.{part}" for part in _PATH_PARTS] if name in names else names
    fix_hint = suggest_nearest(content, choices) or (f" There are: {', '.join(choices)}." if choices else "")
    raise ConfigError(
        f"{match[0]} is not a parameter of this group.{fix_hint} For literal braces, write {{{match[0]}}}."
    )


def split_template(text: str, names: Collection[str]) -> tuple[list[str], list[Placeholder]]:
    """Return the literal parts of `text`, and the placeholders between them."""
    literals, placeholders, end_offset = [""], list[Placeholder](), 0
    for match in BRACES_PATTERN.finditer(text):
        parsed = parse_braces(match, names)
        literals[-1] += text[end_offset : match.start()]
        end_offset = match.end()
        if isinstance(parsed, Placeholder):
            placeholders.append(parsed)
            literals.append("")
        else:
            literals[-1] += parsed or match[0]
    literals[-1] += text[end_offset:]
    return literals, placeholders


def find_parameter_reference(text: str, names: Collection[str]) -> str | None:
    """Return the first braces in `text` that refer to one of `names`. `${name}` and `%{name}` belong to programs."""
    for match in BRACES_PATTERN.finditer(text):
        if match[2] and not text.endswith(("$", "%"), 0, match.start()):
            name = re.sub(rf"(?:\.(?:{'|'.join(_PATH_PARTS)})|{FORMAT_SPEC_PATTERN})$", "", match[2])
            if match[2] in names or name in names:
                return match[0]
    return None


class PathTemplate:
    """A path with placeholders. Only wildcards in `raw_text` make it a glob: a `*` in a parameter value is literal."""

    def __init__(self, raw_text: str, names: Collection[str], *, allows_globs: bool = True) -> None:
        self.raw_text = raw_text
        self.literals, self.placeholders = split_template(normalize_path(raw_text), names)
        self.is_glob = allows_globs and re.search(r"[*?]|\[.+\]", "_".join(self.literals)) is not None
        self.parameter_names = {placeholder.name for placeholder in self.placeholders}
        self._format_string = "%s".join(literal.replace("%", "%%") for literal in self.literals)

    def render(self, parameters: Mapping[str, Value]) -> str:
        return self._substitute_values(tuple([placeholder.render(parameters) for placeholder in self.placeholders]))

    def render_all(self, space: ParameterSpace) -> Iterable[str]:
        """Return the rendered path for each task of `space`."""
        if not self.placeholders:
            return repeat(self.literals[0], space.size)
        return map(
            self._substitute_values,
            zip(*(placeholder.render_all(space) for placeholder in self.placeholders), strict=True),
        )

    def _substitute_values(self, texts: tuple[str, ...]) -> str:
        return normalize_path(self._format_string % (tuple(map(glob.escape, texts)) if self.is_glob else texts))
