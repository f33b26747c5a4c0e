"""The lexical form of a placeholder, which both parameters and templates need."""

import re

NAME_PATTERN = r"[^\W\d][\w-]*(?:\.\w+)?"
FORMAT_SPEC_PATTERN = r":(?:0\d+d?|\d*d|\d*\.\d+[efg])"  # as in Python's {seed:03d}
BRACES_PATTERN = re.compile(r"\{(\{" + NAME_PATTERN + f"(?:{FORMAT_SPEC_PATTERN})?" + r"\})\}|\{([^{}\n]+)\}")


def find_placeholder_names(*texts: str) -> set[str]:
    """Return every name in `texts` that could refer to a parameter, for use before the parameters are known."""
    candidates = {match[2] for text in texts for match in BRACES_PATTERN.finditer(text) if match[2]}
    return candidates | {name.rpartition(".")[0] for name in candidates if name.endswith((".name", ".stem"))}
