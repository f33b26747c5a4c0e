"""Builds the command that opens an interactive shell in an attempt's directory."""

import os
from shlex import quote

from sitepilot_engine.errors import RunStateError
from sitepilot_engine.model.plan import Site
from sitepilot_engine.model.site_layout import get_job_directory
from sitepilot_engine.shell_quoting import anchor_at_home, quote_site_path
from sitepilot_engine.transport.interface import ConnectionFailure
from sitepilot_engine.transport.ssh.config import SshConfig
from sitepilot_engine.worker.protocol import read_shell_source

# Only a start-up file keeps the functions that `setup` defines, such as `module`.
_BASH_LAUNCHER = 'exec bash --rcfile <(printf "%s\\n" "$0") -i'


def build_shell_command(
    site: Site, root_directory: str, first_job_id: int, work_directory: str, task_id: str, task_exports: str
) -> list[str]:
    """Return the arguments of a local process. `first_job_id` names the job directory that has the settings."""
    startup_script = (
        f"sp_root={quote(root_directory)} sp_work_directory={quote_site_path(anchor_at_home(work_directory))}\n"
        f"sp_settings_path=$sp_root/{get_job_directory(first_job_id)}/settings sp_task_exports={quote(task_exports)}\n"
        f"export SITEPILOT_TASK={quote(task_id)}\n{read_shell_source('profile', 'interactive_shell')}"
    )
    script = (
        f"set -- {quote(startup_script)}\n"
        f'! command -v bash >/dev/null || exec bash +o posix -c {quote(_BASH_LAUNCHER)} "$1"\n'
        'set -a; eval "$1"; exec sh -i'
    )
    if not site.host:
        return ["/bin/sh", "-c", script]
    try:
        ssh_command = SshConfig(site.host, site.ssh_config).ssh_command
    except ConnectionFailure as error:
        raise RunStateError(str(error)) from None
    terminal_option = "-t" if os.isatty(0) else "-T"
    return [*ssh_command, terminal_option, "-oRemoteCommand=none", "--", site.host, _encode_for_login_shell(script)]


def _encode_for_login_shell(script: str) -> str:
    """Return a command that runs `script` in sh. Octal escapes make it mean the same in sh, tcsh and fish."""
    escaped = "".join(chr(byte) if bytes([byte]).isalnum() else f"\\{byte:03o}" for byte in os.fsencode(script))
    return f"""exec /bin/sh -c 'eval "$(printf "$0")"' '{escaped}'"""
