"""Which edits of a group's `on.SITE` make its tasks stale."""


def write_config(cli, overrides, site="a"):
    (cli.work_directory / "run.toml").write_text(
        f'[sites.a]\n[sites.b]\n[[tasks]]\nname = "t"\ncommand = "true"\nsites = ["{site}"]\n{overrides}\n'
    )


def test_override_makes_only_tasks_on_its_site_stale(cli):
    write_config(cli, 'on.a = { setup = "true" }')
    cli.run("run", "run.toml")

    write_config(cli, 'on.a = { setup = "true", container = "/images/new.sif" }')
    assert "t: its `on.a.container` changed" in cli.run("resume", "--dry-run").stdout

    write_config(cli, 'on.a = { setup = "true", walltime = "1h" }\non.b = { container = "/images/new.sif" }')
    assert cli.run("resume", "--dry-run").stdout.endswith("No task would run.\n")

    write_config(cli, "", site="b")
    assert cli.run("resume", "--dry-run").stdout.endswith("No task would run.\n")
