"""Generates the tasks of a scenario: their durations, and the faults that are their own."""

from math import exp, log
from random import Random

from sitepilot_engine.simulator.scenario import SimulatedTask
from sitepilot_engine.simulator.traces import Traces

DISTRIBUTIONS = ("uniform", "heavy-tailed", "sorted", "stepped")
_MAX_DURATION_FACTOR = 20  # times the scale


def generate_durations(random: Random, distribution: str, task_count: int, traces: Traces) -> list[float]:
    """Return `task_count` durations in seconds. `distribution` is one of DISTRIBUTIONS, or "trace"."""
    if distribution == "trace":
        recorded = random.choice(traces.durations)
        start = random.randrange(max(1, len(recorded) - task_count))
        return recorded[start : start + task_count]
    scale = sample_log_uniform(random, 1, 10_000)
    sigma = random.uniform(0.7, 1.3) if distribution in ("heavy-tailed", "sorted") else random.choice((0, 0.1, 0.3))
    factors = [min(_MAX_DURATION_FACTOR, random.lognormvariate(0, sigma)) for _ in range(task_count)]
    if distribution == "sorted":
        factors.sort(reverse=random.random() < 0.5)
    elif distribution == "stepped":
        for index in random.sample(range(task_count), random.randint(1, 3)):
            step_factor, end = random.uniform(3, 12), index + random.randint(4, task_count // 3)
            factors[index:end] = [min(_MAX_DURATION_FACTOR, step_factor * each) for each in factors[index:end]]
    return [scale * factor for factor in factors]


def generate_tasks(random: Random, durations: list[float]) -> list[SimulatedTask]:
    """Each kind of task fault occurs in a quarter of the workloads."""
    permanent_fraction, transient_rate, hang_fraction = (
        random.choice((0, 0, 0, fraction)) for fraction in (0.2, 0.2, 0.02)
    )
    return [
        SimulatedTask(
            seconds,
            always_fails=random.random() < permanent_fraction,
            transient_failure_count=next(count for count in range(99) if random.random() >= transient_rate),
            hang_count=int(random.random() < hang_fraction),
        )
        for seconds in durations
    ]


def sample_log_uniform(random: Random, low: float, high: float) -> float:
    return exp(random.uniform(log(low), log(high)))
