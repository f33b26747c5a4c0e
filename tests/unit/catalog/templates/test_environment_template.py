import subprocess

import pytest

from tests.support.catalogs import get_task_spec, make_task_group

SWEEP = {"seed": [1, 2]}


def run_task(catalog, number=1, site="local", shell="sh"):
    return subprocess.check_output([shell, "-c", get_task_spec(catalog, number=number, site=site).command], text=True)


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_env_placeholder_is_substituted_as_text_for_each_task(project, shell):
    values = ["007", "", "a  b", "~", 'it\'s "$HOME" `id` $(id); * \\', "two\nlines", "{seed}", "%s"]
    toml_text = make_task_group(command="printenv SEED", env={"SEED": "{seed}:${HOME}"}, sweep={"seed": values})
    catalog = project.save_and_reopen(project.load_catalog(toml_text))
    for number, value in enumerate(values, 1):
        assert run_task(catalog, number, shell=shell) == f"{value}:${{HOME}}\n"


def test_job_environment_has_only_the_variables_that_all_tasks_share(project):
    env = {"SEED": "{seed}", "FORMAT": "{{seed}}", "JSON": '{"a": 1}', "COUNT": 3}
    catalog = project.load_catalog(
        '[sites.a]\nenv = { SEED = "0", LOG = "{time}" }\n' + make_task_group(env=env, sweep=SWEEP)
    )
    job_environment = dict(catalog.plan.groups["t"].requirements["a"].env)
    assert job_environment == {"LOG": "{time}", "FORMAT": "{seed}", "JSON": '{"a": 1}', "COUNT": "3"}


def test_site_override_env_substitutes_cores_and_path_parts(project):
    project.write_file("t.csv", "Files,by name\nfile,size\ndata/x.fa,1\n")
    on = {"b": {"cores": 4, "env": {"TAG": "{file.stem}-{cores}"}}}
    toml_text = make_task_group(command="printenv TAG", table="t.csv", env={"TAG": "{file.name}"}, on=on)
    catalog = project.load_catalog("[sites.a]\n[sites.b]\n" + toml_text)
    assert [run_task(catalog, site=site) for site in "ab"] == ["x.fa\n", "x-4\n"]


@pytest.mark.parametrize(
    ("prefix", "keys", "expected_message"),
    [
        ("", {"env": {"A": "{sede}"}}, 'tasks.t.env.A: {sede} is not a parameter of this group. Did you mean "seed"?'),
        ("", {"env": {"A": "{seed}"}, "setup": "cd ${A}"}, "tasks.t.env.A: this is set for each task"),
        ("", {"setup": "export A={seed}"}, "tasks.t.setup: {seed} is not substituted"),
        ("", {"directives": ["--comment={seed:03d}"]}, "tasks.t.directives: {seed:03d} is not substituted"),
        ("", {"on": {"local": {"queue": "q{seed}"}}}, "tasks.t.on.local.queue: {seed} is not substituted"),
        ("", {"account": "{seed.stem}"}, "tasks.t.account: {seed.stem} is not substituted"),
        ('[sites.a]\nenv = { A = "{seed}" }\n', {}, "sites.a.env.A: {seed} is not substituted"),
        ('[sites.a]\nsetup = "make -j {cores}"\n', {}, "sites.a.setup: {cores} is not substituted"),
        ('[sites.a]\ndirectory = "/scratch/{username}"\n', {}, "sites.a.directory: {username} is not substituted"),
        ('[sites.a]\napps = { fit = "/opt/{seed}/fit" }\n', {}, "sites.a.apps.fit: {seed} is not substituted"),
        ('[policy]\nnotify = "echo {seed}"\n', {}, "policy.notify: {seed} is not substituted"),
    ],
)
def test_load_rejects_placeholder_in_key_without_substitution(project, prefix, keys, expected_message):
    assert f"run.toml: {expected_message}" in project.get_load_error(prefix + make_task_group(sweep=SWEEP, **keys))


def test_shell_braces_in_setup_are_unchanged(project):
    setup = "echo ${HOME} ${seed} {a,b} {other} {{seed}} {'seed'}; f() { :; }; awk '{print}' </dev/null"
    assert (
        project.load_catalog(make_task_group(sweep=SWEEP, setup=setup)).plan.groups["t"].requirements["local"].setup
        == setup
    )
