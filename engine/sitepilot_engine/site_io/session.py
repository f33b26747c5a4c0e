"""One login to a site: its shells, and the run's root directory there."""

import os
import posixpath
import re
import threading
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from shlex import quote

from msgspec.structs import replace

from sitepilot_engine import clock
from sitepilot_engine.filesystem import create_private_directory, write_atomically
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.model.plan import Site
from sitepilot_engine.model.site_layout import get_attempt_directory
from sitepilot_engine.shell_quoting import VARIABLE_PATTERN, anchor_at_home, get_home_prefix, quote_site_path
from sitepilot_engine.transport.factory import create_transport
from sitepilot_engine.transport.interface import ConnectionFailure
from sitepilot_engine.transport.remote_shell import RemoteShell
from sitepilot_engine.worker import protocol

FILE_OPERATION_TIMEOUT_SECONDS = 60
LOG_READ_TIMEOUT_SECONDS = 20
LOG_SHELL_NAME = "logs"  # also runs the other scripts that a client requests
DEFAULT_WORKDIR = "~/sitepilot"


class SiteUnusableError(ConnectionFailure):
    """The site is reachable, but its configuration or work directory prevents its use."""


class SiteSession:
    """Any thread may run scripts. Only one calls `connect` and `prepare_root_directory`."""

    def __init__(self, site: Site, run_id: str, run_path: Path) -> None:
        self.site = site
        self.transport = create_transport(site)
        self.root_directory = ""
        self.clock_offset = 0.0  # seconds by which the site's clock is ahead
        self.paths = dict(site.paths)  # the first `connect` expands their variables
        self._run_id, self._run_path, self._has_expanded_variables = run_id, run_path, False
        self._root_template = get_root_template(site, run_id, run_path)
        self._idle_shells: dict[str, RemoteShell] = {}
        self._shell_locks: dict[str, threading.Lock] = {}

    def connect(self, prompt_user: PromptCallback) -> None:
        """Log in unless the connection is alive. Discard the open shells, which may belong to a dead connection."""
        self._close_shells()
        self.transport.connect(prompt_user)
        if not self._has_expanded_variables:
            self._expand_variables()
        # sh leaves the `~USER` of an unknown user unexpanded, which would make the root a relative path.
        user = get_home_prefix(self._root_template)[1:]
        if user and self.run_script("files", '[ "${sp_root#/}" = "$sp_root" ]').exit_code == 0:
            raise SiteUnusableError(f'the site has no user "{user}": fix `workdir = "{self.site.workdir}"`')

    def prepare_root_directory(self) -> None:
        """Create the root, install the worker in it, and set `root_directory` and `clock_offset`."""
        sent_at = clock.get_time()
        result = self.run_script(
            "files", f"sp_create_root && {protocol.build_worker_installation()} && date +%s && pwd"
        )
        if result.exit_code:
            raise SiteUnusableError(format_write_error(result.error_output))
        site_seconds, _, self.root_directory = result.text.removesuffix("\n").partition("\n")
        if not site_seconds.isdecimal():
            raise ConnectionFailure(
                f"a background process from your shell start-up files writes to the session: {site_seconds}"
            )
        # `date` has a resolution of one second, so an offset within that error counts as zero.
        site_time, received_at = int(site_seconds) + 0.5, clock.get_time()
        self.clock_offset = 0 if sent_at - 1 <= site_time <= received_at + 1 else site_time - received_at

    def run_script(
        self,
        shell_name: str,
        script: str,
        timeout_seconds: float = FILE_OPERATION_TIMEOUT_SECONDS,
        required_programs: tuple[str, ...] = (),
    ) -> CommandResult:
        """Run `script` in the root, with `$sp_root` set and the functions of session.sh and login_node.sh defined.

        Each `shell_name` has its own sh, so a script that hangs delays only those with the same name.
        """
        with self._shell_locks.setdefault(shell_name, threading.Lock()):
            idle_shells = self._idle_shells
            if not (shell := idle_shells.pop(shell_name, None)):
                shell = RemoteShell(self.transport)
                if required_programs:
                    self._initialize_with_programs(shell, required_programs)
                else:
                    script = f"{self._build_preamble()}\n{script}"
            result = shell.run(script, timeout_seconds)
            if idle_shells is self._idle_shells:
                idle_shells[shell_name] = shell
            else:
                shell.close()
            return result

    def can_write(self) -> bool:
        """Return whether the root's file system and quota have free space."""
        return self.run_script("files", "sp_probe_disk_space").exit_code == 0

    def read_log(self, attempt_id: int, stream: str, offset: int, limit: int) -> tuple[bytes, int]:
        """Return up to `limit` bytes of a log, and the log's size. A negative `offset` counts from the end."""
        run_script = partial(self.run_script, LOG_SHELL_NAME)
        return read_site_log(run_script, attempt_id, stream, offset, limit)

    def close(self) -> None:
        self.transport.close()
        self._close_shells()

    def _expand_variables(self) -> None:
        self.paths = expand_site_paths(self.site, partial(self.run_script, "files"))
        if VARIABLE_PATTERN.search(self.site.workdir):
            site = replace(self.site, workdir=self._expand_workdir())
            self._root_template = get_root_template(site, self._run_id, self._run_path)
            self._close_shells()  # they have the previous `$sp_root`
        self._has_expanded_variables = True

    def _expand_workdir(self) -> str:
        """Return the value of the run's first login: a variable that changed later would hide the run's jobs."""
        checksum = zlib.crc32(self.site.workdir.encode())
        stored_path = self._run_path / "sites" / f".{self.site.name}-{checksum:08x}.workdir"
        if stored_path.exists():
            return os.fsdecode(stored_path.read_bytes())
        workdir = _expand_path(self.site, "workdir", self.site.workdir, partial(self.run_script, "files"))
        if self._run_id and self._run_path.exists():
            create_private_directory(stored_path.parent)
            write_atomically(stored_path, os.fsencode(workdir))
        return workdir

    def _close_shells(self) -> None:
        """Close the idle shells. `run_script` closes a busy one when its script ends."""
        idle_shells, self._idle_shells = self._idle_shells, {}
        for name in list(idle_shells):
            if shell := idle_shells.pop(name, None):
                shell.close()

    def _build_preamble(self) -> str:
        # Only the site can expand `~` and `{username}`.
        prefix, *other_parts = self._root_template.split("{username}")
        root_word = '"$(id -un)"'.join([quote_site_path(prefix), *map(quote, other_parts)])
        lines = [_read_shell_functions(), f"sp_root={root_word}"]
        if not self.site.host and self.site.scheduler != "allocation":
            lines.append("sp_leave_enclosing_job")
            if self.site.is_batch and "SLURM_JOB_ID" in os.environ:  # sbatch would export that job's devices and disk
                lines.append(
                    "unset TMPDIR CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK"
                )
        if get_home_prefix(self._root_template)[1:]:  # version 0.1.0 created its roots under a literal `~USER`
            lines.append(f'sp_literal_root=$PWD/{root_word}; [ ! -d "$sp_literal_root" ] || sp_root=$sp_literal_root')
        return "\n".join([*lines, 'cd "$sp_root" 2>/dev/null'])

    def _initialize_with_programs(self, shell: RemoteShell, required_programs: tuple[str, ...]) -> None:
        script = f"{self._build_preamble()}\nsp_find_programs {' '.join(required_programs)}"
        if missing_programs := shell.run(script, FILE_OPERATION_TIMEOUT_SECONDS).text.split():
            shell.close()
            raise SiteUnusableError(
                f"{' and '.join(missing_programs)} cannot be found on the site, even in a login shell: "
                f'check `scheduler = "{self.site.scheduler}"`, or add it to PATH in your login profile'
            )


