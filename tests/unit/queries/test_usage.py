"""Each group's usage against its requests."""

from sitepilot_engine.store import usage_reader
from tests.support.store_builder import StoreBuilder, make_sweep_group

GIBIBYTE = 1 << 30


def test_sample_of_a_large_group_includes_its_extremes(tmp_path, monkeypatch):
    monkeypatch.setattr(usage_reader, "SAMPLE_TASK_COUNT", 5)
    store = StoreBuilder(tmp_path, make_sweep_group("fit", 60) + make_sweep_group("unstarted", 2))
    store.add_job(1, cores=8)
    for number in range(1, 61):
        peak_bytes, duration = (3 if number == 17 else 1) * GIBIBYTE, 1000 if number == 41 else 100
        usage = {"cpu_seconds": 2 * duration, "max_rss_bytes": peak_bytes, "ended_at": 1 + duration}
        store.add_success("fit", number, memory_limit=4 * GIBIBYTE, **usage)
    fit, unstarted = store.run_handle.list_group_usage()
    assert fit.sampled_attempt_count <= 7
    assert (fit.memory.used.median, fit.memory.used.maximum) == (GIBIBYTE, 3 * GIBIBYTE)
    assert (fit.memory.suggested, fit.memory.is_oversized) == (3.25 * GIBIBYTE, False)
    assert (fit.cores.requested, fit.cores.suggested, fit.cores.is_oversized) == (8, 2, True)
    assert (fit.walltime.requested, round(fit.walltime.used.maximum)) == (None, 1000)
    assert sum(fit.walltime.used.histogram) == fit.sampled_attempt_count
    assert (unstarted.memory.used, unstarted.memory.suggested) == (None, None)


def test_idle_attempt_is_explained_with_its_usage(tmp_path):
    store = StoreBuilder(tmp_path, make_sweep_group("fit", 2))
    store.set_task_states("fit", ["running", "waiting"])
    usage = {"cpu_seconds": 90, "max_rss_bytes": GIBIBYTE, "memory_limit": 4 * GIBIBYTE}
    store.add_attempt("fit", 1, started_at=-9000, idle_since=store.started_at - 7200, **usage)
    explanation = store.run_handle.explain_state("fit.1")
    assert "is idle: it has used no CPU and written nothing for 2h" in explanation.reason
    assert "1m30s of CPU time, and 1G of memory at its peak (4G requested)" in " ".join(explanation.evidence)
