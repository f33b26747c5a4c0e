"""A run's stored copy of its configuration.

catalog.json       the latest generation; replacing this file commits a generation
DIGEST.rows        tables, command lists and glob matches, shared between generations
files/2/1-run.toml the TOML files of each generation, for reference only
"""

from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from sitepilot_engine.catalog.parameters.parameter_space import ValueTable
from sitepilot_engine.catalog.parameters.row_store import RowStore
from sitepilot_engine.catalog.source_files import SourceFile
from sitepilot_engine.catalog.task_index import GroupDeclaration, TaskIndex
from sitepilot_engine.errors import RunStateError
from sitepilot_engine.filesystem import write_atomically
from sitepilot_engine.model.plan import Plan, Policy

_SNAPSHOT_FILE_NAME = "catalog.json"


class CatalogSnapshot(Struct, kw_only=True):
    generation: int
    plan: Plan
    task_indexes: dict[str, TaskIndex] = msgspec.field(name="rosters")
    declarations: dict[str, GroupDeclaration] = msgspec.field(name="declared")  # excludes removed groups
    policy: Policy  # before --retries is applied
    site_names: tuple[str, ...] = msgspec.field(name="sites")  # the sites of the latest files
    declares_sites: bool = msgspec.field(name="names_sites")  # false for the user's or the default sites
    selected_sites: tuple[str, ...] = msgspec.field(name="chosen")  # --site
    retries: int | None  # --retries
    site_policy: Policy = Policy()  # the policy keys set in files that have sites and no tasks
    reuses_previous_sites: bool = msgspec.field(default=False, name="kept_sites")  # the latest files declare no site
    source_files: tuple[str, ...] = ()  # real paths of the TOML files and command lists of all generations
    current_files: tuple[SourceFile, ...] = ()  # the files that this generation depends on; format 1 has none

    def has_same_configuration(self, other: CatalogSnapshot) -> bool:
        """Return whether `other` differs only in its generation and in where its sites come from."""
        history = {name: getattr(self, name) for name in ("generation", "reuses_previous_sites")}
        return self._encode_canonically() == msgspec.structs.replace(other, **history)._encode_canonically()

    def _encode_canonically(self) -> bytes:
        """Decoding converts an integer in a float field, as reading a saved snapshot does."""
        return msgspec.json.encode(msgspec.json.decode(msgspec.json.encode(self), type=CatalogSnapshot))

    def _iter_row_stores(self) -> Iterator[RowStore]:
        for task_index in self.task_indexes.values():
            for space in (task_index.space, *(batch.space for batch in task_index.batches)):
                yield from (axis.rows for axis in space.axes if isinstance(axis, ValueTable))

    def save(self, directory: Path, toml_texts: list[tuple[str, str]]) -> None:
        directory = directory.absolute()
        for number, (name, text) in enumerate(toml_texts, 1):
            write_atomically(directory / "files" / str(self.generation) / f"{number}-{name}", text.encode())
        for row_store in self._iter_row_stores():
            if not row_store.get_path(directory).exists():
                write_atomically(row_store.get_path(directory), row_store.content)
            row_store.use_saved_file(directory)
        write_atomically(directory / _SNAPSHOT_FILE_NAME, msgspec.json.encode(self))

    @classmethod
    def read(cls, directory: Path) -> CatalogSnapshot:
        try:
            snapshot = msgspec.json.decode((directory / _SNAPSHOT_FILE_NAME).read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError) as error:
            raise RunStateError(f"The run's stored configuration in {directory} cannot be read: {error}.") from None
        for row_store in snapshot._iter_row_stores():
            row_store.use_saved_file(directory.absolute())
        return snapshot