def expand_site_paths(site: Site, run_script: Callable[[str], CommandResult]) -> dict[str, str]:
    """Return the expanded `paths` of `site`. `run_script` runs a script as `SiteSession.run_script` does."""
    return {name: _expand_path(site, f"paths.{name}", path, run_script) for name, path in site.paths}


def _expand_path(site: Site, key: str, path: str, run_script: Callable[[str], CommandResult]) -> str:
    """Expand the variables and the home prefix of `path`, which is the value of the site's `key`."""

    def read_variable(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if value := dict(site.env).get(name) or run_script(f"sp_print_variable {name}").text:
            return value
        raise SiteUnusableError(
            f"${name} is not set on {site.name}, even in a login shell: "
            f"export it in your login profile there, or fix sites.{site.name}.{key}"
        )

    path = anchor_at_home(VARIABLE_PATTERN.sub(read_variable, path))
    if prefix := get_home_prefix(path):
        return run_script(f"printf %s {prefix}").text + path.removeprefix(prefix)
    return path


def read_site_log(
    run_script: Callable[[str, float], CommandResult], attempt_id: int, stream: str, offset: int, limit: int
) -> tuple[bytes, int]:
    """Implement `SiteSession.read_log` with `run_script`, which takes a script and its timeout in seconds."""
    script = f'sp_read_log "$sp_root"/{get_attempt_directory(attempt_id)}.{stream} {offset} {limit}'
    size, _, data = run_script(script, LOG_READ_TIMEOUT_SECONDS).stdout.partition(b"\n")
    return data, int(size)


def format_write_error(error_output: str) -> str:
    hint = " (the disk or quota may be full)" * ("I/O error" in error_output)  # dash's message for any failed write
    return f"cannot write in the work directory: {error_output[-200:]}{hint}"


def get_root_template(site: Site, run_id: str, run_path: Path) -> str:
    """Return the run's root directory on `site`, with its variables, `~` and `{username}` unexpanded."""
    if not (site.is_batch or site.workdir or site.host):
        return str(run_path / "sites" / site.name)
    workdir = re.sub(r"\A~\{username\}", "~", site.workdir or DEFAULT_WORKDIR)
    return posixpath.join(
        workdir if VARIABLE_PATTERN.match(workdir) else anchor_at_home(workdir), f"{run_id}-{site.name}"
    )


@cache
def _read_shell_functions() -> str:
    session_functions = Path(__file__).with_name("session.sh").read_text()
    return f"{protocol.read_shell_source('processes', 'login_node')}\n{session_functions}"
