"""The result of one step of a site check."""

from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec import Struct

# "waiting" is a progress report. "unknown" means that the timeout expired before the step had a result.
type CheckOutcome = Literal["ok", "waiting", "warning", "unknown", "failed"]


class CheckStep(Struct, frozen=True):
    name: str
    outcome: CheckOutcome = msgspec.field(name="result")
    message: str = msgspec.field(name="text")
    fix_hint: str = msgspec.field(default="", name="mend")


type ReportStepCallback = Callable[[CheckStep], None]
