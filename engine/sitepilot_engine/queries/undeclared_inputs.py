"""Detects a task that failed because it reads a local file that is not in its `inputs`."""

import os
import re

from sitepilot_engine.model.reasons import Message, make_reason
from sitepilot_engine.store.reader import TaskKey
from sitepilot_engine.store.task_reader import TaskReader

_PATH_TOKEN = re.compile(r"""[^\s'"`;&|()<>=,:\u2018\u2019]+""")
_MISSING_FILE_ERROR = re.compile(r"no such file|not found|not exist|can(?:not|'t) (?:open|find)", re.IGNORECASE)


def suggest_undeclared_input(reader: TaskReader, key: TaskKey) -> Message:
    """Suggest declaring a file that the failed task's stderr reports as missing, if it exists in the base directory."""
    task, plan = reader.get_task(key), reader.catalog.plan
    attempt = task.last_started_attempt
    if task.state != "failed" or not attempt or attempt.site not in plan.sites:
        return ""
    spec = reader.catalog.build_task_spec(*key, attempt.site)
    if spec.directory:
        return ""
    error_lines = filter(_MISSING_FILE_ERROR.search, reader.read_stderr_tail(attempt.id).splitlines())
    reported_paths = [path for line in error_lines for path in _find_paths(line)]
    # Some programs report the absolute path, in the attempt's directory, of a relative path in the command.
    relative_paths = [
        path for path in _find_paths(spec.command) if any(other.endswith(f"/{path}") for other in reported_paths)
    ]
    declared_paths = [*(file.path for file in spec.inputs), *(file.path for file in spec.outputs)]
    ignored_prefixes = ("/", "../", *(f"{path}/" for path in declared_paths))
    base_directory = plan.groups[key[0]].base_directory
    for path in reported_paths + relative_paths:
        if not f"{path}/".startswith(ignored_prefixes) and os.path.isfile(os.path.join(base_directory, path)):
            return make_reason("declare_input", path=path)
    return ""


def _find_paths(text: str) -> list[str]:
    """Return each token of `text` that could be a path, normalized."""
    return [os.path.normpath(token) for token in _PATH_TOKEN.findall(text)]
