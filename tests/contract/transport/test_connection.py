import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.transport.interface import ConnectionFailure, LoginRequiredError
from sitepilot_engine.transport.remote_shell import RemoteShell
from sitepilot_engine.transport.ssh.openssh import OpenSshTransport
from sitepilot_engine.transport.stream import ScriptStream
from tests.support.servers import require_or_skip
from tests.support.transport import ScriptedPrompter, assert_transport_works, is_process_running
from tests.support.waiting import wait_until

STARTUP_OUTPUT_SCRIPT = "printf '0 \\377\\036 42'\nprintf 'quota 99%%' >/dev/stderr\nhead -c 200000 /dev/zero\n"


def get_connection_error(transport):
    """Assert that `transport.connect` raises a retryable ConnectionFailure, and return its message."""
    with pytest.raises(ConnectionFailure) as error_info:
        transport.connect(ScriptedPrompter())
    assert not isinstance(error_info.value, LoginRequiredError)
    return str(error_info.value)


def test_channels_share_one_login(sshd, create_ssh_transport):
    transport = create_ssh_transport(sshd)
    assert_transport_works(transport)
    assert_transport_works(transport)
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda number: RemoteShell(transport).run(f"echo {number}", 30), range(6))
        assert [int(reply.stdout) for reply in results] == list(range(6))
    assert (sshd.count_logins(), sshd.count_failed_logins()) == (1, 0)


def test_only_connect_replaces_lost_connection(sshd, create_ssh_transport, capfd):
    transport = create_ssh_transport(sshd)
    transport.connect(ScriptedPrompter())
    shell = RemoteShell(transport)
    sshd.drop_connections()
    with pytest.raises(ConnectionFailure):
        shell.run("true", 30)
    with pytest.raises(ConnectionFailure):
        RemoteShell(transport)
    assert sshd.count_logins() == 1
    sshd.stop()
    assert "refused" in get_connection_error(transport)
    sshd.start()
    assert_transport_works(transport)
    assert capfd.readouterr() == ("", "")


def test_keepalive_detects_network_partition(start_sshd, create_ssh_transport):
    sshd = start_sshd(round_trip_seconds=0)
    sshd.configure_client(ServerAliveInterval=1, ServerAliveCountMax=1)
    transport = create_ssh_transport(sshd)
    transport.connect(ScriptedPrompter())
    shell = RemoteShell(transport)
    sshd.relay.forwarding_enabled.clear()
    with pytest.raises(ConnectionFailure, match=r"lost|exited"):
        shell.run("true", 60)
    sshd.configure_client(ConnectTimeout=1)
    get_connection_error(transport)


def test_close_interrupts_connect(start_sshd, create_ssh_transport):
    sshd = start_sshd(round_trip_seconds=0)
    sshd.configure_client(ConnectTimeout=40)
    sshd.relay.forwarding_enabled.clear()
    transport = create_ssh_transport(sshd)
    with ThreadPoolExecutor() as pool:
        connect_future = pool.submit(transport.connect, ScriptedPrompter())
        wait_until(lambda: "Connection from" in sshd.log.read_text())
        transport.close()
        assert isinstance(connect_future.exception(30), ConnectionFailure)


@pytest.mark.parametrize("login_shell", ["bash", "tcsh"])
def test_framing_ignores_banner_and_startup_output(start_sshd, create_ssh_transport, tmp_path, login_shell):
    require_or_skip(shutil.which(login_shell), login_shell)
    (tmp_path / "banner").write_text("Authorised use only\n")
    (tmp_path / "startup").write_text(STARTUP_OUTPUT_SCRIPT + f"touch {tmp_path}/was-read\n")
    force_command = f'ForceCommand exec {login_shell} -c "source {tmp_path}/startup; $SSH_ORIGINAL_COMMAND"'
    transport = create_ssh_transport(start_sshd(extra_config=f"Banner {tmp_path}/banner\n{force_command}"))
    assert_transport_works(transport)
    with ScriptStream(transport, "cat", 30) as stream:
        stream.write(bytes(range(256)))
        assert stream.finish() == CommandResult(0, bytes(range(256)))
    assert (tmp_path / "was-read").exists()


def test_shell_start_failure_reports_server_output(start_sshd, create_ssh_transport):
    transport = create_ssh_transport(start_sshd(extra_config="ForceCommand echo Your account has expired"))
    transport.connect(ScriptedPrompter())
    with pytest.raises(ConnectionFailure, match="Your account has expired"):
        RemoteShell(transport)


