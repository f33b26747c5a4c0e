"""`reload` applies edited files to a live run."""

from tests.support.waiting import wait_until

CONFIGURATION = """
[sites.here]
slots = 2
{sites}
[[tasks]]
name = "fit"
sweep = {{ n = {values} }}
command = "sh fit.sh {{n}} >out-{{n}}; [ {{n}} != 2 ] || until [ -e {release_file} ]; do sleep 0.05; done"
inputs = ["fit.sh"]
outputs = ["out-{{n}}"]
{groups}
"""
MERGE_GROUP = """
[[tasks]]
name = "merge"
after = ["fit"]
sites = ["new"]
command = "cat out-* >merged"
inputs = ["@fit"]
outputs = ["merged"]
"""


def write_configuration(cli, values, sites="", groups=""):
    text = CONFIGURATION.format(values=values, sites=sites, groups=groups, release_file=cli.release_file)
    (cli.work_directory / "run.toml").write_text(text)


def start_run(cli):
    """Return an engine whose first task is done, and whose second is running."""
    (cli.work_directory / "fit.sh").write_text("echo old$1\n")
    write_configuration(cli, [1, 2])
    engine = cli.start("run", "run.toml")
    cli.wait_for_task_count("done", 1)
    cli.wait_for_task_count("running", 1)
    return engine


def finish_run(cli, engine):
    """Return the number of started attempts of each task."""
    cli.release_tasks()
    assert engine.wait(timeout=60) == 0, engine.communicate()
    return {task["id"]: len(task["attempts"]) for task in cli.run_json("tasks")}


def test_reload_adds_tasks_groups_and_sites_without_disturbing_running_tasks(cli):
    engine = start_run(cli)
    write_configuration(cli, [1, 2], sites='workdir = "/tmp/elsewhere"')
    assert "sites.here.workdir has changed" in cli.run("reload", expected_exit_code=2).stderr
    write_configuration(cli, [2, 3], sites="[sites.new]", groups=MERGE_GROUP)
    assert "fit has 1 new task" in cli.run("reload").stdout
    wait_until((cli.work_directory / "out-3").exists)
    assert finish_run(cli, engine) == {"fit.2": 1, "fit.3": 1, "merge": 1}
    assert (cli.work_directory / "merged").read_text() == "old2\nold3\n"
    assert "No engine is running" in cli.run("reload", expected_exit_code=2).stderr


def test_reload_reruns_done_and_running_tasks_after_confirmation(cli):
    engine = start_run(cli)
    (cli.work_directory / "fit.sh").write_text("echo new$1\n")
    assert "kills 1 running task" in cli.run("reload", expected_exit_code=2).stdout
    cli.run("reload", "--yes")
    assert finish_run(cli, engine) == {"fit.1": 2, "fit.2": 2}
    assert [(cli.work_directory / f"out-{n}").read_text() for n in (1, 2)] == ["new1\n", "new2\n"]
