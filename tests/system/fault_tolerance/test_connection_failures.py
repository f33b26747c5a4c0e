"""Runs with unusual login shells, rejected credentials, lost connections and session limits."""

import random
import shutil
import signal
import subprocess
import time
from itertools import pairwise

import pytest

from tests.support.clusters import STATUS_COMMANDS, WAIT_FOR_RELEASE_COMMAND, SiteFixture, make_task_group
from tests.support.fault_tolerance import (
    assert_all_done_on_first_attempt,
)
from tests.support.servers import require_or_skip
from tests.support.servers.pbs import PbsServer
from tests.support.servers.sshd import SshServer
from tests.support.waiting import wait_until

PRINT_NOISE_COMMAND = r"/usr/bin/printf 'Welcome %s \377' $$; /bin/sh -c 'printf quota-$$-97 >&2'"


@pytest.mark.parametrize("transport", ["paramiko", "openssh"])
def test_noisy_tcsh_with_scheduler_only_in_login_profile_works(harness, tmp_path, transport):
    require_or_skip(shutil.which("tcsh"), "tcsh")
    sshd_config = 'ForceCommand exec tcsh -c "$SSH_ORIGINAL_COMMAND"'
    with (
        PbsServer(tmp_path / "pbs", real=False) as pbs,
        SshServer(tmp_path / "sshd", env={"SHELL": shutil.which("tcsh")}, extra_config=sshd_config) as sshd,
    ):
        (sshd.home / ".tcshrc").write_text(f"{PRINT_NOISE_COMMAND}\n")
        harness.sites.append(SiteFixture("pbs", "pbs", pbs, sshd, tmp_path))
        harness.sites[0].config["transport"] = transport
        (harness.work_directory / "in").write_bytes(data := random.Random(0).randbytes(100_000))
        harness.write_run_file(make_task_group("cp in out-{n}", 2, inputs=["in"], outputs=["out-{n}"]))
        harness.start_engine()
        harness.wait_for_output("cannot be found on the site, even in a login shell")
        assert "qsub" in harness.engine_output

        (sshd.home / "login").write_text(f"{PRINT_NOISE_COMMAND}\nsetenv PATH {pbs.env['PATH']}\n")
        (sshd.home / "login").rename(sshd.home / ".login")
        harness.wait_for_exit()
        assert (
            (harness.work_directory / "out-1").read_bytes() == (harness.work_directory / "out-2").read_bytes() == data
        )
        assert_all_done_on_first_attempt(harness, 2)
        assert sshd.count_logins() == 1


def test_startup_files_that_alter_shell_and_tool_options_have_no_effect(harness, tmp_path):
    with SshServer(tmp_path / "sshd", extra_config='ForceCommand cd && . ./rc && eval "$SSH_ORIGINAL_COMMAND"') as sshd:
        (sshd.home / "rc").write_text("""
            echo 'echo noise' >noise
            export BASH_ENV=$PWD/noise CDPATH=/tmp:. TMOUT=1 TAR_OPTIONS=--exclude=in POSIXLY_CORRECT=1
            cd /tmp; set -euC; export SHELLOPTS
        """)
        harness.sites.append(SiteFixture("remote", "local", None, sshd, tmp_path))
        (harness.work_directory / "in").write_text("content")
        harness.run_to_completion(make_task_group("cp in out-{n}", 2, inputs=["in"], outputs=["out-{n}"]))
    assert (harness.work_directory / "out-2").read_text() == "content"
    assert_all_done_on_first_attempt(harness, 2)


@pytest.mark.parametrize("suspend_seconds", [4, pytest.param(130, marks=pytest.mark.long)])
def test_engine_collects_results_after_suspend(harness, suspend_seconds):
    site = harness.add_site("pbs")
    site.config["pack"] = False
    harness.write_run_file(
        make_task_group(f"{WAIT_FOR_RELEASE_COMMAND}; echo {{n}} >out-{{n}}", 6, outputs=["out-{n}"]),
        give_up_after="3s",
    )
    harness.start_engine()
    harness.wait_for_starts(4)
    harness.engine.send_signal(signal.SIGSTOP)
    resume_time = time.monotonic() + suspend_seconds
    site.sshd.drop_connections()
    harness.release_tasks()
    wait_until(lambda: not site.server.list_jobs() and time.monotonic() > resume_time, suspend_seconds + 60)
    harness.engine.send_signal(signal.SIGCONT)
    harness.wait_for_exit()
    assert len(list(harness.work_directory.glob("out-*"))) == 6
    assert_all_done_on_first_attempt(harness, 6)


