"""Login prompts reach the terminal, and the responses are neither echoed nor stored."""

import pytest

from tests.support.servers.sshd import SshServer, generate_key_pair
from tests.support.waiting import wait_until

PASSPHRASE = "open sesame"


@pytest.fixture
def locked_sshd(cli, tmp_path):
    with SshServer(tmp_path / "sshd") as sshd:
        key_path = tmp_path / "locked_key"
        sshd.authorized_keys.write_text(generate_key_pair(key_path, passphrase=PASSPHRASE))
        sshd.configure_client(IdentityFile=key_path)
        (cli.work_directory / "run.toml").write_text(f"""
            [policy]
            give_up_after = "1m"
            [sites.far]
            scheduler = "local"
            {sshd.site_toml}
            [[tasks]]
            name = "fit"
            command = "echo begun >&2; until [ -e {cli.release_file} ]; do sleep 0.05; done; exit 1"
            retries = 0
        """)
        yield sshd
        cli.release_tasks()


def enter_passphrase(terminal):
    terminal.wait_for_text("assphrase")
    terminal.send_keys(f"{PASSPHRASE}\n")


def test_headless_run_prompts_on_its_terminal(cli, locked_sshd):
    cli.release_tasks()
    terminal = cli.start_in_terminal("run", "run.toml", "--headless", "--run", "run")
    enter_passphrase(terminal)
    assert terminal.wait() == 1
    stored_contents = [file.read_bytes() for file in (cli.work_directory / "run").rglob("*") if file.is_file()]
    assert not any(PASSPHRASE.encode() in content for content in [terminal.output, *stored_contents])

    result = cli.run("logs", "fit")
    assert result.stdout == "begun\n"
    assert "cannot be read from its site" in result.stderr


def test_login_supplies_passphrase_to_run_without_terminal(cli, locked_sshd):
    process = cli.start("run", "run.toml")
    wait_until(lambda: cli.run_json("runs") and cli.run_json("status")["sites"]["far"]["needs_login"])

    locked_sshd.authorized_keys.rename(backup_path := locked_sshd.directory / "authorized_keys.backup")
    terminal = cli.start_in_terminal("login", "far")
    enter_passphrase(terminal)
    assert terminal.wait() == 1
    assert b"Not logged in" in terminal.output

    backup_path.rename(locked_sshd.authorized_keys)
    terminal = cli.start_in_terminal("login", "far")  # the engine still holds the key that was unlocked
    assert terminal.wait() == 0
    cli.wait_for_task_count("running", 1)
    cli.release_tasks()
    assert "ALERT far needs login" in process.communicate(timeout=30)[0]
