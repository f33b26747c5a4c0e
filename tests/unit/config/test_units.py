import pytest

from sitepilot_engine.config.units import parse_duration, parse_size
from sitepilot_engine.errors import UsageError


@pytest.mark.parametrize(
    ("text", "expected_seconds"),
    [("5h", 18000), ("300m", 18000), ("5:00:00", 18000), ("1h 30min", 5400), ("1.5d", 129600), ("1-00:00:01", 86401)],
)
def test_parse_duration_returns_seconds(text, expected_seconds):
    assert parse_duration(text) == expected_seconds


def test_parse_size_returns_bytes_and_rejects_invalid_text():
    assert [parse_size(text) for text in ("4G", "4gb", "1.5 GiB", "512M")] == [4 << 30, 4 << 30, 3 << 29, 1 << 29]
    for text in ("4", "0G", "-1G", "4X"):
        with pytest.raises(UsageError):
            parse_size(text)
