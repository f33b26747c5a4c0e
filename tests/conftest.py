"""The markers and fixtures that are shared between test directories."""

from contextlib import closing
from pathlib import Path

import pytest

from tests.support.cli_runner import CliRunner
from tests.support.clusters import create_cluster_fixture

TESTS_DIRECTORY = Path(__file__).parent


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test with the name of its top-level directory, before `-m` selects from `items`."""
    for item in items:
        item.add_marker(item.path.relative_to(TESTS_DIRECTORY).parts[0])


@pytest.fixture
def cli(tmp_path):
    with closing(CliRunner(tmp_path)) as runner:
        yield runner


@pytest.fixture
def harness(tmp_path):
    with create_cluster_fixture(tmp_path) as harness:
        yield harness
