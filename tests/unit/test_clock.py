"""The engine's clock, when the wall clock jumps forward or backward."""

from types import SimpleNamespace

from sitepilot_engine import clock


def test_get_time_follows_forward_jump_and_ignores_backward_jump(monkeypatch):
    monkeypatch.setattr(clock, "_monotonic_offset", 0)

    def read_clock(wall_time, monotonic_time):
        monkeypatch.setattr(clock, "time", SimpleNamespace(time=lambda: wall_time, monotonic=lambda: monotonic_time))
        return clock.get_time()

    times = [read_clock(5000, 1), read_clock(9000, 2), read_clock(100, 3), read_clock(101, 4)]
    assert times == [5000, 9000, 9001, 9002]
