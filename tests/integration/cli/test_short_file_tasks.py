from tests.support.staging import read_files, write_files


def test_many_short_tasks_get_their_own_inputs_and_output_directories(cli):
    """Once tasks are known to be short, the login node stages them in batches."""
    numbers = range(1, 151)
    write_files(cli.work_directory, {"shared": "s"} | {f"in/{number}": str(number) for number in numbers})
    (cli.work_directory / "run.toml").write_text("""
        [sites.here]
        slots = 2
        [[tasks]]
        name = "copy"
        command = "cat shared in/{n} >out/a/{n}; echo changed >shared"
        sweep = { n = { from = 1, to = 150 } }
        inputs = [{ source = "shared", writable = true }, "in/{n}"]
        outputs = ["out/a/{n}"]
        [[tasks]]
        name = "write"
        command = "printf {n} >'out/b c/{n}'"
        sweep = { n = { from = 1, to = 150 } }
        outputs = ["out/b c/{n}"]
        [policy]
        retries = 0
    """)
    cli.run("run", "run.toml", "--headless")
    expected_files = {f"a/{number}": f"s{number}" for number in numbers} | {f"b c/{n}": str(n) for n in numbers}
    assert read_files(cli.work_directory / "out") == expected_files
