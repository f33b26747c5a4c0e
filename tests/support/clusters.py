"""A test harness that runs sitepilot's command line against real schedulers behind real sshd."""

import contextlib
import shutil
import tempfile
import tomllib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import tomli_w

from tests.support.cli_runner import CliRunner
from tests.support.fault_tolerance import kill_workers
from tests.support.servers import registry
from tests.support.servers.caching_file_system import CachingFileSystem
from tests.support.servers.sshd import SshServer
from tests.support.waiting import wait_until

TIMEOUT_SECONDS = 60

# A site kind is a scheduler name, or "unshared" for an HTCondor pool with `shared_files = false`.
SERVER_CLASSES, SUBMIT_COMMANDS, STATUS_COMMANDS = (
    by_scheduler | {"unshared": by_scheduler["htcondor"]}
    for by_scheduler in (registry.SERVER_CLASSES, registry.SUBMIT_PROGRAMS, registry.STATUS_PROGRAMS)
)

CALL_REAL_COMMAND = 'real "$@"'  # for the body of a wrapper
LOG_EXECUTION_COMMAND = 'echo "$SITEPILOT_TASK $SITEPILOT_SITE" >>"$SHARED_DIR/executions"'
WAIT_FOR_RELEASE_COMMAND = 'until [ -e "$SHARED_DIR/release" ]; do sleep 0.2; done'


class SiteFixture:
    """One site. `config` holds the keys of its table in run.toml; `server` is None if `kind` is "local"."""

    def __init__(self, name, kind, server, sshd, directory, file_system=None):
        self.name, self.kind, self.server, self.sshd = name, kind, server, sshd
        self.directory, self.file_system = directory, file_system
        self.config = {
            "scheduler": server.scheduler if server else "local",
            "workdir": str((server.workdir if server else sshd.home) / "runs"),
            "slots": 4,
        }
        if file_system:
            self.config["workdir"] = str(file_system.shared_directory / "runs")
        if server:
            self.config |= {"status_interval": "1s", "file_grace": "3s"}
        if kind == "unshared":
            self.config["shared_files"] = False

    def wrap_command(self, program, body):
        """Shadow `program` with the script `body`, in which `real` runs the original and $SITE_DIR is `directory`.

        Wrap `program` before the run starts, if only with CALL_REAL_COMMAND, because sh caches the paths of commands.
        """
        real_path = shutil.which(program, path=self.server.env["PATH"])
        temporary_path = self.directory / "bin" / "wrapper.tmp"
        temporary_path.write_text(f'#!/bin/sh\nSITE_DIR={self.directory}\nreal() {{ {real_path} "$@"; }}\n{body}\n')
        temporary_path.chmod(0o755)
        temporary_path.replace(temporary_path.with_name(program))

    def record_calls(self, program, *bodies):
        """Record the calls of `program`. Call N runs the Nth of `bodies`, and all later calls run the last."""
        cases = "".join(f"{call_number}) {body};;\n" for call_number, body in enumerate(bodies[:-1], 1))
        log_call = f'echo "$*" >>$SITE_DIR/{program}.calls; call_number=$(wc -l <$SITE_DIR/{program}.calls)'
        self.wrap_command(program, f"{log_call}\ncase $call_number in\n{cases}*) {bodies[-1]};;\nesac")

    def get_calls(self, program):
        """Return the argument string of each call of `program` since `record_calls`."""
        return self.read_wrapper_log(f"{program}.calls")

    def read_wrapper_log(self, file_name):
        """Return the lines that wrappers have written to $SITE_DIR/`file_name`."""
        return _read_lines(self.directory / file_name)

    def submit_unrelated_job(self, job_name="other", options=""):
        """Submit a job that belongs to the same user but not to the run, and return its scheduler id."""
        command = {"pbs": "qsub -o /dev/null -j oe -N", "slurm": "sbatch --parsable -o /dev/null -J"}[self.kind]
        return self.server.run_shell(f"printf '#!/bin/sh\\nsleep 300\\n' | {command} {job_name} {options}").text.strip()


