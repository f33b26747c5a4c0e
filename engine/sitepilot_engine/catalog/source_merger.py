"""Reads a run's TOML files and command lists in order, and merges their tables."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import msgspec

from sitepilot_engine.catalog.parameters.parameter_space import ParameterSpace, ValueTable
from sitepilot_engine.catalog.parameters.row_store import ROW_BATCH_SIZE, RowStore
from sitepilot_engine.catalog.parameters.sweeps import NamedSiteGlobExpander, read_parameter_space
from sitepilot_engine.catalog.source_files import SourceFile
from sitepilot_engine.catalog.task_index import COMMAND_LIST_GROUP, GroupDeclaration
from sitepilot_engine.config import limits
from sitepilot_engine.config.command_lists import parse_command_list
from sitepilot_engine.config.file_schema import GroupKeys, PolicyKeys
from sitepilot_engine.config.sites import (
    LOCAL_SITE_NAME,
    create_default_site,
    parse_seconds,
    resolve_site,
    validate_name,
)
from sitepilot_engine.config.source_location import SourceLocation
from sitepilot_engine.config.text_files import iter_lines, open_text_file
from sitepilot_engine.config.toml_decoder import decode_toml
from sitepilot_engine.config.user_sites import get_user_sites_path
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.model.plan import Policy, Site

_FORMAT_SAMPLE_LINE_COUNT = 200  # the lines that are searched for a TOML table header
_TOML_HEADER_PATTERN = re.compile(r"\s*(\[\[\s*tasks\s*\]\]|\[(policy|sites)[\].])")
_ERRORS_BY_FILE_SUFFIX = {
    (".csv", ".tsv", ".xlsx"): 'this is a table. Name it in a TOML file, as table = "…" under [[tasks]].',
    (".yaml", ".yml", ".json"): "this format is not supported. Use TOML, or a list with one command per line.",
    (".xml", ".properties", "tc.data"): "this is a Swift file. Convert it with `sitepilot import`.",
}


class SourceMerger:
    def __init__(
        self, files: Sequence[Path], ignored_site_files: Collection[str] = (), list_directory: str = ""
    ) -> None:
        """Skip the sites of `ignored_site_files`. Command lists run in `list_directory`, or the current directory."""
        self._ignored_site_files, self._list_directory = ignored_site_files, list_directory
        self.source_files: list[SourceFile] = []
        self.toml_texts: list[tuple[str, str]] = []  # each TOML file's name and text
        self.groups: dict[str, GroupDeclaration] = {}
        self._merged_tables: dict[str, Any] = {}
        self._files_by_key: dict[str, str] = {}  # maps a dotted key to the file that last set it
        self._site_files: set[str] = set()  # the files with sites and no tasks
        self._has_command_list = False
        self._user_sites_merger: SourceMerger | None = None  # the user's sites.toml, if it is used
        self._commands = RowStore.from_batches(
            chain.from_iterable(self._read_file(SourceLocation(os.path.abspath(file))) for file in files), 1
        )
        self.declares_sites = bool(self._merged_tables.get("sites"))

    def _read_file(self, location: SourceLocation) -> Iterator[Sequence[Sequence[str]]]:
        """Merge a TOML file, or yield batches of a list's commands. The file is read once, because it may be a pipe."""
        for suffixes, message in _ERRORS_BY_FILE_SUFFIX.items():
            if location.file.lower().endswith(suffixes):
                raise location.build_error(message)
        is_toml = location.file.lower().endswith(".toml")
        with (
            open_text_file(location, limits.MAX_TOML_BYTES if is_toml else limits.MAX_TABLE_BYTES) as file,
            location.annotate_errors(),
        ):
            lines = iter_lines(file)
            first_lines = list(islice(lines, _FORMAT_SAMPLE_LINE_COUNT))
            if not is_toml and not any(map(_TOML_HEADER_PATTERN.match, first_lines)):
                yield from self._read_command_list(chain(first_lines, lines), location)
                self.source_files.append(SourceFile(path=location.file, has_tasks=True, has_sites=False))
                return
            text = "".join(chain(first_lines, lines))
        tables = decode_toml(text, location)
        self.toml_texts.append((os.path.basename(location.file), text))
        if ignores_sites := location.file in self._ignored_site_files:
            tables.pop("sites", None)
        has_tasks, has_sites = bool(tables.get("tasks")), bool(tables.get("sites"))
        self.source_files.append(
            SourceFile(path=location.file, has_tasks=has_tasks, has_sites=has_sites, ignores_sites=ignores_sites)
        )
        if "sites" in tables and "tasks" not in tables:
            self._site_files.add(location.file)
        for table in tables.pop("tasks", ()):
            keys = msgspec.convert(table, GroupKeys)
            self._declare_group(GroupDeclaration(keys, location / "tasks" / keys.name))
        self._merge_table(self._merged_tables, tables, location)

    def _read_command_list(self, lines: Iterator[str], location: SourceLocation) -> Iterator[Sequence[Sequence[str]]]:
        if not self._has_command_list:
            keys = GroupKeys(name=COMMAND_LIST_GROUP, command="{command}")
            self._declare_group(GroupDeclaration(keys, location, list_directory=self._list_directory or os.getcwd()))
        self._has_command_list = True
        batch = None
        for batch in batched(zip(parse_command_list(lines)), ROW_BATCH_SIZE, strict=False):
            yield batch
        if batch is None:
            raise ConfigError("this list has no commands. Write one on each line.")

    def _declare_group(self, declaration: GroupDeclaration) -> None:
        name = declaration.keys.name
        validate_name(name, declaration.location)
        if re.search(r"\.\d+$", name):
            raise declaration.location.build_error(
                "a name that ends in a dot and a number is ambiguous with a task id. Rename it."
            )
        if name in self.groups:
            raise ConfigError(
                f'Two groups are named "{name}": {self.groups[name].location} and {declaration.location}. Rename one.'
            )
        self.groups[name] = declaration

    def _merge_table(self, target_table: dict[str, Any], table: dict[str, Any], location: SourceLocation) -> None:
        for key, value in table.items():
            self._files_by_key[(location / key).key] = location.file
            if isinstance(value, dict):
                self._merge_table(target_table.setdefault(key, {}), value, location / key)
            else:
                target_table[key] = value

    def _locate_own_key(self, table: str, key: str) -> SourceLocation:
        dotted_key = f"{table}.{key}" if key else table
        return SourceLocation(self._files_by_key.get(dotted_key, self._files_by_key[table]), dotted_key)

    def locate_key(self, table: str, key: str) -> SourceLocation:
        """Return the file that set `key` of `table`, which may be the user's own or the run's stored copy."""
        for merger in filter(None, (self, self._user_sites_merger)):
            if table in merger._files_by_key:
                return merger._locate_own_key(table, key)
        return SourceLocation("the run's stored configuration", f"{table}.{key}")

    def resolve_policy(self, base_policy: Policy) -> Policy:
        if self._user_sites_merger and self.groups:
            base_policy = self._user_sites_merger.resolve_policy(base_policy)
        return self._apply_policy_keys(base_policy, self._merged_tables.get("policy", {}))

    def resolve_site_policy(self) -> Policy:
        """Return the policy set by files that have sites and no tasks. It is kept as long as those sites are."""
        table = self._merged_tables.get("policy", {})
        return self._apply_policy_keys(
            Policy(), {key: table[key] for key in table if self._locate_own_key("policy", key).file in self._site_files}
        )

    def _apply_policy_keys(self, base_policy: Policy, table: dict[str, Any]) -> Policy:
        values: dict[str, Any] = msgspec.convert(table, PolicyKeys).get_explicit_values()
        for key in values.keys() & {"give_up_after", "idle_timeout"}:
            values[key] = parse_seconds(values[key], self._locate_own_key("policy", key))
        if "notify" in values:
            values["notify_directory"] = self._locate_own_key("policy", "notify").directory
        return msgspec.structs.replace(base_policy, **values)

    def resolve_sites(self) -> dict[str, Site]:
        """Return the sites that the files declare, else those of the user's sites.toml, else the default local site."""
        merger = self
        if not self.declares_sites and get_user_sites_path().exists():
            merger = self._user_sites_merger = SourceMerger([get_user_sites_path()])
            if merger.groups:
                raise SourceLocation(str(get_user_sites_path())).build_error(
                    "[[tasks]] is not allowed in this file. Move the groups to a separate file."
                )
            self.toml_texts += merger.toml_texts
        if not merger.declares_sites:
            return {LOCAL_SITE_NAME: create_default_site()}
        return {
            name: resolve_site(name, table, partial(merger._locate_own_key, f"sites.{name}"))
            for name, table in merger._merged_tables["sites"].items()
        }

    def build_parameter_space(self, name: str, expand_site_glob: NamedSiteGlobExpander) -> ParameterSpace:
        declaration = self.groups[name]
        if declaration.list_directory:
            return ParameterSpace((ValueTable(("command",), self._commands),))
        return read_parameter_space(declaration.keys, declaration.location, expand_site_glob)
