"""Usage, idle timeouts and "auto" limits, through the command line."""

import pytest


def write_config(cli, *lines):
    (cli.work_directory / "run.toml").write_text("\n".join(["[[tasks]]", 'name = "fit"', *lines]))


def test_second_run_requests_what_the_first_used(cli):
    write_config(cli, 'command = "sleep 3"', 'memory = ["auto", "8G"]', 'walltime = "auto"')
    assert "fit requests far more than it uses: memory 8G" in cli.run("run", "run.toml").stdout
    [usage] = cli.run_json("usage")
    assert (usage["memory"]["requested"], usage["memory"]["suggested"]) == (8 << 30, 64 << 20)
    assert cli.run("usage").stdout.splitlines()[1].split()[:3] == ["fit", "memory", "8G"]

    write_config(cli, 'command = "true"', 'memory = ["auto", "8G"]', 'walltime = "auto"')
    assert "far more" not in cli.run("run", "run.toml").stdout
    [attempt] = cli.run_json("tasks")[0]["attempts"]
    assert (attempt["requested_memory_bytes"], attempt["requested_walltime_seconds"]) == (64 << 20, 300)


def test_idle_attempt_is_retried_on_another_site(cli):
    command = f"if mkdir {cli.work_directory}/started; then sleep 600; fi"
    write_config(cli, f'command = "{command}"', 'idle_timeout = "2s"', "[sites.east]", "[sites.west]")
    cli.run("run", "run.toml")
    first, second = cli.run_json("tasks")[0]["attempts"]
    assert (first["outcome"], second["outcome"]) == ("idle", "done")
    assert first["site"] != second["site"]


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [('memory = ["4G", "auto"]', '"auto" must be the first step'), ('idle_timeout = "soon"', "is not a duration")],
)
def test_invalid_value_is_refused_with_its_location(cli, line, expected_error):
    write_config(cli, 'command = "true"', line)
    stderr = cli.run("run", "run.toml", expected_exit_code=2).stderr
    assert expected_error in stderr
    assert f"run.toml: tasks.fit.{line.split()[0]}: " in stderr
