"""Checks sites concurrently and reports their steps in site order."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.model.job_names import format_job_prefix, generate_run_id
from sitepilot_engine.model.login_prompts import LoginPrompt, PromptCallback
from sitepilot_engine.model.plan import Site
from sitepilot_engine.preflight.results import CheckStep
from sitepilot_engine.preflight.site_check import SiteCheck
from sitepilot_engine.preflight.site_inputs import SiteInputCheck
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.store.run_registry import get_default_run_path
from sitepilot_engine.transport.interface import Transport

type ShowStepCallback = Callable[[str, CheckStep], None]


class PreflightRunner:
    """Only the thread that calls `run` shows steps and prompts the user, because only it receives interrupts."""

    def __init__(
        self,
        sites: Sequence[Site],
        catalog: Catalog | None,
        prompt_user: PromptCallback,
        show_step: ShowStepCallback,
        open_transport: Transport | None = None,
    ) -> None:
        """`open_transport` is the connection of a single site. Reusing it avoids a second authentication prompt."""
        self._prompt_user, self._show_step = prompt_user, show_step
        self._main_thread_calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stop_event = threading.Event()
        self._pending_steps: dict[str, list[CheckStep | None]] = {site.name: [] for site in sites}  # None marks the end
        self._site_checks = []
        site_input_check = SiteInputCheck(catalog) if catalog else None
        for site in sites:
            check_id = generate_run_id()  # per site, because two sites may share a scheduler
            session = SiteSession(site, check_id, get_default_run_path(check_id))
            session.transport = open_transport or session.transport
            self._site_checks.append(
                SiteCheck(
                    session,
                    catalog,
                    format_job_prefix(check_id),
                    partial(self._report_step, site.name),
                    site_input_check,
                )
            )

    def get_learned_keys(self, site_name: str) -> dict[str, object]:
        """Return the keys that the finished check found to be missing from the site's table."""
        return next(check.learned_keys for check in self._site_checks if check.site.name == site_name)

    def run(self, timeout_seconds: float) -> None:
        """Run the checks. Their jobs and directories are removed even after an exception or an interrupt."""
        with ThreadPoolExecutor(len(self._site_checks)) as pool:
            try:
                futures = [pool.submit(self._run_check, check, timeout_seconds) for check in self._site_checks]
                while self._pending_steps:
                    self._main_thread_calls.get()()
            finally:
                self._stop_event.set()
                self._clean_up(pool)
        for future in futures:
            future.result()

    def _clean_up(self, pool: ThreadPoolExecutor) -> None:
        for check in self._site_checks:
            if not check.is_logged_in:
                check.session.close()
        pool.shutdown()
        # Sites may share a parent directory that one of them created, so these are removed last, deepest first.
        created_directories = [
            (directory, check) for check in self._site_checks for directory in check.created_directories
        ]
        for directory, check in sorted(created_directories, key=lambda pair: -len(pair[0])):
            check.remove_directory_if_empty(directory)
        for check in self._site_checks:
            check.session.close()
        for site_name, steps in self._pending_steps.items():
            for step in steps:
                if step and step.name == "cleanup":
                    self._show_step(site_name, step)

    def _run_check(self, check: SiteCheck, timeout_seconds: float) -> None:
        try:
            check.run(self._relay_prompt, timeout_seconds, self._stop_event)
        finally:
            self._report_step(check.site.name, None)

    def _report_step(self, site_name: str, step: CheckStep | None) -> None:
        self._pending_steps[site_name].append(step)
        self._main_thread_calls.put(self._show_pending_steps)

    def _show_pending_steps(self) -> None:
        for site_name, steps in list(self._pending_steps.items()):
            while steps and (step := steps[0]):
                del steps[0]
                self._show_step(site_name, step)
            if not steps or steps[0]:
                return
            del self._pending_steps[site_name]

    def _relay_prompt(self, prompt: LoginPrompt) -> str | None:
        response: Future[str | None] = Future()
        self._main_thread_calls.put(lambda: response.set_result(self._prompt_user(prompt)))
        while not response.done():
            if self._stop_event.wait(0.05):
                return None
        return response.result()
