import os
import shutil
import subprocess
from pathlib import Path

import pytest

from sitepilot_engine.transport.interface import LoginRequiredError
from sitepilot_engine.transport.ssh.paramiko_client.transport import ParamikoTransport
from tests.support.servers import require_or_skip
from tests.support.servers.sshd import SshServer, generate_key_pair
from tests.support.transport import ScriptedPrompter, assert_transport_works
from tests.support.waiting import wait_until

SECRET = "sésame 123"


@pytest.fixture
def add_agent_key(short_directory, monkeypatch):
    """Start a private ssh-agent and yield a function that adds a key to it."""
    socket_path = short_directory / "agent"
    monkeypatch.setenv("SSH_AUTH_SOCK", str(socket_path))
    askpass = short_directory / "askpass"  # logs each request for confirmation, and declines it
    askpass.write_text(f"#!/bin/sh\necho declined >>{short_directory}/confirmations\nexit 1\n")
    askpass.chmod(0o755)
    env = os.environ | {"SSH_ASKPASS": str(askpass), "SSH_ASKPASS_REQUIRE": "force"}
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket_path], stdout=subprocess.DEVNULL, env=env) as process:
        wait_until(lambda: subprocess.run(["ssh-add", "-l"], capture_output=True).returncode == 1)
        yield lambda key, *options: subprocess.run(["ssh-add", "-q", *options, key], check=True)
        process.terminate()


@pytest.fixture
def start_password_sshd(short_directory, exit_stack):
    """A factory of servers whose account has a password, and exists only in sshd's mount namespace."""
    require_or_skip(os.getuid() == 0 and shutil.which("unshare"), "root, and unshare")
    require_or_skip(subprocess.run(["unshare", "-m", "true"]).returncode == 0, "mount namespaces")

    def start_server(extra_config):
        digest = subprocess.check_output(["openssl", "passwd", "-6", "-stdin"], input=SECRET, text=True).strip()
        sshd_accounts = [line for line in Path("/etc/passwd").read_text().splitlines() if "sshd" in line]
        accounts = [*sshd_accounts, "root:x:0:0::/:/bin/sh", "guest:x:54321:54321::/:/bin/sh\n"]
        (short_directory / "passwd").write_text("\n".join(accounts))
        (short_directory / "shadow").write_text(f"guest:{digest}:20000::::::\n")
        (short_directory / "pam.d").mkdir()
        pam_config = (
            "auth required pam_unix.so nodelay\naccount required pam_permit.so\nsession required pam_permit.so\n"
        )
        (short_directory / "pam.d/sshd").write_text(pam_config)
        sshd = SshServer(short_directory / "sshd", extra_config=f"AllowUsers guest\n{extra_config}")
        mounts = "".join(
            f"mount --bind {short_directory}/{name} /etc/{name} && " for name in ("passwd", "shadow", "pam.d")
        )
        sshd.launcher = ["unshare", "-m", "sh", "-c", mounts + 'exec "$@"', "sh"]
        sshd.configure_client(User="guest")
        return exit_stack.enter_context(sshd)

    return start_server


def test_connect_tries_rejected_key_once(sshd, create_ssh_transport):
    sshd.refuse_key()
    transport = create_ssh_transport(sshd)
    with pytest.raises(LoginRequiredError, match="publickey"):
        transport.connect(ScriptedPrompter())
    wait_until(lambda: sshd.count_failed_logins() == 1)
    sshd.accept_key()
    assert_transport_works(transport)


@pytest.mark.parametrize("key_type", ["ed25519", "ecdsa", "rsa"])
def test_connect_prompts_for_passphrase_of_encrypted_key(sshd, create_ssh_transport, tmp_path, key_type):
    sshd.authorized_keys.write_text(generate_key_pair(tmp_path / "key", key_type, SECRET))
    sshd.configure_client(IdentityFile=tmp_path / "key")
    for prompter in (ScriptedPrompter(), ScriptedPrompter("wrong")):
        with pytest.raises(LoginRequiredError):
            create_ssh_transport(sshd).connect(prompter)
        assert prompter.prompts[0].is_secret
    assert_transport_works(create_ssh_transport(sshd), SECRET)


def test_paramiko_reconnects_with_cached_decrypted_key(sshd, tmp_path):
    sshd.authorized_keys.write_text(generate_key_pair(tmp_path / "key", passphrase=SECRET))
    sshd.configure_client(IdentityFile=tmp_path / "key")
    transport = ParamikoTransport(sshd.host, str(sshd.ssh_config))
    for responses in ([SECRET], []):
        assert_transport_works(transport, *responses)
        transport.close()


