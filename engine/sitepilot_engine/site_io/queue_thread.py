"""The base class of a site's threads, each of which processes typed messages from its own queue."""

import threading
from collections.abc import Callable, Sequence

from sitepilot_engine.core.events import Event

type EventCallback = Callable[[Sequence[Event | BaseException]], None]


class QueueThread[Message]:
    """Other threads call only `start`, `put_messages`, `close` and `join`, and read `is_idle`."""

    def __init__(self, name: str, report_events: EventCallback) -> None:
        self.name = name
        self.is_closed = False
        self.is_idle = True  # it has no queued messages and none in progress
        self._report_events = report_events
        self._messages: list[Message] = []
        self._is_wakeup_requested = False
        self._condition = threading.Condition()  # guards every write to the fields above
        self._thread = threading.Thread(target=self._run_and_report_errors, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def put_messages(self, messages: Sequence[Message], *, wakes_thread: bool = True) -> None:
        """Queue `messages`. Without `wakes_thread`, they are delivered when the thread's current wait ends."""
        if not messages:
            return
        with self._condition:
            self._messages += messages
            if wakes_thread:
                self.is_idle, self._is_wakeup_requested = False, True
                self._condition.notify()

    def close(self) -> None:
        with self._condition:
            self.is_closed = True
            self._condition.notify()

    def join(self, timeout_seconds: float) -> bool:
        """Wait for the thread after `close`, and return whether it has ended or was never started."""
        if self._thread.is_alive():
            self._thread.join(timeout_seconds)
        return not self._thread.is_alive()

    def _take_messages(self, timeout_seconds: float | None) -> list[Message]:
        """Wait up to `timeout_seconds` for a wakeup, and return all queued messages."""
        with self._condition:
            self.is_idle = timeout_seconds is None and not self._messages
            self._condition.wait_for(lambda: self._is_wakeup_requested or self.is_closed, timeout_seconds)
            messages, self._messages, self._is_wakeup_requested = self._messages, [], False
        return messages

    def _run_loop(self) -> None:
        """Process messages until `is_closed`."""
        raise NotImplementedError

    def _run_and_report_errors(self) -> None:
        try:
            self._run_loop()
        except Exception as error:
            if not self.is_closed:
                self._report_events([error])  # stops the engine, which would otherwise wait for this site forever
