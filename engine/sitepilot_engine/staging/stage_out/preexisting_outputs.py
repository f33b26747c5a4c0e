"""Detects outputs that an attempt with a `directory` found there and did not write.

The node saves the metadata of the existing outputs just before the command starts, and collection compares it with the
current metadata. Only equality is tested, so clock skew has no effect. The ctime reveals a write that preserves mtime.
"""

from collections.abc import Sequence
from functools import cache

from sitepilot_engine.model.plan import Output
from sitepilot_engine.model.site_layout import get_attempt_directory
from sitepilot_engine.staging.file_metadata import FileMetadata, parse_metadata
from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.shell_scripts import (
    quote_path_below_root,
    quote_site_directory,
    quote_word,
    read_shell_source,
)
from sitepilot_engine.staging.stage_out.output_listing import (
    FILE_KIND,
    OutputListing,
    format_output_word,
    normalize_outputs,
)
from sitepilot_engine.staging.transfer_types import SiteOperationError, TransferError, TransferSpec, format_path

SNAPSHOT_NAME = ".sitepilot-output-snapshot"  # in the attempt's own directory, which such a task does not use


def build_snapshot_command(transfer: TransferSpec) -> str:
    """Return one line of sh for the node to run in the task's `directory`. It uses `$sp_root` and `$sp_newline`."""
    return f"eval {_quote_functions()} && save_snapshot {_get_snapshot_path(transfer)} {_format_outputs(transfer)}"


def find_unwritten_outputs(
    script_runner: ScriptRunner, listings: Sequence[tuple[TransferSpec, OutputListing]]
) -> dict[int, TransferError]:
    """Return an error, by attempt id, for each attempt with a declared output in which nothing has changed."""
    if not listings:
        return {}
    lines = [
        f"snapshot={_get_snapshot_path(transfer)}; "
        f'if [ -e "$snapshot" ]; then cat "$snapshot" '
        f"&& cd {quote_site_directory(transfer.task_spec.directory)} || exit; "
        f"printf '\\0'; print_metadata {_format_outputs(transfer)}; printf '\\0'; else printf '\\0\\0'; fi"
        for transfer, _ in listings
    ]
    result = script_runner.run_script("file_metadata", lines)
    if result.exit_code:
        raise SiteOperationError("list an attempt's files", result)
    sections = (set(parse_metadata(section)) for section in result.stdout.split(b"\0"))
    errors = {}
    for transfer, listing in listings:
        before, after = next(sections), next(sections)
        if before and (output := _find_unchanged_output(listing, before, after)):
            reason = (
                f"output {format_path(output.path)} existed before the command started, "
                "and the command did not write it"
            )
            errors[transfer.attempt_id] = TransferError("output", reason)
    return errors


def _find_unchanged_output(
    listing: OutputListing, before: set[FileMetadata], after: set[FileMetadata]
) -> Output | None:
    """An existing directory counts only through its files, since a temporary file also changes its metadata."""
    existing_paths = {record.path for record in before}
    changed_paths = {record.path for record in after - before}
    for output, entries in listing.outputs.items():
        candidates = (path for path, kind in entries.items() if kind == FILE_KIND or path not in existing_paths)
        if changed_paths.isdisjoint(candidates):
            return output
    return None


@cache
def _quote_functions() -> str:
    lines = (line.strip() for line in read_shell_source("file_metadata").splitlines())
    return quote_word("\n".join(line for line in lines if line and not line.startswith("#")))


def _get_snapshot_path(transfer: TransferSpec) -> str:
    return quote_path_below_root(f"{get_attempt_directory(transfer.attempt_id)}/{SNAPSHOT_NAME}")


def _format_outputs(transfer: TransferSpec) -> str:
    return " ".join(map(format_output_word, normalize_outputs(transfer.task_spec.outputs)))
