"""Paths on a site with variables or a leading `~` or `~USER`, which only the site's shell can expand."""

import posixpath
import re
import shlex
from collections.abc import Callable

_HOME_PREFIX = re.compile(r"~(?:\w[\w.@-]*)?(?=/|\Z)", re.ASCII)
VARIABLE_PATTERN = re.compile(r"\$([A-Z_][A-Z0-9_]*)\b|\$\{([A-Za-z_]\w*)\}", re.ASCII)  # in `workdir` and `paths`


def get_home_prefix(path: str) -> str:
    """Return the leading `~` or `~USER` of `path`, or an empty string."""
    return match[0] if (match := _HOME_PREFIX.match(path)) else ""


def normalize_path(path: str) -> str:
    """Like `normpath`, but a `..` never cancels the home prefix."""
    if not path.startswith("~") or not (prefix := get_home_prefix(path)):
        return posixpath.normpath(path)
    return f"{prefix}/{posixpath.normpath(f'.{path[len(prefix) :]}')}".removesuffix("/.")


def anchor_at_home(path: str) -> str:
    """Return `path`, prefixed with `~/` if it is relative."""
    return path if path.startswith("/") or get_home_prefix(path) else f"~/{path}"


def quote_site_path(path: str, quote: Callable[[str], str] = shlex.quote) -> str:
    """Return `path` as one sh word in which only the home prefix is expanded."""
    if not (prefix := get_home_prefix(path)):
        return quote(path)
    remainder = path[len(prefix) + 1 :]
    return f"{prefix}/{quote(remainder) if remainder else ''}"
