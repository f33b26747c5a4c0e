"""Finds the options of a host's SSH configuration that only OpenSSH implements.

An option counts if `ssh -G` gives it another value than with an empty configuration. One that is not listed here is
treated as a security option, so that a newer OpenSSH cannot add one that is silently ignored. Jump hosts need no
check: both transports reach them through `ssh`.
"""

import os
import re
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

from sitepilot_engine.transport.ssh.config import SshConfig, run_ssh_tool

# The paramiko transport implements these, or `ssh -G` has already applied them.
_is_implemented_option = re.compile(
    r"host|hostname|port|user|tag|addressfamily|canonical.*|ignoreunknown|proxyjump|proxycommand|connecttimeout"
    r"|serveralive.*|identityfile|certificatefile|identitiesonly|identityagent|preferredauthentications"
    r"|(pubkey|password|kbdinteractive|challengeresponse)authentication"
    r"|(user|global)knownhostsfile|hostkeyalias|hashknownhosts|stricthostkeychecking"
).fullmatch
# These concern terminals, port forwarding, logging or tuning, and do not decide whether a login works or is safe.
_is_irrelevant_option = re.compile(
    r"control.*|batchmode|requesttty|remotecommand|sessiontype|stdinnull|forkafterauthentication|escapechar"
    r"|enableescapecommandline|obscurekeystroketiming|(permit)?localcommand|(local|remote|dynamic)forward"
    r"|clearallforwardings|exitonforwardfailure|gatewayports|permitremoteopen|streamlocal.*|tunnel.*|forwardx11.*"
    r"|xauthlocation|loglevel|logverbose|syslogfacility|visualhostkey|fingerprinthash|warnweakcrypto|versionaddendum"
    r"|tcpkeepalive|ipqos|channeltimeout|connectionattempts|numberofpasswordprompts|updatehostkeys|addkeystoagent"
).fullmatch
# Ignoring these disables a feature, but does not weaken the connection's security.
_is_feature_option = re.compile(
    r"forwardagent|sendenv|setenv|compression|proxyusefdpass|pkcs11provider|securitykeyprovider|usekeychain|gssapi.*"
    r"|hostbased.*|enablesshkeysign|kbdinteractivedevices|nohostauthenticationforlocalhost"
).fullmatch
_is_algorithm_list_option = re.compile(r"ciphers|macs|.*algorithms|.*keytypes").fullmatch
_is_terminal_variable = re.compile(r"LANG|LANGUAGE|LC_.*|XMODIFIERS|COLORTERM|NO_COLOR").fullmatch
_SECURITY_OPTION_NAMES = {
    name.lower(): name
    for name in (
        *("RevokedHostKeys", "KnownHostsCommand", "CheckHostIP", "VerifyHostKeyDNS", "RequiredRSASize", "RekeyLimit"),
        *("Ciphers", "MACs", "KexAlgorithms", "HostKeyAlgorithms", "PubkeyAcceptedAlgorithms"),
        *("CASignatureAlgorithms", "BindAddress", "BindInterface"),
    )
}


def find_security_options(config: SshConfig) -> list[str]:
    """Return the names of the options that paramiko cannot enforce, and that are unsafe to ignore."""
    return [
        _SECURITY_OPTION_NAMES.get(name, name)
        for name in _find_unimplemented_options(config)
        if not _is_feature_option(name) and not _only_adds_algorithms(config, name)
    ]


def requires_openssh(config: SshConfig) -> bool:
    """Return whether paramiko would ignore an option, or could not use one of the user's credentials."""
    names = set(_find_unimplemented_options(config))
    # Distributions set these for every host, so they do not indicate that the user needs them.
    if all(map(_is_terminal_variable, config.get_values("sendenv"))):
        names.discard("sendenv")
    names -= {"gssapiauthentication", "gssapikexalgorithms"}
    return bool(names) or _uses_kerberos(config) or any(map(_is_hardware_key, config.get_paths("identityfile")))


@cache
def _load_defaults() -> SshConfig:
    return SshConfig("localhost", os.devnull)


def _find_unimplemented_options(config: SshConfig) -> list[str]:
    return [
        name
        for name in config.get_option_names()
        if not (_is_implemented_option(name) or _is_irrelevant_option(name))
        and (config[name] or _load_defaults()[name])
        and config.get_values(name) != _load_defaults().get_values(name)
    ]


def _only_adds_algorithms(config: SshConfig, name: str) -> bool:
    return bool(_is_algorithm_list_option(name)) and set(config[name].split(",")) >= set(
        _load_defaults()[name].split(",")
    )


def _uses_kerberos(config: SshConfig) -> bool:
    if not config.is_enabled("gssapiauthentication"):
        return False
    if "gssapi" in config["preferredauthentications"]:
        return True
    return shutil.which("klist") is not None and run_ssh_tool("klist", "-s").returncode == 0


def _is_hardware_key(identity_file: str) -> bool:
    with suppress(OSError):
        return Path(f"{identity_file.removesuffix('.pub')}.pub").read_bytes().startswith(b"sk-")
    return identity_file.endswith("_sk") and os.path.exists(identity_file)
