"""Situations, each with the start of its diagnosis and its advice."""

import re

import pytest

from sitepilot.tui.advice import render_key_advice
from sitepilot_engine.core import commands, events
from sitepilot_engine.model.actions import Freeze, Kill, Pause, SetSlots
from sitepilot_engine.model.batch_jobs import JobReport, SubmitError
from sitepilot_engine.model.reasons import render_message
from sitepilot_engine.runtime.status_publisher import StatusPublisher
from sitepilot_engine.simulator.scenario import ClusterSpec, SimulatedTask
from tests.support.scripted_core import ScriptedCore, filter_commands
from tests.support.simulation import advance_simulation, build_simulation, get_status, make_faulty_cluster

GOOD, BAD, LONG = SimulatedTask(600), SimulatedTask(1, always_fails=True), SimulatedTask(36_000)
FAILS_LATE = SimulatedTask(10, transient_failure_count=99)
LOCAL = ClusterSpec(slot_count=2)
BATCH = ClusterSpec(slot_count=2, queue_wait_seconds=1)
BUSY = ClusterSpec(slot_count=2, queue_wait_seconds=9999)
EVICTING = ClusterSpec(slot_count=2, queue_wait_seconds=1, eviction_age_seconds=300)


def simulate(tasks, action=None, seconds=100, retries=0, keep_going=True, **clusters):
    def build_status():
        simulation = build_simulation(tasks, clusters, retries=retries, keep_going=keep_going)
        if action:
            simulation.apply_action(action)
        advance_simulation(simulation, seconds)
        return StatusPublisher(simulation.state, 0).build_status(is_final=simulation.is_finished)

    return build_status


def script(send_events, **options):
    def build_status():
        core = ScriptedCore(3, site={"slots": 1}, **options)
        send_events(core)
        return get_status(core)

    return build_status


def report_job(**fields):
    def send_events(core):
        job, _ = core.submit_job()
        core.send_events(after_seconds=540)
        core.report_job(job, **fields)

    return send_events


def send_after_start(*batch):
    return lambda core: (core.start_attempt(), core.send_events(*batch, after_seconds=1))


def delay_submission(core):
    core.connect_site()
    core.send_events(after_seconds=30)


def fill_queue(core):
    core.connect_site()
    core.send_events(events.SubmissionFailed((1,), SubmitError("full", "would exceed per-user limit")))


def ignore_termination(core):
    job, _ = core.start_attempt()
    core.apply_action(Kill(("a/101",), requeue=True))
    report = JobReport(scheduler_id="101", name=job.name, state="running", raw_state="R")
    for _ in range(20):
        batch = core.send_events(events.StatusQueryCompleted("a", core.now + 10, [report]), after_seconds=10)
        cancels = filter_commands(batch, commands.CancelJobs)
        core.send_events(*(events.CancelCompleted("a", each.job_ids, each.method) for each in cancels))


