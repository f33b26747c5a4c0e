"""Inspects a run's attempts and jobs on their sites: logs in bulk, job descriptions, and shells."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from sitepilot_engine.api.attempt_shell import build_shell_command
from sitepilot_engine.api.log_search import LogScanner
from sitepilot_engine.api.site_client import SiteClient, get_site_config
from sitepilot_engine.catalog.templates.environment_template import extract_exports
from sitepilot_engine.errors import RunStateError
from sitepilot_engine.model.inspection import AttemptDetails, JobSection, LogLocation, LogMatch, LogPattern
from sitepilot_engine.model.site_layout import get_attempt_directory, get_job_directory
from sitepilot_engine.model.views import AttemptView, LogStream, TaskView
from sitepilot_engine.schedulers.registry import create_adapter
from sitepilot_engine.schedulers.shell_commands import build_sections_command, split_sections
from sitepilot_engine.store.job_reader import JobRecord, find_attempt_job, find_named_job
from sitepilot_engine.store.task_reader import TaskReader

_JOB_LOG_TAIL_BYTES = 16 << 10


class Inspector:
    """Thread-safe. An `attempt_number` counts from 1 within its task, and None selects the last that started."""

    def __init__(self, site_client: SiteClient, open_reader: Callable[[], AbstractContextManager[TaskReader]]) -> None:
        self._site_client, self._open_reader = site_client, open_reader

    def iter_log_heads(
        self, tasks: Iterable[TaskView], stream: LogStream, report_error: Callable[[str], None]
    ) -> Iterator[tuple[LogLocation, bytes, bool]]:
        """Yield the latest log of each of `tasks` that has started, its first bytes, and whether it may have more."""
        return LogScanner(self._site_client, report_error).iter_heads(_iter_logs(tasks, stream, None))

    def search_logs(
        self,
        tasks: Iterable[TaskView],
        stream: LogStream,
        pattern: LogPattern,
        report_error: Callable[[str], None],
        attempt_number: int | None = None,
    ) -> Iterator[LogMatch]:
        """Yield the matching lines, in the order of `tasks`. `report_error` receives each site that is skipped."""
        logs = _iter_logs(tasks, stream, attempt_number)
        return LogScanner(self._site_client, report_error).iter_matches(logs, pattern)

    def get_attempt_details(self, task_id: str, attempt_number: int | None) -> AttemptDetails:
        """The command is that of the current configuration."""
        with self._open_reader() as reader:
            key = reader.find_task_key(task_id)
            attempt, plan = reader.get_task(key).get_attempt(attempt_number), reader.catalog.plan
            if not attempt or attempt.site not in plan.sites:
                site = next(iter(plan.groups[key[0]].requirements or plan.sites))
                return AttemptDetails(
                    directory="", command=reader.catalog.build_task_spec(*key, site).command, error=""
                )
            spec, root_directory = reader.catalog.build_task_spec(*key, attempt.site), _get_root(reader, attempt)
            error_lines = (attempt.reason, reader.read_stderr_tail(attempt.id).rstrip())
            return AttemptDetails(
                directory=spec.directory or f"{root_directory}/{get_attempt_directory(attempt.id)}",
                command=spec.command,
                error="" if attempt.outcome in ("", "done") else "\n".join(filter(None, error_lines)),
            )

    def build_shell_command(self, task_id: str, attempt_number: int | None) -> list[str]:
        """Return the arguments of a process that is an interactive shell in the attempt's directory."""
        with self._open_reader() as reader:
            key = reader.find_task_key(task_id)
            task = reader.get_task(key)
            if not (attempt := task.get_attempt(attempt_number)):
                raise RunStateError(f"{task_id} is {task.state} and has not started, so it has no directory.")
            details = self.get_attempt_details(task_id, task.attempts.index(attempt) + 1)
            return build_shell_command(
                get_site_config(reader.catalog, attempt.site),
                _get_root(reader, attempt),
                find_attempt_job(reader.database, attempt.id).first_job_id,
                details.directory,
                task.id,
                extract_exports(details.command),
            )

    def describe_job(self, name: str) -> list[JobSection]:
        """Return the scheduler's description, the log and the script of the job `name`, which is SITE/ID."""
        with self._open_reader() as reader:
            job = find_named_job(reader.database, name)
        return self._read_job_sections(job)

    def describe_attempt_job(self, task_id: str, attempt_number: int | None) -> list[JobSection]:
        """Like `describe_job`, for the job of an attempt. None selects the last attempt, even if it is queued."""
        with self._open_reader() as reader:
            task = reader.get_task(reader.find_task_key(task_id))
            if not (attempt := task.get_attempt(attempt_number or len(task.attempts) or None)):
                raise RunStateError(f"{task_id} is {task.state} and has had no job.")
            job = find_attempt_job(reader.database, attempt.id)
        return self._read_job_sections(job)

    def _read_job_sections(self, job: JobRecord) -> list[JobSection]:
        with self._open_reader() as reader:
            adapter = create_adapter(get_site_config(reader.catalog, job.site).scheduler)
        directory, log_index = get_job_directory(job.first_job_id), job.element_index + adapter.first_log_index
        log_paths = f"{directory}/log {directory}/log[.-]{log_index} {directory}/log-{log_index}.err"
        commands = {}
        if job.scheduler_id and (detail_command := adapter.build_detail_command(job.scheduler_id)):
            commands[f"Job {job.scheduler_id} on {job.site}, as the scheduler describes it"] = (
                f"(sp_find_programs {' '.join(adapter.required_programs)} >/dev/null; {detail_command})"
            )
        commands["Log"] = (
            f"for log_path in {log_paths} {get_job_directory(job.id)}/setup.log; do "
            f'[ ! -s "$log_path" ] || {{ echo "$PWD/$log_path:"; tail -c {_JOB_LOG_TAIL_BYTES} "$log_path"; }}; done'
        )
        commands["Script"] = f"cat {directory}/job.sh"
        script = f'cd "$sp_root"; {build_sections_command(commands.values())}'
        output = self._site_client.run_script(job.site, script).text
        return list(map(JobSection, commands, split_sections(output, len(commands)), strict=True))


def _iter_logs(tasks: Iterable[TaskView], stream: LogStream, attempt_number: int | None) -> Iterator[LogLocation]:
    for task in tasks:
        if attempt := task.get_attempt(attempt_number):
            yield LogLocation(task.id, task.attempts.index(attempt) + 1, attempt.id, attempt.site, stream)


def _get_root(reader: TaskReader, attempt: AttemptView) -> str:
    status = reader.read_status()
    if status and (site := status.sites.get(attempt.site)) and site.root_directory:
        return site.root_directory
    raise RunStateError(f"The run's directory on {attempt.site} is unknown until the engine has connected to it.")
