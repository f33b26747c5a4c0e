"""For arbitrary keys, loading either raises UsageError or gives tasks that can be rendered and found by id."""

import contextlib

import tomli_w
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sitepilot_engine.config import limits
from sitepilot_engine.errors import UsageError
from tests.support.catalogs import get_task_spec

PARTS = ["d", "{i}", "{s}", "{s.stem}", "/", "*", "[", "]", "..", "{", "}", "~", "@a", "%", "\\", "\n"]
PATHS = st.lists(st.sampled_from(PARTS), min_size=1, max_size=3).map("".join)
NUMBERS = st.sampled_from([1, 2, 0, -1, 0.5, 1e-9, 1e29, 2**62])
RANGES = st.fixed_dictionaries(
    {"from": NUMBERS, "to": NUMBERS}, optional={"step": NUMBERS, "format": st.sampled_from(["02d", ".2f", "x", "+"])}
)
SWEEPS = st.sampled_from([[1, 2], ["a", "b/c"], ["", ".", True], {"glob": "d/*"}]) | RANGES
KEYS = st.fixed_dictionaries(
    {"sweep": st.fixed_dictionaries({"i": SWEEPS, "s": SWEEPS})},
    optional=dict.fromkeys(("inputs", "outputs"), st.lists(PATHS, max_size=1)),
)


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(KEYS, KEYS), min_size=2, max_size=2))
def test_fuzzed_generations_load_or_raise_usage_error(project, monkeypatch, generations):
    monkeypatch.setattr(limits, "MAX_TASKS", 100)
    project.write_file("d/1")
    catalog = None
    for first_keys, second_keys in generations:
        groups = [
            {"name": "a", "command": "f {i}", **first_keys},
            {"name": "b", "command": "g {s}", "after": ["a"], **second_keys},
        ]
        with contextlib.suppress(UsageError):
            catalog = project.load_catalog(tomli_w.dumps({"tasks": groups}), previous_catalog=catalog)
        for name in catalog.plan.groups if catalog else ():
            for number in range(1, catalog.count_tasks(name) + 1):
                assert get_task_spec(catalog, name, number).command
                assert catalog.find_task(catalog.format_task_id(name, number)) == (name, number)
