"""A `concurrent.futures.Executor` whose calls are the tasks of an open run."""

import concurrent.futures
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, override

from sitepilot.cli.terminal import prompt_user
from sitepilot.run import Names, Run, StrPath, convert_names, convert_paths
from sitepilot_engine.api.open_run import OpenRun
from sitepilot_engine.errors import InvalidActionError, TaskError, UsageError
from sitepilot_engine.functions.call_groups import CallGroup
from sitepilot_engine.functions.serialization import ModuleBundle, pickle_call, unpickle_exception
from sitepilot_engine.model.states import UNFINISHED_STATES, TaskState

_POLL_INTERVAL_SECONDS = 0.02
_LOGIN_POLL_INTERVAL_SECONDS = 0.5
_ADD_TIME_FRACTION = 0.25  # of the time that may go into storing new tasks; the others wait for a larger batch


class CommandResult:
    """A command that has succeeded. Its logs are read on first use."""

    def __init__(self, run: Run, task_id: str) -> None:
        self._run, self.task_id = run, task_id

    @cached_property
    def stdout(self) -> str:
        return self._run.read_log(self.task_id, "stdout")

    @cached_property
    def stderr(self) -> str:
        return self._run.read_log(self.task_id, "stderr")


class TaskFuture[T](concurrent.futures.Future[T]):
    def __init__(self, group: CallGroup, number: int, cancelled_futures: list[TaskFuture[Any]]) -> None:
        super().__init__()
        vars(self._condition)["_waiters"] = []  # in place of an empty deque, which is 40% of a future's memory
        self.group, self.number, self._cancelled_futures = group, number, cancelled_futures

    @property
    def task_id(self) -> str:
        """The task's name in the console and in `sitepilot why`."""
        return f"{self.group.definition.name}.{self.number}"

    @override
    def cancel(self) -> bool:
        was_cancelled = self.cancelled()
        if (is_cancelled := super().cancel()) and not was_cancelled:
            self._cancelled_futures.append(self)
        return is_cancelled


