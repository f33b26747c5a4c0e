"""Which sites hold the outputs of a group's tasks."""

from collections import Counter

_CACHE_SIZE = 1024


class OutputLocations:
    """Call `count_bytes` only for ended tasks: it caches its totals, since many consumers read the same outputs."""

    def __init__(self) -> None:
        self._locations: dict[int, tuple[str, int]] = {}  # by task number: a site, and the bytes there
        self._totals: dict[frozenset[int], Counter[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._locations)

    def set_location(self, task_number: int, site: str, size: int) -> None:
        if task_number in self._locations:
            self._totals.clear()
        self._locations[task_number] = site, size

    def count_bytes(self, task_numbers: frozenset[int]) -> Counter[str]:
        """Return the size of the outputs of `task_numbers`, by site."""
        if (sizes := self._totals.get(task_numbers)) is None:
            sizes = Counter()
            for site, size in filter(None, map(self._locations.get, task_numbers)):
                sizes[site] += size
            if len(task_numbers) > 1:
                if len(self._totals) >= _CACHE_SIZE:
                    self._totals.clear()
                self._totals[task_numbers] = sizes
        return sizes
