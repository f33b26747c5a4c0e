"""Decodes and validates TOML text. If msgspec rejects it, finds the invalid key and builds an error with a fix hint."""

import json
import re
from collections.abc import Iterator
from typing import Any
lazy import tomllib

import msgspec
lazy from msgspec import inspect

from sitepilot_engine.config.file_schema import FileKeys, GroupKeys, PolicyKeys, SiteKeys
from sitepilot_engine.config.source_location import SourceLocation
from sitepilot_engine.errors import suggest_nearest

_TABLE_TYPES_BY_HEADER = {"[policy]": PolicyKeys, "[sites.NAME]": SiteKeys, "[[tasks]]": GroupKeys}
_UNQUOTED_VALUE_PATTERN = re.compile(r"[0-9.]+|true|false")
# The names that schedulers and other tools use for each key.
_KEY_SYNONYMS = {
    "queue": ("partition",),
    "account": ("project",),
    "walltime": ("time", "timeout", "runtime", "time_limit"),
    "memory": ("mem", "ram"),
    "cores": ("cpus", "ncpus", "threads", "cpus_per_task"),
    "after": ("depends", "depends_on", "needs", "requires"),
    "command": ("cmd", "run", "script", "shell"),
    "setup": ("module", "modules", "conda"),
    "slots": ("jobs", "max_jobs", "workers"),
    "directory": ("cwd", "dir"),
    "host": ("user", "username", "hostname"),
}


def decode_toml(text: str, location: SourceLocation) -> dict[str, Any]:
    """Parse `text`, validate it against `FileKeys` and return its raw tables."""
    try:
        tables = tomllib.loads(text)
        _reject_nul_characters(tables, location)
    except (ValueError, RecursionError) as error:
        raise location.build_error(f"this is not valid TOML: {error}.{_get_syntax_hint(text, error)}") from None
    validate_tables(tables, location)
    return tables


def validate_tables(tables: dict[str, Any], location: SourceLocation) -> None:
    try:
        msgspec.convert(tables, FileKeys)
    except msgspec.ValidationError as error:
        _validate_value(tables, inspect.type_info(FileKeys), location)
        raise location.build_error(f"{error}.") from None


def _get_syntax_hint(text: str, error: Exception) -> str:
    line = text.split("\n")[getattr(error, "lineno", 1) - 1]
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return " Replace the curly quotes with straight ones."
    if re.search("[\u00a0\u200b\u202f\u3000]", line):
        return " That line contains a non-ASCII space character. Retype its spaces."
    if "\\" in line:
        return " Put a string with backslashes between triple single quotes: '''…'''."
    return " A string must be in quotes." if re.search(r"= *[^\s\"'\[{]", line) else ""


def _iter_children(value: object, location: SourceLocation) -> Iterator[tuple[str, object, SourceLocation]]:
    """Yield the key, value and location of each entry of a table or list. List items have the key ""."""
    if isinstance(value, dict):
        yield from ((key, child, location / key) for key, child in value.items())
    elif isinstance(value, list):
        for number, child in enumerate(value, 1):
            name = child.get("name") if isinstance(child, dict) else None
            indexed_location = SourceLocation(location.file, f"{location.key}[{number}]")
            yield "", child, location / name if isinstance(name, str) else indexed_location


def _reject_nul_characters(value: object, location: SourceLocation) -> None:
    for key, child, child_location in _iter_children(value, location):
        if "\0" in key or (isinstance(child, str) and "\0" in child):
            raise child_location.build_error(
                "this contains a NUL character, which is invalid in commands and paths. Remove it."
            )
        _reject_nul_characters(child, child_location)


def _flatten_union(type_info: inspect.Type) -> list[inspect.Type]:
    if isinstance(type_info, inspect.Metadata):
        return _flatten_union(type_info.type)
    return (
        [member_type for union_member in type_info.types for member_type in _flatten_union(union_member)]
        if isinstance(type_info, inspect.UnionType)
        else [type_info]
    )


