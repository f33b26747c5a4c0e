"""A group to which a client adds tasks while the run is live."""

from typing import Any

from msgspec import Struct

NUMBER_PARAMETER = "call"  # the only parameter: the task's number


class OpenGroup(Struct, kw_only=True):
    name: str
    keys: dict[str, Any]  # those of a [[tasks]] table, except `name` and `sweep`
    base_directory: str
    has_similar_tasks: bool = False  # its tasks are evidence about each other from the start, as in a large group
    task_count: int = 0
