"""A subset of a run's tasks, as `--only`, `--where` and `--limit` describe it."""

from msgspec import Struct

type TaskMask = dict[str, bytearray]  # by group; index N - 1 is 1 if task N is in the set


class TaskSelection(Struct, frozen=True, kw_only=True):
    """The default selects every task."""

    groups: tuple[str, ...] = ()  # empty selects every group
    parameters: tuple[tuple[str, str], ...] = ()  # for each name, a task must have one of the values that it is given
    limit: int | None = None  # tasks of each selected group

    @property
    def is_subset(self) -> bool:
        return bool(self.groups or self.parameters) or self.limit is not None
