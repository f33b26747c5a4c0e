"""Neither `clean` nor an output destroys the only copy of a file."""

import os

import pytest


def write_groups(cli, *groups):
    tables = (f'[[tasks]]\nname = "group{index}"\nretries = 0\n{keys}\n' for index, keys in enumerate(groups))
    (cli.work_directory / "run.toml").write_text('[sites.here]\nfile_grace = "1s"\n' + "".join(tables))


def read_backups(cli):
    return sorted(path.read_text() for path in cli.work_directory.glob(".sitepilot/replaced/**/*") if path.is_file())


def test_clean_lists_only_copies_and_deletes_them_only_when_confirmed(cli):
    for name in ("unchanged", "edited"):
        (cli.work_directory / name).write_text("1\n")
    write_groups(
        cli,
        'command = "echo 1 > undeclared"',
        'command = "echo 2 > edited; echo 1 > partial; exit 1"\ninputs = ["unchanged", "edited"]',
    )
    cli.run("run", "run.toml", "--run", "run", expected_exit_code=1)
    lines = cli.run("clean", expected_exit_code=2).stderr.splitlines()
    listed_paths = [line.strip() for line in lines if line.startswith("  ")]
    assert sorted(map(os.path.basename, listed_paths)) == ["edited", "partial", "undeclared"]
    for response, expected_exit_code in (("", 2), ("y", 0)):
        assert all(map(os.path.exists, listed_paths))
        terminal = cli.start_in_terminal("clean")
        terminal.wait_for_text("Delete them?")
        terminal.send_keys(f"{response}\n")
        assert terminal.wait() == expected_exit_code
    assert not (cli.work_directory / "run/sites/here").exists()


def test_clean_protects_temporary_output_only_for_unfinished_reader(cli):
    write_groups(
        cli,
        'command = "echo 1 > needed"\ntemporary_outputs = ["needed"]',
        'command = "echo 2 > unread"\ntemporary_outputs = ["unread"]',
        'command = "false"\ninputs = ["needed"]\nafter = ["group0"]',
    )
    cli.run("run", "run.toml", expected_exit_code=1)
    lines = cli.run("clean", expected_exit_code=2).stderr.splitlines()
    assert {os.path.basename(line) for line in lines if line.startswith("  ")} == {"needed"}


def test_clean_force_deletes_only_copies(cli):
    write_groups(cli, 'command = "echo 1 > undeclared"')
    cli.run("run", "run.toml", "--run", "run")
    cli.run("clean", "--force")
    assert not (cli.work_directory / "run/sites/here").exists()


@pytest.mark.parametrize(
    ("name", "output"),
    [("data/input.csv", "data"), ("data/input.csv", "*/*.csv"), ("rows.csv", "*"), ("run.toml", "*")],
)
def test_output_never_replaces_a_file_that_the_run_reads(cli, name, output):
    (cli.work_directory / "data").mkdir()
    (cli.work_directory / "data/input.csv").write_text("measurements\n")
    (cli.work_directory / "rows.csv").write_text("sample\ninput\n")
    write_groups(
        cli,
        f'command = "mkdir -p data; echo temporary > {name}"\noutputs = ["{output}"]',
        'command = "true"\ntable = "rows.csv"\ninputs = ["data/{sample}.csv"]\nafter = ["group0"]',
    )
    expected_text = (cli.work_directory / name).read_text()
    assert "would replace" in cli.run("run", "run.toml", expected_exit_code=1).stdout
    assert (cli.work_directory / name).read_text() == expected_text


def test_output_overwrites_recorded_content_and_backs_up_other_content(cli):
    result_path = cli.work_directory / "result.txt"

    def run_with_content(content):
        write_groups(cli, f'command = "printf {content} > result.txt"\noutputs = ["*.txt"]')
        summary = cli.run("run", "run.toml").stdout
        assert result_path.read_text() == content
        return summary

    result_path.write_text("notes")
    assert ".sitepilot/replaced/" in run_with_content("aaaa")
    assert "replaced" not in run_with_content("bbbb").replace(str(cli.work_directory.parent), "")
    assert read_backups(cli) == ["notes"]

    file_stat = result_path.stat()
    result_path.write_text("edit")
    os.utime(result_path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    run_with_content("cccc")
    assert read_backups(cli) == ["edit", "notes"]


def test_file_from_a_failed_attempt_does_not_satisfy_its_retry(cli):
    (cli.work_directory / "run.toml").write_text("""
        [sites.here]
        file_grace = "1s"
        [[tasks]]
        name = "fit"
        command = "[ -e result ] || { echo partial > result; exit 1; }"
        directory = "."
        outputs = ["result"]
        retries = 1
    """)
    cli.run("run", "run.toml", expected_exit_code=1)
    assert "did not write it" in cli.run_json("tasks")[0]["attempts"][-1]["reason"]
