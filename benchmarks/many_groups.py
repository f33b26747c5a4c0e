"""The total time of 2,000 groups of one task, against one group of 2,000 tasks."""

from functools import partial

from benchmarks.measurement import measure_command_cost, measure_rounds, print_median_row, scale_count
from tests.support.cli_runner import SITEPILOT_COMMAND

SITE_TOML = "[sites.here]\nslots = 2\n"


def build_many_groups_toml(group_count):
    return SITE_TOML + "".join(f'[[tasks]]\nname = "g{n}"\ncommand = "true {n}"\n' for n in range(group_count))


def build_one_group_toml(task_count):
    sweep = f"{{ n = {{ from = 1, to = {task_count} }} }}"
    return f'{SITE_TOML}[[tasks]]\nname = "g"\ncommand = "true {{n}}"\nsweep = {sweep}\n'


def measure_run_seconds(run_toml, option, runner):
    (runner.work_directory / "run.toml").write_text(run_toml)
    return measure_command_cost([*SITEPILOT_COMMAND, "run", "run.toml", option], runner).wall_seconds


def report_targets():
    count = scale_count(2000)
    for label, option in (("run", "--headless"), ("--dry-run", "--dry-run")):
        many, one = measure_rounds(
            {
                build_toml: partial(measure_run_seconds, build_toml(count), option)
                for build_toml in (build_many_groups_toml, build_one_group_toml)
            }
        ).values()
        ratios = [many_seconds / one_seconds for many_seconds, one_seconds in zip(many, one, strict=True)]
        detail = f"{min(many):.2f} s against {min(one):.2f} s at best"
        print_median_row(f"{count:,} groups against one group: {label}", ratios, "times", maximum=2, detail=detail)


main = report_targets
