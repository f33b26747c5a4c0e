"""The records in staging.db."""

import os
from contextlib import closing

import pytest

from sitepilot_engine.staging.manifests import AttemptRecord, InputFile, Manifest, OutputFile, ResolvedInput
from sitepilot_engine.staging.transfer_index import TransferIndex


@pytest.mark.parametrize("path", ["plain", "café 🙂", os.fsdecode(b"latin-\xe9")])
def test_attempt_record_keeps_any_path(tmp_path, path):
    resolved_input = ResolvedInput.from_files(path, [InputFile(path, "old", 3, 0o644, f"/base/{path}")])
    manifest = Manifest("here", "/base", (OutputFile(path, "new", 3, 0o644, "local"),))
    with closing(TransferIndex(tmp_path)) as index:
        index.add_inputs(7, ("fit", 2), [resolved_input], [])
        index.add_manifest(7, ("fit", 2), manifest)
        assert index.get_attempt_record(7) == AttemptRecord(7, 2, ((path, "old"),), manifest)
        assert index.get_manifest("fit", 2).files[0].path == path
