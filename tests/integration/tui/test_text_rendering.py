"""Text layout, charts and the log buffer, without a running app."""

from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from sitepilot.tui.panes.log_buffer import CHUNK_BYTES, MAX_BUFFER_BYTES, LogBuffer
from sitepilot.tui.widgets.sparklines import render_progress_bar
from sitepilot.tui.widgets.styled_text import fit_line, get_line_width, make_span, wrap_text
from sitepilot_engine.formatting import format_throughput
from sitepilot_engine.model.states import TASK_STATES
from sitepilot_engine.model.views import LogChunk

deterministic_settings = settings(derandomize=True, max_examples=100, deadline=None)
control_character_text = st.text("ab 界é\t\n\r\x1b[]0;\x07\x9b\u202e")


def get_plain_text(line):
    return "".join(segment.text for segment in line)


@deterministic_settings
@given(st.lists(control_character_text, max_size=4), st.integers(0, 30))
def test_fit_line_returns_printable_text_of_exact_width(texts, width):
    line = fit_line([make_span(segment) for segment in texts], width)
    assert get_line_width(line) == width
    assert get_plain_text(line).isprintable()


@deterministic_settings
@given(st.text("ab 界\n"), st.integers(4, 30))
def test_wrap_text_preserves_words_within_width(words, width):
    lines = wrap_text(words, width, prefix=" ")
    assert all(get_line_width(line) <= width for line in lines)
    assert "".join(get_plain_text(line) for line in lines).replace(" ", "") == "".join(words.split())


@deterministic_settings
@given(st.fixed_dictionaries(dict.fromkeys(TASK_STATES, st.integers(0, 10**6))), st.integers(6, 100))
def test_progress_bar_shows_any_failed_or_unfinished_task(tasks, width):
    bar = get_plain_text(render_progress_bar(tasks, width))
    assert len(bar) == width
    assert ("▚" in bar) == any(tasks[state] for state in ("failed", "skipped", "cancelled"))
    assert ("░" in bar) == bool(tasks["waiting"] + tasks["queued"] or not sum(tasks.values()))


def test_format_throughput_selects_readable_unit():
    assert [format_throughput(1234.5), format_throughput(2), format_throughput(0.5), format_throughput(1 / 7200)] == [
        "1,234/s",
        "2.0/s",
        "30/min",
        "0.5/h",
    ]


def make_single_line_reader(size, requested_limits):
    def read_log(offset, limit):
        start = max(size + offset, 0) if offset < 0 else offset
        requested_limits.append(limit)
        data = b"x" * min(limit, size - start)
        return LogChunk(data=data, end_offset=start + len(data), is_complete=False)

    return read_log


def test_read_latest_skips_to_end_of_gigabyte_line():
    requested_limits = []
    buffer = (
        LogBuffer()
        .read_latest(make_single_line_reader(10, requested_limits))
        .read_latest(make_single_line_reader(2**30, requested_limits))
    )
    assert buffer.end_offset == 2**30
    assert sum(requested_limits) <= 3 * CHUNK_BYTES
    assert {cell_len(row) for row in buffer.wrap_rows(64)} == {64}


def test_read_previous_keeps_buffer_within_limit():
    read_log = make_single_line_reader(2**30, [])
    buffer = LogBuffer().read_latest(read_log)
    for _ in range(10):
        buffer = buffer.read_previous(read_log).keep_head()
    assert (buffer.start_offset, len(buffer.data)) == (2**30 - 11 * CHUNK_BYTES, MAX_BUFFER_BYTES)