@pytest.mark.parametrize("key_type", ["ed25519", "rsa"])
def test_connect_tries_identity_file_before_other_agent_keys(
    sshd, create_ssh_transport, add_agent_key, tmp_path, key_type
):
    generate_key_pair(tmp_path / "other")
    sshd.authorized_keys.write_text(generate_key_pair(tmp_path / "key", key_type))
    add_agent_key(tmp_path / "other")
    add_agent_key(tmp_path / "key")
    (tmp_path / "key").unlink()
    sshd.configure_client(IdentityFile=tmp_path / "key", IdentitiesOnly="no", IdentityAgent="SSH_AUTH_SOCK")
    assert_transport_works(create_ssh_transport(sshd))
    assert sshd.count_failed_logins() == 0
    sshd.configure_client(IdentitiesOnly="no", IdentityAgent=os.environ["SSH_AUTH_SOCK"])
    assert_transport_works(create_ssh_transport(sshd))
    sshd.configure_client(IdentitiesOnly="no")
    with pytest.raises(LoginRequiredError):
        create_ssh_transport(sshd).connect(ScriptedPrompter())


@pytest.mark.parametrize("is_authorized", [False, True])
def test_connect_skips_agent_key_that_cannot_sign(
    sshd, create_ssh_transport, add_agent_key, tmp_path, short_directory, is_authorized
):
    declined_key = generate_key_pair(tmp_path / "declined")
    sshd.authorized_keys.write_text(declined_key * is_authorized + generate_key_pair(tmp_path / "key"))
    add_agent_key(tmp_path / "declined", "-c")
    sshd.configure_client(IdentityFile=tmp_path / "missing", IdentitiesOnly="no", IdentityAgent="SSH_AUTH_SOCK")
    with pytest.raises(LoginRequiredError):
        create_ssh_transport(sshd).connect(ScriptedPrompter())
    add_agent_key(tmp_path / "key")
    assert_transport_works(create_ssh_transport(sshd))
    assert (short_directory / "confirmations").exists() == is_authorized


def test_disconnect_during_authentication_raises_login_required(start_sshd, create_ssh_transport):
    sshd = start_sshd(extra_config="MaxAuthTries 1")
    sshd.refuse_key()
    with pytest.raises(LoginRequiredError, match="Too many authentication failures"):
        create_ssh_transport(sshd).connect(ScriptedPrompter())


@pytest.mark.parametrize("key_type", ["ed25519", "rsa"])
def test_connect_uses_adjacent_configured_or_agent_certificate(
    start_sshd, create_ssh_transport, add_agent_key, tmp_path, key_type
):
    generate_key_pair(tmp_path / "ca")
    generate_key_pair(key := tmp_path / "key", key_type)
    sshd = start_sshd(extra_config=f"TrustedUserCAKeys {tmp_path}/ca.pub")
    subprocess.run(["ssh-keygen", "-qs", "ca", "-I", "me", "-n", sshd.user, "key.pub"], cwd=tmp_path, check=True)
    sshd.configure_client(IdentityFile=key)
    assert_transport_works(create_ssh_transport(sshd))
    add_agent_key(key)
    sshd.configure_client(IdentityFile=key, CertificateFile=Path(f"{key}-cert.pub").rename(tmp_path / "today"))
    assert_transport_works(create_ssh_transport(sshd))
    sshd.configure_client(IdentitiesOnly="no", IdentityAgent="SSH_AUTH_SOCK")
    sshd.refuse_key()
    assert_transport_works(create_ssh_transport(sshd))


@pytest.mark.parametrize(
    "extra_config",
    [
        "PasswordAuthentication yes\nPubkeyAuthentication no",
        "PasswordAuthentication yes\nAuthenticationMethods password,publickey",
        "UsePAM yes\nKbdInteractiveAuthentication yes\nAuthenticationMethods publickey,keyboard-interactive",
    ],
    ids=["password", "password then key", "key then code"],
)
def test_connect_tries_password_once_and_does_not_store_it(start_password_sshd, create_ssh_transport, extra_config):
    sshd = start_password_sshd(extra_config)
    transport = create_ssh_transport(sshd)
    with pytest.raises(LoginRequiredError, match=r"no response to the prompt.*assword"):
        transport.connect(ScriptedPrompter())
    assert sshd.count_failed_logins() == 0

    prompter = ScriptedPrompter("wrong", SECRET)
    with pytest.raises(LoginRequiredError):
        transport.connect(prompter)
    assert [prompt.is_secret for prompt in prompter.prompts] == [True]
    wait_until(lambda: sshd.count_failed_logins() == 1)

    for _ in range(2):
        assert_transport_works(transport, SECRET)
        transport.close()
