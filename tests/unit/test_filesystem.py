import pytest

from sitepilot_engine.filesystem import replace_atomically, write_atomically


def test_write_atomically_creates_private_file_and_parents(tmp_path):
    path = tmp_path / "parent" / "file"
    write_atomically(path, b"content")
    assert path.read_bytes() == b"content"
    assert [entry.stat().st_mode & 0o777 for entry in (path.parent, path)] == [0o700, 0o600]


def test_replace_atomically_keeps_old_content_after_error(tmp_path):
    path = tmp_path / "file"
    write_atomically(path, b"old")
    with pytest.raises(OSError, match="disk full"), replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(b"ne")
        raise OSError("disk full")
    assert {entry.name: entry.read_bytes() for entry in tmp_path.iterdir()} == {"file": b"old"}
