"""Which SSH transport the default selects, and what an explicit "paramiko" refuses."""

import os
import subprocess
from contextlib import closing

import pytest

from sitepilot_engine.model.plan import Site
from sitepilot_engine.transport.factory import create_transport
from sitepilot_engine.transport.interface import LoginRequiredError
from sitepilot_engine.transport.ssh.config import SshConfig
from sitepilot_engine.transport.ssh.options import find_security_options, requires_openssh
from tests.support.transport import ScriptedPrompter, assert_transport_works
from tests.support.waiting import wait_until


@pytest.fixture
def create_site_transport(exit_stack):
    def create(server, **site_keys):
        site = Site(name="s", host=server.host, ssh_config=str(server.ssh_config), **site_keys)
        return exit_stack.enter_context(closing(create_transport(site)))

    return create


def load_config(directory, text):
    (directory / "config").write_text(f"IdentityFile {directory}/key\n{text}\n")
    return SshConfig("127.0.0.1", str(directory / "config"))


@pytest.mark.parametrize(
    "option",
    [
        "RevokedHostKeys /dev/null",
        "KnownHostsCommand /bin/true",
        "CheckHostIP yes",
        "VerifyHostKeyDNS yes",
        "RequiredRSASize 4096",
        "Ciphers aes256-ctr",
        "MACs -hmac-sha1",
        "KexAlgorithms curve25519-sha256",
        "HostKeyAlgorithms ssh-ed25519",
        "CASignatureAlgorithms ssh-ed25519",
        "RekeyLimit 1M",
        "BindAddress 127.0.0.1",
    ],
)
def test_security_option_requires_openssh(tmp_path, option):
    config = load_config(tmp_path, option)
    assert requires_openssh(config)
    assert find_security_options(config) == [option.split()[0]]


@pytest.mark.parametrize(
    "option",
    [
        "ForwardAgent yes",
        "SendEnv LANG PROJECT",
        "SetEnv PROJECT=a",
        "PKCS11Provider /usr/lib/token.so",
        "ProxyUseFdpass yes",
        "HostbasedAuthentication yes",
        "GSSAPIDelegateCredentials yes",
        "GSSAPIAuthentication yes\nPreferredAuthentications gssapi-with-mic",
        "Ciphers +aes128-cbc",
    ],
)
def test_feature_option_requires_openssh_but_is_safe_to_ignore(tmp_path, option):
    config = load_config(tmp_path, option)
    assert requires_openssh(config)
    assert find_security_options(config) == []


def test_common_options_keep_paramiko_until_a_hardware_key_is_named(tmp_path):
    text = "SendEnv LANG LC_*\nHashKnownHosts yes\nForwardX11 yes\nControlMaster auto\nProxyJump a\nLocalForward 1 a:1"
    assert not requires_openssh(load_config(tmp_path, text))
    (tmp_path / "key.pub").write_text("sk-ssh-ed25519@openssh.com AAAA\n")
    assert requires_openssh(load_config(tmp_path, text))


def test_default_transport_refuses_revoked_host_key(sshd, create_site_transport):
    sshd.configure_client(RevokedHostKeys=f"{sshd.host_key}.pub")
    with pytest.raises(LoginRequiredError, match="revoked"):
        create_site_transport(sshd).connect(ScriptedPrompter())
    with pytest.raises(LoginRequiredError, match=r"RevokedHostKeys.*Remove `transport`"):
        create_site_transport(sshd, transport="paramiko").connect(ScriptedPrompter())
    assert sshd.count_logins() == 0
    sshd.configure_client(RevokedHostKeys=f"{sshd.key}.pub")
    assert_transport_works(create_site_transport(sshd))


def test_default_transport_runs_known_hosts_command(sshd, create_site_transport):
    command = f"/bin/cat {sshd.known_hosts}"
    sshd.configure_client(UserKnownHostsFile=os.devnull, KnownHostsCommand=command, StrictHostKeyChecking="yes")
    assert_transport_works(create_site_transport(sshd))


def test_default_transport_uses_master_opened_after_a_refused_login(
    sshd, create_site_transport, short_directory, exit_stack
):
    control_path = short_directory / "master"
    sshd.configure_client(ControlPath=control_path)
    transport = create_site_transport(sshd)
    sshd.refuse_key()
    with pytest.raises(LoginRequiredError):
        transport.connect(ScriptedPrompter())
    sshd.accept_key()
    master = exit_stack.enter_context(subprocess.Popen(["ssh", "-F", sshd.ssh_config, "-NM", sshd.host]))
    exit_stack.callback(master.terminate)
    wait_until(control_path.exists)
    sshd.refuse_key()
    assert_transport_works(transport)
    assert_transport_works(transport)
    transport.close()
    assert sshd.count_logins() == 1 and master.poll() is None


@pytest.mark.parametrize("transport_name", ["auto", "paramiko", "openssh"])
def test_jump_host_expands_tokens_and_enforces_its_own_options(start_sshd, create_site_transport, transport_name):
    target, jump = start_sshd(), start_sshd("jump")

    def configure_clients(**jump_options):
        jump.configure_client(User="nobody", **jump_options)
        target.configure_client(ProxyJump="%r@jump")
        target.ssh_config.write_text(target.ssh_config.read_text() + jump.ssh_config.read_text())

    configure_clients(RevokedHostKeys=f"{jump.host_key}.pub")
    with pytest.raises(LoginRequiredError, match="revoked"):
        create_site_transport(target, transport=transport_name).connect(ScriptedPrompter())
    configure_clients()
    assert_transport_works(create_site_transport(target, transport=transport_name))
    assert jump.count_logins() == 1
