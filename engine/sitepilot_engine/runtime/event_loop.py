"""The event loop: events go into the core, its changes are committed, and only then are its commands executed."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from sitepilot_engine import clock
from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.core import events, thresholds
from sitepilot_engine.core.commands import AttemptRef, Command
from sitepilot_engine.core.run.connections import get_sites_to_connect
from sitepilot_engine.core.run.shutdown import is_shutdown_complete, update_shutdown_reason
from sitepilot_engine.core.state.records import Task
from sitepilot_engine.core.state.site import SiteModel
from sitepilot_engine.core.state.task_table import DONE
from sitepilot_engine.core.state_machine import handle_action, handle_event, take_commands
from sitepilot_engine.errors import RunStateError, UsageError
from sitepilot_engine.model.actions import Action
from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.model.reasons import render_message
from sitepilot_engine.model.status import Status
from sitepilot_engine.runtime.login_prompts import LoginPromptRelay
from sitepilot_engine.runtime.notifier import Notifier
from sitepilot_engine.runtime.persistence import StatePersister
from sitepilot_engine.runtime.state_loader import load_state, reconfigure_state
from sitepilot_engine.runtime.usage_history import load_usage_history
from sitepilot_engine.site_io.session import SiteSession
from sitepilot_engine.site_io.site_driver import SiteDriver
from sitepilot_engine.staging.transfer_types import TransferSpec
from sitepilot_engine.store.run_directory import RunDirectory
from sitepilot_engine.store.writer import StoreWriter
lazy from sitepilot_engine.runtime.sweep_expansion import expand_due_groups
lazy from sitepilot_engine.runtime.verifier import Verifier
lazy from sitepilot_engine.staging.checkpoints import delete_checkpoint
lazy from sitepilot_engine.staging.input_resolver import TaskResult
lazy from sitepilot_engine.staging.run_files import RunFiles
lazy from sitepilot_engine.store.run_files import get_task_result, open_run_files
lazy from sitepilot_engine.store.task_results import replace_stored_catalog

SUSPEND_THRESHOLD_SECONDS = 10  # a longer gap between two iterations means that this machine was suspended
FINAL_CLEANUP_TIMEOUT_SECONDS = 30
JOIN_TIMEOUT_SECONDS = 5  # for all threads; only a call that cannot be interrupted, such as a DNS lookup, reaches it
_SHUTDOWN_POLL_SECONDS = 0.02

type ResponseCallback = Callable[[str | UsageError], None]
type LoopCall = Callable[[], str]  # returns its response, or raises UsageError


class _CallRequest(NamedTuple):
    call: LoopCall
    send_response: ResponseCallback


class _DetachRequest:
    """The operator has stopped watching the run."""


type _Message = events.Event | _CallRequest | _DetachRequest | BaseException  # a thread's exception ends the engine


class Engine:
    """Runs one run, whose lock the caller holds.

    Other threads may use only `catalog`, `run_directory`, `enqueue_call`, `detach`, `stop`, `get_files`,
    `prompt_relay` and `site_drivers`.
    """

    def __init__(
        self,
        run_directory: RunDirectory,
        *,
        is_offline: bool = False,
        is_interactive: bool = False,
        prompt_user: PromptCallback | None = None,
    ) -> None:
        info = run_directory.read_info()
        self.prompt_relay = LoginPromptRelay()
        self._run_path = run_directory.path
        self.catalog = Catalog.open(run_directory.catalog_directory)
        self.run_directory, self._files_lock = run_directory, threading.Lock()
        self._files: RunFiles | None = None
        self._store = StoreWriter(run_directory.database_path)
        self.state = load_state(self._store, self.catalog, info.id, is_offline=is_offline)
        self.state.is_interactive = is_interactive
        load_usage_history(self.state, run_directory)
        self._persister = StatePersister(run_directory, self._store, self.state)
        self._inbox: queue.SimpleQueue[Sequence[_Message]] = queue.SimpleQueue()
        self._notifier = Notifier(self.state.policy, run_directory.path)
        self._is_stopping = False
        self._verifier: Verifier | None = None  # created on first use
        self._has_temporary_outputs = any(group.temporary_outputs for group in self.catalog.plan.groups.values())
        self._run_id, self._prompt_user = info.id, prompt_user
        self.site_drivers = {name: self._create_site_driver(site) for name, site in self.state.sites.items()}
        for job in self.state.jobs.values():
            self.site_drivers[job.site].adopt_job(job)
        if len(self.state.sites) > 1 and not is_offline:
            self._restore_output_locations()

    def enqueue_call(self, call: LoopCall, send_response: ResponseCallback) -> None:
        """Have the loop run `call`, and pass its result to `send_response` once its changes are committed."""
        self._inbox.put([_CallRequest(call, send_response)])

    def flush_changes(self) -> None:
        """On the loop's thread, commit and execute the pending commands. Raise RunStateError if the commit fails."""
        self._save_changes()
        if self._persister.consecutive_failure_count:
            raise RunStateError(f"Nothing was changed: {self.state.disk_error}.")
        self._execute_commands(take_commands(self.state))

    def replace_catalog(self, catalog: Catalog, *, keeps_pins: bool = False) -> None:
        """Continue with `catalog`, the successor of `self.catalog`. Call on the loop's thread.

        New tasks, groups and sites join the run, and removed tasks stop. Live attempts keep their specification.
        Inputs are read anew, unless `keeps_pins`.
        """
        if self.state.shutdown_reason not in ("", "finished"):
            raise RunStateError(
                "The run is stopping, so its configuration cannot change. `sitepilot resume` applies it."
            )
        self.flush_changes()  # the pending commands refer to the old catalog
        if catalog is not self.catalog:
            replace_stored_catalog(self.run_directory, self.catalog, catalog)
            self.catalog = catalog
            reconfigure_state(self.state, self._store, catalog)
            self._notifier.policy = self.state.policy
            self._has_temporary_outputs |= any(group.temporary_outputs for group in catalog.plan.groups.values())
            for name, site in self.state.sites.items():
                if name not in self.site_drivers:
                    self.site_drivers[name] = self._create_site_driver(site)
                self.site_drivers[name].session.site = site.config
        with self._files_lock:
            if self._files:
                self._files.set_catalog(catalog, keeps_pins=keeps_pins)

    def apply_action(self, action: Action, request_id: str = "") -> str:
        """Apply `action` on the loop's thread, and return its response. A repeated `request_id` has no effect."""
        uncommitted_responses = self.state.changes.request_responses
        response = uncommitted_responses.get(request_id, self._store.get_request_response(request_id))
        if response is None:
            text = render_message(handle_action(self.state, action, self.catalog.find_task, clock.get_time()))
            response = f"{text[0].upper()}{text[1:]}."
            if request_id:
                uncommitted_responses[request_id] = response
        return response

    def get_files(self) -> RunFiles:
        """Return the run's data model, which a run without inputs and outputs never loads."""
        with self._files_lock:
            if not self._files:
                self._files = open_run_files(self.run_directory, self.catalog, self._get_task_result)
            return self._files

    def detach(self) -> None:
        """Continue headless: decline login prompts, apply the stall timeout, and expect no more tasks."""
        self._inbox.put([_DetachRequest()])
        self.prompt_relay.decline_all_prompts()

    def stop(self) -> None:
        """End the loop, and leave the jobs running."""
        self._is_stopping = True
        self._inbox.put([])

    def run(self) -> Status:
        """Run the loop until the shutdown is complete or `stop` is called, and return the final status."""
        try:
            self._connect_sites()
            self._run_iteration([])
            while not (self._is_stopping or is_shutdown_complete(self.state)):
                self._run_iteration(self._take_messages())
        except UsageError as error:
            self.state.log(str(error), kind="alert")
            self.close()
            raise
        except BaseException:
            self._close_site_drivers()  # the state may be inconsistent, so it is not saved
            raise
        if not self.state.disk_errors:  # otherwise the remaining logs cannot be downloaded
            self._wait_for_cleanup()
        return self.close()

    def close(self) -> Status:
        """Commit the final status, join the threads and send the final notification."""
        state, persister = self.state, self._persister
        update_shutdown_reason(state)
        try:
            self._save_changes(is_final=True)
        finally:
            self._close_site_drivers()
        if state.shutdown_reason and not state.is_offline and state.policy.notify:
            is_finished = state.shutdown_reason == "finished"
            self._notifier.notify_run_ended("finished" if is_finished else "stopped", persister.status.reason)
            self._log_notification_failures()
            persister.save_changes(is_final=True)
        persister.close()
        if persister.consecutive_failure_count:
            raise RunStateError(f"{state.disk_error}. Free disk space, and try again: nothing is lost.")
        return persister.status

    def _create_site_driver(self, site: SiteModel) -> SiteDriver:
        return SiteDriver(
            SiteSession(site.config, self._run_id, self._run_path),
            self.get_files,
            self.state.job_prefix,
            self._persister.fencing_token,
            self._inbox.put,
            self._prompt_user or partial(self.prompt_relay.prompt_user, site.name),
            partial(self._build_transfer_spec, site.name),
            self._connect_source_site,
        )

    def _take_messages(self) -> list[_Message]:
        timeout_seconds = _SHUTDOWN_POLL_SECONDS if self.state.shutdown_reason else thresholds.TIMER_INTERVAL_SECONDS
        try:
            messages = list(self._inbox.get(timeout=timeout_seconds))
        except queue.Empty:
            return []
        while not self._inbox.empty():
            messages += self._inbox.get()
        return messages

    def _run_iteration(self, messages: list[_Message]) -> None:
        state, persister = self.state, self._persister
        if self._store.has_moved():
            raise RunStateError(
                f"{self._run_path} has been moved or removed, so its engine has stopped. Its jobs, whose names start "
                f"with {state.job_prefix}, finish their assigned work. If it was moved: `sitepilot resume --run NEW`."
            )
        responses = self._handle_messages(messages)
        persister.check_disk_space()
        self._log_notification_failures()
        if state.table_index.expandable_tables:
            self._expand_sweeps()
        handle_event(state, events.Tick(), state.now)
        self._connect_sites()
        self._save_changes(force_status_update=bool(responses))
        # Commands wait until the changes that led to them are committed.
        if not persister.consecutive_failure_count:
            self._execute_commands(take_commands(state))
        elif state.is_offline and persister.consecutive_failure_count > 1:
            self._is_stopping = True  # a user is waiting for this one action
        for send_response, response in responses:
            if isinstance(response, str) and persister.consecutive_failure_count:
                response = RunStateError(f"The action takes effect only once it can be stored: {state.disk_error}.")
            send_response(response)

    def _handle_messages(self, messages: list[_Message]) -> list[tuple[ResponseCallback, str | UsageError]]:
        """Pass `messages` to the core, and return the responses to send after the commit."""
        state, now = self.state, clock.get_time()
        if now - state.now > SUSPEND_THRESHOLD_SECONDS:
            handle_event(state, events.ResumedFromSuspend(), now)
        state.now = now
        responses: list[tuple[ResponseCallback, str | UsageError]] = []
        for message in messages:
            if isinstance(message, _CallRequest):
                try:
                    responses.append((message.send_response, message.call()))
                except UsageError as error:
                    responses.append((message.send_response, error))
            elif isinstance(message, _DetachRequest):
                state.is_interactive = state.is_open = False
            elif isinstance(message, BaseException):
                raise message
            else:
                handle_event(state, message, state.now)
        return responses

    def _expand_sweeps(self) -> None:
        """After a disk error the groups stay pending, so a later iteration repeats this."""
        state = self.state
        if state.shutdown_reason in ("", "finished") and not state.disk_errors:
            try:
                expand_due_groups(state, self.catalog, self.get_files, partial(self.replace_catalog, keeps_pins=True))
            except RunStateError:
                if not self._persister.consecutive_failure_count:
                    raise

    def _connect_sites(self) -> None:
        for name in get_sites_to_connect(self.state):
            handle_event(self.state, events.SiteConnecting(name), self.state.now)
            self.site_drivers[name].start()

    def _save_changes(self, *, force_status_update: bool = False, is_final: bool = False) -> None:
        groups = self.state.groups
        for group, task_number, _ in self.state.changes.task_resets:
            if groups[group].config.checkpoint:  # before the commit, so that a crash cannot leave the old checkpoint
                delete_checkpoint(self._run_path, self.catalog.format_task_id(group, task_number))
        if self._files and self.state.changes.task_resets:
            self._files.resolver.clear_caches()
        changes = self._persister.save_changes(force_status_update=force_status_update, is_final=is_final)
        for attempt in changes.attempts.values():
            if attempt.outcome == "done" and attempt.task.group.config.checkpoint:
                delete_checkpoint(self._run_path, attempt.task.name)
        if self._has_temporary_outputs:
            self._delete_consumed_outputs(each.task for each in changes.attempts.values() if each.outcome == "done")
        for job in changes.jobs.values():
            self.site_drivers[job.site].update_job_polling(job)
        self._notifier.send_alerts(
            [render_message(each.message) for each in changes.log_entries if each.kind == "alert"]
        )

    def _delete_consumed_outputs(self, done_tasks: Iterable[Task]) -> None:
        graph = self.catalog.producer_graph
        keys = [
            (task.group.name, task.index + 1) for task in done_tasks if graph.reads_temporary_outputs(task.group.name)
        ]
        for driver in self.site_drivers.values():
            driver.delete_consumed_outputs(keys)

    def _restore_output_locations(self) -> None:
        """Tell placement where the done tasks of earlier engines left the outputs that unfinished tasks may read."""
        if not any(group.config.outputs and group.table.counts[DONE] for group in self.state.groups.values()):
            return
        readers = self.state.iter_unfinished_groups()
        for name in {producer.name for reader in readers for producer, _ in reader.list_input_producers()}:
            if self.state.groups[name].table.counts[DONE]:
                for _, number, _, manifest in self.get_files().index.iter_attempt_records(name):
                    if manifest:
                        size = sum(file.size for file in manifest.files)
                        handle_event(
                            self.state, events.OutputsStored(manifest.site, name, number, size), self.state.now
                        )

    def _execute_commands(self, commands: list[Command]) -> None:
        commands_by_site: dict[str, list[Command]] = {}
        for command in commands:
            commands_by_site.setdefault(command.site, []).append(command)
        for name, site_commands in commands_by_site.items():
            if site_paths := self.site_drivers[name].session.paths:
                self.catalog.set_expanded_paths(name, site_paths)
            self.site_drivers[name].execute_commands(site_commands)
        for site in self.state.sites.values():
            self._set_poll_hint(site)
        self._request_verifications()

    def _request_verifications(self) -> None:
        table_index = self.state.table_index
        requests, table_index.verification_requests = table_index.verification_requests, []
        if requests and not self.state.is_offline:
            self._verifier = self._verifier or Verifier(self.run_directory, self._inbox.put)
            self._verifier.submit_requests(self.get_files(), requests)

    def _set_poll_hint(self, site: SiteModel) -> None:
        """Give the site's driver the shortest active task duration, and the seconds of prefetched work."""
        active_groups = (
            each
            for each in self.state.comparison_groups
            if site.name in each.domains and each.domains[site.name].live_count
        )
        task_duration = min(map(self.state.estimate_task_duration, active_groups), default=0)
        prefetched_count = len(site.assigned_attempts) + len(site.domain.running_attempts) - site.used_slots
        backlog_seconds = prefetched_count / max(1, site.used_slots) * task_duration
        self.site_drivers[site.name].set_poll_hint(task_duration, backlog_seconds)

    def _build_transfer_spec(self, site_name: str, attempt: AttemptRef) -> TransferSpec:
        if pinned := attempt.pinned:
            spec, base_directory = pinned.spec, pinned.base_directory
        else:
            spec = self.catalog.build_task_spec(attempt.group, attempt.task_number, site_name)
            base_directory = self.state.groups[attempt.group].config.base_directory
        task_id = self.catalog.format_task_id(attempt.group, attempt.task_number)
        return TransferSpec(
            attempt.id, task_id, spec, base_directory, attempt.group, attempt.task_number, attempt.copies_large_inputs
        )

    def _get_task_result(self, group: str, task_number: int) -> TaskResult:
        """Transfer threads call this. Reading one byte needs no lock."""
        return get_task_result(self.state.groups[group].table.states[task_number - 1])

    def _connect_source_site(self, site_name: str) -> SiteSession | None:
        """Return the session of a site that holds replicas, once it is connected. Transfer threads call this."""
        if not (driver := self.site_drivers.get(site_name)):
            return None
        driver.start()
        return driver.session if driver.wait_until_connected(0) else None

    def _log_notification_failures(self) -> None:
        for error_message in self._notifier.take_failures():
            self.state.log(error_message)  # as an alert, it would run the `notify` command again

    def _wait_for_cleanup(self) -> None:
        deadline = time.monotonic() + FINAL_CLEANUP_TIMEOUT_SECONDS
        while [driver for driver in self.site_drivers.values() if not driver.flush_cleanup()]:
            if self._is_stopping or time.monotonic() >= deadline:
                return
            time.sleep(_SHUTDOWN_POLL_SECONDS)

    def _close_site_drivers(self) -> None:
        for driver in self.site_drivers.values():
            driver.close()
        self.prompt_relay.decline_all_prompts()
        deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
        for driver in self.site_drivers.values():
            driver.join(deadline)
        if self._verifier:
            self._verifier.close(max(0, deadline - time.monotonic()))
        if self._files:
            self._files.close()
