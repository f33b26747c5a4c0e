"""Builds the script of a group's first job on a site, for `run --dry-run`."""

from functools import cache
from pathlib import Path
from shlex import quote

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.core.run.recovery import create_state
from sitepilot_engine.core.tasks.job_sizing import build_job_request, choose_slot_count, get_job_template
from sitepilot_engine.model.actions import OperatorSettings
from sitepilot_engine.model.batch_jobs import JobRequest, JobTemplate
from sitepilot_engine.model.job_names import format_job_name, format_job_prefix
from sitepilot_engine.model.site_layout import get_job_directory
from sitepilot_engine.schedulers.adapter import Submission
from sitepilot_engine.schedulers.registry import create_adapter
from sitepilot_engine.site_io.session import get_root_template
from sitepilot_engine.worker import job_script

_RUN_PLACEHOLDER = "RUN"  # replaces the run's id and path, which do not exist yet


class JobScriptPreviewer:
    def __init__(self, catalog: Catalog) -> None:
        self._state = create_state(catalog, 0, format_job_prefix(_RUN_PLACEHOLDER), OperatorSettings(), {})
        self._job_name = format_job_name(self._state.job_prefix, 1)
        self._get_sections = cache(self._build_sections)  # thousands of groups may have equal requests

    def preview_job_script(self, group_name: str, site_name: str) -> str:
        """Return the job script, followed by the submit command and the worker's setup commands, if any."""
        state = self._state
        site, group = state.sites[site_name], state.groups[group_name]
        template = get_job_template(state, site, group.get_task(0))
        request = build_job_request(state, site, group, template, choose_slot_count(state, site, group, template))
        return self._get_sections(site_name, template, request)

    def _build_sections(self, site_name: str, template: JobTemplate, request: JobRequest) -> str:
        site = self._state.sites[site_name]
        adapter = create_adapter(site.config.scheduler)
        root_directory = get_root_template(site.config, _RUN_PLACEHOLDER, Path(_RUN_PLACEHOLDER))
        settings = job_script.WorkerSettings(first_job_id=1, job_name=self._job_name)
        sections = [job_script.build_job_script(site.config, adapter, root_directory, settings)]
        if site.is_batch:
            job_directory = f"{root_directory}/{get_job_directory(1)}"
            submission = Submission(
                name=self._job_name,
                script_path=f"{job_directory}/job.sh",
                job_directory=job_directory,
                request=request.omit_resources(site.config.omit_requests),
            )
            sections.append(f"# submitted by:\n{adapter.build_submit_command(submission)}\n")
        if template.env or template.setup:
            lines = [*(f"export {name}={quote(value)}" for name, value in template.env), template.setup]
            sections.append("# before its tasks, the worker runs:\n" + "\n".join(lines).strip() + "\n")
        return "".join(sections)
