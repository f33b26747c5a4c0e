"""Builds engine actions from the selected targets, with a dialog if one needs input or confirmation."""

from collections.abc import Callable, Sequence
from typing import Literal

from sitepilot.tui.dialogs import ChoiceDialog, Dialog, DialogOption, InputDialog
from sitepilot.tui.run_context import RETRIABLE_STATES, ActionTarget, RunContext
from sitepilot_engine.api.argument_parsing import parse_duration_seconds, parse_retry_count
from sitepilot_engine.api.run_handle import RunHandle
from sitepilot_engine.errors import InvalidActionError
from sitepilot_engine.formatting import format_count, format_duration
from sitepilot_engine.model.actions import Action, Cancel, Freeze, Kill, Pause, Retry, SetRetries, SetSlots, Thaw
from sitepilot_engine.model.states import UNFINISHED_STATES
from sitepilot_engine.model.views import TaskQuery

type ActionRunner = Callable[[RunHandle], str]  # blocks, and returns a message for the operator
type ActionBuilder = Callable[[RunContext, Sequence[ActionTarget]], ActionRunner | Dialog[ActionRunner]]
type ExitChoice = Literal["detach", "cancel", "closed", "resumed"]  # "resumed": a detached engine took over

MAX_LISTED_TARGETS = 4  # a dialog lists this many names and counts the rest
MAX_INTEGER_DIGITS = 9


def _make_runner(*actions: Action) -> ActionRunner:
    return lambda run_handle: " ".join(run_handle.apply_action(action) for action in actions)


def _format_target_names(targets: Sequence[ActionTarget]) -> str:
    names = ", ".join(target.name for target in targets[:MAX_LISTED_TARGETS])
    return names if len(targets) <= MAX_LISTED_TARGETS else f"{names} and {len(targets) - MAX_LISTED_TARGETS:,} more"


def _parse_slot_count(text: str) -> int:
    if not (text := text.strip()).isdecimal() or len(text) > MAX_INTEGER_DIGITS:
        raise InvalidActionError("Enter a non-negative integer, such as 64.")
    return int(text)


def build_freeze_action(context: RunContext, targets: Sequence[ActionTarget]) -> Dialog[ActionRunner]:
    def parse_input(text: str) -> ActionRunner:
        duration_seconds = parse_duration_seconds(text.strip()) if text.strip() else None
        return _make_runner(*(Freeze(target.name, duration_seconds) for target in targets))

    text = "No new task starts there; running tasks continue.\nDuration (e.g. 30m, 2h; empty = until thawed)"
    return InputDialog(f"Freeze {_format_target_names(targets)}", text, "freeze", parse_input)


def build_thaw_action(context: RunContext, targets: Sequence[ActionTarget]) -> ActionRunner:
    return _make_runner(*(Thaw(target.name) for target in targets))


def build_slots_action(context: RunContext, targets: Sequence[ActionTarget]) -> Dialog[ActionRunner]:
    def parse_input(text: str) -> ActionRunner:
        return _make_runner(*(SetSlots(target.name, _parse_slot_count(text)) for target in targets))

    current_slots = context.status.sites[targets[0].name].slots
    return InputDialog(
        f"Slots of {_format_target_names(targets)}",
        "Maximum number of concurrent tasks",
        "set",
        parse_input,
        str(current_slots),
    )


def build_retries_action(context: RunContext, targets: Sequence[ActionTarget]) -> Dialog[ActionRunner]:
    def parse_input(text: str) -> ActionRunner:
        return _make_runner(SetRetries(parse_retry_count(text)))

    current_retries = context.status.policy.retries
    text = (
        f"Current: {current_retries or 'off'}. "
        "Enter a number, on (use the configured value) or off (no command starts twice)."
    )
    return InputDialog("Retries", text, "set", parse_input, "off" if current_retries else "on")


def build_pause_action(context: RunContext, targets: Sequence[ActionTarget]) -> ActionRunner:
    return _make_runner(Pause(context.status.state != "paused"))


