"""The syntax of a table's filter: terms that must all match, ignoring case.

`text` is a substring, `name=value` is the whole value of a column or parameter, `a|b` matches either, a leading `!`
inverts a term, and double quotes enclose spaces.
"""

import re
from typing import NamedTuple

_TERM = re.compile(r'(?:"[^"]*"?|[^\s"])+')
_ASSIGNMENT = re.compile(r'([^\s"=|]+)=(.+)')


class FilterTerm(NamedTuple):
    is_inverted: bool
    substrings: tuple[str, ...]  # alternatives; they apply if `name` is no column or parameter
    name: str = ""  # in lower case
    values: tuple[str, ...] = ()  # alternatives

    def matches_text(self, text: str) -> bool:
        return any(map(text.casefold().__contains__, map(str.casefold, self.substrings)))

    def matches_value(self, text: str) -> bool:
        return any(value.casefold() == text.casefold() for value in self.values)


def parse_filter(text: str) -> list[FilterTerm]:
    """Return the terms of `text`. Any text is valid, because it is parsed while the user types."""
    terms = []
    for token in _TERM.findall(text):
        body = token.removeprefix("!")
        name, values = match.groups() if (match := _ASSIGNMENT.fullmatch(body)) else ("", "")
        if substrings := tuple(filter(None, _split_alternatives(body))):
            terms.append(FilterTerm(token != body, substrings, name.lower(), _split_alternatives(values)))
    return terms


def format_filter(**values: str) -> str:
    """Return the filter that selects exactly the rows with `values`."""
    return " ".join(
        f"{name}={value}" if value.split() == [value] else f'{name}="{value}"' for name, value in values.items()
    )


def _split_alternatives(text: str) -> tuple[str, ...]:
    return tuple(text.replace('"', "").split("|"))
