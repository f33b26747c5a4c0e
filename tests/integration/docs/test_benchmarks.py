"""The benchmarks depend on the engine's internals, so a change there can break them."""

import pkgutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[3]


def run_python(*arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=REPOSITORY, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_every_benchmark_imports():
    names = [module.name for module in pkgutil.iter_modules([REPOSITORY / "benchmarks"]) if module.name != "__main__"]
    assert "measurement" in names
    run_python("-c", "; ".join(f"import benchmarks.{name}" for name in names))


def test_targets_completes_a_run_on_the_replayed_site():
    output = run_python("-m", "benchmarks", "targets", "engine_throughput", "--scale", "0.002", "--rounds", "1")
    _, header, row, *_ = output.splitlines()
    assert header.split() == ["work", "measured", "target", "result"]
    assert "20 slots" in row
    assert "at least 10,000" in row
