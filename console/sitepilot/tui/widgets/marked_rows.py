"""The marked rows of a table."""

from collections import Counter
from collections.abc import Hashable, Iterable

from sitepilot.tui.run_context import ActionTarget, TargetKind

type _Category = tuple[TargetKind, str, int]  # a target's kind, its state, and 1 if it has tasks


def _get_category(target: ActionTarget) -> _Category:
    return target.kind, target.state, min(target.task_count, 1)


class MarkedRows:
    """Targets by row key. They are counted by category, so that a key's preconditions need not read every mark."""

    def __init__(self, rows: Iterable[tuple[Hashable, ActionTarget]] = ()) -> None:
        self._targets = dict(rows)
        self._category_counts = Counter(map(_get_category, self._targets.values()))

    def __len__(self) -> int:
        return len(self._targets)

    def __contains__(self, row_key: Hashable) -> bool:
        return row_key in self._targets

    def add(self, row_key: Hashable, target: ActionTarget) -> None:
        if previous_target := self._targets.get(row_key):
            self._category_counts[_get_category(previous_target)] -= 1
        self._targets[row_key] = target
        self._category_counts[_get_category(target)] += 1

    def remove(self, row_key: Hashable) -> None:
        self._category_counts[_get_category(self._targets.pop(row_key))] -= 1

    def clear(self) -> None:
        self._targets.clear()
        self._category_counts.clear()

    def list_targets(self) -> list[ActionTarget]:
        return list(self._targets.values())

    def summarize_targets(self) -> list[ActionTarget]:
        return [ActionTarget(kind, "", state, task_count) for kind, state, task_count in +self._category_counts]
