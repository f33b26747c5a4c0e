"""The journal parser raises no exception and reports no false success, whatever the journal contains."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from sitepilot_engine.core.events import AttemptEnded, AttemptStarted, WorkerReported, WorkerStarted
from sitepilot_engine.worker.journal_parser import parse_records, split_poll_output

seeded_settings = settings(derandomize=True, database=None, deadline=None, max_examples=200)

RECORDS_BY_LINE = {
    b"\nup 1000000 n1 .\n": WorkerStarted(7, 1, "n1"),
    b"\nstart 2000000 123 .\n": AttemptStarted(123, 2),
    b"\nend 3000000 123 0 -  .\n": AttemptEnded(123, 3, 0),
    b"\nend 3500000 124 102 - caf\xc3\xa9\x1fend 1 5 0 - x .\n": AttemptEnded(124, 3.5, 102, "", "café\nend 1 5 0 - x"),
    b"\nend 4000000 125 143 walltime  .\n": AttemptEnded(125, 4, 143, "walltime"),
    b"\nerror 5000000 no\x1fmodule .\n": WorkerReported(7, 5, "error", "no module"),
    b"\nexited 6000000  .\n": WorkerReported(7, 6, "exited"),
}
valid_lines = st.sampled_from(list(RECORDS_BY_LINE))
tokens = st.sampled_from(
    [*b"start end up exited - kill . 0 -1 12 nan inf 1e999 \xff \xc2\xb2".split(), b"", b"9" * 400]
)
invalid_bytes = st.lists(st.lists(tokens, max_size=6).map(b" ".join).map(b"%b .\n".__mod__) | st.binary()).map(b"".join)


@seeded_settings
@given(invalid_bytes, valid_lines)
def test_invalid_bytes_do_not_affect_later_records(invalid_bytes, record):
    records = list(parse_records(7, invalid_bytes + record, 0))
    assert records[-1] == RECORDS_BY_LINE[record]
    assert all(math.isfinite(record.at) for record in records)


@seeded_settings
@given(invalid_bytes)
def test_split_poll_output_yields_complete_lines_for_any_input(invalid_bytes):
    assert all(lines.endswith(b"\n") for _, lines in split_poll_output(b"\x1e" + invalid_bytes))


def test_parse_records_skips_truncated_records():
    for first_line in RECORDS_BY_LINE:
        for length in range(len(first_line) - 1):
            for second_line, expected in RECORDS_BY_LINE.items():
                assert list(parse_records(7, first_line[:length] + second_line, 0)) == [expected]


@seeded_settings
@given(
    st.lists(valid_lines.filter(lambda line: b"\nup " not in line)),
    st.lists(st.tuples(st.integers(0, 60), st.integers(0, 5))),
)
def test_each_record_is_read_once_despite_partial_writes_and_holes(lines, steps):
    journal_content, visible_length, offset, records = b"".join(lines), 0, 0, []
    for growth, nul_count in [*steps, (len(journal_content), 0)]:
        visible_length += growth
        visible_content = journal_content[:visible_length] + (
            b"\0" * nul_count + journal_content[visible_length + nul_count :] if nul_count else b""
        )
        for job_id, new_lines in split_poll_output(b"revoked 3\n\x1e7\n" + visible_content[offset:]):
            offset += len(new_lines)
            records += parse_records(job_id, new_lines, 0)
    assert records == [RECORDS_BY_LINE[line] for line in lines]


def test_hole_left_by_a_crash_does_not_hide_the_next_worker():
    journal = b"\nstart 1 4 .\n\nend 2 4\0\0\0\0\nup 3000000 n2 .\n"
    [(job_id, new_lines)] = split_poll_output(b"\x1e7\n" + journal)
    assert len(new_lines) == len(journal)
    assert [type(record).__name__ for record in parse_records(job_id, new_lines, 0)] == [
        "AttemptStarted",
        "WorkerStarted",
    ]


def test_hole_left_by_a_failed_write_does_not_hide_the_rewritten_record():
    journal = b"\0\0\0\0 4 0 -  .\n\nrewrite \nend 2 4 0 -  .\n"
    [(job_id, lines)] = split_poll_output(b"\x1e7\n" + journal)
    assert len(lines) == len(journal)
    assert [type(record) for record in parse_records(job_id, lines, 0)] == [AttemptEnded]


def test_parse_records_subtracts_clock_offset():
    assert list(parse_records(7, b"start 5000000 1 .\n", clock_offset=2)) == [AttemptStarted(1, 3)]
