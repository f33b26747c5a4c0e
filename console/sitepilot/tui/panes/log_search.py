"""The result of one search in one log or in all logs."""

from dataclasses import dataclass

from sitepilot_engine.model.inspection import LogMatch

MAX_MATCH_COUNT = 5000


@dataclass(frozen=True)
class LogSearch:
    pattern_text: str
    matches: list[LogMatch]  # not empty

    @property
    def label(self) -> str:
        limit_note = f" (first {MAX_MATCH_COUNT:,} matches)" if len(self.matches) == MAX_MATCH_COUNT else ""
        return f"/{self.pattern_text}{limit_note}"
