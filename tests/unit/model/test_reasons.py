"""Reason codes, their templates and their rendering."""

import ast
from pathlib import Path
from string import Formatter

import msgspec

import sitepilot_engine
from sitepilot_engine.model.message_templates import TEMPLATES
from sitepilot_engine.model.reasons import Diagnosis, join_reasons, make_reason, render_message


def list_reason_codes(node):
    """Return each value of `node`, which is a literal or a conditional expression of literals."""
    if isinstance(node, ast.IfExp):
        return list_reason_codes(node.body) + list_reason_codes(node.orelse)
    return [ast.literal_eval(node)]


def iter_make_reason_calls():
    for path in Path(sitepilot_engine.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "make_reason":
                for code in list_reason_codes(node.args[0]):
                    yield code, {keyword.arg for keyword in node.keywords}


def test_calls_and_templates_have_the_same_codes_and_arguments():
    calls = list(iter_make_reason_calls())
    assert {code for code, _ in calls} == TEMPLATES.keys()
    for code, argument_names in calls:
        field_names = {name for _, name, _, _ in Formatter().parse(TEMPLATES[code]) if name} - {"run"}
        assert argument_names == field_names, code


def test_render_message_formats_nested_and_optional_arguments():
    held = make_reason("jobs_held", count=1200, seconds=90, scheduler_reason="")
    queued = make_reason("jobs_queued", count=1, seconds=5, scheduler_reason="{0} %s")
    reason = make_reason("labelled", label="a", reason=join_reasons([held, "", queued]))
    assert render_message(reason) == "a: 1,200 jobs held for 1m30s; 1 job in the queue for 5s: {0} %s"


def test_stored_advice_renders_with_run_option_and_shell_quoting():
    diagnosis = Diagnosis("stuck", make_reason("contact_administrator", advice=make_reason("force_kill", job="a/7[1]")))
    advice = msgspec.json.decode(msgspec.json.encode(diagnosis), type=Diagnosis).advice
    assert render_message(advice, run_option=" --run R").endswith("`sitepilot kill 'a/7[1]' --force --run R`.")
