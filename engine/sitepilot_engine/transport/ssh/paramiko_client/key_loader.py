"""Loads the user's keys for one host from an agent or from files, with their certificates."""

import os
import socket
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from paramiko.agent import AgentSSH
from paramiko.pkey import PublicBlob, UnknownKeyType

from sitepilot_engine.model.login_prompts import LoginPrompt, PromptCallback
from sitepilot_engine.transport.ssh.config import SshConfig
from sitepilot_engine.transport.ssh.paramiko_client.channel import CONNECTION_ERRORS

AGENT_TIMEOUT_SECONDS = 60  # it may ask its owner to confirm
_KEY_LOAD_ERRORS = (OSError, ValueError, paramiko.SSHException, UnknownKeyType, UnsupportedAlgorithm)


class _Agent(AgentSSH):
    """An agent client for any socket path. paramiko.Agent supports only $SSH_AUTH_SOCK, not IdentityAgent."""

    def __init__(self, agent_socket: socket.socket, path: str) -> None:
        super().__init__()
        with suppress(*CONNECTION_ERRORS):  # a stale socket is treated as an agent without keys
            agent_socket.settimeout(AGENT_TIMEOUT_SECONDS)
            agent_socket.connect(path)
            self._connect(agent_socket)  # type: ignore[attr-defined]


class _AgentKey(paramiko.AgentKey):
    """An agent key that keeps its certificate, which paramiko.AgentKey strips."""

    def asbytes(self) -> bytes:
        return self.blob


class KeyLoader:
    """Caches decrypted keys, so that a long run can reconnect without a prompt. Passphrases are not stored."""

    def __init__(self) -> None:
        self.skip_reasons: list[str] = []  # why keys were skipped in the last login
        self._decrypted_keys: dict[tuple[str, int], paramiko.PKey] = {}

    def iter_keys(self, config: SshConfig, prompt_user: PromptCallback) -> Generator[paramiko.PKey]:
        """Yield IdentityFile keys, other agent keys, then encrypted keys, since servers limit failed attempts."""
        self.skip_reasons = []
        key_paths = [
            path for path in config.get_paths("identityfile") if os.path.exists(path) or _load_public_key(f"{path}.pub")
        ]
        certificate_paths = config.get_paths("certificatefile") or [f"{path}-cert.pub" for path in key_paths]
        certificates = list(filter(None, map(_load_public_key, certificate_paths)))
        seen_blobs: set[bytes] = set()
        with socket.socket(socket.AF_UNIX) as agent_socket:
            for key in self._iter_candidate_keys(
                config, key_paths, _Agent(agent_socket, _get_agent_path(config)), prompt_user
            ):
                for key_variant in (*_iter_certified_keys(key, certificates), key):
                    if (blob := _get_public_blob(key_variant)) not in seen_blobs:
                        seen_blobs.add(blob)
                        yield key_variant

    def _iter_candidate_keys(
        self, config: SshConfig, key_paths: list[str], agent: _Agent, prompt_user: PromptCallback
    ) -> Generator[paramiko.PKey]:
        agent_keys = [_AgentKey(agent, key.blob) for key in agent.get_keys()]
        encrypted_paths = []
        for path in key_paths:
            public_key = _load_public_key(f"{path}.pub") or _load_public_key(path)
            if matching_keys := [
                key for key in agent_keys if public_key and _matches_public_key(key.blob, public_key.key_blob)
            ]:
                yield from matching_keys
                continue
            try:
                yield from self._load_private_key(path, None)
            except TypeError:  # cryptography raises this for an encrypted key
                encrypted_paths.append(path)
        if not config.is_enabled("identitiesonly"):
            yield from agent_keys
        for path in encrypted_paths:
            if passphrase := prompt_user(
                LoginPrompt(f"Passphrase for {path} (empty to skip this key):", is_secret=True)
            ):
                yield from self._load_private_key(path, passphrase)
            else:
                self.skip_reasons.append(f"{path} needs its passphrase, or `ssh-add`")

    def _load_private_key(self, path: str, passphrase: str | None) -> list[paramiko.PKey]:
        try:
            cache_key = path, os.stat(path).st_mtime_ns
            passphrase_bytes: Any = passphrase and passphrase.encode()  # annotated as str, but it must be bytes
            key = self._decrypted_keys.get(cache_key) or paramiko.PKey.from_path(path, passphrase_bytes)
        except _KEY_LOAD_ERRORS:
            self.skip_reasons.append(
                f"wrong passphrase for {path}" if passphrase else f"{path} is not a readable private key"
            )
            return []
        key.public_blob = None  # certificates are renewed, so each login reads them again
        if passphrase:
            self._decrypted_keys[cache_key] = key
        return [key]


def _get_agent_path(config: SshConfig) -> str:
    if not config.has_option("identityagent") or config["identityagent"] == "SSH_AUTH_SOCK":
        return os.environ.get("SSH_AUTH_SOCK", os.devnull)
    return next(iter(config.get_paths("identityagent")), os.devnull)


def _load_public_key(path: str) -> PublicBlob | None:
    with suppress(*_KEY_LOAD_ERRORS):
        return PublicBlob.from_file(path)
    return None


def _get_public_blob(key: paramiko.PKey) -> bytes:
    """Return the blob that is sent to the server: the certificate of `key`, or else its public key."""
    return key.public_blob.key_blob if key.public_blob else key.asbytes()


def _matches_public_key(blob: bytes, public_key: bytes) -> bool:
    """Return whether `blob` is `public_key` or its certificate, which has the same fields after a type and a nonce."""
    fields, expected_fields = paramiko.Message(blob), paramiko.Message(public_key)
    if b"-cert-" in fields.get_binary():
        fields.get_binary()
    expected_fields.get_binary()
    return fields.get_remainder().startswith(expected_fields.get_remainder())


def _iter_certified_keys(key: paramiko.PKey, certificates: list[PublicBlob]) -> Generator[paramiko.PKey]:
    for certificate in certificates:
        if _matches_public_key(certificate.key_blob, key.asbytes()):
            certified_key = object.__new__(type(key))  # copy.copy would recurse in an agent key's __getattr__
            vars(certified_key).update(vars(key), public_blob=certificate)
            yield certified_key
