"""Grid Engine's options and parsers, for configurations and records that the test cell does not have."""

import pytest

from sitepilot_engine.schedulers.gridengine.cell import parse_cell
from sitepilot_engine.schedulers.gridengine.options import build_qsub_options
from sitepilot_engine.schedulers.gridengine.parser import parse_accounting, parse_jobs
from tests.support.scheduler_adapters import make_submission

QUEUES = """\
qname    short.q
pe_list  make mpi,[@big=sharedmem \\
         mpi-16]
h_rt     1:00:00,[@big=4::]
qname    long.q
pe_list  threads
h_rt     INFINITY
"""
ALLOCATION_RULES = {"make": "$round_robin", "mpi-16": "16", "sharedmem": "$pe_slots", "threads": "$pe_slots"}


def make_cell(*resource_rows):
    environments = "".join(f"pe_name {name}\nallocation_rule {rule}\n" for name, rule in ALLOCATION_RULES.items())
    resources = "".join(f"{row} 0 0\n" for row in ("mem_free mf MEMORY <= YES NO", *resource_rows))
    sections = ("SGE 8.1.9\n", "max_aj_tasks 75000\n", QUEUES, environments, resources, "lab\n", "")
    return parse_cell("".join(f"{section}--sitepilot--\n" for section in sections))


def test_queue_walltime_is_the_longest_on_any_host():
    assert make_cell().queue_walltimes == {"short.q": 4 * 3600, "long.q": None}


@pytest.mark.parametrize(
    ("resource_row", "request_fields", "expected_options"),
    [
        ("h_vmem h_vmem MEMORY <= YES NO", {"memory": 2**33}, "-l mem_free=8192M"),
        ("tmpfs tmpfs MEMORY <= YES YES", {"memory": 2**33}, "-l mem_free=8192M"),
        ("h_vmem h_vmem MEMORY <= YES JOB", {"memory": 2**33}, "-l h_vmem=8192M"),
        ("memory mem MEMORY <= YES YES", {"memory": 2**33}, "-l memory=2048M"),
        ("h_data h_data MEMORY <= FORCED NO", {"memory": 2**33}, "-l h_data=2048M"),
        ("gpu gpu INT <= YES JOB", {"gpus": 2}, "-l gpu=2"),
        ("gpu gpu INT <= YES YES", {"gpus": 8}, "-l gpu=2"),
        ("", {"queue": "long.q"}, "-q long.q -pe threads 4"),
        ("", {"queue": "short.q", "account": "lab"}, "-P lab -pe sharedmem 4"),
        ("", {"account": "other"}, "-A other"),
        (
            "m_mem_free mfree MEMORY <= YES YES",
            {"nodes": 2, "ranks": 8, "memory": 2**33},
            "mpi-16 32 -l m_mem_free=512M",
        ),
    ],
)
def test_request_uses_what_the_cell_defines(resource_row, request_fields, expected_options):
    options = build_qsub_options(make_submission(cores=4, **request_fields), make_cell(resource_row))
    assert f" {expected_options} " in " ".join(options)


def test_pending_task_ranges_are_expanded():
    xml = (
        "<job_list><JB_job_number>2</JB_job_number><JB_name>sp-1</JB_name><state>qw</state>"
        "<tasks>1,3-7:2</tasks></job_list>"
    )
    reports = parse_jobs(xml, "sp-", "", set())
    assert [(report.scheduler_id, report.array_index) for report in reports] == [
        ("2.1", 0),
        ("2.3", 2),
        ("2.5", 4),
        ("2.7", 6),
    ]


@pytest.mark.parametrize(
    ("failed", "exit_status", "seconds", "expected_cause"),
    [
        ("37 : qmaster enforced h_rt, h_cpu, or h_vmem limit", 137, 600, "walltime"),
        ("37 : qmaster enforced h_rt, h_cpu, or h_vmem limit", 137, 20, "memory"),
        ("100 : assumedly after job", 137, 600, "walltime"),
        ("100 : assumedly after job", 137, 20, "cancelled"),
        ("26 : opening input/output file", 0, 0, "launch"),
        ("25 : rescheduling", 137, 20, "preempted"),
        ("0", 3, 600, "exited"),
    ],
)
def test_termination_cause_follows_failure_code_and_queue_limit(failed, exit_status, seconds, expected_cause):
    record = (
        f"qname q\njobname sp-1\njobnumber 7\nfailed {failed}\nexit_status {exit_status}\nru_wallclock {seconds}s\n"
    )
    (report,) = parse_accounting(f"====\n{record}", {"q": 600})
    assert report.termination_cause == expected_cause
