"""Resuming a run after a crash, with a changed configuration, on other sites, or with tasks reset."""

from collections import Counter

from tests.support.clusters import WAIT_FOR_RELEASE_COMMAND, make_task_group
from tests.support.fault_tolerance import (
    assert_all_done_on_first_attempt,
    find_worker_processes,
    start_and_kill_engine,
)
from tests.support.servers.sshd import SshServer
from tests.support.waiting import wait_until


def make_pipeline(values, make_command="echo {n} >part-{n}", merge_command="cat part-* >merged"):
    return (
        make_task_group(make_command, name="make", sweep={"n": values}, outputs=["part-{n}"]),
        make_task_group(merge_command, name="merge", after=["make"], inputs=["@make"], outputs=["merged"]),
        make_task_group("cp merged final", name="final", after=["merge"], inputs=["merged"], outputs=["final"]),
    )


def read_final_output(harness):
    return (harness.work_directory / "final").read_text().split()


def test_resume_collects_finished_and_adopts_running_attempts(harness):
    harness.add_site("local")
    early_command = 'until [ -e "$SHARED_DIR/early" ]; do sleep 0.1; done; echo early >early; touch "$SHARED_DIR/ended"'
    start_and_kill_engine(
        harness,
        4,
        make_task_group(early_command, name="early", outputs=["early"]),
        make_task_group(WAIT_FOR_RELEASE_COMMAND, 5),
    )
    assert harness.run_json("status")["state"] == "stopped"
    (harness.shared_directory / "early").touch()
    wait_until((harness.shared_directory / "ended").exists)

    harness.start_engine("resume")
    harness.wait_until((harness.work_directory / "early").exists)
    harness.release_tasks()
    harness.wait_for_exit()
    assert_all_done_on_first_attempt(harness, 6)
    assert harness.get_site_status("local")["done"] == 6


def test_resume_moves_remaining_tasks_to_new_site(harness):
    harness.add_local_site("old", slots=2)
    start_and_kill_engine(harness, 2, make_task_group(WAIT_FOR_RELEASE_COMMAND, 5))
    harness.sites.clear()
    harness.add_local_site("new")
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 5))
    harness.start_engine("resume", "run.toml")
    harness.wait_for_starts(5)
    harness.release_tasks()
    harness.wait_for_exit()
    assert Counter(site for _, site in harness.execution_log) == {"old": 2, "new": 3}
    assert_all_done_on_first_attempt(harness, 5)


def test_resume_rejects_workdir_change_of_site_with_jobs(harness):
    site = harness.add_local_site()
    start_and_kill_engine(harness, 1, make_task_group(WAIT_FOR_RELEASE_COMMAND))
    site.config["workdir"] = str(harness.shared_directory / "elsewhere")
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND))
    assert "sites.here.workdir has changed" in harness.run("resume", "run.toml", expected_exit_code=2).stderr


def test_resume_adopts_jobs_through_another_login_node(harness):
    site = harness.add_site("pbs")
    start_and_kill_engine(harness, 2, make_task_group(WAIT_FOR_RELEASE_COMMAND, 2))
    site.sshd.stop()
    sshd_options = {"env": site.server.env, "user": site.server.user, "host": "second"}
    with SshServer(harness.shared_directory / "second", **sshd_options) as site.sshd:
        harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND, 2))
        site.sshd.refuse_key()
        assert "the new host is unreachable" in harness.run("resume", "run.toml", expected_exit_code=2).stderr
        site.sshd.accept_key()
        harness.release_tasks()
        harness.run("resume", "run.toml")
    assert_all_done_on_first_attempt(harness, 2)


def test_resume_rejects_host_without_job_files(harness):
    site = harness.add_site("local")
    site.config["workdir"] = "~/runs"
    start_and_kill_engine(harness, 1, make_task_group(WAIT_FOR_RELEASE_COMMAND))
    with SshServer(harness.shared_directory / "other", host="other") as site.sshd:
        harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND))
        assert "does not see their files" in harness.run("resume", "run.toml", expected_exit_code=2).stderr


def test_only_forced_cancel_releases_tasks_of_unreachable_site(harness):
    lost_site = harness.add_site("local", "lost")
    harness.add_local_site()
    harness.write_run_file(make_task_group(f'[ "$SITEPILOT_SITE" = here ] || {WAIT_FOR_RELEASE_COMMAND}', 2))
    harness.start_engine("run", "run.toml", "--site", "lost")
    harness.wait_for_task_count("running", 2)
    harness.kill_engine()
    lost_site.sshd.refuse_key()

    assert "could not be checked" in harness.run("cancel", expected_exit_code=1).stdout
    assert set(harness.get_task_states().values()) == {"running"}
    assert "could not be cancelled or verified" in harness.run_json("status")["reason"]
    harness.run("cancel", "--force", expected_exit_code=1)
    assert "lost/" in harness.run("resume", "--site", "here").stdout
    assert Counter(site for _, site in harness.execution_log) == {"lost": 2, "here": 2}

    lost_site.sshd.accept_key()
    harness.run("cancel")
    assert not find_worker_processes(harness)
    assert harness.run_json("status")["state"] == "finished"


def test_resume_failed_with_fixed_command_runs_only_failed_tasks(harness):
    harness.add_local_site()
    harness.run_to_completion(
        *make_pipeline([1, 2], make_command="[ {n} = 1 ] && echo old >part-{n}"), retries=0, expected_exit_code=1
    )
    harness.write_run_file(*make_pipeline([1, 2]), retries=0)
    harness.run("resume", "run.toml", "--failed", "--stale", "keep")
    assert read_final_output(harness) == ["old", "2"]
    assert harness.start_counts == {"make.1": 1, "make.2": 2, "merge": 1, "final": 1}

    harness.run("resume", "--redo", "make")
    assert read_final_output(harness) == ["1", "2"]
    assert harness.start_counts == {"make.1": 2, "make.2": 3, "merge": 2, "final": 2}