def _validate_value(value: object, type_info: inspect.Type, location: SourceLocation) -> None:
    """Raise ConfigError for the first part of `value` that does not match `type_info`."""
    for member_type in _flatten_union(type_info):
        match member_type, value:
            case inspect.StructType(fields=fields), dict(table):
                return _validate_table(table, fields, location)
            case (inspect.DictType(value_type=item_type), dict()) | (inspect.VarTupleType(item_type=item_type), list()):
                for _, child, child_location in _iter_children(value, location):
                    _validate_value(child, item_type, child_location)
                return None
            case (inspect.BoolType(), bool()) | (inspect.StrType(), str()):
                return None
            case inspect.LiteralType(values=choices), str() if value in choices:
                return None
            case (inspect.IntType(ge=minimum, le=maximum), int(number)) | (
                inspect.FloatType(ge=minimum, le=maximum),
                int(number) | float(number),
            ) if not isinstance(value, bool) and (minimum is None or maximum is None or minimum <= number <= maximum):
                return None
    raise location.build_error(
        f"expected {_describe_expected_type(type_info)}, got {_describe_value(value)}."
        f"{_get_type_hint(value, type_info, location)}"
    )


def _validate_table(table: dict[str, object], fields: tuple[inspect.Field, ...], location: SourceLocation) -> None:
    fields_by_key = {field.encode_name: field for field in fields}
    for key, child, child_location in _iter_children(table, location):
        if key not in fields_by_key:
            valid_headers = " or ".join(
                header
                for header, table_type in _TABLE_TYPES_BY_HEADER.items()
                if key in table_type.__struct_encode_fields__
            )
            canonical_key = next(
                (name for name, synonyms in _KEY_SYNONYMS.items() if key.lower() in synonyms and name in fields_by_key),
                key,
            )
            fix_hint = (
                f" It belongs under {valid_headers}."
                if valid_headers
                else suggest_nearest(canonical_key, fields_by_key)
            )
            raise child_location.build_error(
                f'unknown key "{key}".' + (fix_hint or f" Valid keys: {', '.join(fields_by_key)}.")
            )
        _validate_value(child, fields_by_key[key].type, child_location)
    for key, field in fields_by_key.items():
        if field.required and key not in table:
            raise location.build_error(f'the key "{key}" is missing. Add it.')


def _describe_expected_type(type_info: inspect.Type) -> str:
    """Return the TOML type and the range that `type_info` accepts."""
    match type_info:
        case inspect.Metadata(extra_json_schema={"examples": examples}):
            return f'a string with a unit (such as "{examples[1]}")'
        case inspect.UnionType(types=types):
            *others, last = map(_describe_expected_type, types)
            return f"{', '.join(others)} or {last}"
        case inspect.LiteralType(values=choices):
            return "one of " + ", ".join(f'"{choice}"' for choice in choices)
        case inspect.IntType(ge=minimum, le=maximum) | inspect.FloatType(ge=minimum, le=maximum):
            type_name = "an integer" if isinstance(type_info, inspect.IntType) else "a number"
            return type_name if minimum is None else f"{type_name} from {minimum:,.0f} to {maximum:,.0f}"
    type_names = {inspect.BoolType: "true or false", inspect.StrType: "a string", inspect.VarTupleType: "a list"}
    return type_names.get(type(type_info), "a table")


def _describe_value(value: object) -> str:
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    return json.dumps(value, ensure_ascii=False)[:80] if isinstance(value, str | int | float) else str(value)


def _get_type_hint(value: object, type_info: inspect.Type, location: SourceLocation) -> str:
    match type_info, value:
        case inspect.LiteralType(values=choices), str(text):
            return suggest_nearest(text, map(str, choices))
        case inspect.VarTupleType(), dict() if location.key == "tasks":
            return " Start each group with [[tasks]], in double brackets."
        case inspect.IntType() | inspect.FloatType() | inspect.BoolType(), str(text) if (
            _UNQUOTED_VALUE_PATTERN.fullmatch(text)
        ):
            return " Remove the quotes."
        case inspect.UnionType(), _ if location.key.rpartition(".")[0].endswith(".sweep") and "[" not in location.key:
            return ' Write ["a", "b"], { from = 1, to = 10 } or { glob = "data/*.csv" }.'
        case inspect.VarTupleType(), str() | int():
            return f" Write [{_describe_value(value)}]."
        case inspect.DictType() | inspect.StructType(), _ if (
            location.key.count(".") < 2 and location.key[:5] == "sites"
        ):
            return " Start each site with [sites.NAME]."
    return ""
