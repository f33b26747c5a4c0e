"""Instantiates the adapters that `model.scheduler_registry` lists."""

from pkgutil import resolve_name

from sitepilot_engine.model.scheduler_registry import SCHEDULERS, SchedulerName
from sitepilot_engine.schedulers.adapter import SchedulerAdapter


def create_adapter(scheduler_name: SchedulerName) -> SchedulerAdapter:
    """Import the adapter of `scheduler_name` and return a new instance. Each site needs its own."""
    adapter_class: type[SchedulerAdapter] = resolve_name(f"{__package__}.{SCHEDULERS[scheduler_name].adapter_path}")
    return adapter_class()
