import pytest

from sitepilot_engine.core import commands, events
from sitepilot_engine.core.run.recovery import create_state, reconcile_task_states
from sitepilot_engine.core.state_machine import handle_event, take_commands
from sitepilot_engine.model.actions import OperatorSettings
from tests.support.catalogs import get_task_spec, make_task_group

SITE = "[sites.a]\nscheduler = 'slurm'\nnode_cores = 16\nnode_gpus = 4\nnode_memory = '64G'\n"


def list_requirements(catalog):
    variant_index = catalog.build_variant_index("t")
    return [variant_index.get_requirements(number, "a") for number in range(1, catalog.count_tasks("t") + 1)]


def test_each_resource_is_substituted_also_after_reopening(project):
    project.write_file("rows.csv", "sample,threads,devices,gb,time\na,2,0,1,10m\nb,8.0,1,4,2h\n")
    resources = {"cores": "{threads}", "gpus": "{devices}", "memory": ["{gb}G", "32G"], "walltime": "{time}"}
    catalog = project.load_catalog(SITE + make_task_group(command="run -t {cores}", table="rows.csv", **resources))
    catalog = project.save_and_reopen(catalog)

    assert [(each.cores, each.gpus, each.memory, each.walltime) for each in list_requirements(catalog)] == [
        (2, 0, (1 << 30, 32 << 30), (600,)),
        (8, 1, (4 << 30, 32 << 30), (7200,)),
    ]
    assert [get_task_spec(catalog, number=number, site="a").command for number in (1, 2)] == ["run -t 2", "run -t 8"]


def test_parameter_named_cores_and_site_override(project):
    keys = {"sweep": {"cores": [1, 2]}, "cores": "{cores}", "on": {"a": {"memory": "{cores}G"}}}
    catalog = project.load_catalog(SITE + make_task_group(command="run {cores}", **keys))
    assert [(each.cores, each.memory) for each in list_requirements(catalog)] == [(1, (1 << 30,)), (2, (2 << 30,))]


def test_group_with_literal_resources_has_no_variant_index(project):
    assert not project.load_catalog(make_task_group(cores=2, sweep={"n": [1, 2]})).plan.groups["t"].has_task_resources


@pytest.mark.parametrize(
    ("key", "cell", "expected_error"),
    [
        ("cores", "many", '"many" is not an integer from 1'),
        ("cores", "0", '"0" is not an integer from 1'),
        ("gpus", "", '"" is not an integer from 0'),
        ("cores", "32", "32 is more than sites.a.node_cores"),
    ],
)
def test_invalid_cell_is_reported_with_file_and_row(project, key, cell, expected_error):
    project.write_file("rows.csv", f"sample,size\na,1\nb,{cell}\nc,1\n")
    error = project.get_load_error(SITE + make_task_group(table="rows.csv", sweep={"n": [1, 2]}, **{key: "{size}"}))
    assert f'tasks.t.{key}: in rows.csv, row 2 below the header (sample = "b", size = "{cell}"): ' in error
    assert expected_error in error


@pytest.mark.parametrize(
    ("keys", "expected_error"),
    [
        ({"memory": "{size}"}, 'for size = "1": "1" is not a size'),
        ({"memory": ["{size}G", "2G"]}, 'for size = "4": each limit must be greater'),
        ({"cores": "{sise}"}, "{sise} is not a parameter"),
        ({"cores": "4"}, "expected an integer or a placeholder"),
    ],
)
def test_invalid_template_is_rejected(project, keys, expected_error):
    assert expected_error in project.get_load_error(make_task_group(sweep={"size": [1, 4]}, **keys))


def test_interleaved_sizes_are_packed_into_one_exact_job_each(project):
    catalog = project.load_catalog(SITE + make_task_group(sweep={"n": [1, 2, 3], "threads": [1, 4]}, cores="{threads}"))
    state = create_state(catalog, 1, "sp-", OperatorSettings(), {})
    reconcile_task_states(state, catalog)
    event, submissions = events.SiteConnected("a", "/work", events.SchedulerCapabilities()), []
    for _ in range(2):
        handle_event(state, event, 1)
        handle_event(state, events.Tick(), 1)
        submissions += [command for command in take_commands(state) if isinstance(command, commands.SubmitJobs)]
        event = events.JobsSubmitted(submissions[-1].job_ids, (str(len(submissions)),))

    assert [(each.slot_count, each.template.request.cores) for each in submissions] == [(3, 1), (3, 4)]
    assert len(state.attempts) == 6
