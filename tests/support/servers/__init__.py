"""Servers that the tests start for themselves, on loopback."""

import os

import pytest


def require_or_skip(condition, requirement):
    """Skip the test if `condition` is false, or fail it if SITEPILOT_NO_SKIP is set."""
    if not condition:
        (pytest.fail if os.environ.get("SITEPILOT_NO_SKIP") else pytest.skip)(f"needs {requirement}")