class Executor(concurrent.futures.Executor):
    """Runs functions and commands on the sites of `files`, or on the user's own sites. See docs/python.md.

    `keys` are those of a [[tasks]] group, such as `walltime="10m"`. With `run`, a directory, the same script collects
    the results of its earlier calls instead of repeating them.
    """

    def __init__(
        self,
        files: StrPath | Iterable[StrPath] = (),
        *,
        sites: Names = (),
        run: StrPath | None = None,
        **keys: Any,
    ) -> None:
        self._open_run = OpenRun(convert_paths(files), convert_names(sites), Path(run) if run else None, keys)
        self.run = Run(self._open_run.handle)
        self._keeps_call_files = run is not None
        self._lock = threading.Lock()  # for the attributes below
        self._bundle: ModuleBundle | None = None
        self._new_futures: list[TaskFuture[Any]] = []
        self._cancelled_futures: list[TaskFuture[Any]] = []
        self._is_shut_down = self._cancels_pending_futures = False
        self._failure: BaseException | None = None
        # Only the monitor thread uses these.
        self._futures: dict[str, dict[int, TaskFuture[Any]]] = {}  # the unresolved ones, by group and number
        self._kill_targets: list[str] = []
        self._next_add_at = self._next_login_poll_at = 0.0
        self._thread = threading.Thread(target=self._monitor_run, name="sitepilot-executor", daemon=True)
        self._thread.start()

    @override
    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> TaskFuture[T]:
        function = fn.func if isinstance(fn, partial) else fn
        content = pickle_call(fn, args, kwargs)
        if not (self._bundle and self._bundle.is_current()):
            self._bundle = ModuleBundle()
        return self._submit_call(getattr(function, "__name__", type(function).__name__), {}, self._bundle, content)

    def submit_command(self, command: str, **keys: Any) -> TaskFuture[CommandResult]:
        """Run the shell `command` in a new directory. `keys`, such as `inputs`, override those of the executor."""
        return self._submit_call("command", keys, None, os.fsencode(command))

    @override
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down = True
            self._cancels_pending_futures |= cancel_futures
        if wait:
            self._thread.join()

    @override
    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Literal[False]:
        """Wait for every future. Ctrl-C cancels the run's jobs instead, as it does for `sitepilot run`."""
        try:
            if isinstance(error, KeyboardInterrupt):
                raise error
            self.shutdown()
        except KeyboardInterrupt:
            self.run.cancel()
            self.shutdown()
            raise
        return False

    def _submit_call(
        self, label: str, keys: dict[str, Any], bundle: ModuleBundle | None, content: bytes
    ) -> TaskFuture[Any]:
        with self._lock:
            if self._failure:
                raise concurrent.futures.BrokenExecutor(str(self._failure))
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            group = self._open_run.get_group(label, keys, bundle)
            future: TaskFuture[Any] = TaskFuture(group, group.add_call(content), self._cancelled_futures)
            self._new_futures.append(future)
        return future

    def _monitor_run(self) -> None:
        try:
            while self._update_futures():
                self._relay_login_prompts()
                time.sleep(_POLL_INTERVAL_SECONDS)
        except Exception as error:
            self._fail_futures(error)
        if self._open_run.close() == 0 and not (self._keeps_call_files or self._failure):
            self._open_run.remove_call_files()

    def _update_futures(self) -> bool:
        """Exchange changes with the run once, and return whether there can be more."""
        # Checked first, because the engine stores its last changes before it exits.
        is_engine_running = self._open_run.is_engine_running()
        if is_engine_running and time.monotonic() >= self._next_add_at:
            self._add_new_tasks()
        if self._cancels_pending_futures:
            for future in self._list_unresolved_futures():
                future.cancel()
        for name, number, state in self._open_run.iter_state_changes(list(self._futures)):
            if changed_future := self._futures.get(name, {}).get(number):
                self._update_future(changed_future, state)
        with self._lock:
            is_finished = self._is_shut_down and not (self._futures or self._new_futures)
        if not (is_engine_running or is_finished):
            raise TaskError(f"The run in {self.run.path} has stopped: {self.run.get_status().reason}.")
        self._kill_cancelled_tasks()
        return not is_finished

    def _add_new_tasks(self) -> None:
        with self._lock:
            futures, self._new_futures = self._new_futures, []
            groups = self._open_run.list_grown_groups() if futures else []
        for future in futures:
            self._futures.setdefault(future.group.definition.name, {})[future.number] = future
        if groups:
            started_at = time.monotonic()
            self._open_run.add_tasks(groups)
            self._next_add_at = started_at + (time.monotonic() - started_at) / _ADD_TIME_FRACTION
        for future in futures:  # an earlier client's task may have ended already
            self._update_future(future, self._get_task_state(future))

    def _get_task_state(self, future: TaskFuture[Any]) -> TaskState:
        return self._open_run.get_reported_state(future.group.definition.name, future.number)

    def _update_future(self, future: TaskFuture[Any], state: TaskState) -> None:
        if state == "cancelled":
            future.cancel()
        if state in ("waiting", "queued") and not future.cancelled():
            return
        if not future.running() and not future.set_running_or_notify_cancel():
            self._kill_targets.append(future.task_id)
        elif state in UNFINISHED_STATES:
            return
        else:
            try:
                result = self._read_result(future, state)
            except BaseException as error:  # a function may have raised SystemExit
                future.set_exception(error)
            else:
                future.set_result(result)
        futures = self._futures[name := future.group.definition.name]
        del futures[future.number]
        if not futures:
            del self._futures[name]

    def _read_result(self, future: TaskFuture[Any], state: TaskState) -> object:
        group, task_id = future.group, future.task_id
        if state == "done":
            return (
                pickle.loads(group.read_result(future.number))
                if group.has_results
                else CommandResult(self.run, task_id)
            )
        if group.has_results and state == "failed":
            with suppress(UsageError):  # its site may be unreachable
                stdout = b"".join(self._open_run.handle.iter_log(task_id, "out"))
                if error := unpickle_exception(stdout):
                    raise error
        raise TaskError(self.run.explain(task_id).reason)

    def _kill_cancelled_tasks(self) -> None:
        while self._cancelled_futures:
            future = self._cancelled_futures.pop()
            if future.number in self._futures.get(future.group.definition.name, ()):
                self._update_future(future, self._get_task_state(future))
        if self._kill_targets:
            with suppress(InvalidActionError):  # they have all ended
                self.run.kill(*self._kill_targets)
            self._kill_targets.clear()

    def _relay_login_prompts(self) -> None:
        if time.monotonic() >= self._next_login_poll_at:
            handle = self._open_run.handle
            for site, prompt in handle.list_login_prompts().items():
                handle.answer_login_prompt(site, prompt_user(prompt))
            self._next_login_poll_at = time.monotonic() + _LOGIN_POLL_INTERVAL_SECONDS

    def _list_unresolved_futures(self) -> list[TaskFuture[Any]]:
        with self._lock:
            return [*self._new_futures, *(future for each in self._futures.values() for future in each.values())]

    def _fail_futures(self, error: BaseException) -> None:
        with self._lock:
            self._failure = error
        for future in self._list_unresolved_futures():
            if future.running() or future.set_running_or_notify_cancel():
                future.set_exception(error)
