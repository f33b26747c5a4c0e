"""The CPU time and peak memory of large shapes, against the same shape at a tenth of the size."""

import time
from contextlib import closing
from functools import partial

from benchmarks.measurement import call_in_subprocess, measure_process, measure_rounds, print_median_row, scale_count
from benchmarks.replayed_site import SITE_TOML, ReplayedSite, build_sweep_toml
from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.staging.manifests import Manifest, OutputFile
from sitepilot_engine.staging.run_files import RunFiles
from tests.support.cli_runner import SITEPILOT_COMMAND

MAX_GROWTH = 12  # ten times, and a fifth for noise and for logarithms
TASK_SECONDS = 0.01
DIGITS_TO_LETTERS = str.maketrans("0123456789", "ghijklmnop")  # failures that differ only in numbers are one cause

MERGE_TOML = """
[[tasks]]
name = "split"
{split_keys}
[[tasks]]
name = "merge"
command = "find parts/ ! -type d | wc -l >count"
after = ["split"]
inputs = ["{pattern}"]
outputs = ["count"]
"""
MISSING_OUTPUT_TOML = """
[[tasks]]
name = "forget"
command = "true"
directory = "data"
outputs = ["result"]
retries = 0
"""


def build_group_toml(name, predecessors=(), keys=""):
    return f'[[tasks]]\nname = "{name}"\ncommand = "fit {name}"\nafter = {list(predecessors)}\n{keys}\n'


def run_many_groups(directory, group_count):
    """The last group waits for all the others."""
    names = [f"g{index}" for index in range(group_count - 1)]
    groups_toml = "".join(map(build_group_toml, names)) + build_group_toml("merge", names)
    run, cpu_seconds = ReplayedSite(TASK_SECONDS).complete_run(directory, f"{SITE_TOML}slots = 256\n{groups_toml}")
    assert run.get_status().tasks["done"] == group_count
    return cpu_seconds


def run_distinct_failures(directory, failure_count):
    """Every second task fails at both its attempts. The time includes the queries that group the failures."""

    def get_error(task_id):
        number = task_id.removeprefix("fit.")
        return f"KeyError: {number.translate(DIGITS_TO_LETTERS)}" if int(number) % 2 else ""

    run_toml = f"[policy]\nretries = 1\n{SITE_TOML}slots = 1024\nnode_cores = 64\n{build_sweep_toml(2 * failure_count)}"
    run, cpu_seconds = ReplayedSite(TASK_SECONDS, get_error).complete_run(directory, run_toml)
    initial_cpu_seconds = time.process_time()
    assert run.get_status().tasks["failed"] == len(run.list_failures()) == failure_count
    return cpu_seconds + time.process_time() - initial_cpu_seconds


def run_on_many_nodes(directory, node_count):
    """Each task has its own job, on a new node."""
    run_toml = f"{SITE_TOML}slots = 200\npack = false\n{build_sweep_toml(node_count)}"
    run, cpu_seconds = ReplayedSite(TASK_SECONDS).complete_run(directory, run_toml)
    assert len(run.get_status().sites["cluster"].nodes) >= node_count
    return cpu_seconds


def resolve_merge_inputs(directory, task_count):
    """Resolve a glob over the outputs of `task_count` done tasks, whose manifests are written directly."""
    split_keys = f'command = "true"\nsweep = {{ n = {{ from = 1, to = {task_count} }} }}\noutputs = ["parts/{{n}}"]'
    (directory / "run.toml").write_text(MERGE_TOML.format(split_keys=split_keys, pattern="parts/*"))
    create_empty_files(directory / "parts", task_count)
    with closing(
        RunFiles(directory / "run", "run", Catalog.load([directory / "run.toml"]), lambda *_: "done")
    ) as files:
        with files.index.open_transaction():
            for number in range(1, task_count + 1):
                output = OutputFile(f"parts/{number}", f"{number:064x}", 0, 0o644, "local")
                files.index.add_manifest(number, ("split", number), Manifest("local", str(directory), (output,)))
        initial_cpu_seconds = time.process_time()
        [resolved_input] = files.resolver.resolve_inputs("merge", 1)
        assert len(resolved_input.files) == task_count
        return time.process_time() - initial_cpu_seconds


def create_empty_files(directory, file_count):
    directory.mkdir()
    for number in range(1, file_count + 1):
        (directory / str(number)).touch()


def measure_in_subprocess(function, size, runner):
    return call_in_subprocess(runner, function, runner.work_directory, size)


def measure_run(runner, run_toml, *options, expected_exit_code=0):
    (runner.work_directory / "run.toml").write_text(run_toml)
    return measure_process(runner, [*SITEPILOT_COMMAND, "run", "run.toml", *options], expected_exit_code)[1:]


def measure_dry_run(group_count, runner):
    """Each group reads the output of the previous one."""
    run_toml = build_group_toml("g0", keys='outputs = ["out/0"]') + "".join(
        build_group_toml(f"g{index}", [f"g{index - 1}"], f'inputs = ["out/{index - 1}"]\noutputs = ["out/{index}"]')
        for index in range(1, group_count)
    )
    return measure_run(runner, run_toml, "--dry-run")


def measure_merge(file_count, runner):
    split_keys = f'command = "mkdir -p parts; seq {file_count} | split -a5 -l1 - parts/"\noutputs = ["parts"]'
    cost = measure_run(runner, MERGE_TOML.format(split_keys=split_keys, pattern="@split"), "--headless")
    assert int((runner.work_directory / "count").read_text()) == file_count
    return cost


def measure_missing_output(file_count, runner):
    create_empty_files(runner.work_directory / "data", file_count)
    return measure_run(runner, MISSING_OUTPUT_TOML, "--headless", expected_exit_code=1)


SHAPES = [  # label, size, and the function from a size and a CliRunner to CPU seconds and peak megabytes
    ("groups and their merge, run", 20_000, partial(measure_in_subprocess, run_many_groups)),
    ("groups in a chain, --dry-run", 20_000, measure_dry_run),
    ("files of one task, merged", 100_000, measure_merge),
    ("tasks' files, resolved for a merge", 100_000, partial(measure_in_subprocess, resolve_merge_inputs)),
    ("distinct failures", 100_000, partial(measure_in_subprocess, run_distinct_failures)),
    ("nodes seen", 10_000, partial(measure_in_subprocess, run_on_many_nodes)),
    ("files beside a missing output", 100_000, measure_missing_output),
]


def report_growth(label, size, measure_shape):
    """Print the greater of the growth in time and the growth in memory."""
    variants = {"small": partial(measure_shape, size // 10), "large": partial(measure_shape, size)}
    rounds = list(zip(*measure_rounds(variants).values(), strict=True))
    growths = [max(large[0] / small[0], large[1] / small[1]) for small, large in rounds]
    small, large = rounds[-1]
    detail = f"{small[0]:.2f} s then {large[0]:.1f} s; {small[1]:.0f} MB then {large[1]:.0f} MB"
    print_median_row(f"{size:,} {label}: growth", growths, "times", maximum=MAX_GROWTH, detail=detail)


def report_targets():
    for label, size, measure_shape in SHAPES:
        report_growth(label, scale_count(size), measure_shape)


main = report_targets
