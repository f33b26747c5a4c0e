"""The adapters on sites whose programs or configuration differ from a default installation."""

import subprocess

import pytest
from msgspec.structs import replace

from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.schedulers.htcondor.adapter import HtCondorAdapter
from sitepilot_engine.schedulers.pbs.adapter import PbsAdapter
from sitepilot_engine.schedulers.slurm.adapter import SlurmAdapter
from tests.support.scheduler_adapters import load_recordings, make_submission

SLURM_RECORDINGS = load_recordings("slurm/24.11")  # its accounting database also lists the cluster "east"
STATUS_HEADER = "JOBID|STATE|REASON|EXIT_CODE|RESTART_COUNT|TIME_LIMIT|NODELIST|NAME|"


@pytest.fixture
def run_with_stubs(tmp_path):
    def run_command(command, **bodies):
        for program, body in bodies.items():
            (tmp_path / program).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / program).chmod(0o755)
        process = subprocess.run(["sh", "-c", command], capture_output=True, env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
        return CommandResult(process.returncode, process.stdout, process.stderr)

    return run_command


@pytest.mark.parametrize("known_ids", [(), ("7;east",)])
def test_unreachable_slurm_cluster_fails_status_only_if_it_has_jobs(run_with_stubs, known_ids):
    adapter = SlurmAdapter()
    adapter.parse_description(SLURM_RECORDINGS["describe"], "")
    adapter.track_jobs(known_ids)
    squeue = f"case $* in *=east*) exit 1;; esac; echo '{STATUS_HEADER}'; echo '3|RUNNING|None|0|0|1:00|n1|sp-1|'"
    reports = adapter.parse_status(run_with_stubs(adapter.build_status_command("sp-"), squeue=squeue), "sp-")
    if known_ids:
        assert reports is None
    else:
        assert [report.scheduler_id for report in reports] == ["3"]
        assert "east" not in adapter.build_status_command("sp-")


@pytest.mark.parametrize(
    ("limit_name", "expected_kind"),
    [("QOSMaxCpuPerUserLimit", "refused"), ("MaxCpuPerAccount", "refused"), ("QOSMaxSubmitJobPerUserLimit", "full")],
)
def test_only_slurm_job_count_limit_means_full(limit_name, expected_kind):
    stderr = f"sbatch: error: {limit_name}\nsbatch: error: Job violates accounting/QOS policy (job submit limit, ...)"
    assert SlurmAdapter().parse_submit(CommandResult(1, b"", stderr.encode()), make_submission()).kind == expected_kind


@pytest.mark.parametrize(("other_state", "expected_state"), [("PENDING", "unschedulable"), ("RUNNING", "queued")])
def test_slurm_user_limit_is_permanent_only_without_running_jobs(other_state, expected_state):
    rows = f"3|PENDING|QOSMaxCpuPerUserLimit|0|0|1:00||sp-1|\n4|{other_state}|None|0|0|1:00||other|"
    adapter, reply = SlurmAdapter(), CommandResult(0, f"@cluster \n{STATUS_HEADER}\n{rows}\n@end\n@done\n".encode())
    assert [adapter.parse_status(reply, "sp-")[0].state for _ in range(2)] == ["queued", expected_state]


@pytest.mark.parametrize(
    ("directive", "omitted_option"),
    [("--gpus-per-node=2", "--gres"), ("-G 2", "--gres"), ("--mem-per-cpu=1G", "--mem=1024M"), ("--mem=0", "=1024M")],
)
def test_slurm_option_is_omitted_if_directive_conflicts(directive, omitted_option):
    submission = make_submission(gpus=2, memory=2**30)
    assert omitted_option in SlurmAdapter().build_submit_command(submission)
    submission = make_submission(gpus=2, memory=2**30, directives=(directive,))
    assert omitted_option not in SlurmAdapter().build_submit_command(submission)


@pytest.mark.parametrize(("live_id", "is_kept"), [("12.head", True), ("120.head", False)])
def test_pbs_dependency_survives_stale_qstat_cache(run_with_stubs, live_id, is_kept):
    command = PbsAdapter().build_submit_command(replace(make_submission(), predecessor_id="12.head"))
    stubs = {
        "qstat": 'echo "qstat: Unknown Job Id $1" >&2; exit 153',
        "qselect": f"echo {live_id}",
        "qsub": 'echo "$*"',
    }
    assert ("depend=afterany:12.head" in run_with_stubs(command, **stubs).text) == is_kept


@pytest.mark.parametrize(("slot_domain", "has_shared_files"), [("login", True), ("node", False)])
def test_htcondor_missing_shared_files_is_diagnosed_while_flocking(slot_domain, has_shared_files):
    adapter = HtCondorAdapter()
    description = f"FLOCK_TO=other\nFILESYSTEM_DOMAIN=login\n  4 8 1000 undefined {slot_domain}\n"
    assert adapter.parse_description(CommandResult(0, description.encode()), "").has_shared_files == has_shared_files
    attributes = {"ClusterId": 1, "ProcId": 0, "SitepilotName": "sp-1", "JobStatus": 1, "ShouldTransferFiles": "NO"}
    ad = "".join(f'<a n="{name}"><s>{value}</s></a>' for name, value in attributes.items())
    [report] = adapter.parse_status(CommandResult(0, f"<classads><c>{ad}</c></classads>".encode()), "sp-")
    assert report.state == "queued"
    assert ("set shared_files = false" in report.reason) != has_shared_files
