"""The virtual clock, and an independent record of what ran."""

import heapq
from collections import Counter
from collections.abc import Callable
from itertools import count
from random import Random

from sitepilot_engine.core.events import AttemptStarted, Event, StatusQueryCompleted
from sitepilot_engine.simulator.scenario import Scenario


def needs_iteration(event: Event) -> bool:
    """Events that free no slot are delivered with the next iteration, which halves the number of iterations."""
    return not isinstance(event, AttemptStarted | StatusQueryCompleted)


class SimulationEnvironment:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.random = Random(scenario.seed)
        self.now = 0.0
        self.pending_events: list[Event] = []  # for the core's next iteration
        self.running_task_ids: set[str] = set()
        self.start_counts: Counter[str] = Counter()
        self.success_counts: Counter[str] = Counter()
        self.transient_failure_counts: Counter[str] = Counter()
        self.hang_counts: Counter[str] = Counter()
        self.wasted_attempt_count = 0  # attempts that a fault failed, or that were interrupted
        self.last_ended_at = 0.0
        self._callbacks: list[tuple[float, int, Callable[[], None]]] = []  # a heap, by time and sequence number
        self._sequence_numbers = count()

    def schedule_callback(self, delay_seconds: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._callbacks, (self.now + delay_seconds, next(self._sequence_numbers), callback))

    def advance_clock(self, deadline: float, poll_interval: float) -> None:
        """Run callbacks until `deadline`, or until `poll_interval` after the first event that needs an iteration."""
        checked_count = 0
        while True:
            if any(map(needs_iteration, self.pending_events[checked_count:])):
                deadline = min(deadline, self.now + poll_interval)
            checked_count = len(self.pending_events)
            if not self._callbacks or self._callbacks[0][0] > deadline:
                break
            self.now, _, callback = heapq.heappop(self._callbacks)
            callback()
        self.now = deadline
