"""Groups failed attempts by cause, so that many equivalent errors are reported once."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice

from sitepilot_engine.formatting import get_additional_stderr_line
from sitepilot_engine.model.plan import Value
from sitepilot_engine.model.reasons import Message, make_reason
from sitepilot_engine.model.states import REMOVED, TASK_STATES, Blame
from sitepilot_engine.model.views import FailureView
from sitepilot_engine.store.reader import FailureRow, TaskKey
from sitepilot_engine.store.task_reader import TaskReader

_NUMBER = re.compile(r"(?<![0-9])(?<!^exit )(0x[0-9a-f]+|[0-9]+(?:\.[0-9]+)?)")  # any number except the exit code
_ANY_NUMBER_PATTERN = "(?>0x[0-9a-f]+|[0-9]+(?:[.][0-9]+)?)"
_NUMBER_PLACEHOLDER = "#"
_MAX_SAMPLED_TASKS = 200  # bounds the cost of reading the status
# What the scheduler says about a restarted or lost job depends on when it was queried, so it splits no cause.
_TRANSIENT_SCHEDULER_REASON = re.compile(
    r"^((?:no status file|the scheduler restarted|its job was preempted).*?); the scheduler (?:says:|does not say).*"
)
_FAILED_STATE_BYTE = TASK_STATES.index("failed")


class FailureGroup:
    """The failed attempts that have the same blame and the same message template."""

    def __init__(
        self, template: str, blame: Blame | None, example_task_id: str, first_text: str, last_failed_at: float
    ) -> None:
        self.blame = blame
        self.example_task_id = example_task_id
        self.failed_task_count = 0
        self._template = template
        self._first_text = first_text
        self._last_failed_at = last_failed_at
        # Text at even indexes and numbers at odd indexes. None once the texts differ in more than numbers.
        self._tokens: list[str] | None = _NUMBER.split(first_text)
        self._pattern: re.Pattern[str] | None = None  # matches `_tokens`, once a number has varied
        self._sites: set[str] = set()
        self._task_numbers: dict[str, array[int]] = defaultdict(lambda: array("I"))  # by group, one per attempt

    def add_attempt(self, group: str, task_number: int, site: str) -> None:
        self._task_numbers[group].append(task_number)
        self._sites.add(site)

    def matches_text(self, text: str) -> bool:
        return text == self._first_text or bool(self._pattern and self._pattern.fullmatch(text))

    def generalize_pattern(self, text: str) -> None:
        """Replace each number that differs in `text` with a placeholder."""
        if self._tokens is None or self.matches_text(text):
            return
        tokens = _NUMBER.split(text)
        if tokens[::2] != self._tokens[::2]:
            self._tokens = None
            return
        self._tokens = [
            old if old == new else _NUMBER_PLACEHOLDER for old, new in zip(self._tokens, tokens, strict=True)
        ]
        self._pattern = re.compile(
            "".join(
                _ANY_NUMBER_PATTERN if index % 2 and token == _NUMBER_PLACEHOLDER else re.escape(token)
                for index, token in enumerate(self._tokens)
            )
        )

    def iter_task_keys(self) -> Iterator[TaskKey]:
        return ((group, number) for group, numbers in self._task_numbers.items() for number in numbers)

    def to_view(self) -> FailureView:
        return FailureView(
            cause="".join(self._tokens) if self._tokens else self._template,
            blame=self.blame,
            attempt_count=sum(map(len, self._task_numbers.values())),
            failed_task_count=self.failed_task_count,
            sites=sorted(self._sites),
            example_task_id=self.example_task_id,
            last_failed_at=self._last_failed_at,
        )


def describe_main_cause(reader: TaskReader) -> Message:
    """Return the most frequent cause in a sample of the failed tasks or, if there are none, of the latest failures."""
    keys = list(islice(_iter_failed_tasks(reader), _MAX_SAMPLED_TASKS)) or reader.list_recently_failed_tasks()
    match [view.cause for view, _ in group_failures(reader, reader.list_last_failures(keys))]:
        case [cause] if len(keys) < _MAX_SAMPLED_TASKS:
            return cause
        case [cause, *_]:
            return make_reason("example_cause", cause=cause)
        case _:
            return ""


def _iter_failed_tasks(reader: TaskReader) -> Iterator[TaskKey]:
    """Yield the failed tasks from the highest number, beginning with the group that has the most."""
    groups = reader.catalog.plan.groups
    for group in sorted(groups, key=lambda group: -reader.get_task_states(group).count(_FAILED_STATE_BYTE)):
        states = reader.get_task_states(group)
        index = len(states)
        while (index := states.rfind(_FAILED_STATE_BYTE, 0, index)) >= 0:
            yield group, index + 1


def group_failures(reader: TaskReader, failures: Iterable[FailureRow]) -> list[tuple[FailureView, FailureGroup]]:
    """Return the groups of `failures`, in descending order of failed tasks and then of attempts."""
    catalog = reader.catalog
    failure_groups: dict[tuple[str, Blame | None], FailureGroup] = {}
    templates: dict[str, str] = {}  # by the text with masked numbers
    # Attempts arrive newest first. Clearing a failed task's byte counts the task only under its last failure.
    uncounted_states = {group: bytearray(reader.get_task_states(group)) for group in catalog.plan.groups}
    failure_group = None
    for group, task_number, site, blame, reason, stderr_tail, ended_at in failures:
        if (state_byte := uncounted_states[group][task_number - 1]) == REMOVED:
            continue
        text = _format_failure(reason, stderr_tail)
        # The fast path: among very many failures, most belong to the same group as the previous one.
        if not (failure_group and failure_group.blame == blame and failure_group.matches_text(text)):
            masked_text = _mask_numbers(text)
            if (template := templates.get(masked_text)) is None:
                template = templates[masked_text] = _build_template(text, catalog.get_parameters(group, task_number))
            key = (template, blame or None)
            if (failure_group := failure_groups.get(key)) is None:
                task_id = catalog.format_task_id(group, task_number)
                failure_group = failure_groups[key] = FailureGroup(*key, task_id, text, ended_at or 0)
            failure_group.generalize_pattern(text)
        failure_group.add_attempt(group, task_number, site)
        if state_byte == _FAILED_STATE_BYTE:
            if not failure_group.failed_task_count:  # the first example may be a task that succeeded later
                failure_group.example_task_id = catalog.format_task_id(group, task_number)
            failure_group.failed_task_count += 1
            uncounted_states[group][task_number - 1] = 0
    pairs = [(failure_group.to_view(), failure_group) for failure_group in failure_groups.values()]
    return sorted(pairs, key=lambda pair: (-pair[0].failed_task_count, -pair[0].attempt_count))


@lru_cache(maxsize=256)
def _format_failure(reason: str, stderr_tail: str) -> str:
    last_line = get_additional_stderr_line(stderr_tail, reason)
    return f"{reason.rstrip('.')}: {last_line}" if last_line else reason


@lru_cache(maxsize=256)
def _mask_numbers(text: str) -> str:
    return _NUMBER.sub(_NUMBER_PLACEHOLDER, text)


def _build_template(text: str, parameters: Mapping[str, Value]) -> str:
    """Replace the values of `parameters` in `text` with `{name}`, longest first, and then mask every number."""
    text_parameters = [
        (name, value)
        for name, value in parameters.items()
        if isinstance(value, str) and value and not _NUMBER.fullmatch(value)
    ]
    for name, value in sorted(text_parameters, key=lambda parameter: -len(parameter[1])):
        placeholder, start = f"{{{name}}}", text.find(value)
        while start >= 0:
            end = start + len(value)
            if not (text[start - 1 : start].isalpha() or text[end : end + 1].isalpha()):  # not inside a word
                text, end = text[:start] + placeholder + text[end:], start + len(placeholder)
            start = text.find(value, end)
    return _mask_numbers(_TRANSIENT_SCHEDULER_REASON.sub(r"\1", text))