def build_kill_action(context: RunContext, targets: Sequence[ActionTarget]) -> Dialog[ActionRunner]:
    targets = [target for target in targets if target.kind == "job" or target.state in UNFINISHED_STATES]
    names = tuple(target.name for target in targets)
    if targets[0].kind == "job":
        task_count = sum(target.task_count for target in targets)
        subject = f"{format_count(len(targets), 'job')} with {format_count(task_count, 'task')}"
    else:
        subject = format_count(len(targets), "task")
    text = (
        f"{_format_target_names(targets)}\n\nA killed task ends as cancelled, unless it is requeued to run again. "
        "Force purges a job from the scheduler; its processes may keep running on the node."
    )
    options = [
        DialogOption("y", "kill", _make_runner(Kill(names))),
        DialogOption("r", "kill and requeue", _make_runner(Kill(names, requeue=True))),
        DialogOption("F", "force", _make_runner(Kill(names, force=True))),
    ]
    return ChoiceDialog(f"Kill {subject}?", text, options)


def make_retry_runner(targets: Sequence[ActionTarget]) -> ActionRunner:
    """Return a runner that resets the tasks in `targets`, or the failed tasks of the causes in it."""
    if targets[0].kind == "task":
        return _make_runner(Retry(tuple(target.name for target in targets if target.state in RETRIABLE_STATES)))

    def retry_tasks_by_cause(run_handle: RunHandle) -> str:
        queries = (TaskQuery(states=("failed",), cause=target.name) for target in targets)
        return run_handle.apply_action(
            Retry(tuple({task.id: None for query in queries for task in run_handle.iter_tasks(query)}))
        )

    return retry_tasks_by_cause


def build_retry_action(context: RunContext, targets: Sequence[ActionTarget]) -> ActionRunner | Dialog[ActionRunner]:
    runner = make_retry_runner(targets)
    if targets[0].kind == "task":
        return runner
    return _build_retry_dialog(
        sum(target.task_count for target in targets), f"Cause: {_format_target_names(targets)}", runner
    )


def build_retry_failed_action(context: RunContext, targets: Sequence[ActionTarget]) -> Dialog[ActionRunner]:
    text = "Resets each task's retry count and requeues its skipped dependents."
    return _build_retry_dialog(context.status.tasks["failed"], text, _make_runner(Retry(failed=True)))


def _build_retry_dialog(task_count: int, text: str, runner: ActionRunner) -> Dialog[ActionRunner]:
    return ChoiceDialog(f"Retry {format_count(task_count, 'failed task')}?", text, [DialogOption("y", "retry", runner)])


def build_cancel_action(context: RunContext, targets: Sequence[ActionTarget]) -> Dialog[ActionRunner]:
    options = [
        DialogOption("y", "cancel the run", _make_runner(Cancel())),
        DialogOption("F", "force", _make_runner(Cancel(force=True))),
    ]
    return ChoiceDialog("Cancel the run?", f"This {_describe_cancellation(context)}", options, dismiss_label="back")


def _describe_cancellation(context: RunContext) -> str:
    tasks = context.status.tasks
    return (
        f"removes the run's jobs, with {format_count(tasks['running'], 'running task')} "
        f"and {tasks['queued']:,} queued. The run can be resumed later."
    )


def build_login_action(context: RunContext, targets: Sequence[ActionTarget]) -> ActionRunner:
    sites = [name for name, site in context.status.sites.items() if site.needs_login]

    def request_logins(run_handle: RunHandle) -> str:
        for site in sites:
            run_handle.request_login(site)
        return f"Logging in to {', '.join(sites)}."

    return request_logins


def build_exit_dialog(context: RunContext) -> ChoiceDialog[ExitChoice]:
    queued_work = [
        f"{name} for {format_duration(site.queued_work_seconds)}"
        if site.queued_work_seconds >= 1
        else f"{name} only until its tasks end"
        for name, site in context.status.sites.items()
        if site.host and (site.running or site.queued)
    ]
    suspend_effect = (
        f"the sites have queued work: {', '.join(queued_work)}."
        if queued_work
        else "the run is suspended until it wakes."
    )
    text = (
        "Detach leaves the run active; `sitepilot attach` reconnects.\n\n"
        f"If this machine sleeps, {suspend_effect}\n\n"
        f"Cancel, or Ctrl-C, {_describe_cancellation(context)}"
    )
    options: list[DialogOption[ExitChoice]] = [
        DialogOption("d", "detach", "detach"),
        DialogOption("c", "cancel the run", "cancel"),
    ]
    return ChoiceDialog("The run is still active", text, options, dismiss_label="stay", dismiss_key="s")


# Starting one of these actions clears the table's marks.
TARGETED_ACTIONS: set[ActionBuilder] = {
    build_freeze_action,
    build_thaw_action,
    build_slots_action,
    build_kill_action,
    build_retry_action,
}
