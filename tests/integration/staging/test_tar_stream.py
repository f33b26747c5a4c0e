import io
import os
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sitepilot_engine.staging import tar_stream

name_strategy = st.lists(st.text("ab é\n", min_size=1, max_size=60), min_size=1, max_size=4).map("/".join)
files_strategy = st.dictionaries(name_strategy, st.binary(max_size=1100), max_size=5)
seeded_settings = settings(derandomize=True, max_examples=40, deadline=None, database=None)


def write_archive(files):
    data = io.BytesIO()
    writer = tar_stream.TarWriter(data.write)
    for name, content in files.items():
        writer.begin_member(name, tar_stream.FILE_TYPE, len(content), 0o640, 1_800_000_000)
        writer.write_data(content)
    writer.finish_archive()
    return data.getvalue()


def read_archive(data, chunk_size=tar_stream.CHUNK_SIZE):
    source = io.BytesIO(data)
    reader = tar_stream.TarReader(lambda size: source.read(min(size, chunk_size)))
    return {member.name: b"".join(reader.iter_content()) for member in reader.iter_members()}


@seeded_settings
@given(files_strategy)
def test_writer_output_is_readable_by_tarfile(files):
    with tarfile.open(fileobj=io.BytesIO(write_archive(files))) as tar:
        assert {member.name: tar.extractfile(member).read() for member in tar} == files


@seeded_settings
@given(files_strategy, st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]), st.integers(1, 2000))
def test_reader_parses_tarfile_output_at_any_chunk_size(files, tar_format, chunk_size):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=tar_format) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    assert read_archive(data.getvalue() * 2, chunk_size) == files


def test_reader_joins_ustar_prefix_and_name():
    name = "parent" * 20 + "/file"
    assert read_archive(tarfile.TarInfo(name).tobuf(tarfile.USTAR_FORMAT)) == {name: b""}


def test_size_above_eight_gibibytes_round_trips():
    data = io.BytesIO()
    writer = tar_stream.TarWriter(data.write)
    writer.begin_member("big", tar_stream.FILE_TYPE, 1 << 40, 0o600, 0)
    writer.finish_archive()
    assert tarfile.TarInfo.frombuf(data.getvalue()[:512], "utf-8", "strict").size == 1 << 40
    assert next(tar_stream.TarReader(io.BytesIO(data.getvalue()).read).iter_members()).size == 1 << 40


@pytest.mark.parametrize(
    "data", [write_archive({"a": os.urandom(900)})[:1000], write_archive({"a": b""})[:100], b"noise" * 200], ids=len
)
def test_reader_rejects_truncated_or_invalid_stream(data):
    with pytest.raises(tar_stream.CorruptArchiveError):
        read_archive(data)