def test_rejected_key_is_tried_once_and_other_sites_continue(harness):
    remote = harness.add_site("local", "remote")
    harness.add_local_site(slots=1)
    harness.write_run_file(
        make_task_group(WAIT_FOR_RELEASE_COMMAND, name="remote", sites=["remote"]),
        make_task_group(WAIT_FOR_RELEASE_COMMAND, 4, "local_only", sites=["here"]),
    )
    harness.start_engine()
    harness.wait_for_starts(2)
    remote.sshd.refuse_key()
    remote.sshd.drop_connections()
    harness.wait_for_output("remote needs login")
    harness.release_tasks()
    harness.wait_for_task_count("done", 4)
    assert harness.get_site_status("remote")["needs_login"]
    assert (remote.sshd.count_logins(), remote.sshd.count_failed_logins()) == (1, 1)

    remote.sshd.accept_key()
    harness.start_in_terminal("login", "remote").wait()
    harness.wait_for_exit()
    assert_all_done_on_first_attempt(harness, 5)


def test_existing_control_master_is_reused_and_left_open(harness):
    remote = harness.add_site("local", "remote")
    remote.config["transport"] = "openssh"
    remote.sshd.configure_client(ControlPath=harness.shared_directory / "master")
    with subprocess.Popen(
        ["ssh", "-F", remote.sshd.ssh_config, "-NM", remote.sshd.host], stdin=subprocess.DEVNULL
    ) as master:
        try:
            wait_until((harness.shared_directory / "master").exists)
            remote.sshd.refuse_key()
            harness.run_to_completion(make_task_group("true", 3))
            assert master.poll() is None
        finally:
            master.terminate()
    assert (remote.sshd.count_logins(), remote.sshd.count_failed_logins()) == (1, 0)


def test_killed_remote_shell_needs_no_new_login(harness):
    remote = harness.add_site("local", "remote")
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND))
    harness.start_engine()
    harness.wait_for_starts(1)
    remote.sshd.refuse_key()
    assert remote.sshd.kill_sessions()
    harness.wait_for_output("remote is connected")
    harness.release_tasks()
    harness.wait_for_exit()
    assert (remote.sshd.count_logins(), remote.sshd.count_failed_logins()) == (1, 0)


@pytest.mark.parametrize(
    ("scheduler", "pack", "min_seconds"), [("pbs", True, 4), pytest.param("slurm", False, 60, marks=pytest.mark.long)]
)
def test_login_and_query_counts_do_not_grow_with_task_count(harness, scheduler, pack, min_seconds):
    site = harness.add_site(scheduler)
    site.config |= {"pack": pack, "slots": 4 if pack else 100}
    del site.config["status_interval"]
    site.wrap_command(STATUS_COMMANDS[scheduler], 'echo >>"$SITE_DIR/queries"; real "$@"')

    def measure_run(task_count, min_duration_seconds):
        """Return the status query count and the duration of a run that one task keeps open."""
        login_count, start_count = site.sshd.count_logins(), harness.start_counts.total()
        earlier_query_count = len(site.read_wrapper_log("queries"))
        harness.write_run_file(make_task_group(f"[ {{n}} != 1 ] || {WAIT_FOR_RELEASE_COMMAND}", task_count))
        harness.start_engine()
        harness.wait_for_starts(start_count + 1)
        started_at = time.monotonic()
        harness.wait_until(
            lambda: (
                harness.start_counts.total() == start_count + task_count
                and time.monotonic() > started_at + min_duration_seconds
            ),
            900,
        )
        duration_seconds = time.monotonic() - started_at
        query_count = len(site.read_wrapper_log("queries")) - earlier_query_count
        harness.release_tasks()
        harness.wait_for_exit()
        harness.release_file.unlink()
        print(f"{task_count} tasks: {query_count} queries in {duration_seconds:.1f} s")
        assert site.sshd.count_logins() - login_count == 1
        return query_count, duration_seconds

    large_run_query_count, duration_seconds = measure_run(1000, min_seconds)
    small_run_query_count, _ = measure_run(10, duration_seconds + 1)
    assert large_run_query_count <= small_run_query_count


