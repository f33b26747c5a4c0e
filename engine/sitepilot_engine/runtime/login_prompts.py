"""Relays login prompts from the sites' threads to a client. Responses are never stored or logged."""

import queue
import time

from sitepilot_engine.model.login_prompts import LoginPrompt

WATCHER_TIMEOUT_SECONDS = 10  # a client counts as watching for this long after its last poll
_RESPONSE_TIMEOUT_SECONDS = 300


class LoginPromptRelay:
    def __init__(self) -> None:
        self.is_interactive = False  # the user who started the engine is attached, whether or not a client polls
        self._pending: dict[str, tuple[LoginPrompt, queue.SimpleQueue[str | None]]] = {}  # by site
        self._watched_until = 0.0

    def poll_prompts(self) -> dict[str, LoginPrompt]:
        """Return the pending prompts by site, and record that a client is watching."""
        self._watched_until = time.monotonic() + WATCHER_TIMEOUT_SECONDS
        return {site: prompt for site, (prompt, _) in list(self._pending.items())}

    def answer_prompt(self, site: str, text: str | None) -> None:
        self.poll_prompts()  # a prompt for a one-time code may follow that for a password
        if entry := self._pending.pop(site, None):
            entry[1].put(text)

    def decline_all_prompts(self) -> None:
        self.is_interactive, self._watched_until = False, 0
        while self._pending:
            _, (_, responses) = self._pending.popitem()
            responses.put(None)

    def prompt_user(self, site: str, prompt: LoginPrompt) -> str | None:
        """Block until a client responds to `prompt`. Return None on a timeout, or at once if no client is watching."""
        if not self.is_interactive and time.monotonic() >= self._watched_until:
            return None
        responses: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._pending[site] = (prompt, responses)
        try:
            return responses.get(timeout=_RESPONSE_TIMEOUT_SECONDS)
        except queue.Empty:
            self._pending.pop(site, None)
            return None
