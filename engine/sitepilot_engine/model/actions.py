"""An operator's actions on a run. They refer to tasks, jobs and sites by the names that users type."""

from typing import Literal

from msgspec import Struct, field


class _Action(Struct, frozen=True):
    """Tags and field names are part of the control protocol: see `rpc_messages.py`."""


class Freeze(_Action, frozen=True, tag="Freeze"):
    domain: str = field(name="place")  # SITE or SITE/NODE
    seconds: float | None = None


class Thaw(_Action, frozen=True, tag="Thaw"):
    domain: str = field(name="place")


class SetRetries(_Action, frozen=True, tag="SetRetries"):
    retries: int | Literal["on"]  # on: the configured value, or the default if that is 0


class SetSlots(_Action, frozen=True, tag="SetSlots"):
    site: str
    slots: int


class Pause(_Action, frozen=True, tag="Pause"):
    paused: bool


class Kill(_Action, frozen=True, tag="Kill"):
    targets: tuple[str, ...]  # task ids, or jobs by id, SITE/id or name
    requeue: bool = False
    force: bool = False


class Retry(_Action, frozen=True, tag="Retry"):
    tasks: tuple[str, ...] = ()
    failed: bool = False  # every failed task
    groups: tuple[str, ...] = ()  # every task of these


class Cancel(_Action, frozen=True, tag="Cancel"):
    force: bool = False


class OperatorSettings(Struct):
    """The lasting effects of actions. They are stored with the run, and override its configuration."""

    paused: bool = False
    retries: int | Literal["on"] | None = None
    slots: dict[str, int] = {}
    frozen: dict[str, float | None] = {}  # the expiry time, by SITE or SITE/NODE


type Action = Freeze | Thaw | SetRetries | SetSlots | Pause | Kill | Retry | Cancel
