import os

import pytest

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.config.user_sites import get_user_sites_path
from sitepilot_engine.errors import UsageError
from sitepilot_engine.model.plan import Policy, ResourceRequirements
from tests.support.catalogs import get_task_spec, make_task_group


def test_default_site_is_local_with_one_slot_per_core(project):
    plan = project.load_catalog(make_task_group()).plan
    assert plan.policy == Policy()
    assert [(site.name, site.slots) for site in plan.sites.values()] == [("local", os.process_cpu_count())]


def test_user_sites_apply_only_if_no_file_declares_sites(project):
    project.write_file(get_user_sites_path(), "[sites.mine]\nhost = 'login'\nscheduler = 'pbs'")
    assert list(project.load_catalog(make_task_group()).plan.sites) == ["mine"]
    assert list(Catalog.load_sites([]).plan.sites) == ["mine"]
    assert list(project.load_catalog("[sites.a]\n" + make_task_group()).plan.sites) == ["a"]


def test_user_sites_policy_has_lowest_precedence(project):
    project.write_file(get_user_sites_path(), "[policy]\nretries = 0\nkeep_going = false\n[sites.mine]")
    assert project.load_catalog("[policy]\nkeep_going = true\n" + make_task_group()).plan.policy == Policy(retries=0)


def test_files_merge_in_order_and_paths_resolve_against_declaring_file(project):
    first = project.write_file(
        "one/a.toml",
        "[policy]\nretries = 5\nnotify = './notify'\n[sites.a]\nslots = 2\nworkdir = 'work'\nenv = {A = 1, B = '1'}",
    )
    second = project.write_file(
        "two/b.toml", "[policy]\nretries = 1\n[sites.a]\nssh_config = 'ssh'\nenv.B = '2'\n" + make_task_group()
    )
    plan = Catalog.load([first, second]).plan
    site = plan.sites["a"]
    assert (plan.policy.retries, plan.policy.notify_directory) == (1, str(first.parent))
    assert (site.slots, site.env) == (2, (("A", "1"), ("B", "2")))
    assert (site.workdir, site.ssh_config) == (str(first.parent / "work"), str(second.parent / "ssh"))
    assert plan.groups["t"].base_directory == str(second.parent)


def test_requirements_layer_site_then_group_then_site_override(project):
    sites = "[sites.b]\n[sites.c]\n[sites.a]\nscheduler = 'pbs'\nqueue = 'q'\n"
    sites += "directives = ['-x']\nsetup = 'one'\nenv = {A = '1'}\n"
    on = {"a": {"queue": "big", "cores": 8, "env": {"A": "3"}, "directives": ["-y"]}}
    keys = {"setup": "two", "cores": 2, "memory": ["1G", "4G"], "walltime": "5:00:00", "sites": ["a", "b"], "on": on}
    catalog = project.load_catalog(sites + make_task_group(command="run -j{cores}", **keys))
    requirements = catalog.plan.groups["t"].requirements
    limits = {"walltime": (18000,), "memory": (1 << 30, 4 << 30)}
    assert requirements == {
        "a": ResourceRequirements(
            queue="big", directives=("-x", "-y"), setup="one\ntwo", env=(("A", "3"),), cores=8, **limits
        ),
        "b": ResourceRequirements(setup="two", cores=2, **limits),
    }
    assert [get_task_spec(catalog, site=site).command for site in "ab"] == ["run -j8", "run -j2"]


def test_group_policy_overrides_run_policy_and_option_overrides_both(project):
    toml_text = "[policy]\nretries = 4\nno_retry_on = [2]\n" + make_task_group(retries=1) + make_task_group("u")
    groups = project.load_catalog(toml_text).plan.groups
    assert [(group.policy.retries, group.policy.no_retry_on) for group in groups.values()] == [(1, (2,)), (4, (2,))]
    plan = project.load_catalog(toml_text, retries=0).plan
    assert {plan.policy.retries, *(group.policy.retries for group in plan.groups.values())} == {0}


def test_site_option_restricts_each_group(project):
    toml_text = "[sites.alpha]\n[sites.beta]\n" + make_task_group()
    assert list(project.load_catalog(toml_text, sites=["beta"]).plan.groups["t"].requirements) == ["beta"]
    assert 'Did you mean "beta"?' in project.get_load_error(toml_text, sites=["bta"])
    assert "tasks.t.sites" in project.get_load_error(toml_text + "sites = ['alpha']", sites=["beta"])


def test_toml_loads_with_bom_crlf_and_other_extension(project):
    file = project.write_file(
        "run.txt", b"\xef\xbb\xbf" + make_task_group(command="echo é").replace("\n", "\r\n").encode()
    )
    assert get_task_spec(Catalog.load([file])).command == "echo é"


def test_task_ids_round_trip_and_unknown_ids_get_hints(project):
    catalog = project.load_catalog(make_task_group("merge") + make_task_group("fit", sweep={"i": [1, 2]}))
    assert [catalog.format_task_id("merge", 1), catalog.format_task_id("fit", 2)] == ["merge", "fit.2"]
    assert [catalog.find_task("merge"), catalog.find_task("fit.2")] == [("merge", 1), ("fit", 2)]
    for name, expected_hint in (("fot.1", '"fit"'), ("fit.3", "fit.1 to fit.2"), ("fit", "fit.1 to fit.2")):
        with pytest.raises(UsageError, match=expected_hint):
            catalog.find_task(name)


@pytest.mark.parametrize(
    ("limit", "requested", "expected_message"),
    [
        ("node_cores = 16", {"cores": 17}, "t.cores: 17 is more than sites.a.node_cores, which is 16"),
        ("node_gpus = 0", {"gpus": 1}, "t.gpus: 1 is more than sites.a.node_gpus"),
        ("node_memory = '8G'", {"memory": ["4G", "16G"]}, "t.memory: 16G is more than"),
        ("max_walltime = '1h'", {"walltime": "2h"}, "t.walltime: 2h is more than"),
    ],
)
def test_site_limits_apply_to_default_queue_only(project, limit, requested, expected_message):
    sites = f"[sites.a]\nscheduler = 'slurm'\n{limit}\n[sites.b]\n"
    assert expected_message in project.get_load_error(sites + make_task_group(**requested))
    assert list(
        project.load_catalog(sites + make_task_group(**requested, sites=["b"])).plan.groups["t"].requirements
    ) == ["b"]
    assert (
        project.load_catalog(sites + make_task_group(**requested, on={"a": {"queue": "big"}}))
        .plan.groups["t"]
        .requirements["a"]
        .queue
        == "big"
    )


def test_files_without_sites_keep_previous_sites_unless_another_is_selected(project):
    get_user_sites_path().parent.mkdir(parents=True)
    get_user_sites_path().write_text("[sites.mine]\n")
    previous_catalog = project.load_catalog("[sites.far]\n" + make_task_group())
    assert list(
        project.load_catalog(make_task_group(), previous_catalog=previous_catalog).plan.groups["t"].requirements
    ) == ["far"]
    assert list(
        project.load_catalog(make_task_group(), previous_catalog=previous_catalog, sites=["mine"])
        .plan.groups["t"]
        .requirements
    ) == ["mine"]


def test_retries_option_preserves_group_zero_retries(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text(
        "[policy]\nretries = 0\n"
        + make_task_group("once", retries=0)
        + make_task_group("some", retries=1)
        + make_task_group("plain")
    )
    groups = Catalog.load([path], sites=["local"], retries=5).plan.groups
    assert {name: group.policy.retries for name, group in groups.items()} == {"once": 0, "some": 5, "plain": 5}
