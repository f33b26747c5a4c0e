"""Renders the engine's advice with console keys instead of shell commands."""

from sitepilot_engine.model.reasons import Message, Reason, render_message

_KEY_TEMPLATES = {
    "log_in": "Press L to log in to {site}.",
    "thaw": "To let {site} run tasks again, select it and press t.",
    "thaw_after_fix": "After fixing {site}, select it and press t, or wait for a probe.",
    "force_kill": "To purge it, select {job} in Jobs and press x, then F.",
    "release_job": "Release it, or select {job} in Jobs and press x, then r.",
    "add_slots": "More slots would speed it up: select {site} and press =.",
    "add_local_slots": "If {site} has idle cores, add slots: select it and press =.",
    "restore_slots": "To give {site} slots, select it and press =.",
    "test_setup": "Run the site's `setup` manually. To free a job's tasks, select it in Jobs and press x, then r.",
    "inspect_failures": "Press 3 for the causes, and R to retry the failed tasks.",
    "inspect_attempts": "Press 3 for the causes.",
    "pause_and_inspect": "Press 3 for the causes, and p to pause the run.",
    "thaw_domain": "After fixing {domain}, press t to use it at once.",
    "follow_log": "Press l for its output.",
    "inspect_and_retry": "Press l for its stderr. After fixing it, press r to retry it.",
    "retry_task": "Press r to run it again.",
    "retry_predecessor": "It runs once that task is retried and succeeds: press R.",
    "requeue_task": "To start it again, press x, then r.",
    "unpause": "Press p to continue the run.",
    "retry_failed": "Press R to retry the failed tasks and continue the run.",
}
# For a run whose engine is not running.
_STOPPED_KEY_TEMPLATES = {
    "resume": "Press u to resume the run.",
    "resume_or_cancel": "Press u to resume the run and adopt them, or X to remove them.",
    "resume_failed": "Press R to retry the failed tasks.",
    "resume_unselected": "Press u to run the tasks that were not selected.",
    "resume_unfinished": "Press u to run the unfinished tasks.",
    "resume_after_fix": "Fix that, then press u to resume the run.",
    "resume_stale": "Press u to run it again.",
} | {
    code: _KEY_TEMPLATES[code] for code in ("inspect_failures", "inspect_and_retry", "retry_task", "retry_predecessor")
}


def render_key_advice(advice: Message, *, is_live: bool = True) -> str:
    """Return the text of `advice`. A suggestion that has no key keeps its shell command."""
    if isinstance(advice, str):
        return advice
    if template := (_KEY_TEMPLATES if is_live else _STOPPED_KEY_TEMPLATES).get(advice.code):
        return template.format_map(advice.arguments)
    arguments = {
        name: render_key_advice(value, is_live=is_live) if isinstance(value, Reason) else value
        for name, value in advice.arguments.items()
    }
    return render_message(Reason(advice.code, frozendict(arguments)))
