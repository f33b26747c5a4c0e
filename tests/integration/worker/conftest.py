from contextlib import closing
from pathlib import Path

import pytest

from tests.support.servers import require_or_skip
from tests.support.worker import SHELLS, WorkerFixture


@pytest.fixture(params=SHELLS)
def shell(request):
    return request.param


@pytest.fixture
def worker(tmp_path, shell):
    require_or_skip(Path("/proc/self/cwd").exists(), "Linux's /proc")
    with closing(WorkerFixture(tmp_path, shell)) as worker:
        yield worker
        assert worker.allows_log_output or not "".join(log.read_text() for log in worker.job_directory.glob("log"))
