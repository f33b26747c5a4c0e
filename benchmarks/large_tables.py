"""Loading, reopening and rendering a parameter table of a million rows."""

import tempfile
from pathlib import Path

from benchmarks.measurement import measure_seconds, print_result_row, scale_count
from sitepilot_engine.catalog.catalog import Catalog

RUN_TOML = """
[sites.here]
[[tasks]]
name = "fit"
command = "fit {subject} {age} {arm} > fit/{subject}.txt"
table = "subjects.csv"
outputs = ["fit/{subject}.txt"]
"""


def build_task_specs(catalog, task_numbers):
    for task_number in task_numbers:
        catalog.build_task_spec("fit", task_number, "here")


def main():
    row_count = scale_count(1_000_000)
    with tempfile.TemporaryDirectory() as directory:
        run_file, catalog_directory = Path(directory, "run.toml"), Path(directory, "catalog")
        run_file.write_text(RUN_TOML)
        with Path(directory, "subjects.csv").open("w") as table:
            table.write("subject,age,arm\n")
            table.writelines(f"s{index:07d},{20 + index % 60},arm{index % 7}\n" for index in range(row_count))
        load_seconds = measure_seconds(lambda: Catalog.load([run_file]).save(catalog_directory))
        print_result_row("load, validate and save", load_seconds, "s")
        open_seconds = measure_seconds(lambda: Catalog.open(catalog_directory).count_tasks("fit"))
        print_result_row("reopen", 1000 * open_seconds, "ms")
        task_numbers = range(1, row_count + 1, max(1, row_count // 20_000))
        build_seconds = measure_seconds(build_task_specs, Catalog.open(catalog_directory), task_numbers)
        print_result_row("build one task specification", 1e6 * build_seconds / len(task_numbers), "µs")
