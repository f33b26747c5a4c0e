"""Expands the calls of the worker's `# @inline` functions, which a slot runs for every attempt.

bash copies a function's body at each call and frees it afterwards. After a fork, each page that this touches is also a
page fault. Together that would be a sixth of a slot's time for a trivial task.
"""

import re

_DEFINITION_PATTERN = re.compile(r"^# @inline\n(\w+)\(\) (\{\n.*?^\}.*?$)", re.MULTILINE | re.DOTALL)
_COMMENT_LINE_PATTERN = re.compile(r"^ *#.*\n", re.MULTILINE)
_CALL_FRAME_PATTERN = re.compile(r"\b(?:return\b|shift\b|set --)|\$\{?[1-9@*#](?!\w)")


def inline_functions(source: str) -> str:
    """Return `source` without comment lines, and with each call of a marked function replaced by its body."""
    bodies = {name: _COMMENT_LINE_PATTERN.sub("", body) for name, body in _DEFINITION_PATTERN.findall(source)}
    if invalid_names := [name for name, body in bodies.items() if _CALL_FRAME_PATTERN.search(body)]:
        raise ValueError(f"an inline function may use neither arguments nor `return`: {', '.join(invalid_names)}")
    call_pattern = re.compile(rf"\b({'|'.join(bodies)})\b(?!\(\))")

    def expand_calls(text: str) -> str:
        return call_pattern.sub(lambda call: expand_calls(bodies[call[1]]), text)

    return expand_calls(_COMMENT_LINE_PATTERN.sub("", source))
