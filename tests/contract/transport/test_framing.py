from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sitepilot_engine.transport.framing import FrameMarker, FrameReader
from sitepilot_engine.transport.interface import ConnectionFailure

MARKER = FrameMarker()
delimiter_prefixes = st.integers(1, len(MARKER.delimiter) - 1).map(lambda size: MARKER.delimiter[:size])
delimiter_free_bytes = (
    st.lists(st.binary(max_size=30) | delimiter_prefixes)
    .map(b"".join)
    .filter(lambda data: MARKER.delimiter not in data)
)
deterministic_settings = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def feed_in_chunks(reader, data, split_offsets):
    boundaries = [0, *sorted(offset % (len(data) + 1) for offset in split_offsets), len(data)]
    return b"".join(reader.feed(data[start:end]) for start, end in pairwise(boundaries))


@deterministic_settings
@given(delimiter_free_bytes, delimiter_free_bytes, delimiter_free_bytes, st.integers(0, 255), st.lists(st.integers(0)))
def test_reader_returns_payload_for_any_chunking(preamble, payload, trailer, exit_code, split_offsets):
    reader = FrameReader(MARKER)
    frame = preamble + MARKER.delimiter + payload + MARKER.delimiter + b"%03d" % exit_code + trailer
    assert (feed_in_chunks(reader, frame, split_offsets), reader.exit_code) == (payload, exit_code)


@deterministic_settings
@given(delimiter_free_bytes, delimiter_free_bytes, st.integers(0), st.lists(st.integers(0)))
def test_truncated_frame_has_no_exit_code(preamble, payload, truncated_length, split_offsets):
    reader = FrameReader(MARKER)
    frame = preamble + MARKER.delimiter + payload + MARKER.delimiter + b"000"
    assert payload.startswith(feed_in_chunks(reader, frame[: truncated_length % len(frame)], split_offsets))
    assert reader.exit_code is None


def test_reader_returns_data_that_cannot_start_delimiter():
    assert FrameReader(MARKER).feed(MARKER.delimiter + b"ready\x1e\n") == b"ready\x1e\n"


def test_non_numeric_exit_code_raises_connection_failure():
    with pytest.raises(ConnectionFailure):
        FrameReader(MARKER).feed(MARKER.delimiter + b"x" + MARKER.delimiter + b"abc")
