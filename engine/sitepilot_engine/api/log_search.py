"""Reads or searches the logs of many attempts, with one round trip to each site for a batch of logs.

The same script runs on the sites and on the downloaded logs, so a pattern means the same in both.
"""

import os
import re
import secrets
import subprocess
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched
from shlex import join

from sitepilot_engine.api.site_client import SiteClient
from sitepilot_engine.errors import InvalidActionError, RunStateError, UsageError
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.model.inspection import LogLocation, LogMatch, LogPattern
from sitepilot_engine.model.site_layout import get_attempt_directory
from sitepilot_engine.staging.stage_out.log_paths import get_local_log_path

BATCH_SIZE = 500
HEAD_BYTES = 32 << 10
MAX_LINE_BYTES = 64 << 10
MAX_RESPONSE_BYTES = 4 << 20  # at least three times MAX_LINE_BYTES, so that each response makes progress
_MATCH_PATTERN = re.compile(rb"^([^:\n]+):(\d+):(.*)\n", re.MULTILINE)

type _PathIndexes = dict[str, int]  # the index in the batch of each log, by relative path
type _Position = tuple[int, int]  # an index in the batch, and a byte offset


class LogScanner:
    """Yields results in the order of its logs. A site that fails is passed to `report_error` once, and then skipped."""

    def __init__(self, site_client: SiteClient, report_error: Callable[[str], None]) -> None:
        self._site_client, self._report_error = site_client, report_error
        self._run_directory = site_client.run_directory
        self._failed_sites: set[str] = set()

    def iter_heads(self, logs: Iterable[LogLocation]) -> Iterator[tuple[LogLocation, bytes, bool]]:
        """Yield each log with its first HEAD_BYTES, and whether it may have more."""
        separator = secrets.token_hex(16)

        def build_script(paths: _PathIndexes) -> str:
            return (
                f'for log_path in {join(paths)}; do true 2>/dev/null <"$log_path" && [ -s "$log_path" ] && '
                f'head -c {HEAD_BYTES} "$log_path" 2>/dev/null; printf {separator}; done'
            )

        for batch in batched(logs, BATCH_SIZE, strict=False):
            heads: dict[int, bytes] = {}
            for paths, output in self._run_on_sources(batch, build_script):
                heads.update(zip(paths.values(), output.split(separator.encode()), strict=False))
            for index, log in enumerate(batch):
                if index in heads or log.site not in self._failed_sites:
                    yield log, (head := heads.get(index, b"")), len(head) == HEAD_BYTES

    def iter_matches(self, logs: Iterable[LogLocation], pattern: LogPattern) -> Iterator[LogMatch]:
        """Yield the lines that match `pattern`, truncated to about MAX_LINE_BYTES."""
        validate_pattern(pattern)
        for batch in batched(logs, BATCH_SIZE, strict=False):
            position = (0, 0)
            while position[0] < len(batch):
                position = yield from self._search_from(batch, position, pattern)

    def _search_from(
        self, batch: Sequence[LogLocation], start: _Position, pattern: LogPattern
    ) -> Generator[LogMatch, None, _Position]:
        """Yield the matches from `start` that fit in one response of each source. Return where to continue."""
        (start_index, start_offset), end = start, (len(batch) - start[0], 0)
        logs, matches_by_index = batch[start_index:], dict[int, list[LogMatch]]()
        for paths, output in self._run_on_sources(logs, partial(_build_search_script, pattern, start_offset)):
            matches_by_index |= {index: [] for index in paths.values()}
            for path, offset_text, line in _MATCH_PATTERN.findall(output):
                index = paths[path.decode()]
                offset = int(offset_text) + (0 if index else start_offset)
                matches_by_index[index].append(LogMatch(logs[index], offset, line))
            if len(output) >= MAX_RESPONSE_BYTES:
                end = min(end, (index, offset))
        for index in sorted(matches_by_index):
            yield from (match for match in matches_by_index[index] if (index, match.offset) < end)
        return start_index + end[0], end[1]

    def _run_on_sources(
        self, logs: Sequence[LogLocation], build_script: Callable[[_PathIndexes], str]
    ) -> Iterator[tuple[_PathIndexes, bytes]]:
        """Yield the script's output from each site, and last from the downloaded logs, which supersede a site's."""
        run_path, cleanup_markers = self._run_directory.path, self._run_directory.read_cleanup_markers()
        local_paths = [get_local_log_path(run_path, log.attempt_id, log.stream) for log in logs]
        paths_by_site: dict[str, _PathIndexes] = defaultdict(dict)
        for index, (log, local_path) in enumerate(zip(logs, local_paths, strict=True)):
            if log.attempt_id > cleanup_markers.get(log.site, 0) and not local_path.exists():
                paths_by_site[log.site][f"{get_attempt_directory(log.attempt_id)}.{log.stream}"] = index
        for site, paths in paths_by_site.items():
            if site not in self._failed_sites:
                script = f'cd "$sp_root" && {{ {build_script(paths)}; }}'
                try:
                    yield paths, _get_output(self._site_client.run_script(site, script))
                except UsageError as error:
                    self._failed_sites.add(site)
                    self._report_error(f"The logs on {site} were skipped: {error}")
        # Checked again, because a log may have been downloaded and deleted meanwhile.
        if paths := {str(path.relative_to(run_path)): index for index, path in enumerate(local_paths) if path.exists()}:
            yield paths, _get_output(_run_local_script(build_script(paths), run_path))


def validate_pattern(pattern: LogPattern) -> None:
    result = _run_local_script(f"{_build_grep_command(pattern)} </dev/null")
    if result.exit_code > 1:
        raise InvalidActionError(f'"{pattern.text}" is not a valid extended regular expression: {result.error_output}')


def _build_grep_command(pattern: LogPattern) -> str:
    return join(["env", "LC_ALL=C", "grep", "-abHsEi" if pattern.ignores_case else "-abHsE", "-e", pattern.text])


def _build_search_script(pattern: LogPattern, start_offset: int, paths: _PathIndexes) -> str:
    """Return sh that prints PATH:OFFSET:LINE for each match. The log with index 0 is read from `start_offset`."""
    grep, (first_path, *other_paths) = _build_grep_command(pattern), paths
    commands = f"{grep} {join(paths)}"
    if start_offset and paths[first_path] == 0:
        commands = f"tail -c +{start_offset + 1} {first_path} | {grep} --label={first_path}; "
        commands += f"{grep} /dev/null {join(other_paths)}"
    return f"{{ {commands}; }} | LC_ALL=C cut -b 1-{MAX_LINE_BYTES} | head -c {MAX_RESPONSE_BYTES}"


def _run_local_script(script: str, directory: os.PathLike[str] | None = None) -> CommandResult:
    result = subprocess.run(["/bin/sh"], input=os.fsencode(script), cwd=directory, capture_output=True)
    return CommandResult(result.returncode, result.stdout, result.stderr)


def _get_output(result: CommandResult) -> bytes:
    """A pipeline hides grep's exit status, so stderr indicates a failure, unless it is a warning or a closed pipe."""
    if any(not re.search(rb"warning:|Broken pipe", line) for line in result.stderr.splitlines()):
        raise RunStateError(result.error_output)
    return result.stdout