def test_exceeding_max_sessions_keeps_existing_channels(start_sshd, create_ssh_transport):
    sshd = start_sshd(extra_config="MaxSessions 1")
    transport = create_ssh_transport(sshd)
    transport.connect(ScriptedPrompter())
    shell = RemoteShell(transport)
    sshd.refuse_key()
    for _ in range(2):
        with pytest.raises(ConnectionFailure, match="refused"):
            RemoteShell(transport)
    assert sshd.count_failed_logins() <= 1
    assert shell.run("true", 30) == CommandResult(0)


def test_connect_follows_include_and_overrides_interactive_options(sshd, create_ssh_transport, tmp_path):
    sshd.configure_client(User="nobody", RequestTTY="force", RemoteCommand="false", LogLevel="QUIET")
    sshd.ssh_config.rename(tmp_path / "included")
    sshd.ssh_config.write_text(f"Include {tmp_path}/included\n")
    assert_transport_works(create_ssh_transport(sshd, f"{sshd.user}@{sshd.host}"))


def test_connect_accepts_paths_with_spaces(create_ssh_transport, start_sshd, tmp_path):
    sshd = start_sshd()
    key, known_hosts = sshd.key.rename(tmp_path / "my key"), sshd.known_hosts.rename(tmp_path / "my hosts")
    sshd.configure_client(IdentityFile=f'"{key}"', UserKnownHostsFile=f'/dev/null "{known_hosts}"')
    assert_transport_works(create_ssh_transport(sshd))


def test_connect_reports_invalid_host_and_option(sshd, create_ssh_transport):
    assert "is not a valid host" in get_connection_error(create_ssh_transport(sshd, "-V"))
    sshd.configure_client(Prot=22)
    assert "prot" in get_connection_error(create_ssh_transport(sshd))


def test_connect_uses_proxy_jump(start_sshd, create_ssh_transport):
    sshd, jump_hosts = start_sshd(), [start_sshd(f"jump{number}") for number in range(2)]
    sshd.configure_client(
        ProxyJump=",".join(f"{jump_host.user}@{jump_host.host}:{jump_host.port}" for jump_host in jump_hosts)
    )
    sshd.ssh_config.write_text("".join(server.ssh_config.read_text() for server in [sshd, *jump_hosts]))
    transport = create_ssh_transport(sshd)
    jump_hosts[0].known_hosts.write_text("")
    assert_transport_works(transport, "yes")
    assert [server.count_logins() for server in [sshd, *jump_hosts]] == [1, 1, 1]
    transport.close()
    jump_hosts[-1].refuse_key()
    with pytest.raises(LoginRequiredError, match="Permission denied"):
        transport.connect(ScriptedPrompter())
    jump_hosts[-1].stop()
    get_connection_error(transport)


def test_connect_uses_proxy_command(start_sshd, create_ssh_transport):
    sshd, jump_host = start_sshd(), start_sshd("jump")
    sshd.configure_client(ProxyCommand=f"ssh -F {jump_host.ssh_config} -W %h:%p jump")
    assert_transport_works(create_ssh_transport(sshd))
    assert jump_host.count_logins() == 1
    sshd.configure_client(ProxyCommand="sh -c 'echo the VPN is down >&2'")
    assert "the VPN is down" in get_connection_error(create_ssh_transport(sshd))


def test_openssh_uses_existing_master_and_leaves_it_running(sshd, short_directory):
    sshd.configure_client(ControlPath=short_directory / "%C")
    with subprocess.Popen(["ssh", "-F", sshd.ssh_config, "-MN", sshd.host]) as master:
        try:
            wait_until(lambda: list(short_directory.iterdir()))
            sshd.refuse_key()
            for _ in range(2):
                with closing(OpenSshTransport(sshd.host, str(sshd.ssh_config))) as transport:
                    assert_transport_works(transport)
            assert sshd.count_logins() == 1
        finally:
            master.terminate()


def test_private_master_exits_when_engine_is_killed(sshd, short_directory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(short_directory))
    program = """if True:
        import sys
        from sitepilot_engine.transport.ssh.openssh import OpenSshTransport
        transport = OpenSshTransport(*sys.argv[1:])
        transport.connect(input)
        print(flush=True)
        input()
    """
    command = [sys.executable, "-c", program, sshd.host, sshd.ssh_config]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as engine:
        engine.stdout.readline()
        [control_path] = short_directory.glob("*/master")
        check_result = subprocess.run(
            ["ssh", "-F", sshd.ssh_config, "-S", control_path, "-Ocheck", sshd.host], capture_output=True
        )
        pid = check_result.stderr.partition(b"pid=")[2].strip(b")\r\n")
        assert is_process_running(pid)
        engine.kill()
    wait_until(lambda: not is_process_running(pid) and not list(short_directory.iterdir()))