def test_added_rows_rerun_all_dependent_groups(harness):
    harness.add_local_site()
    harness.run_to_completion(*make_pipeline([2, 3]))
    harness.write_run_file(*make_pipeline([1, 2, 3]))
    harness.run("resume", "run.toml")
    assert read_final_output(harness) == ["1", "2", "3"]
    assert harness.start_counts == {"make.1": 1, "make.2": 1, "make.3": 1, "merge": 2, "final": 2}

    harness.write_run_file(*make_pipeline([1, 3]))
    assert '"part-2" was removed' in harness.run("resume", "run.toml").stdout
    assert read_final_output(harness) == ["1", "3"]


def test_restored_group_reruns_if_predecessor_reran_meanwhile(harness):
    harness.add_local_site()
    harness.run_to_completion(*make_pipeline([1]))
    fixed_groups = make_pipeline([1], make_command="echo new >part-{n}")
    harness.write_run_file(fixed_groups[0])
    harness.run("resume", "run.toml", "--redo", "make")
    harness.write_run_file(*fixed_groups)
    harness.run("resume", "run.toml")
    assert read_final_output(harness) == ["new"]
    assert harness.start_counts == {"make.1": 2, "merge": 2, "final": 2}


def test_added_dependency_reruns_only_tasks_that_preceded_it(harness):
    harness.add_local_site()
    first_group, last_group = (
        make_task_group("true", name="first"),
        make_task_group("true", name="last", after=["middle"]),
    )
    harness.run_to_completion(first_group, make_task_group("true", name="middle", after=["first"]), last_group)
    harness.write_run_file(first_group | {"after": ["middle"]}, make_task_group("true", name="middle"), last_group)
    harness.run("resume", "run.toml")
    assert harness.start_counts == {"first": 2, "middle": 1, "last": 1}


def test_failed_dependent_reruns_after_predecessor(harness):
    harness.add_local_site()
    harness.run_to_completion(
        *make_pipeline([1], make_command="touch part-{n}", merge_command="grep . part-1 >merged"),
        retries=0,
        expected_exit_code=1,
    )
    harness.write_run_file(*make_pipeline([1], merge_command="grep . part-1 >merged"), retries=0)
    harness.run("resume", "run.toml", "--redo", "make", "--stale", "rerun")
    assert read_final_output(harness) == ["1"]


def test_running_dependent_restarts_without_its_checkpoint(harness):
    harness.add_local_site()
    merge_command = (
        f'[ -e saved ] || cat part-* >saved; touch "$SHARED_DIR/saved"; {WAIT_FOR_RELEASE_COMMAND}; cp saved merged'
    )

    def make_checkpointed_pipeline(values):
        make_group, merge_group, last_group = make_pipeline(values, merge_command=merge_command)
        return make_group, merge_group | {"checkpoint": ["saved"]}, last_group

    start_and_kill_engine(harness, 2, *make_checkpointed_pipeline([1]))
    wait_until((harness.shared_directory / "saved").exists)
    harness.write_run_file(*make_checkpointed_pipeline([1, 2]))
    harness.start_engine("resume", "run.toml", "--yes")
    harness.wait_until(lambda: harness.start_counts["merge"] == 2)
    harness.release_tasks()
    harness.wait_for_exit()
    assert read_final_output(harness) == ["1", "2"]


def test_removed_tasks_are_stopped_and_not_counted(harness):
    harness.add_local_site()
    command = f"[ {{n}} = 1 ] || {WAIT_FOR_RELEASE_COMMAND}"
    start_and_kill_engine(
        harness,
        3,
        make_task_group(command, sweep={"n": [1, 2]}),
        make_task_group(WAIT_FOR_RELEASE_COMMAND, name="other", checkpoint=["saved"]),
    )
    harness.write_run_file(make_task_group(command, sweep={"n": [1]}))
    harness.run("resume", "run.toml")
    assert harness.get_task_states() == {"t.1": "done"}
    assert not find_worker_processes(harness)


def test_run_stopped_on_failure_stays_stopped_until_resume_failed(harness):
    harness.add_local_site(slots=1)
    harness.run_to_completion(
        make_task_group('[ -e "$SHARED_DIR/release" ]', 3), retries=0, keep_going=False, expected_exit_code=1
    )
    harness.release_tasks()
    assert "--failed" in harness.run("resume", expected_exit_code=1).stdout
    assert harness.start_counts == {"t.1": 1}
    harness.run("resume", "--failed")
    assert harness.start_counts == {"t.1": 2, "t.2": 1, "t.3": 1}


def test_resume_deselects_only_site_of_group_once_group_is_done(harness):
    harness.add_local_site("old")
    harness.add_local_site("new")
    first_group = make_task_group('[ -e "$SHARED_DIR/fixed" ]', name="first", sites=["old"], retries=0)
    second = make_task_group('[ -e "$SHARED_DIR/moved" ]', name="second", after=["first"], retries=0)
    harness.run_to_completion(first_group, second, expected_exit_code=1)
    assert "none of its `sites`" in harness.run("resume", "--failed", "--site", "new", expected_exit_code=2).stderr

    (harness.shared_directory / "fixed").touch()
    harness.run("resume", "--failed", expected_exit_code=1)
    assert (
        "none of its `sites`" in harness.run("resume", "--redo", "first", "--site", "new", expected_exit_code=2).stderr
    )

    (harness.shared_directory / "moved").touch()
    harness.run("resume", "--failed", "--site", "new")
    assert harness.get_attempts()["second"][-1]["site"] == "new"
