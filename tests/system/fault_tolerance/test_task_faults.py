"""Failures and unusual arguments that originate in the tasks."""

import csv

import pytest

from tests.support.clusters import make_task_group

SPECIAL_ARGUMENTS = [
    "two words",
    "it's",
    'a "b"',
    "$HOME `id`",
    "100%j",
    "a[1]{b}",
    ".dot",
    "-rf",
    "žluť 日本",
    "x\ny",
    "z" * 1000,
]


@pytest.mark.parametrize("retries", [2, 0])
def test_task_failures_are_not_attributed_to_sites(harness, retries):
    harness.add_local_site("a", slots=2)
    harness.add_local_site("b", slots=2)
    command = "[ $(({n} % 17)) != 0 ] || { echo task error >&2; exit 1; }"
    assert "task error" in harness.run_to_completion(
        make_task_group(command, 53), retries=retries, expected_exit_code=1
    )
    failing_task_ids = ["t.17", "t.34", "t.51"]
    assert harness.start_counts == {f"t.{number}": 1 for number in range(1, 54)} | dict.fromkeys(
        failing_task_ids, retries + 1
    )
    failed_tasks = harness.run_json("tasks", "--state", "failed")
    assert [task["id"] for task in failed_tasks] == failing_task_ids
    assert {attempt["blame"] for task in failed_tasks for attempt in task["attempts"]} == {"task"}
    assert {(site["state"], site["score"]) for site in harness.run_json("status")["sites"].values()} == {
        ("candidate", 1)
    }


@pytest.mark.parametrize("scheduler", ["pbs", "slurm", "htcondor"])
def test_special_characters_in_arguments_and_paths_are_preserved(harness, scheduler):
    site = harness.add_site(scheduler)
    site.config["workdir"] += """/my [runs] 100%j $HOME "it's" é"""
    with (harness.work_directory / "words.csv").open("w", newline="") as table:
        csv.writer(table).writerows(
            [("word", "file"), *((argument, argument[:99].replace("\n", "")) for argument in SPECIAL_ARGUMENTS)]
        )
    command = "printf %s {word} >out/{file}"
    harness.run_to_completion(
        make_task_group(command, name="a-long_name-" + "n" * 40, table="words.csv", outputs=["out/{file}"])
    )
    assert sorted(path.read_text() for path in (harness.work_directory / "out").iterdir()) == sorted(SPECIAL_ARGUMENTS)
    harness.assert_each_ran_once(len(SPECIAL_ARGUMENTS))


def test_nul_argument_is_rejected_before_login(harness):
    site = harness.add_site("local")
    harness.write_run_file(make_task_group("echo {word}", sweep={"word": ["good", "a\0b"]}))
    assert "NUL" in harness.run("run", "run.toml", expected_exit_code=2).stderr
    assert site.sshd.count_logins() == 0


def test_run_stops_when_every_probe_fails_preparation(harness):
    harness.add_local_site()
    output = harness.run_to_completion(
        make_task_group("true", directory=str(harness.shared_directory / "missing")),
        give_up_after="8s",
        expected_exit_code=3,
    )
    assert output.count("ALERT no site can run tasks") == 1
    assert not harness.start_counts


def test_missing_task_directory_fails_only_that_task(harness):
    harness.add_local_site(slots=1)
    for number in (1, 3, 4):
        (harness.shared_directory / f"case-{number}").mkdir()
    output = harness.run_to_completion(
        make_task_group("true", 4, directory=str(harness.shared_directory / "case-{n}")), expected_exit_code=1
    )
    assert "its directory could not be entered" in output
    assert harness.start_counts == {"t.1": 1, "t.3": 1, "t.4": 1}