SITUATIONS = {
    "every task fails": (
        simulate([FAILS_LATE] * 50, seconds=100, a=LOCAL),
        r"(\d+) of \1 ended tasks failed",
        "sitepilot pause",
    ),
    "every attempt fails": (
        simulate([FAILS_LATE] * 50, seconds=25, retries=20, a=LOCAL),
        r"\d+ attempts failed and none succeeded",
        "sitepilot tasks",
    ),
    "a later group fails": (
        simulate({"first": [SimulatedTask(1)] * 20, "second": [FAILS_LATE] * 50}, seconds=150, a=LOCAL),
        r"\d+ of \d+ ended tasks failed",
        "sitepilot pause",
    ),
    "one task fails on full slots": (
        simulate([BAD] + [GOOD] * 50, seconds=700, a=LOCAL),
        "1 of 3 ended tasks failed; .* all 2 slots are in use",
        "--state failed",
    ),
    "a failure among the last tasks": (simulate([BAD, GOOD], a=LOCAL), "1 of 1 ended task failed; waiting", "--state"),
    "a failure and a queue": (
        simulate([BAD] + [GOOD] * 50, a=LOCAL, b=BUSY),
        "1 of 1 ended task failed; b: 2 jobs in the queue",
        "--state failed",
    ),
    "a failure and a restart loop": (
        simulate([BAD] + [LONG] * 9, seconds=1500, retries=1, a=EVICTING),
        "1 of 1 ended task failed; a: restart loop",
        "checkpoint",
    ),
    "finished with failures": (simulate([BAD] * 2, a=LOCAL), "finished with 2 failed", "resume --failed"),
    "finished": (simulate([SimulatedTask(1)], a=LOCAL), "every task is done", None),
    "keep_going is false": (
        simulate([BAD] + [GOOD] * 5, keep_going=False, a=LOCAL),
        "t.1 failed and keep_going is false; 1 of 1",
        "retry --failed",
    ),
    "a broken site": (
        simulate([GOOD] * 50, retries=2, a=LOCAL, x=make_faulty_cluster(3)),
        r"x: (frozen|probing).*exit 1.*waiting: all 2 slots are in use on a$",
        "thaw x",
    ),
    "a restart loop": (simulate([LONG] * 9, seconds=1500, retries=1, a=EVICTING), "a: restart loop", "checkpoint"),
    "a restart loop and a queue": (
        simulate([LONG] * 9, seconds=1500, retries=1, a=BUSY, b=EVICTING),
        "b: restart loop.*; a: 2 jobs in the queue",
        "checkpoint",
    ),
    "a stuck job": (script(ignore_termination), "a: 1 job stuck", "kill a/101 --force"),
    "a login": (
        script(send_after_start(events.SiteDisconnected("a", "no password", needs_login=True))),
        ".*a: needs login",
        "login a",
    ),
    "a lost connection": (
        script(send_after_start(events.SiteDisconnected("a", "connection refused"))),
        ".*a: connection refused",
        "Reconnecting",
    ),
    "a held job": (script(report_job(state="held", reason="bad account")), "a: 1 job held.*bad account", "Release"),
    "a limit on queued jobs": (script(fill_queue), ".*a: the scheduler's limit.*per-user", "retried automatically"),
    "the scheduler's reason": (
        script(report_job(state="queued", reason="Insufficient ncpus")),
        "a: 1 job in the queue for 9m.*: Insufficient ncpus; 2 tasks of t waiting$",
        "fewer cores",
    ),
    "a short queue": (simulate([GOOD] * 50, seconds=3, a=BUSY), "a: 2 jobs in the queue", None),
    "a queue and a full site": (simulate([GOOD] * 50, a=LOCAL, b=BUSY), "b: 2 jobs in the queue.*in use on a$", "On b"),
    "many queues": (
        simulate([GOOD] * 50, **dict.fromkeys("abcdefghijkl", BUSY)),
        "a: .*; b: .*; c: [^;]*; and 9 more sites; 26 tasks of t waiting$",
        "fewer cores",
    ),
    "an upload": (
        script(delay_submission, group={"inputs": ("data",)}),
        "a: uploading the inputs of 1 job for 30s",
        None,
    ),
    "a download in progress": (
        script(send_after_start(events.TransferProgressed("a", "download", 5 << 30, 0))),
        "a: downloading outputs, 5",
        None,
    ),
    "a download": (
        script(send_after_start(events.AttemptEnded(1, 2, 0)), group={"outputs": ("out",)}),
        "downloading the files of 1 task",
        None,
    ),
    "a full local disk": (script(send_after_start(events.LocalDiskChanged("disk full"))), "disk full", "Free disk"),
    "a pause": (simulate([GOOD] * 50, Pause(True), a=LOCAL), "the operator has paused the run", "unpause"),
    "an operator's freeze": (simulate([GOOD] * 50, Freeze("a"), a=LOCAL), ".*frozen by the operator", "thaw a"),
    "no slots": (simulate([GOOD] * 50, SetSlots("a", 0), a=LOCAL), ".*slots are set to 0", "slots a 2"),
    "full batch slots": (simulate([GOOD] * 50, a=BATCH), "48 tasks of t waiting: all 2 slots", "slots a 4"),
    "full local slots": (simulate([GOOD] * 3, a=LOCAL), "1 task of t waiting: all 2 slots", "idle cores.*slots a 3"),
    "the last tasks": (simulate([GOOD] * 2, a=LOCAL), "waiting for 2 running tasks$", None),
}


@pytest.mark.parametrize(("build_status", "reason_pattern", "advice_pattern"), SITUATIONS.values(), ids=SITUATIONS)
def test_diagnosis_leads_with_what_matters_most(build_status, reason_pattern, advice_pattern):
    status = build_status()
    assert re.match(reason_pattern, status.reason), status.reason
    assert re.search(advice_pattern or "^$", status.advice), status.advice
    if status.state != "finished":
        assert "`sitepilot" not in render_key_advice(status.diagnosis.advice)


def test_killed_attempt_shows_pending_stop_until_it_ends():
    core = ScriptedCore()
    job, attempt = core.start_attempt()
    core.apply_action(Kill(("t.1",)))
    core.report_job(job, state="running")
    assert render_message(attempt.reason).startswith("stop requested")
    core.send_events(events.AttemptEnded(1, core.now, 137, "kill"))
    assert render_message(attempt.reason) == "killed by the operator"


def test_forced_kill_names_job_and_force():
    core = ScriptedCore()
    core.start_attempt()
    assert core.apply_action(Kill(("101",), force=True)) == "asked to kill 1 job (a/101) with 1 task, by force"
