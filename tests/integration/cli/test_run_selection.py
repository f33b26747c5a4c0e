"""Which run `resume FILE` continues."""


def write_group(cli, file_name, group, task_count=1):
    text = f'[[tasks]]\nname = "{group}"\ncommand = "true"\nsweep = {{ n = {{ from = 1, to = {task_count} }} }}\n'
    (cli.work_directory / file_name).write_text(text)


def get_latest_task_ids(cli):
    return [task["id"] for task in cli.run_json("tasks")]


def test_resume_selects_run_by_task_file_and_refuses_unrelated_file(cli):
    (cli.work_directory / "sites.toml").write_text("[sites.here]\n")
    for group in ("align", "simulate"):
        write_group(cli, f"{group}.toml", group)
        cli.run("run", "sites.toml", f"{group}.toml")
    write_group(cli, "align.toml", "align", task_count=2)
    output = cli.run("resume", "sites.toml", "../work/align.toml").stdout
    assert "align has 1 new task" in output
    assert "sitepilot report --run" in output

    write_group(cli, "other.toml", "other")
    assert "shares no group" in cli.run("resume", "sites.toml", "other.toml", expected_exit_code=2).stderr
    assert get_latest_task_ids(cli) == ["simulate.1"]

    write_group(cli, "renamed.toml", "simulate", task_count=2)
    cli.run("resume", "renamed.toml")
    assert get_latest_task_ids(cli) == ["simulate.1", "simulate.2"]


def test_resume_refuses_unrelated_command_list_unless_run_is_explicit(cli):
    for name, text in {"first": "echo 1\n", "extended": "echo 1\necho 2\n", "other": "echo 3\n"}.items():
        (cli.work_directory / name).write_text(text)
    cli.run("run", "first", "--run", "run")
    cli.run("resume", "other", expected_exit_code=2)
    assert "1 new task" in cli.run("resume", "extended").stdout
    assert "loses 2 tasks" in cli.run("resume", "other", "--run", "run").stdout
