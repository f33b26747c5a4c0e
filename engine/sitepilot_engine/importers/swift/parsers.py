"""Parses the syntax of sites.xml, tc.data and swift.properties, without interpreting the settings."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.parsers.expat import ErrorString

from msgspec import Struct

from sitepilot_engine.errors import ConfigError

_PROPERTY_PATTERN = re.compile(r"((?:\\.|[^\s=:\\])*)\s*[=:]?\s*(.*)")
_ESCAPE_PATTERN = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))")


class PoolElement(Struct):
    """A child of a pool. Tags and attribute names are in lower case."""

    tag: str
    attributes: dict[str, str]
    text: str

    def __str__(self) -> str:
        if self.tag == "profile":
            return f"{self.attributes.get('namespace', '')}::{self.attributes.get('key', '')} = {self.text}"
        attributes = "".join(f' {name}="{value}"' for name, value in self.attributes.items())
        return f"<{self.tag}{attributes}>{self.text}"


class SwiftPool(Struct):
    handle: str
    elements: list[PoolElement]


class TransformationEntry(Struct):
    site: str
    name: str
    path: str
    extra_fields: list[str]  # the type, platform and profiles, except "null" and "installed"


def _strip_namespace(name: str) -> str:
    return name.rpartition("}")[2].lower()


def _convert_element(node: ElementTree.Element) -> PoolElement:
    attributes = {_strip_namespace(name): value.strip() for name, value in node.attrib.items()}
    return PoolElement(_strip_namespace(node.tag), attributes, (node.text or "").strip())


def parse_pools(text: str) -> tuple[list[SwiftPool], list[PoolElement]]:
    """Return the pools in `text`, and the elements outside any pool. The root element is optional."""
    if re.search("<!ENTITY", text):
        raise ConfigError("XML entities are not expanded. Write their values in place.")
    body = re.sub(r"<\?xml[^<>]*>|<!DOCTYPE[^<>]*>", lambda match: "\n" * match[0].count("\n"), text)
    try:
        nodes = list(ElementTree.fromstring(f"<config>{body}</config>"))
    except ElementTree.ParseError as error:
        raise ConfigError(f"line {error.position[0]}: this is not valid XML: {ErrorString(error.code)}.") from None
    pools, other_elements = [], []
    nodes.reverse()
    while nodes:
        element = _convert_element(node := nodes.pop())
        if element.tag in ("pool", "site"):
            handle = element.attributes.pop("handle", "") or element.attributes.pop("name", "")
            descendants = [_convert_element(child) for child in node.iter()][1:]
            pools.append(SwiftPool(handle, [element, *descendants] if element.attributes else descendants))
        else:
            nodes += reversed(node)
            if element.text or element.tag not in ("config", "sites"):
                other_elements.append(element)
    if not pools:
        raise ConfigError("there is no <pool> outside comments. Name the sites.xml that Swift used.")
    return pools, other_elements


def _iter_content_lines(text: str, comment_prefixes: tuple[str, ...]) -> Iterator[tuple[int, str]]:
    numbered_lines = enumerate(map(str.strip, text.split("\n")), 1)
    return (
        (line_number, line) for line_number, line in numbered_lines if line and not line.startswith(comment_prefixes)
    )


def parse_transformations(text: str) -> list[TransformationEntry]:
    transformations = []
    for line_number, line in _iter_content_lines(text, ("#",)):
        fields = line.split(maxsplit=5)
        if len(fields) < 3:
            raise ConfigError(f"line {line_number}: expected a site, a program and its path. Add the missing fields.")
        extra_fields = [field for field in fields[3:] if field.lower() not in ("null", "installed")]
        transformations.append(TransformationEntry(fields[0], fields[1], fields[2], extra_fields))
    return transformations


def is_properties_format(text: str) -> bool:
    return any(re.match(r"[\w.-]+\s*[=:]", line) for _, line in _iter_content_lines(text, ("#", "!")))


def parse_properties(text: str) -> dict[str, str]:
    """Parse Java properties, with keys converted to lower case. The last value of a key applies."""
    properties, continued_line = {}, ""
    for _, line in [*_iter_content_lines(text, ("#", "!")), (0, "")]:
        line, continued_line = continued_line + line, ""
        if (len(line) - len(line.rstrip("\\"))) % 2:
            continued_line = line[:-1]
        elif line and (match := _PROPERTY_PATTERN.match(line)):
            key, value = (_ESCAPE_PATTERN.sub(_decode_escape, part) for part in match.groups())
            properties[key.lower()] = value
    return properties


def _decode_escape(match: re.Match[str]) -> str:
    return chr(int(match[1], 16)) if match[1] else {"t": "\t", "n": "\n", "r": "\r"}.get(match[2], match[2])
