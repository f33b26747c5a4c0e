"""Login prompts and unreachable sites in the console, with a real sshd."""

import subprocess

from tests.support.servers.sshd import SshServer
from tests.support.tui_driver import open_console
from tests.support.tui_runs import RunFixture

PASSPHRASE = "xq-pX9z"  # each of its letters is also a command


def build_run_toml(sshd, command):
    return f"""
        [sites.remote]
        {sshd.site_toml}
        workdir = "{sshd.home}/work"
        [[tasks]]
        name = "one"
        command = "{command}"
    """


async def test_login_dialog_prompts_for_host_key_and_passphrase(tmp_path):
    with SshServer(tmp_path / "sshd") as sshd, RunFixture(tmp_path) as run_fixture:
        sshd.known_hosts.write_text("")
        subprocess.run(["ssh-keygen", "-q", "-p", "-N", PASSPHRASE, "-f", sshd.key], check=True, capture_output=True)
        run_handle = run_fixture.start_run(build_run_toml(sshd, "true"))
        async with open_console(run_handle, is_owner=True) as console:
            await console.wait_for_text("Log in to remote", "SHA256")
            await console.press_keys("escape")
            await console.wait_for_text("needs login", "L log in")
            await console.press_keys("L")
            await console.wait_for_text("Log in to remote", "SHA256")
            await console.submit_text("yes")
            await console.wait_until(lambda: "passphrase" in console.screen_text.lower())
            await console.press_keys(*PASSPHRASE)
            await console.wait_for_text("•" * len(PASSPHRASE))
            await console.press_keys("enter")
            await console.wait_for_text("1 of 1 done")
    stored_contents = (file.read_bytes() for file in run_handle.path.rglob("*") if file.is_file())
    assert not any(PASSPHRASE.encode() in data for data in stored_contents)


async def test_remote_log_is_followed_and_unreachable_site_is_stale(tmp_path):
    with SshServer(tmp_path / "sshd") as sshd, RunFixture(tmp_path) as run_fixture:
        run_handle = run_fixture.start_run(
            build_run_toml(sshd, f"echo remote output >&2; until test -e {tmp_path}/release; do sleep 0.1; done")
        )
        async with open_console(run_handle, is_owner=True) as console:
            try:
                await console.wait_for_text("remote output")
                await console.press_keys("q")
                await console.wait_for_text("If this machine sleeps", "queued work: remote")
                await console.press_keys("escape")
                sshd.stop()
                await console.wait_for_text("? stale ", "remote output")
                await console.press_keys("4")
                await console.wait_for_text("Jobs")
            finally:
                (tmp_path / "release").touch()
                sshd.stop()
                sshd.start()
