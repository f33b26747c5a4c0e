"""Starts real runs in a temporary directory, and cancels them on exit."""

from contextlib import suppress
from pathlib import Path

from sitepilot_engine.api import launch
from sitepilot_engine.api.runs import create_run
from sitepilot_engine.errors import UsageError
from sitepilot_engine.model.actions import Cancel

REPOSITORY_ROOT = Path(__file__).parents[2]


class RunFixture:
    def __init__(self, directory):
        self.directory = Path(directory)
        self._started_runs = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for run_handle, engine in self._started_runs:
            with suppress(UsageError):  # the run has ended in the meantime, or was deleted
                if run_handle.is_engine_running() or run_handle.list_jobs():
                    run_handle.apply_action(Cancel(force=True))
            engine.wait()

    def start_run(self, toml_text, name="run"):
        toml_path = self.directory / f"{name}.toml"
        toml_path.write_text(toml_text)
        run_handle = create_run([toml_path], self.directory / name, (), None)
        engine = launch.EngineProcess(run_handle, "console")
        self._started_runs.append((run_handle, engine))
        return run_handle

    def run_to_completion(self, toml_text, name="run"):
        run_handle = self.start_run(toml_text, name)
        self._started_runs[-1][1].wait()
        return run_handle