def test_reconnection_backs_off_exponentially(harness):
    remote = harness.add_site("local", "remote")
    harness.write_run_file(make_task_group(WAIT_FOR_RELEASE_COMMAND))
    harness.start_engine()
    harness.wait_for_starts(1)
    remote.sshd.configure_client(ProxyCommand=f"sh -c 'date +%%s.%%N >>{remote.directory}/connections'")
    remote.sshd.drop_connections()
    harness.wait_until(lambda: len(remote.read_wrapper_log("connections")) >= 4)
    remote.sshd.configure_client()
    intervals = [later - earlier for earlier, later in pairwise(map(float, remote.read_wrapper_log("connections")))]
    assert all(interval > 0.5 * 1.5**index for index, interval in enumerate(intervals)), intervals


@pytest.mark.parametrize("exceeds_timeout", [False, pytest.param(True, marks=pytest.mark.long)])
def test_hanging_status_command_blocks_no_task(harness, exceeds_timeout):
    site = harness.add_site("pbs")
    site.wrap_command(
        "qstat", 'while [ -e "$SITE_DIR/broken" ]; do echo >>"$SITE_DIR/hung"; sleep 0.2; done; real "$@"'
    )
    harness.add_local_site(slots=1)
    last_group = make_task_group(
        'until [ -e "$SHARED_DIR/last" ]; do sleep 0.1; done', name="last", sites=["here"], after=["t", "local_only"]
    )
    harness.write_run_file(
        make_task_group(WAIT_FOR_RELEASE_COMMAND, 4, sites=["pbs"]),
        make_task_group(WAIT_FOR_RELEASE_COMMAND, 3, "local_only", sites=["here"]),
        last_group,
    )
    harness.start_engine()
    harness.wait_for_starts(5)
    (site.directory / "broken").touch()
    harness.wait_until(lambda: site.read_wrapper_log("hung"))
    if exceeds_timeout:
        harness.wait_until(lambda: "the status query failed" in harness.engine_output, 120)
    harness.release_tasks()
    harness.wait_for_task_count("done", 7)
    (site.directory / "broken").unlink()
    (harness.shared_directory / "last").touch()
    harness.wait_for_exit()
    assert_all_done_on_first_attempt(harness, 8)
    assert site.sshd.count_logins() == 1


def test_login_node_outage_fails_no_task(harness):
    site = harness.add_site("pbs")
    harness.add_local_site(slots=1)
    harness.write_run_file(
        make_task_group(WAIT_FOR_RELEASE_COMMAND, 6, sites=["pbs"]),
        make_task_group(WAIT_FOR_RELEASE_COMMAND, 3, "local_only", sites=["here"]),
    )
    harness.start_engine()
    harness.wait_for_starts(5)
    site.sshd.stop()
    harness.release_tasks()
    harness.wait_for_task_count("done", 3)
    assert "unreachable" in harness.get_site_status("pbs")["reason"]
    site.sshd.start()
    harness.wait_for_exit()
    assert_all_done_on_first_attempt(harness, 9)


def test_session_limit_error_is_reported(harness, tmp_path):
    with SshServer(tmp_path / "sshd", extra_config="MaxSessions 1") as sshd:
        harness.sites.append(SiteFixture("remote", "local", None, sshd, tmp_path))
        harness.sites[0].config["transport"] = "openssh"
        harness.write_run_file(make_task_group("touch out", outputs=["out"]))
        harness.start_engine()
        harness.wait_for_output("Session open refused")


def test_single_session_limit_needs_few_logins(harness, tmp_path):
    with SshServer(tmp_path / "sshd", extra_config="MaxSessions 1") as sshd:
        harness.sites.append(SiteFixture("remote", "local", None, sshd, tmp_path))
        (harness.work_directory / "in").write_text("content")
        harness.run_to_completion(make_task_group("cp in out-{n}", 20, inputs=["in"], outputs=["out-{n}"]))
        assert sshd.count_logins() < 10
    assert_all_done_on_first_attempt(harness, 20)
