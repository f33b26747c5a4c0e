"""A task's definition: the part of its fingerprint that comes from the configuration, and not from files."""

import hashlib
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import msgspec

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.catalog.placeholder_syntax import BRACES_PATTERN
from sitepilot_engine.catalog.task_index import TaskBatch, TaskIndex
from sitepilot_engine.catalog.templates.placeholders import Placeholder, parse_braces
from sitepilot_engine.errors import ConfigError

type Definition = dict[str, str]  # a digest for each key of the group, and for `PREDECESSOR_PREFIX + GROUP`
type _Template = list[str | Placeholder]

PREDECESSOR_PREFIX = "after."
_DIGEST_BYTES = 8


class DefinitionBuilder:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._templates: dict[tuple[str, int], dict[str, _Template]] = {}
        self._predecessor_digests: dict[tuple[str, str, int], str] = {}

    def build_definition(self, group: str, number: int) -> Definition:
        task_index = self._catalog.get_task_index(group)
        batch_index, parameters = task_index.locate_task(number)
        if (group, batch_index) not in self._templates:
            self._templates[group, batch_index] = _compile_templates(task_index.batches[batch_index])
        definition = {}
        for key, template in self._templates[group, batch_index].items():
            parts = [part if isinstance(part, str) else shlex.quote(part.render(parameters)) for part in template]
            definition[key] = _compute_digest("".join(parts).encode(errors="surrogateescape"))
        for predecessor in self._catalog.plan.groups[group].after:
            cache_key = (group, predecessor, self._catalog.get_dependency_keys(group, predecessor)[0][number - 1])
            if cache_key not in self._predecessor_digests:
                numbers = self._catalog.get_predecessor_numbers(group, number, predecessor)
                self._predecessor_digests[cache_key] = _compute_digest(msgspec.json.encode(list(numbers)))
            definition[PREDECESSOR_PREFIX + predecessor] = self._predecessor_digests[cache_key]
        return definition


def iter_replaced_definitions(
    previous: Catalog, current: Catalog, iter_attempts: Callable[[str], Iterable[tuple[int, int]]]
) -> Iterator[tuple[int, Definition]]:
    """Yield the attempt id and the definition in `previous` for each attempt whose task `current` defines differently.

    `iter_attempts(group)` yields the task number and id of the attempts to compare.
    """
    previous_builder, current_builder = DefinitionBuilder(previous), DefinitionBuilder(current)
    for group in previous.plan.groups:
        if may_define_differently(previous, current, group):
            for number, attempt_id in iter_attempts(group):
                definition = previous_builder.build_definition(group, number)
                if definition != current_builder.build_definition(group, number):
                    yield attempt_id, definition


def may_define_differently(previous: Catalog, current: Catalog, group: str) -> bool:
    """Return False if the catalogs define every task of `group` equally. The cost is independent of the task count."""
    if previous is current or group not in previous.plan.groups:
        return False
    return _get_definition_sources(previous, group) != _get_definition_sources(current, group)


def _get_definition_sources(catalog: Catalog, group: str) -> object:
    def get_tasks(task_index: TaskIndex) -> object:
        return [(batch.space, batch.included_mask) for batch in task_index.batches], task_index.active_mask

    texts = [batch.declaration.get_definition_texts() for batch in catalog.get_task_index(group).batches]
    return texts, {name: get_tasks(catalog.get_task_index(name)) for name in (group, *catalog.plan.groups[group].after)}


def _compile_templates(batch: TaskBatch) -> dict[str, _Template]:
    texts = batch.declaration.get_definition_texts()
    return {key: _compile_template(text, batch.space.names) for key, text in texts.items()}


def _compile_template(text: str, parameter_names: Sequence[str]) -> _Template:
    """Split `text` at its parameters. Placeholders that depend on the site or the resources remain literal text."""
    template: _Template = []
    end_offset = 0
    for match in BRACES_PATTERN.finditer(text):
        with suppress(ConfigError):
            if isinstance(placeholder := parse_braces(match, parameter_names), Placeholder):
                template += (text[end_offset : match.start()], placeholder)
                end_offset = match.end()
    return [*template, text[end_offset:]]


def _compute_digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).hexdigest()
