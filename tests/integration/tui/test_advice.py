"""The console's advice names keys instead of shell commands."""

import re

import pytest

from sitepilot.tui.advice import _KEY_TEMPLATES, render_key_advice
from sitepilot_engine.model.message_templates import TEMPLATES
from sitepilot_engine.model.reasons import make_reason


@pytest.mark.parametrize("code", _KEY_TEMPLATES)
def test_key_template_needs_only_the_arguments_of_the_engine_template(code):
    arguments = dict.fromkeys(re.findall(r"\{(\w+)", TEMPLATES[code]), "campus")
    assert "press" in render_key_advice(make_reason(code, **arguments)).lower()


def test_render_key_advice_replaces_nested_command():
    advice = make_reason("contact_administrator", advice=make_reason("force_kill", job="campus/7"))
    assert render_key_advice(advice).endswith("select campus/7 in Jobs and press x, then F.")


def test_render_key_advice_keeps_command_that_has_no_key():
    assert "`sitepilot resume`" in render_key_advice(make_reason("resume"))
