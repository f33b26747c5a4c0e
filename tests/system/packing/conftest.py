import pytest


@pytest.fixture
def slurm(harness):
    return harness.add_site("slurm")
