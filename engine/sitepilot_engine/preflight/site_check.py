"""Checks one site: login, scheduler, work directory and canary jobs, followed by cleanup."""

import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.catalog.groups import get_site_requirements
from sitepilot_engine.formatting import format_size
from sitepilot_engine.model.login_prompts import PromptCallback, decline_prompt
from sitepilot_engine.model.plan import ResourceRequirements, Site
from sitepilot_engine.preflight import queue_limits, requirements, storage
from sitepilot_engine.preflight.canary_job import CanaryJob, CanaryJobRunner
from sitepilot_engine.preflight.request_validation import list_run_requests
from sitepilot_engine.preflight.results import CheckStep, ReportStepCallback
from sitepilot_engine.preflight.site_inputs import SiteInputCheck
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.transport.interface import ConnectionFailure

_MIN_FREE_BYTES = 1 << 30


class _CheckAbortedError(Exception):
    """A step failed that the remaining steps depend on."""


def format_login_fix_hint(site: Site) -> str:
    if not site.host:
        return "Make sure that /bin/sh runs."
    ssh_command = shlex.join(["ssh", *(("-F", site.ssh_config) if site.ssh_config else ()), site.host])
    transport_hint = ' If it does, try transport = "openssh".' * (site.transport != "openssh")
    return f"Make sure that `{ssh_command}` works from this terminal.{transport_hint}"


