"""Starting, controlling and detaching from a live run."""

import os
import signal

from click.testing import CliRunner

from sitepilot.cli.commands.inspection import print_logs
from sitepilot_engine.api.run_handle import RunHandle
from tests.support.cli_runner import CTRL_C
from tests.support.waiting import wait_until


def test_run_refuses_existing_run_directory(cli):
    cli.write_config("true")
    assert "3 of 3 done" in cli.run("run", "run.toml", "--run", "run").stdout
    assert "resume" in cli.run("run", "run.toml", "--run", "run", expected_exit_code=2).stderr


def test_resume_failed_retries_failed_tasks(cli):
    cli.write_config(f"test -e {cli.release_file}")
    cli.run("run", "run.toml", expected_exit_code=1)
    cli.release_tasks()
    assert "3 of 3 done" in cli.run("resume", "--failed").stdout


def test_control_subcommands_apply_to_headless_run(cli):
    cli.write_blocking_config(task_count=3, slot_count=1)
    process = cli.start("run", "run.toml")
    cli.wait_for_task_count("running", 1)
    assert '"here"' in cli.run("freeze", "hree", expected_exit_code=2).stderr
    cli.run("freeze", "here", "--for", "30m")
    cli.run("retries", "4")
    cli.run("pause")
    status = cli.run_json("status")
    assert (status["state"], status["sites"]["here"]["state"], status["policy"]["retries"]) == ("paused", "frozen", 4)
    cli.run("unpause")
    cli.run("thaw", "here")
    cli.run("slots", "here", "3")
    cli.wait_for_task_count("running", 3)
    cli.run("kill", "fit.2")
    cli.wait_for_task_count("cancelled", 1)
    cli.run("retry", "fit.2")
    cli.wait_for_task_count("running", 3)
    follower = cli.start("logs", "fit.1", "--follow")
    assert follower.stdout.readline() == "begun\n"
    cli.release_tasks()
    assert follower.communicate(timeout=30)[0] == "ended\n"
    assert process.wait(30) == 0


def test_logs_follow_prints_last_lines_if_run_ends_between_reads(cli, monkeypatch):
    cli.write_blocking_config(task_count=1)
    process = cli.start("run", "run.toml", "--run", "run")
    cli.wait_for_task_count("running", 1)
    original_read_log = RunHandle.read_log

    def read_log_then_finish_run(*args):
        chunk = original_read_log(*args)
        if chunk.end_offset and not chunk.data:
            cli.release_tasks()
            process.wait(30)
        return chunk

    monkeypatch.setattr(RunHandle, "read_log", read_log_then_finish_run)
    result = CliRunner().invoke(print_logs, ["fit.1", "--follow", "--run", cli.work_directory / "run"])
    assert result.output == "begun\nended\n"


def test_closed_stdout_pipe_does_not_stop_run(cli):
    cli.write_config("true")
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    process = cli.start("run", "run.toml", stdout=write_fd)
    os.close(write_fd)
    assert process.communicate(timeout=30)[1] == ""
    assert process.returncode == 0


def test_sigterm_keeps_jobs_until_cancel(cli):
    cli.write_blocking_config()
    process = cli.start("run", "run.toml")
    cli.wait_for_task_count("running", 3)
    process.send_signal(signal.SIGTERM)
    assert "may still be on the sites" in process.communicate(timeout=30)[0]
    assert process.returncode == 3
    cli.run("cancel")
    assert cli.run_json("status")["tasks"]["running"] == 0


def test_ctrl_c_prompts_and_second_ctrl_c_cancels(cli):
    cli.write_blocking_config()
    terminal = cli.start_in_terminal("run", "run.toml", "--headless")
    terminal.wait_for_text("3 running")
    terminal.send_keys(CTRL_C)
    terminal.wait_for_text("[d]etach")
    assert cli.run_json("status")["state"] == "running"
    terminal.send_keys(CTRL_C)
    assert terminal.wait() == 3
    status = cli.run_json("status")
    assert (status["state"], status["tasks"]["running"]) == ("stopped", 0)


def test_stay_choice_waits_for_run_to_finish(cli):
    cli.write_blocking_config()
    terminal = cli.start_in_terminal("run", "run.toml", "--headless")
    terminal.wait_for_text("3 running")
    terminal.send_keys(CTRL_C)
    terminal.wait_for_text("[d]etach")
    terminal.send_keys("s\n")
    cli.release_tasks()
    assert terminal.wait() == 0


def test_detached_run_continues_in_background(cli):
    cli.write_blocking_config(task_count=6)
    terminal = cli.start_in_terminal("run", "run.toml", "--headless")
    terminal.wait_for_text("3 running")
    terminal.send_keys(CTRL_C)
    terminal.wait_for_text("[d]etach")
    terminal.send_keys("d\n")
    assert terminal.wait() == 3
    assert b"If this machine sleeps" in terminal.output
    cli.release_tasks()
    wait_until(lambda: cli.run_json("status")["state"] == "finished")
    assert cli.run_json("status")["tasks"]["done"] == 6


def test_run_refuses_duplicate_of_active_run(cli):
    cli.write_blocking_config()
    first_process = cli.start("run", "run.toml")
    cli.wait_for_task_count("running", 3)
    assert "`sitepilot attach`" in cli.run("run", "run.toml", expected_exit_code=2).stderr
    first_process.terminate()
    first_process.wait()
    assert "`sitepilot resume`" in cli.run("run", "run.toml", expected_exit_code=2).stderr
    cli.run("cancel")
    cli.release_tasks()
    cli.run("run", "run.toml")
    assert len(cli.run_json("runs")) == 2
