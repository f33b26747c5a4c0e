"""Has the scheduler validate the requests that a run will make, which differ from those of the minimal canary job."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count, islice

from msgspec.structs import replace

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.core import events
from sitepilot_engine.core.commands import CancelJobs
from sitepilot_engine.core.run.recovery import create_state
from sitepilot_engine.core.state.records import Task, TaskGroup
from sitepilot_engine.core.tasks.job_sizing import build_job_request, get_job_template
from sitepilot_engine.formatting import format_duration
from sitepilot_engine.model.actions import OperatorSettings
from sitepilot_engine.model.batch_jobs import JobRequest
from sitepilot_engine.model.job_names import format_job_name
from sitepilot_engine.model.plan import Site
from sitepilot_engine.preflight.results import CheckOutcome, CheckStep
from sitepilot_engine.site_io.cancel_client import CancelClient
from sitepilot_engine.site_io.messages import SubmitRequest
from sitepilot_engine.site_io.scheduler_client import SchedulerClient
from sitepilot_engine.worker.job_script import WorkerSettings

_MAX_REQUEST_COUNT = 20  # each costs a submission

type RunRequests = dict[JobRequest, list[str]]  # with the names of the groups that make each


def list_run_requests(catalog: Catalog | None, site: Site, capabilities: events.SchedulerCapabilities) -> RunRequests:
    """Return the one-task requests of the groups on `site` or, if there are none, the request of a default task.

    Larger requests need no validation, because a run reduces those that are refused.
    """
    requests: RunRequests = defaultdict(list)
    if catalog:
        state = create_state(catalog, 0, "", OperatorSettings(), {})
        site_model = state.sites[site.name]
        site_model.set_capabilities(capabilities)
        for group in (each for each in state.groups.values() if site.name in each.config.requirements):
            templates = (get_job_template(state, site_model, task) for task in _iter_largest_tasks(group, site))
            for request in dict.fromkeys(build_job_request(state, site_model, group, each, 1) for each in templates):
                requests[request].append(group.name)
    default = JobRequest(
        nodes=site.job_nodes,
        queue=site.queue,
        account=site.account,
        directives=site.directives,
        walltime=site.max_walltime,
    )
    return dict(islice(requests.items(), _MAX_REQUEST_COUNT)) or {default: []}


class RequestValidator:
    """Submits requests so that they cannot start, and removes each job at once."""

    def __init__(
        self, site: Site, scheduler_client: SchedulerClient, cancel_client: CancelClient, prefix: str, first_job_id: int
    ) -> None:
        self.learned_keys: dict[str, object] = {}  # site keys without which a default task is refused
        self._site, self._prefix, self._job_ids = site, prefix, count(first_job_id)
        self._scheduler_client, self._cancel_client = scheduler_client, cancel_client

    def iter_refusals(self, requests: RunRequests) -> Iterator[tuple[list[str], CheckStep]]:
        """Yield the group names and a step for each refused request."""
        for request, group_names in requests.items():
            if not (error := self._get_refusal(request)):
                continue
            subject = f"the job of {', '.join(group_names)}" if group_names else "the job of a default task"
            fix_hint = "Change the resources, `queue` or `directives` that this message refers to."
            if request.walltime is None:
                subject += ", which has no walltime,"
                fix_hint = (
                    f"If a walltime is required, set each group's `walltime`, or sites.{self._site.name}.max_walltime."
                )
                if not group_names:
                    self._learn_max_walltime(request)
            outcome: CheckOutcome = "failed" if group_names else "warning"
            yield group_names, CheckStep("submit", outcome, f"{subject} is refused: {error}", fix_hint)

    def _learn_max_walltime(self, request: JobRequest) -> None:
        walltime = self._scheduler_client.get_capabilities().max_walltimes.get(request.queue)
        if walltime and not self._get_refusal(replace(request, walltime=walltime)):
            self.learned_keys["max_walltime"] = format_duration(walltime)

    def _get_refusal(self, request: JobRequest) -> str:
        job_id, directive = next(self._job_ids), self._scheduler_client.scheduler.validation_directive
        settings = WorkerSettings(first_job_id=job_id, job_name=format_job_name(self._prefix, job_id))
        request = replace(request, directives=(*request.directives, directive))
        result = self._scheduler_client.submit_jobs(SubmitRequest((job_id,), settings, request))
        if isinstance(result, events.SubmissionFailed):
            return result.error.reason if result.error.kind == "refused" else ""
        # The check's cleanup confirms the removal.
        self._cancel_client.cancel_jobs(CancelJobs(self._site.name, result.scheduler_ids, "cancel"), lambda _: None)
        return ""


def _iter_largest_tasks(group: TaskGroup, site: Site) -> Iterator[Task]:
    """Yield, for each resource, the task that requests the most of it."""
    tasks = [group.get_task(index) for index in dict.fromkeys(group.variants.by_task if group.variants else [0])]
    for key in ("cores", "gpus", "memory", "walltime"):
        yield max(tasks, key=lambda task: getattr(task.get_requirements(site.name), key))
