"""Verifies, links, reads and writes the replicas on one site."""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.staging import tar_stream
from sitepilot_engine.staging.file_metadata import split_records
from sitepilot_engine.staging.manifests import FileStatus, InputFile, Replica, choose_replica_mtime, is_digest
from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.shell_scripts import IDLE_TIMEOUT_SECONDS, build_script, chunk_arguments, quote_word
from sitepilot_engine.staging.transfer_index import TransferIndex
from sitepilot_engine.staging.transfer_types import SiteOperationError
from sitepilot_engine.transport.interface import ConnectionFailure, Transport
from sitepilot_engine.transport.stream import ScriptStream

LARGE_INPUT_DIRECTORY = "inputs/large"
_MIN_OPENSSL_BYTES = 1 << 20
_MIN_READ_BYTES_PER_SECOND = 10_000_000  # for the timeout of a command that reads whole files


class ReplicaStore:
    """Every path is absolute. It is not thread-safe."""

    def __init__(self, site: str, transport: Transport, root_directory: str, index: TransferIndex) -> None:
        self.site, self.transport, self.root_directory = site, transport, os.path.normpath(root_directory)
        self._script_runner = ScriptRunner(transport, root_directory)
        self._index = index

    def verify_replicas(self, replicas: Collection[Replica]) -> dict[Replica, Replica]:
        """Map each intact replica to its current description, and remove the others from the index.

        A replica with a new mtime is intact if it still has its digest: users touch files to avoid a purge.
        """
        metadata = self.stat_files({replica.absolute_path for replica in replicas})
        intact, touched = {}, {}
        for replica in replicas:
            if (file := metadata.get(replica.absolute_path)) and file.size == replica.size:
                if file.mtime == replica.mtime:
                    intact[replica] = replica
                elif is_digest(replica.version):
                    touched[replica] = replica._replace(mtime=file.mtime)
        digests = self.compute_digests({replica.absolute_path: replica.size for replica in touched})
        touched = {old: new for old, new in touched.items() if digests[old.absolute_path] == old.version}
        self._index.add_replicas(new for new in touched.values() if new.root_directory == self.root_directory)
        intact |= touched
        self._index.remove_replicas(
            replica for replica in replicas if replica not in intact and replica.root_directory == self.root_directory
        )
        return intact

    def find_modified_replicas(self, replicas: Collection[Replica]) -> set[Replica]:
        """Return those of `replicas` that exist with other content. A purge does not change a link's content."""
        statuses = self.stat_files({replica.absolute_path for replica in replicas})
        suspects = {
            replica
            for replica in replicas
            if (status := statuses.get(replica.absolute_path)) and not replica.matches_status(status)
        }
        return suspects - self.verify_replicas(suspects).keys()

    def stat_files(self, paths: Collection[str]) -> dict[str, FileStatus]:
        """Return the metadata of those of `paths` that are readable."""
        return _index_metadata(self._run_lines("examine files", _build_commands("stat_replicas", paths, "; :")))

    def compute_digests(self, sizes: dict[str, int]) -> dict[str, str]:
        """Return the SHA-256 of each path among the keys of `sizes`."""
        small_paths = [path for path, size in sizes.items() if size < _MIN_OPENSSL_BYTES]
        large_paths = [path for path, size in sizes.items() if size >= _MIN_OPENSSL_BYTES]
        commands = _build_commands("print_digests", small_paths, " || exit")
        commands += (f"print_large_digest {_quote_path(path)} || exit" for path in large_paths)
        lines = self._run_lines("read files", commands, sum(sizes.values())).stdout.split(b"\n")
        paths = small_paths + large_paths
        return {path: line.removeprefix(b"\\")[:64].decode() for path, line in zip(paths, lines[:-1], strict=True)}

    def link_files(self, sources: dict[str, str]) -> dict[str, FileStatus]:
        """Link each source to its key, which has the same base name. Return the metadata of those that succeed."""
        sources_by_directory = defaultdict(list)
        for destination, source in sources.items():
            sources_by_directory[os.path.dirname(destination)].append(source)
        lines = [*_build_commands("rm -rf", sources), *_build_commands("mkdir -p", sources_by_directory)]
        for directory, paths in sources_by_directory.items():
            lines += _build_commands(f"link_files {_quote_path(directory)}", paths)
        lines += _build_commands("stat_replicas", sources, "; :")
        return _index_metadata(self._run_lines("link files", lines))

    def protect_files(self, sources: dict[str, str]) -> dict[str, FileStatus]:
        """Make results of `link_files` read-only, and return their new metadata."""
        timestamp = _format_timestamp(choose_replica_mtime())
        lines = [
            f"protect_replica {_quote_path(source)} {_quote_path(path)} {timestamp} || exit"
            for path, source in sources.items()
        ]
        return _index_metadata(self._run_lines("store outputs", lines + _build_commands("stat_replicas", sources)))

    def delete_replicas(self, replicas: Collection[Replica]) -> None:
        self._index.remove_replicas(replicas)
        self._run_lines("delete files", _build_commands("rm -f", [each.absolute_path for each in replicas], "; :"))

    def iter_small_contents(self, replicas: Collection[Replica]) -> Iterator[tuple[str, bytes]]:
        """Yield the path and content of those of `replicas` that can be read, from one stream."""
        paths = {replica.absolute_path for replica in replicas}
        script = build_script("stage_out/output_files", "", _build_commands("write_archive", paths))
        with ScriptStream(self.transport, script, IDLE_TIMEOUT_SECONDS) as stream:
            stream.end_input()
            reader, linked_paths = tar_stream.TarReader(stream.read1), set()
            try:
                for member in reader.iter_members():
                    if member.type_flag == tar_stream.HARD_LINK_TYPE:
                        linked_paths.add(f"/{member.name}")
                    else:
                        yield f"/{member.name}", b"".join(reader.iter_content())
            except tar_stream.CorruptArchiveError:
                raise ConnectionFailure(f"{self.site} sent an incomplete archive") from None
        for path in linked_paths:  # tar stores the content of several names for one file only once
            yield path, b"".join(self.iter_chunks(path, 0))

    def iter_chunks(self, path: str, offset: int) -> Iterator[bytes]:
        """Yield the content of `path` from `offset`."""
        script = f"tail -c +{offset + 1} {quote_word(path)}"
        with ScriptStream(self.transport, f"sp_newline='\n'; {script}", IDLE_TIMEOUT_SECONDS) as stream:
            stream.end_input()
            yield from iter(lambda: stream.read1(tar_stream.CHUNK_SIZE), b"")
            if (result := stream.finish()).exit_code:
                raise ConnectionFailure(f"{self.site} could not send a file: {result.error_output}")

    def get_partial_size(self, file: InputFile) -> int:
        """Return how many bytes of the large `file` an interrupted upload has stored."""
        size = int(self._run_lines("examine files", [f"print_partial_size {_get_large_path(file)}"]).text)
        return size if size <= file.size else 0

    def append_chunks(self, file: InputFile, offset: int, chunks: Iterable[bytes]) -> None:
        line = f"append_partial_file {_get_large_path(file)} {offset}"
        script = build_script("replicas", self.root_directory, [line])
        with ScriptStream(self.transport, script, IDLE_TIMEOUT_SECONDS) as stream:
            for chunk in chunks:
                stream.write(chunk)
            if (result := stream.finish()).exit_code:
                raise SiteOperationError("store inputs", result)

    def commit_large_file(self, file: InputFile, *, checks_digest: bool) -> Replica:
        """Turn the partial upload of `file` into a read-only replica."""
        timestamp, mode = _format_timestamp(choose_replica_mtime()), f"{file.mode & 0o555:o}"
        relative_path = f"{_get_large_path(file)}.{timestamp}"  # never that of a damaged replica, which attempts check
        digest = file.version if checks_digest and is_digest(file.version) else ""
        path = f"{self.root_directory}/{relative_path}"
        lines = [
            f"commit_partial_file {_get_large_path(file)} {file.size} {mode} {timestamp} {digest} || exit",
            *_build_commands("stat_replicas", [path]),
        ]
        mtime = _index_metadata(self._run_lines("store inputs", lines, file.size))[path].mtime
        location = os.path.basename(relative_path), self.site, self.root_directory, LARGE_INPUT_DIRECTORY
        return Replica(file.version, *location, file.size, mtime, file.mode)

    def _run_lines(self, operation: str, lines: list[str], read_bytes: int = 0) -> CommandResult:
        if not lines:
            return CommandResult(0)
        timeout_seconds = IDLE_TIMEOUT_SECONDS + read_bytes / _MIN_READ_BYTES_PER_SECOND
        result = self._script_runner.run_script("replicas", ["cd / || exit", *lines], timeout_seconds)
        if result.exit_code:
            raise SiteOperationError(operation, result)
        return result


def _get_large_path(file: InputFile) -> str:
    return f"{LARGE_INPUT_DIRECTORY}/{file.version}.{file.mode & 0o555:o}"


def _format_timestamp(seconds: int) -> str:
    return time.strftime("%Y%m%d%H%M.%S", time.gmtime(seconds))


def _quote_path(path: str) -> str:
    return quote_word(f".{path}")


def _build_commands(command: str, paths: Iterable[str], suffix: str = "") -> list[str]:
    return [f"{command} {chunk}{suffix}" for chunk in chunk_arguments(map(_quote_path, paths))]


def _index_metadata(result: CommandResult) -> dict[str, FileStatus]:
    return {
        path[1:]: FileStatus(int(mode, 8), int(mtime), int(size))
        for mode, mtime, size, path in split_records(result.stdout)
    }
