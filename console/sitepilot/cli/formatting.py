"""Progress text that `status`, the progress displays and the final summary share."""

from sitepilot_engine.formatting import format_duration, format_estimate, format_throughput
from sitepilot_engine.model.states import UNFINISHED_STATES
lazy from sitepilot_engine.model.status import Status


def format_task_counts(status: Status) -> str:
    """Return text such as "3 of 5 done, 2 failed"."""
    other_counts = (f", {count:,} {state}" for state, count in status.tasks.items() if count and state != "done")
    return f"{status.tasks['done']:,} of {sum(status.tasks.values()):,} done{''.join(other_counts)}"


def format_progress(status: Status) -> str:
    """Return the task counts, followed by the throughput and the remaining time if they are known."""
    parts = [format_task_counts(status)]
    if status.state == "running" and count_unfinished_tasks(status):
        if status.rate:
            parts.append(format_throughput(status.rate).replace("/", " tasks/"))
        if status.remaining is not None:
            parts.append(f"about {format_estimate(status.remaining)} left")
    return "; ".join(parts)


def format_headline(status: Status) -> str:
    """Return a sentence with the run's state, elapsed time and progress."""
    elapsed_time = format_duration(status.updated - status.started)
    return f"{status.state.capitalize()} after {elapsed_time}: {format_progress(status)}."


def count_unfinished_tasks(status: Status) -> int:
    return sum(status.tasks[state] for state in UNFINISHED_STATES)
