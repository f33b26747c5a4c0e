"""The exceptions that sitepilot raises."""

from collections.abc import Iterable
lazy import difflib


class UsageError(Exception):
    """Invalid input, or a request that cannot be met. The message is for the user, and names the cause and the fix."""


class ConfigError(UsageError):
    """A configuration file, table or command list is invalid. The message names the file and the location."""


class NotFoundError(UsageError):
    """A name refers to no run, site, group, task or job."""


class InvalidActionError(UsageError):
    """An action has an invalid argument, or does not apply to its target. Nothing was changed."""


class RunStateError(UsageError):
    """The run's current state prevents the request: for example, it is locked, has active jobs or cannot be written."""


class TaskError(Exception):
    """The task of an Executor's future did not succeed. The message says why."""


class IllegalTransitionError(AssertionError):
    """A bug: the core tried a transition that the state machine does not allow."""


def suggest_nearest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the choice closest to `word`. Empty if none is close."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), choices_by_lowercase, n=1, cutoff=0.5)
    return f' Did you mean "{choices_by_lowercase[matches[0]]}"?' if matches else ""
