"""Host key verification against OpenSSH's known_hosts files."""

import base64
import fnmatch
import os
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import paramiko
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from msgspec import Struct

from sitepilot_engine.model.login_prompts import LoginPrompt, PromptCallback
from sitepilot_engine.transport.interface import LoginRequiredError
from sitepilot_engine.transport.ssh.config import SshConfig, run_ssh_tool
from sitepilot_engine.transport.ssh.errors import build_changed_key_error, build_unknown_key_error, is_affirmative

_CERTIFICATE_SUFFIX = "-cert-v01@openssh.com"


class _KnownHostsEntry(Struct, frozen=True):
    marker: str  # "", "@cert-authority" or "@revoked"
    key: str  # "TYPE BASE64", as in a .pub file
    path: str


class KnownHosts:
    def __init__(self, config: SshConfig) -> None:
        self._config = config
        self._principal = config["hostkeyalias"] or config.hostname
        self._lookup_name = self._principal
        if config.port != 22 and not config["hostkeyalias"]:
            self._lookup_name = f"[{config.hostname}]:{config.port}"
        self._entries = self._find_entries(self._lookup_name)
        # As in ssh, an entry without the port can accept a key, but a mismatch is not a changed key.
        self._portless_entries = self._find_entries(self._principal) if self._lookup_name != self._principal else []

    def sort_algorithms(self, algorithms: Sequence[str]) -> tuple[str, ...]:
        """Sort `algorithms` with the verifiable key types first, since a server presents only one of its keys."""
        entries = self._entries or self._portless_entries
        known_key_types = {entry.key.split()[0] for entry in entries if not entry.marker}
        trusts_authority = any(entry.marker == "@cert-authority" for entry in entries)

        def get_rank(algorithm: str) -> int:
            if algorithm.endswith(_CERTIFICATE_SUFFIX):
                return 0 if trusts_authority else 3
            return 1 if ("ssh-rsa" if algorithm.startswith("rsa-") else algorithm) in known_key_types else 2

        return tuple(sorted(algorithms, key=get_rank))

    def verify_host_key(self, key: paramiko.PKey, prompt_user: PromptCallback) -> None:
        """Raise LoginRequiredError if `key` is revoked, changed, or unknown and not accepted."""
        presented_key = f"{key.get_name()} {key.get_base64()}"
        authority_key = self._find_certificate_authority(key)
        entries = self._entries + self._portless_entries
        for entry in entries:
            if entry.marker == "@revoked" and entry.key in (presented_key, authority_key):
                raise LoginRequiredError(f"the host key of {self._config.host} is revoked in {entry.path}")
        if any(
            (entry.marker, entry.key) in (("", presented_key), ("@cert-authority", authority_key)) for entry in entries
        ):
            return
        for entry in self._entries:
            if not entry.marker:
                raise build_changed_key_error(
                    self._config.host, shlex.join(["ssh-keygen", "-f", entry.path, "-R", self._lookup_name])
                )
        policy = self._config["stricthostkeychecking"]
        prompt = LoginPrompt(
            f"The host key of {self._lookup_name} is not known. "
            f"Its {key.algorithm_name} fingerprint is {key.fingerprint}.\n"
            "Trust it (yes/no)?",
            is_secret=False,
        )
        if not (policy in ("false", "accept-new") or (policy == "ask" and is_affirmative(prompt_user(prompt)))):
            raise build_unknown_key_error(self._config.host, self._config.ssh_command)
        self._append_entry(presented_key)

    def _find_entries(self, name: str) -> list[_KnownHostsEntry]:
        """Return the entries for `name`. ssh-keygen matches hashed names, wildcards and negations."""
        entries = []
        for path in self._config.get_paths("userknownhostsfile") + self._config.get_paths("globalknownhostsfile"):
            if os.path.isfile(path):
                for line in run_ssh_tool("ssh-keygen", "-F", name, "-f", path).stdout.splitlines():
                    fields = line.split()
                    marker = fields.pop(0) if line.lstrip().startswith("@") else ""
                    if len(fields) >= 3 and not fields[0].startswith("#"):
                        entries.append(_KnownHostsEntry(marker, " ".join(fields[1:3]), path))
        return entries

    def _find_certificate_authority(self, key: paramiko.PKey) -> str | None:
        """Return the key that signed the certificate of `key`, or None unless it is valid now for this host."""
        if not key.public_blob:
            return None
        line = key.public_blob.key_type.encode() + b" " + base64.b64encode(key.public_blob.key_blob)
        with suppress(ValueError, InvalidSignature, UnsupportedAlgorithm):
            certificate = serialization.load_ssh_public_identity(line)
            if isinstance(certificate, serialization.SSHCertificate):
                certificate.verify_cert_signature()
                principals = [name.decode() for name in certificate.valid_principals] or ["*"]
                if (
                    certificate.type is serialization.SSHCertificateType.HOST
                    and certificate.valid_after <= time.time() < certificate.valid_before
                    and not certificate.critical_options
                    and any(fnmatch.fnmatchcase(self._principal, name) for name in principals)
                ):
                    key_format = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
                    return certificate.signature_key().public_bytes(*key_format).decode()
        return None

    def _append_entry(self, key: str) -> None:
        name = (
            paramiko.HostKeys.hash_host(self._lookup_name)
            if self._config.is_enabled("hashknownhosts")
            else self._lookup_name
        )
        for path in map(Path, self._config.get_paths("userknownhostsfile")[:1]):
            with suppress(OSError):  # as in ssh, an unwritable file only causes another prompt at the next login
                path.parent.mkdir(mode=0o700, exist_ok=True)
                lacks_final_newline = path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n")
                with path.open("a") as known_hosts_file:
                    known_hosts_file.write("\n" * lacks_final_newline + f"{name} {key}\n")
