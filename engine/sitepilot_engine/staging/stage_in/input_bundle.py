"""One upload: a tar stream of the small files that a site lacks, which is extracted into one directory there."""

import os
import secrets
from collections import Counter
from itertools import batched

from sitepilot_engine.staging import tar_stream
from sitepilot_engine.staging.manifests import InputFile, Replica, choose_replica_mtime
from sitepilot_engine.staging.shell_scripts import quote_word

_PATHS_PER_CHECK = 100


class InputBundle:
    """Files keep their paths below a few store directories, so that one command copies many of them to an attempt."""

    def __init__(self, site: str, root_directory: str) -> None:
        name = secrets.token_hex(8)
        self.site_directory = f"inputs/{name[:2]}/{name}"
        self._site, self._root_directory, self._mtime = site, root_directory, choose_replica_mtime()
        self._path_counts = Counter[str]()
        self._script_names: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._path_counts or self._script_names)

    def add_file(self, file: InputFile) -> Replica:
        """Return the replica that `file` will have, once it is written and the site has accepted the bundle."""
        # Paths of equal depth cannot be a file for one task and a directory for another.
        store_directory = f"{self.site_directory}/{file.path.count('/')}.{self._path_counts[file.path]}"
        self._path_counts[file.path] += 1
        location = file.path, self._site, self._root_directory, store_directory
        return Replica(file.version, *location, file.size, self._mtime, file.mode)

    def add_script(self, text: str) -> str:
        """Add a script with content `text`, and return its path relative to the root."""
        return f"{self.site_directory}/{self._script_names.setdefault(text, f'{len(self._script_names)}.sh')}"

    def write_file(self, writer: tar_stream.TarWriter, replica: Replica, content: bytes) -> None:
        self._write_member(writer, replica.relative_path.removeprefix(f"{self.site_directory}/"), content, replica.mode)

    def write_scripts(self, writer: tar_stream.TarWriter) -> None:
        for text, name in self._script_names.items():
            self._write_member(writer, name, os.fsencode(text), 0o600)

    def write_trailer(self, writer: tar_stream.TarWriter) -> None:
        """Write the last member: a script that checks the sizes of the others (see extract_inputs.sh)."""
        checks = []
        for files in batched(writer.file_sizes.items(), _PATHS_PER_CHECK, strict=False):
            total_size = sum(size for _, size in files)
            paths = " ".join(quote_word(name) for name, _ in files)
            checks.append(f"check_total_size {total_size} {paths} || return\n")
        self._write_member(writer, "complete", os.fsencode("".join(checks) + "is_verified=true\n"), 0o600)
        writer.finish_archive()

    def _write_member(self, writer: tar_stream.TarWriter, name: str, content: bytes, mode: int) -> None:
        writer.begin_member(name, tar_stream.FILE_TYPE, len(content), mode, self._mtime)
        writer.write_data(content)
