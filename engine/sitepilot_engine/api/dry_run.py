"""Operations on configuration files that need no run: previews, the Swift importer and the JSON schema."""

from collections.abc import Sequence
from itertools import compress, count, islice
from pathlib import Path
from typing import Any

from msgspec import Struct

lazy from sitepilot_engine.api.job_script_preview import JobScriptPreviewer
lazy from sitepilot_engine.catalog.catalog import Catalog
lazy from sitepilot_engine.catalog.selection import match_tasks, select_tasks_to_run, validate_selection
lazy from sitepilot_engine.config import json_schema
lazy from sitepilot_engine.model.login_prompts import PromptCallback
lazy from sitepilot_engine.model.reasons import render_message
lazy from sitepilot_engine.model.selection import TaskSelection
lazy from sitepilot_engine.site_io.site_inputs import create_glob_expander


class GroupPreview(Struct, kw_only=True):
    """What a run would execute for one group."""

    name: str
    task_count: int
    after: tuple[str, ...]
    commands: dict[str, str]  # by task id, for the first two tasks and the last, on the group's first site
    job_scripts: dict[str, str]  # by site
    has_uncollected_files: bool
    expansion_note: str  # says so if the group is not expanded yet
    directory_notes: list[str]  # the working directory of a command list on each remote site


def preview_groups(
    files: Sequence[Path],
    sites: Sequence[str],
    retries: int | None,
    prompt_user: PromptCallback | None,
    selection: TaskSelection,
) -> list[GroupPreview]:
    catalog = Catalog.load(files, sites=sites, retries=retries, expand_site_glob=create_glob_expander(prompt_user))
    previewer = JobScriptPreviewer(catalog)
    validate_selection(catalog, selection)
    mask = select_tasks_to_run(catalog, selection) or match_tasks(catalog, selection)
    return [_preview_group(catalog, previewer, name, flags) for name, flags in mask.items() if 1 in flags]


def get_json_schema() -> dict[str, Any]:
    return json_schema.build_json_schema()


def _preview_group(catalog: Catalog, previewer: JobScriptPreviewer, name: str, selected: bytearray) -> GroupPreview:
    group, task_count = catalog.plan.groups[name], selected.count(1)
    first_site = next(iter(group.requirements))
    commands = {
        catalog.format_task_id(name, number): catalog.build_task_spec(name, number, first_site).command
        for number in sorted({*islice(compress(count(1), selected), 2), selected.rindex(1) + 1})
    }
    return GroupPreview(
        name=name,
        task_count=task_count,
        after=group.after,
        commands=commands,
        job_scripts={site: previewer.preview_job_script(name, site) for site in group.requirements},
        has_uncollected_files=catalog.has_undeclared_outputs(name),
        expansion_note=render_message(catalog.describe_unexpanded_group(name)),
        directory_notes=catalog.describe_remote_directories(name),
    )
