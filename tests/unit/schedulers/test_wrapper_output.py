"""Classification of the errors that a site's wrapper around the submit program prints."""

import pytest

from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.model.scheduler_registry import BATCH_SCHEDULER_NAMES
from sitepilot_engine.schedulers.registry import create_adapter
from tests.support.scheduler_adapters import make_submission


@pytest.mark.parametrize("scheduler_name", BATCH_SCHEDULER_NAMES)
@pytest.mark.parametrize(
    ("error_output", "is_queue_full"),
    [
        ("ERROR: Too many simultaneous jobs in queue.", True),
        ("sbatch: error: your job limit has been reached", True),
        ("qsub: rejected: the queue is full", True),
        ("Enforcing max jobs per user... OK. ERROR: invalid project", False),
        ("ERROR: walltime limit exceeded", False),
    ],
)
def test_parse_submit_distinguishes_job_limit_from_other_errors(scheduler_name, error_output, is_queue_full):
    error = create_adapter(scheduler_name).parse_submit(CommandResult(1, b"", error_output.encode()), make_submission())
    assert (error.kind == "full", error.reason) == (is_queue_full, error_output)
