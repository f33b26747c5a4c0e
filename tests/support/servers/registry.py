"""The test server of each registered batch scheduler. It must be defined in the module named after the scheduler."""

from importlib import import_module

from sitepilot_engine.model.scheduler_registry import BATCH_SCHEDULER_NAMES
from sitepilot_engine.schedulers.registry import create_adapter


def _load_server_class(scheduler_name):
    module = import_module(f"{__package__}.{scheduler_name}")
    return next(value for value in vars(module).values() if getattr(value, "scheduler", None) == scheduler_name)


SERVER_CLASSES = {name: _load_server_class(name) for name in BATCH_SCHEDULER_NAMES}
# A scheduler with neither a package nor a fake is tested only if the environment names a server.
TESTED_SCHEDULER_NAMES = tuple(name for name, cls in SERVER_CLASSES.items() if getattr(cls, "is_configured", True))
SUBMIT_PROGRAMS = {name: create_adapter(name).required_programs[0] for name in BATCH_SCHEDULER_NAMES}
STATUS_PROGRAMS = {name: create_adapter(name).required_programs[1] for name in BATCH_SCHEDULER_NAMES}
