import pytest

from sitepilot.tui.stage_graph import MAX_LANE_COUNT, draw_graph, find_limiting_group
from sitepilot_engine.model.status import GroupStatus

DIAMOND = {"split": (), "left": ("split",), "right": ("split",), "merge": ("left", "right")}


def make_group(median_duration=None, **tasks):
    return GroupStatus(tasks=tasks, reason="", median_duration=median_duration, overdue_threshold=None)


def test_draw_graph_connects_only_dependent_groups():
    assert list(draw_graph(DIAMOND | {"other": ()}).values()) == ["●", "├─●", "╰─│─●", "  ╰─┴─●", "●"]


def test_draw_graph_reuses_lanes_in_long_chain():
    rows = draw_graph({f"g{index}": (f"g{index - 1}",) if index else () for index in range(50)})
    assert rows["g10"] == "●" + "─" * 17 + "╯"
    assert not any("…" in row for row in rows.values())


def test_draw_graph_marks_omitted_edges():
    sources = dict.fromkeys(map(str, range(500)), ())
    assert draw_graph(sources | {"sink": tuple(sources)})["sink"] == "╰─" + "┴─" * (MAX_LANE_COUNT - 1) + "●…"


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ({"split": make_group(waiting=1), "left": make_group(waiting=900)}, "split"),
        ({"split": make_group(1, running=1), "left": make_group(waiting=900)}, "split"),
        ({"split": make_group(1, running=1), "left": make_group(1, running=3, waiting=900)}, "left"),
        ({"left": make_group(1, running=4, waiting=40), "right": make_group(600, running=1)}, "right"),
        ({"split": make_group(1, done=1), "left": make_group(failed=2)}, None),
    ],
)
def test_find_limiting_group(groups, expected):
    assert find_limiting_group(DIAMOND, groups) == expected
