"""A local project and a site root, with a fake worker that only runs stage-in commands."""

import itertools
import os
import subprocess

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.model.plan import Input, Output, TaskSpec
from sitepilot_engine.model.site_layout import get_attempt_directory
from sitepilot_engine.staging.attempt_cleanup import delete_attempt_files, list_known_paths
from sitepilot_engine.staging.replica_store import ReplicaStore
from sitepilot_engine.staging.run_files import RunFiles
from sitepilot_engine.staging.script_runner import ScriptRunner
from sitepilot_engine.staging.stage_in.uploader import InputUploader
from sitepilot_engine.staging.stage_out.collector import OutputCollector
from sitepilot_engine.staging.stage_out.log_collector import collect_all_logs
from sitepilot_engine.staging.transfer_types import TransferSpec

SPECIAL_CHARACTER_NAMES = [
    "two words",
    'it\'s "quoted"',
    "new\nline\n",
    "-rf",
    "star*?[a-z]",
    "$HOME `id` %s",
    "back\\nslash\\",
    "größe-日本",
    "@at",
    "~",
    ".hidden",
    "..dots",
    "x" * 200,
    "/".join(["deep" * 50] * 5),
]


def write_files(directory, files):
    for path, text in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(os.fsencode(text))


def read_files(directory):
    return {
        str(path.relative_to(directory)): os.fsdecode(path.read_bytes())
        for path in directory.rglob("*")
        if path.is_file()
    }


class StagingFixture:
    def __init__(self, directory, transport, shell_command=("sh",)):
        self.temporary_directory, self.transport, self.shell_command = directory, transport, list(shell_command)
        self.base_directory, self.run_path, self.site_root = (
            directory / "my project",
            directory / "run",
            directory / "the site's root",
        )
        self.base_directory.mkdir(exist_ok=True)
        self.site_root.mkdir(exist_ok=True)
        self._attempt_ids = itertools.count(1)
        self.restart_engine()

    def restart_engine(self):
        catalog_path = self.temporary_directory / "catalog.toml"
        catalog_path.write_text('[[tasks]]\nname = "task"\ncommand = "true"\n')
        self.files = RunFiles(self.run_path, "run", Catalog.load([catalog_path]), lambda *_: "done")
        self.store = ReplicaStore("site", self.transport, str(self.site_root), self.files.index)
        self.uploader = InputUploader(self.store, self.files, {"site": self.store}.get)
        self.collector = OutputCollector(self.store, self.files)

    def create_transfer(self, inputs=(), outputs=(), task=None, **spec_fields):
        attempt_id = next(self._attempt_ids)
        spec = TaskSpec(
            command="",
            inputs=tuple(path if isinstance(path, Input) else Input(str(self.base_directory), path) for path in inputs),
            outputs=tuple(path if isinstance(path, Output) else Output(path) for path in outputs),
            **spec_fields,
        )
        return TransferSpec(attempt_id, task or f"task.{attempt_id}", spec, str(self.base_directory), "task", 1)

    def get_attempt_path(self, transfer):
        return self.site_root / get_attempt_directory(transfer.attempt_id)

    def run_command(self, transfer, command):
        assert isinstance(command, str), command
        assert "\n" not in command
        self.get_attempt_path(transfer).mkdir(parents=True, exist_ok=True)
        return subprocess.run(
            [*self.shell_command, "-c", 'sp_root=$1 sp_newline="\n"; eval "$2"', "sh", self.site_root, command],
            cwd=self.get_attempt_path(transfer),
        ).returncode

    def stage_inputs(self, transfer):
        """Upload the inputs of `transfer`, run its stage-in command, and return the attempt's directory."""
        assert self.run_command(transfer, self.upload_inputs(transfer)) == 0
        return self.get_attempt_path(transfer)

    def upload_inputs(self, transfer):
        return self.uploader.upload_inputs([transfer])[transfer.attempt_id]

    def create_finished_attempt(self, files, outputs=None, **spec_fields):
        """Return the transfer of a new attempt that has written `files`."""
        transfer = self.create_transfer(outputs=files if outputs is None else outputs, **spec_fields)
        self.get_attempt_path(transfer).mkdir(parents=True)
        write_files(self.get_attempt_path(transfer), files)
        return transfer

    def collect_outputs(self, transfer, **options):
        return self.collector.collect_outputs([transfer], **options)[transfer.attempt_id]

    def collect_logs(self):
        return collect_all_logs(self.transport, str(self.site_root), self.run_path)

    def delete_attempt_files(self, attempt_ids):
        known_paths = {each: list_known_paths(self.files.index.get_attempt_record(each)) for each in attempt_ids}
        delete_attempt_files(ScriptRunner(self.transport, str(self.site_root)), known_paths)

    def count_site_copies(self, text):
        return list(read_files(self.site_root / "inputs").values()).count(text)
