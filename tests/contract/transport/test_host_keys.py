import subprocess

import pytest

from sitepilot_engine.transport.interface import LoginRequiredError
from tests.support.servers.sshd import generate_key_pair
from tests.support.transport import ScriptedPrompter, assert_transport_works


def assert_login_refused(transport, message_pattern, *responses):
    prompter = ScriptedPrompter(*responses)
    with pytest.raises(LoginRequiredError, match=message_pattern):
        transport.connect(prompter)
    return prompter.prompts


@pytest.mark.parametrize("hash_known_hosts", ["yes", "no"])
def test_unknown_host_key_prompts_until_accepted(sshd, create_ssh_transport, transport_name, hash_known_hosts):
    sshd.configure_client(HashKnownHosts=hash_known_hosts)
    sshd.known_hosts.write_text("# no newline" if transport_name == "paramiko" else "")  # ssh 9.2 appends to that line
    [prompt] = assert_login_refused(create_ssh_transport(sshd), "not known. Run `ssh -F .* cluster`")
    fingerprint = subprocess.check_output(["ssh-keygen", "-lf", sshd.host_key], text=True).split()[1]
    assert fingerprint in prompt.text and not prompt.is_secret
    assert_login_refused(create_ssh_transport(sshd), "not known", "no")
    assert sshd.count_logins() == 0
    assert_transport_works(create_ssh_transport(sshd), "y")
    assert_transport_works(create_ssh_transport(sshd))
    assert ("127.0.0.1" in sshd.known_hosts.read_text()) == (hash_known_hosts == "no")
    subprocess.run(["ssh", "-F", sshd.ssh_config, "-oBatchMode=yes", sshd.host, "true"], check=True)


def test_strict_host_key_checking_decides_unknown_key(sshd, create_ssh_transport):
    for policy in ("no", "accept-new"):
        sshd.known_hosts.unlink()
        sshd.configure_client(StrictHostKeyChecking=policy)
        assert_transport_works(create_ssh_transport(sshd))
    sshd.known_hosts.unlink()
    sshd.configure_client(StrictHostKeyChecking="yes")
    assert assert_login_refused(create_ssh_transport(sshd), "not known", "yes") == []


@pytest.mark.parametrize(("policy", "key_type"), [("ask", "ed25519"), ("no", "ed25519"), ("accept-new", "ecdsa")])
def test_changed_host_key_is_refused_under_every_policy(sshd, create_ssh_transport, tmp_path, policy, key_type):
    sshd.configure_client(StrictHostKeyChecking=policy)
    sshd.known_hosts.write_text(f"[127.0.0.1]:{sshd.port} {generate_key_pair(tmp_path / 'old', key_type)}")
    assert (
        assert_login_refused(create_ssh_transport(sshd), f"has changed.*ssh-keygen -f .*{sshd.known_hosts}", "yes")
        == []
    )
    assert sshd.count_logins() == 0


def test_host_key_alias_matches_known_key_of_less_preferred_type(start_sshd, create_ssh_transport, tmp_path):
    generate_key_pair(tmp_path / "first")
    known_key = generate_key_pair(tmp_path / "second", "rsa")
    sshd = start_sshd(extra_config=f"HostKey {tmp_path}/first\nHostKey {tmp_path}/second")
    sshd.configure_client(HostKeyAlias="login.example")
    sshd.known_hosts.write_text(f"*.example {known_key}")
    assert_transport_works(create_ssh_transport(sshd))


def test_revoked_host_key_is_refused(sshd, create_ssh_transport):
    line = sshd.known_hosts.read_text()
    sshd.known_hosts.write_text(f"{line}@revoked {line}")
    assert_login_refused(create_ssh_transport(sshd), "(?i)revoked")


@pytest.mark.parametrize(
    ("signing_options", "is_trusted"),
    [("-h -n 127.0.0.1", True), ("-h -n elsewhere", False), ("-h -n 127.0.0.1 -V 20200101:20200102", False)],
)
def test_host_certificate_requires_valid_principal_period_and_authority(
    start_sshd, create_ssh_transport, tmp_path, signing_options, is_trusted
):
    trusted_authority, other_authority = generate_key_pair(tmp_path / "ca"), generate_key_pair(tmp_path / "other_ca")
    generate_key_pair(tmp_path / "key")
    subprocess.run(
        ["ssh-keygen", "-qs", "ca", "-I", "host", *signing_options.split(), "key.pub"], cwd=tmp_path, check=True
    )
    sshd = start_sshd(extra_config=f"HostKey {tmp_path}/key\nHostCertificate {tmp_path}/key-cert.pub")
    sshd.known_hosts.write_text(f"@cert-authority * {trusted_authority}")
    if is_trusted:
        assert_transport_works(create_ssh_transport(sshd))
        sshd.known_hosts.write_text(f"@cert-authority * {other_authority}")
    assert_login_refused(create_ssh_transport(sshd), "not known")