class ClusterFixture(CliRunner):
    """A set of sites and the engines that run on them. Tasks see `shared_directory` as $SHARED_DIR."""

    def __init__(self, root_directory, exit_stack):
        super().__init__(root_directory)
        self._log_directory, self._exit_stack = root_directory, exit_stack
        # Jobs may run under another account, which cannot access pytest's directories.
        temporary_directory = tempfile.TemporaryDirectory(prefix="shared-", dir="/tmp")
        self.shared_directory = Path(exit_stack.enter_context(temporary_directory))
        self.shared_directory.chmod(0o777)
        (self.shared_directory / "executions").touch()
        (self.shared_directory / "executions").chmod(0o666)
        self.release_file = self.shared_directory / "release"  # for WAIT_FOR_RELEASE_COMMAND
        self.sites = []

    def add_site(self, kind, name=None, caching=None, **server_options):
        """Start a site behind sshd. With `caching`, its work directory is on `CachingFileSystem(**caching)`."""
        name = name or kind
        directory = self.shared_directory / name
        (directory / "bin").mkdir(parents=True)
        directory.chmod(0o777)
        server, sshd_options, file_system = None, {}, None
        if caching is not None:
            file_system = server_options["file_system"] = self._exit_stack.enter_context(CachingFileSystem(**caching))
        if kind != "local":
            server = self._exit_stack.enter_context(SERVER_CLASSES[kind](self._log_directory / name, **server_options))
            sshd_options = {"env": server.env | {"PATH": f"{directory}/bin:{server.env['PATH']}"}, "user": server.user}
        sshd = SshServer(directory / "sshd", **sshd_options)
        if file_system:
            sshd.launcher = file_system.get_launcher("login")
        self.sites.append(SiteFixture(name, kind, server, self._exit_stack.enter_context(sshd), directory, file_system))
        return self.sites[-1]

    def add_local_site(self, name="here", **config):
        """Add a site that uses neither SSH nor a scheduler."""
        site = SimpleNamespace(name=name, config={"slots": 4} | config, server=None, sshd=SimpleNamespace(site_toml=""))
        self.sites.append(site)
        return site

    def write_run_file(self, *groups, **policy):
        """Write run.toml with `policy`, every site in `sites` and the task `groups`."""
        sites = {
            site.name: tomllib.loads(site.sshd.site_toml)
            | {"env": {"SHARED_DIR": str(self.shared_directory)}}
            | site.config
            for site in self.sites
        }
        tables = {"policy": policy, "sites": sites} | ({"tasks": groups} if groups else {})
        (self.work_directory / "run.toml").write_text(tomli_w.dumps(tables))

    def start_engine(self, *arguments):
        """Start `sitepilot ARGUMENTS --headless`. The default is `run run.toml`."""
        with (self._log_directory / "engine.log").open("a") as log:
            self.engine = self.start(*(arguments or ("run", "run.toml")), "--headless", stdout=log, stderr=log)

    def wait_for_exit(self, expected_exit_code=0, timeout_seconds=TIMEOUT_SECONDS):
        """Assert that the engine exits with `expected_exit_code`, and return `engine_output`."""
        assert self.engine.wait(timeout_seconds) == expected_exit_code, self.engine_output
        assert "Traceback" not in self.engine_output
        return self.engine_output

    def run_to_completion(self, *groups, expected_exit_code=0, **policy):
        self.write_run_file(*groups, **policy)
        self.start_engine()
        return self.wait_for_exit(expected_exit_code)

    def kill_engine(self):
        self.engine.kill()
        self.engine.wait()

    def wait_until(self, predicate, timeout_seconds=TIMEOUT_SECONDS):
        """Return the first truthy result of `predicate`. Fail at once if the engine exits before that."""

        def evaluate_predicate():
            is_engine_alive = self.engine.poll() is None
            result = predicate()
            assert result or is_engine_alive, f"the engine exited with code {self.engine.returncode}"
            return result

        return wait_until(evaluate_predicate, timeout_seconds)

    def wait_for_output(self, text):
        self.wait_until(lambda: text in self.engine_output)

    def wait_for_starts(self, start_count):
        self.wait_until(lambda: self.start_counts.total() >= start_count)

    def override_status_queries(self, site, body, query_count=3):
        """Replace the status command of `site` with `body`, and wait until `query_count` calls have completed."""
        program = STATUS_COMMANDS[site.kind]
        earlier_call_count = len(site.get_calls(program))
        site.record_calls(program, body)
        self.wait_until(lambda: len(site.get_calls(program)) > earlier_call_count + query_count)

    @property
    def engine_output(self):
        """The output of every engine so far, joined into one line because the command line wraps text."""
        return " ".join(" ".join(_read_lines(self._log_directory / "engine.log")).split())

    @property
    def execution_log(self):
        """A (task id, site name) pair for each execution of LOG_EXECUTION_COMMAND."""
        return [tuple(line.split()) for line in _read_lines(self.shared_directory / "executions")]

    @property
    def start_counts(self):
        return Counter(task_id for task_id, _ in self.execution_log)

    def get_attempts(self):
        return {task["id"]: task["attempts"] for task in self.run_json("tasks")}

    def get_task_states(self):
        return {task["id"]: task["state"] for task in self.run_json("tasks")}

    def get_task_counts(self):
        return self.run_json("status")["tasks"]

    def get_site_status(self, site_name):
        return self.run_json("status")["sites"][site_name]

    def get_explanation(self, *arguments):
        """Return the output of `sitepilot why ARGUMENTS` as one line."""
        return " ".join(self.run("why", *arguments).stdout.split())

    def assert_each_ran_once(self, task_count):
        assert self.start_counts.total() == len(self.start_counts) == task_count, self.start_counts
        self.assert_queues_empty()

    def assert_queues_empty(self):
        for site in self.sites:
            assert not (site.server and site.server.list_jobs())


@contextlib.contextmanager
def create_cluster_fixture(root_directory):
    with contextlib.ExitStack() as exit_stack:
        harness = ClusterFixture(root_directory, exit_stack)
        try:
            yield harness
        finally:
            print(*_read_lines(root_directory / "engine.log"), sep="\n")  # pytest shows this if the test fails
            harness.close()
            kill_workers(harness)


def make_task_group(command, task_count=1, name="t", **config):
    """Return a group whose tasks log their start and run `command`. Their ids are NAME, or NAME.1 to NAME.N."""
    sweep = {"sweep": {"n": {"from": 1, "to": task_count}}} if task_count > 1 else {}
    return {"name": name, "command": f"{LOG_EXECUTION_COMMAND}; {command}", **sweep, **config}


def parametrize_schedulers(*kinds, long=()):
    """Parametrize `kind` over `kinds`, and over the kinds in `long` with the `long` marker."""
    return pytest.mark.parametrize("kind", [*kinds, *(pytest.param(kind, marks=pytest.mark.long) for kind in long)])


def _read_lines(path):
    return path.read_text().splitlines() if path.exists() else []
