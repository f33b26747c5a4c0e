"""After random edits, `resume` gives the outputs of a run from scratch, and starts only the tasks that it must."""

import random

import pytest

from tests.support.sample_pipeline import SamplePipeline
from tests.support.waiting import wait_until


class RandomEditor:
    """Edits a pipeline, and models which of its results remain current."""

    def __init__(self, cli, seed):
        self._random = random.Random(seed)
        self.pipeline = SamplePipeline(cli, merge_input=("@score", "score/*", "score")[seed % 3])
        self._fingerprints = {}  # of each task's latest success
        self.history = []

    def apply_random_edits(self):
        edits = [name for name in dir(self) if name.startswith("_edit_")]
        for name in self._random.sample(edits, self._random.randint(1, 3)):
            sample = self._random.choice(list(self.pipeline.rows))
            self.history.append((name, sample))
            getattr(self, name)(sample, f"v{len(self.history)}")
        self.pipeline.write_files()

    def predict_executions(self):
        """Return the tasks that `resume --failed` must start and whether all succeed, and record their results."""
        executions, unsuccessful = [], set()
        for name, predecessors, fingerprint, path, _ in self.pipeline.iter_expected_tasks():
            if not (self.pipeline.directory / path).exists():
                self._fingerprints.pop(name, None)
            if unsuccessful.intersection(predecessors):
                unsuccessful.add(name)
            elif self._fingerprints.get(name) != fingerprint:
                executions.append(name)
                self._fingerprints[name] = fingerprint
                if name.startswith("call") and (self.pipeline.failure_directory / name.split()[1]).exists():
                    unsuccessful.add(name)
                    del self._fingerprints[name]
        return sorted(executions), not unsuccessful

    def remove_failures(self):
        for marker in self.pipeline.failure_directory.iterdir():
            marker.unlink()

    def _edit_script_output(self, sample, value):
        self.pipeline.scripts[self._random.choice(list(self.pipeline.scripts))] = (value, "comment")

    def _edit_script_comment(self, sample, value):
        name = self._random.choice(list(self.pipeline.scripts))
        self.pipeline.scripts[name] = (self.pipeline.scripts[name][0], value)

    def _edit_used_cell(self, sample, value):
        self.pipeline.rows[sample]["depth"] = value

    def _edit_unused_cell(self, sample, value):
        self.pipeline.rows[sample]["notes"] = value

    def _edit_new_column(self, sample, value):
        for row in self.pipeline.rows.values():
            row[value] = "x"

    def _edit_new_row(self, sample, value):
        rows = [*self.pipeline.rows.items(), (f"s{len(self.history):03}", dict(self.pipeline.rows[sample]))]
        self.pipeline.rows = dict(self._random.sample(rows, len(rows)))

    def _edit_removed_row(self, sample, value):
        if len(self.pipeline.rows) > 1:
            del self.pipeline.rows[sample]

    def _edit_command(self, sample, value):
        self.pipeline.keys["field_count"] = 3 + (self.pipeline.keys["field_count"] + self._random.randint(1, 2)) % 3

    def _edit_env(self, sample, value):
        self.pipeline.keys["mode"] = value

    def _edit_resources(self, sample, value):
        self.pipeline.keys["walltime_minutes"] += 1

    def _edit_deleted_output(self, sample, value):
        path = self._random.choice(["ref.txt", f"out/{sample}.txt", f"score/{sample}.txt", "all.txt"])
        (self.pipeline.directory / path).unlink(missing_ok=True)

    def _edit_failure(self, sample, value):
        (self.pipeline.failure_directory / sample).touch()
        self._edit_used_cell(sample, value)


def start_and_kill_engine(pipeline, execution_count):
    """Kill a `resume` once it has started `execution_count` tasks, or has exited."""
    engine = pipeline.cli.start("resume", "--failed", "--yes")
    wait_until(lambda: engine.poll() is not None or len(pipeline.log_path.read_text().splitlines()) >= execution_count)
    engine.kill()
    engine.wait()


@pytest.mark.parametrize(
    ("seed", "step_count"), [(0, 3), (1, 3), *(pytest.param(seed, 10, marks=pytest.mark.long) for seed in range(2, 14))]
)
def test_resume_matches_a_run_from_scratch_and_repeats_nothing_needlessly(cli, seed, step_count):
    editor, generator = RandomEditor(cli, seed), random.Random(-seed)
    pipeline = editor.pipeline
    assert editor.predict_executions()[0] == pipeline.run_command("run", "run.toml")
    for step in range(step_count):
        editor.remove_failures()
        editor.apply_random_edits()
        if step == step_count - 1:
            editor.remove_failures()
        expected_executions, succeeds = editor.predict_executions()
        is_killed = succeeds and expected_executions and generator.random() < 0.5
        if is_killed:
            start_and_kill_engine(pipeline, generator.randint(1, len(expected_executions)))
        if is_killed and generator.random() < 0.5:
            # Which tasks had finished before these edits depends on timing, so only the outputs are checked.
            editor.apply_random_edits()
            editor.remove_failures()
            editor.predict_executions()
            pipeline.run_command("resume", "--failed", "--yes")
        else:
            executions = pipeline.run_command("resume", "--failed", "--yes", expected_exit_code=int(not succeeds))
            assert executions == expected_executions, (editor.history, pipeline.stdout)
        if succeeds:
            pipeline.assert_outputs_are_current()
    scratch_directory = cli.home_directory / "scratch"
    scratch_directory.mkdir()
    pipeline.write_files(scratch_directory)
    cli.run("run", str(scratch_directory / "run.toml"))
    pipeline.assert_outputs_are_current(scratch_directory)