class SiteCheck:
    def __init__(
        self,
        session: SiteSession,
        catalog: Catalog | None,
        prefix: str,
        report_step: ReportStepCallback,
        site_input_check: SiteInputCheck | None,
    ) -> None:
        self.session = session
        self.site = site = session.site
        self.is_logged_in = False
        self.learned_keys: dict[str, object] = {}  # site keys that `init` should record
        self.created_directories: list[str] = []  # parents of the root directory that the check created
        self._catalog, self._prefix, self._report_step = catalog, prefix, report_step
        self._site_input_check = site_input_check
        groups = catalog.plan.groups.items() if catalog else ()
        self._groups = {
            name: group.requirements[site.name] for name, group in groups if site.name in group.requirements
        }

    def run(self, prompt_user: PromptCallback, timeout_seconds: float, stop_event: threading.Event) -> None:
        with suppress(_CheckAbortedError):
            self._check_login(prompt_user)
            self._check_scheduler()
            self._check_site_inputs()
            if stop_event.is_set():
                return
            canary_runner = CanaryJobRunner(
                self.session, self._catalog, self._prefix, self._build_canary_jobs(), self._report_step
            )
            try:
                self._check_work_directory()
                fix_hint = "Check again. If the connection keeps breaking, a run will reconnect."
                with self._abort_on_error("job", fix_hint):
                    run_requests = {}
                    if self.site.is_batch and not self.site.is_allocation:
                        run_requests = list_run_requests(self._catalog, self.site, canary_runner.get_capabilities())
                    canary_runner.run(run_requests, timeout_seconds, stop_event)
                self.learned_keys = canary_runner.validator.learned_keys
            finally:
                self._clean_up(canary_runner)

    def remove_directory_if_empty(self, directory: str) -> None:
        with suppress(ConnectionFailure):
            self.session.run_script("files", f"rmdir {shlex.quote(directory)}")

    @contextmanager
    def _abort_on_error(self, name: str, fix_hint: str) -> Iterator[None]:
        try:
            yield
        except (ConnectionFailure, queue_limits.SchedulerUnresponsiveError) as error:
            self._report_step(CheckStep(name, "failed", str(error), fix_hint))
            raise _CheckAbortedError from None

    def _check_login(self, prompt_user: PromptCallback) -> None:
        with self._abort_on_error("login", format_login_fix_hint(self.site)):
            self.session.connect(prompt_user)
            identity = self.session.run_script("files", 'echo "$(id -un) on $(uname -n)"').text.strip()
        self.is_logged_in = True
        self._report_step(CheckStep("login", "ok", identity))

    def _check_scheduler(self) -> None:
        queues = dict.fromkeys(resources.queue for resources in self._groups.values()) or [self.site.queue]
        for index, queue in enumerate(queues):
            fix_hint = f"Fix sites.{self.site.name}.scheduler or, if it is down, check again later."
            with self._abort_on_error("scheduler", fix_hint):
                limits = queue_limits.query_limits(self.session, self.site.scheduler, queue)
            if not index:
                self._report_step(CheckStep("scheduler", "ok", limits.dialect or self.site.scheduler))
            groups = {name: resources for name, resources in self._groups.items() if resources.queue == queue}
            for step in queue_limits.check_limits(self.site, limits, queue, groups):
                self._report_step(step)

    def _check_site_inputs(self) -> None:
        if self._catalog and self._site_input_check:
            self._catalog.set_expanded_paths(self.site.name, self.session.paths)
            with self._abort_on_error("site inputs", "Check again."):
                for step in self._site_input_check.iter_steps(self.session):
                    self._report_step(step)

    def _check_work_directory(self) -> None:
        with self._abort_on_error("work directory", f"Set sites.{self.site.name}.workdir to a writable directory."):
            self.created_directories = self.session.run_script("files", "sp_list_missing_ancestors").text.splitlines()
            self.session.prepare_root_directory()
            free_kibibytes = self.session.run_script("files", "sp_print_free_kibibytes").text.strip()
            free_inodes = self.session.run_script("files", "sp_print_free_inodes").text.strip()
        is_in_run_directory = not (self.site.is_batch or self.site.workdir or self.site.host)
        parent_directory = self.session.root_directory.rpartition("/")[0]
        message = "in the run's own directory" if is_in_run_directory else parent_directory
        free_bytes = int(free_kibibytes) << 10 if free_kibibytes.isdecimal() else None
        if free_bytes is not None:
            message += f", with {format_size(free_bytes)} free"
        if free_bytes is not None and free_bytes < _MIN_FREE_BYTES:
            fix_hint = "Free disk space there, or set another `workdir`."
            self._report_step(CheckStep("work directory", "warning", message, fix_hint))
        else:
            self._report_step(CheckStep("work directory", "ok", message))
        if self._catalog and self._groups:
            estimate = storage.estimate_storage(self._catalog, self.site.name)
            self._report_step(
                storage.check_storage(estimate, free_bytes, int(free_inodes) if free_inodes.isdecimal() else None)
            )

    def _build_canary_jobs(self) -> list[CanaryJob]:
        """Return one job per set of groups that differ only in their amounts of resources."""
        canary_jobs: dict[object, CanaryJob] = {}
        for name, resources in (self._groups or {"": get_site_requirements(self.site)}).items():
            apps = [] if resources.container else requirements.get_app_requirements(self.site)
            canary_job = canary_jobs.setdefault(_get_canary_key(resources), CanaryJob(resources, apps, []))
            canary_job.group_names.append(name)
            if self._catalog and name:
                spec = self._catalog.build_task_spec(name, 1, self.site.name)
                canary_job.base_directory = self._catalog.plan.groups[name].base_directory
                has_predecessors = bool(self._catalog.plan.groups[name].after)
                canary_job.node_requirements = requirements.deduplicate_requirements(
                    [
                        *canary_job.node_requirements,
                        *requirements.iter_task_requirements(self.site, name, spec, has_predecessors=has_predecessors),
                    ]
                )
        return list(canary_jobs.values())

    def _clean_up(self, canary_runner: CanaryJobRunner) -> None:
        fix_hint = f"Remove any job named {self._prefix}*, and {self.session.root_directory} if it still exists."
        with self._abort_on_error("cleanup", fix_hint):
            self.session.connect(decline_prompt)
            cancel_error = canary_runner.cancel_jobs()
            removal = self.session.run_script("files", 'cd / && { [ ! -e "$sp_root" ] || rm -rf "$sp_root"; }')
            if cancel_error or removal.exit_code:
                raise ConnectionFailure(cancel_error or removal.error_output)


def _get_canary_key(resources: ResourceRequirements) -> object:
    return (
        resources.queue,
        resources.account,
        resources.directives,
        resources.setup,
        resources.env,
        resources.gpus > 0,
        resources.container,
    )
