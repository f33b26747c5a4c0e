import asyncio
import inspect

import pytest

from tests.support.tui_runs import RunFixture


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    parameters = inspect.signature(pyfuncitem.obj).parameters
    asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in parameters}))
    return True


@pytest.fixture
def run_fixture(tmp_path):
    with RunFixture(tmp_path) as run_fixture:
        yield run_fixture


@pytest.fixture(scope="module", autouse=True)
def isolate_state_and_shorten_tick(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setattr("sitepilot.tui.app.TICK_SECONDS", 0.25)
        yield
