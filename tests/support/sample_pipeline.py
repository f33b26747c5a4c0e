"""A four-stage pipeline whose files tests edit, and a model of the tasks that those edits must rerun.

prepare -> call (for each sample) -> score (for each sample) -> merge. Each stage discards part of its input, so that a
rerun often yields the same content.
"""

import os

_CONFIGURATION = """
[sites.here]
slots = 3
[policy]
no_retry_on = [7]
{policy}
[[tasks]]
name = "prepare"
command = "echo prepare >>{log}; sh prepare.sh >ref.txt"
inputs = ["prepare.sh"]
outputs = ["ref.txt"]
[[tasks]]
name = "call"
after = ["prepare"]
table = "samples.csv"
command = '''
echo call {{sample}} >>{log}
[ ! -e {failure_directory}/{{sample}} ] || exit 7
echo $(sh call.sh) {{sample}} $(cat ref.txt) $MODE {{depth}} >out/{{sample}}.txt
'''
env = {{ MODE = "{mode}" }}
walltime = "{walltime_minutes}m"
inputs = ["call.sh", "ref.txt"]
outputs = ["out/{{sample}}.txt"]
[[tasks]]
name = "score"
after = ["call"]
table = "samples.csv"
command = "echo score {{sample}} >>{log}; cut -d' ' -f1-{field_count} out/{{sample}}.txt >score/{{sample}}.txt"
inputs = ["out/{{sample}}.txt"]
outputs = ["score/{{sample}}.txt"]
[[tasks]]
name = "merge"
after = ["score"]
command = "echo merge >>{log}; cat score/* >all.txt"
inputs = ["{merge_input}"]
outputs = ["all.txt"]
"""


class SamplePipeline:
    """Edit the attributes, and then call `write_files`."""

    def __init__(self, cli, merge_input="@score"):
        self.cli, self.directory = cli, cli.work_directory
        self.log_path, self.failure_directory = cli.home_directory / "executions", cli.home_directory / "failures"
        self.log_path.touch()
        self.failure_directory.mkdir()
        self.rows = {"a": {"depth": 1, "notes": "x"}, "b": {"depth": 2, "notes": "x"}}
        self.scripts = {"prepare.sh": ("ref1", "comment"), "call.sh": ("call1", "comment")}  # its output and a comment
        self.keys = {"mode": "fast", "walltime_minutes": 5, "field_count": 5, "policy": "", "merge_input": merge_input}
        self.write_files()

    def write_files(self, directory=None):
        directory = directory or self.directory
        paths = {"log": self.log_path, "failure_directory": self.failure_directory}
        (directory / "run.toml").write_text(_CONFIGURATION.format(**paths, **self.keys))
        lines = [
            ["sample", *next(iter(self.rows.values()))],
            *([name, *row.values()] for name, row in self.rows.items()),
        ]
        (directory / "samples.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
        for name in self.scripts:
            (directory / name).write_text(self._format_script(name))

    def take_executions(self):
        """Return and clear the sorted names of the tasks that have started."""
        executions = sorted(self.log_path.read_text().splitlines())
        os.truncate(self.log_path, 0)
        return executions

    def run_command(self, *args, **options):
        """Write the files, run a subcommand, and return the tasks that it started."""
        self.write_files()
        self.stdout = self.cli.run(*args, **options).stdout
        return self.take_executions()

    def iter_expected_tasks(self):
        """Yield each task's name, predecessors, fingerprint, output path and content, in dependency order."""
        reference = self.scripts["prepare.sh"][0]
        yield "prepare", [], self._format_script("prepare.sh"), "ref.txt", reference
        scores = {}
        for sample, row in sorted(self.rows.items()):
            fields = [self.scripts["call.sh"][0], sample, reference, self.keys["mode"], str(row["depth"])]
            call_fingerprint = (self._format_script("call.sh"), fields)
            yield f"call {sample}", ["prepare"], call_fingerprint, f"out/{sample}.txt", " ".join(fields)
            field_count, name = self.keys["field_count"], f"score {sample}"
            scores[name] = " ".join(fields[:field_count])
            yield name, [f"call {sample}"], (field_count, fields), f"score/{sample}.txt", scores[name]
        yield "merge", list(scores), scores, "all.txt", "\n".join(scores.values())

    def assert_outputs_are_current(self, directory=None):
        for _, _, _, path, content in self.iter_expected_tasks():
            assert ((directory or self.directory) / path).read_text() == f"{content}\n", path

    def _format_script(self, name):
        return "echo {} # {}\n".format(*self.scripts[name])
