"""Under `directory`, only what the attempt wrote satisfies `outputs`."""

import os
import subprocess

from sitepilot_engine.model.plan import Output
from sitepilot_engine.staging.stage_in.uploader import build_stage_in_command
from tests.support.staging import write_files


def test_only_written_outputs_are_accepted(staging):
    glob_output = Output("out/*.txt", is_glob=True)
    cases = [  # the output, the command, and whether the attempt succeeds
        ("out/a.txt", "true", False),
        ("out/future.txt", "true", False),
        ("out/new\nline", "true", False),
        ("out", "touch out/temporary; rm out/temporary", False),
        (glob_output, "touch out/other.csv", False),
        ("out/a.txt", "printf new > out/a.txt", True),
        ("out/a.txt", "cp -p out/a.txt copy; cp -p copy out/a.txt", True),
        ("out/new\nline", "touch out/new*", True),
        ("out/extracted", "touch -t 200001010000 out/extracted", True),
        ("out", "touch out/b.txt", True),
        (glob_output, "touch out/b.txt", True),
    ]
    transfers, processes = [], []
    for index, (output, command, _) in enumerate(cases):
        directory = staging.temporary_directory / f"directory {index}"
        write_files(directory, dict.fromkeys(["out/a.txt", "out/future.txt", "out/new\nline"], "old"))
        os.utime(directory / "out/future.txt", (4e9, 4e9))
        transfers.append(
            transfer := staging.create_finished_attempt({}, [output], directory=str(directory), task="task")
        )
        script = f'sp_root=$1 sp_newline="\n"; (eval "$2") && {{ {command}; }}'
        processes.append(
            subprocess.Popen(
                [*staging.shell_command, "-c", script, "sh", staging.site_root, build_stage_in_command(transfer)],
                cwd=directory,
            )
        )
    assert [process.wait() for process in processes] == [0] * len(cases)
    errors = staging.collector.collect_outputs(transfers)
    for transfer, (output, command, is_expected_success) in zip(transfers, cases, strict=True):
        error = errors[transfer.attempt_id]
        assert error is None if is_expected_success else "did not write it" in error.reason, (output, command)
