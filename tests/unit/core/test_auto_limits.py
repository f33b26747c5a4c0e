"""`memory = "auto"` and `walltime = "auto"`: estimates, their growth after a kill, and their bounds."""

from random import Random

import pytest

from sitepilot_engine.core import commands, events
from sitepilot_engine.model.batch_jobs import SubmitError
from sitepilot_engine.model.plan import ResourceRequirements
from tests.support.scripted_core import ScriptedCore, filter_commands
from tests.support.usage_replay import RecordedTask, replay_tasks

MEBIBYTE, GIBIBYTE = 1 << 20, 1 << 30
SIGKILL_EXIT_CODE = 137


class SequentialRun:
    """Runs a group's tasks one at a time, each in a job of its own. `request` is that of the pending submission."""

    def __init__(self, *, site=None, retries=1, **requirement_fields):
        self.core = ScriptedCore(
            8,
            site={"slots": 1, "pack": False, **(site or {})},
            group={"requirements": {"a": ResourceRequirements(**requirement_fields)}},
            retries=retries,
        )
        self._take_submission(self.core.connect_site())

    def _take_submission(self, batch):
        while not (submissions := filter_commands(batch, commands.SubmitJobs)):
            revocations = filter_commands(batch, commands.RevokeAssignment)
            assert revocations, batch
            replies = [events.RevocationCompleted(each.attempt_id, True, each.is_job_finished) for each in revocations]
            batch = self.core.send_events(*replies, after_seconds=60)
        [self.job_id], self.request = submissions[0].job_ids, submissions[0].request
        [self.attempt] = self.core.state.jobs[self.job_id].attempts.values()

    def end_attempt(self, exit_code=0, cause="", peak_bytes=500 * MEBIBYTE, duration=10):
        core, attempt_id = self.core, self.attempt.id
        core.send_events(
            events.JobsSubmitted((self.job_id,), (str(self.job_id),)),
            events.WorkerStarted(self.job_id, core.now, "n1"),
            events.AttemptStarted(attempt_id, core.now),
        )
        end = events.AttemptEnded(attempt_id, core.now + duration, exit_code, cause, "", 1, peak_bytes)
        self._take_submission(core.send_events(end, after_seconds=duration))

    def refuse_job(self):
        error = SubmitError("refused", "too large")
        self._take_submission(self.core.send_events(events.SubmissionFailed((self.job_id,), error)))

    def complete_tasks(self, **usage):
        for _ in range(3):
            self.end_attempt(**usage)


@pytest.mark.parametrize("steps", [(), (64 * GIBIBYTE,)])
def test_request_follows_the_first_measurements(steps):
    run = SequentialRun(is_memory_auto=True, is_walltime_auto=True, memory=steps)
    assert (run.request.memory, run.request.walltime) == (max(steps, default=None), None)
    run.complete_tasks(duration=600)
    assert (run.request.memory, run.request.walltime) == (640 * MEBIBYTE, 20 * 60)


def test_kills_cost_no_retry_and_raise_the_limit_up_to_the_last_step():
    run = SequentialRun(is_memory_auto=True, memory=(16 * GIBIBYTE,))
    run.complete_tasks()
    limits = []
    while "failed" not in run.core.count_tasks():
        limits.append(run.request.memory // MEBIBYTE)
        run.end_attempt(SIGKILL_EXIT_CODE)
    assert limits == [640, 1408, 6144, 16384]


def test_task_that_is_always_killed_fails_without_an_explicit_step():
    run = SequentialRun(is_memory_auto=True)
    for _ in range(5):
        assert "failed" not in run.core.count_tasks()
        run.end_attempt(SIGKILL_EXIT_CODE)
    assert run.core.count_tasks()["failed"] == 1


def test_estimate_stays_within_the_site_maximum():
    run = SequentialRun(site={"max_walltime": 3600}, is_walltime_auto=True)
    run.complete_tasks(duration=3000)
    assert run.attempt.walltime_limit == run.request.walltime == 3600
    run.end_attempt(143, "walltime", duration=3600)
    assert run.core.count_tasks()["failed"] == 1


def test_refused_estimate_falls_back_to_the_site_default():
    run = SequentialRun(is_walltime_auto=True)
    run.complete_tasks(duration=3000)
    run.refuse_job()
    assert run.request.walltime is None
    assert run.core.site.domain.state == "candidate"
    assert not run.core.site.domain.consecutive_failures


@pytest.mark.parametrize("steps", [(), (4 * GIBIBYTE, 64 * GIBIBYTE)])
def test_no_estimate_is_used_without_retries(steps):
    run = SequentialRun(retries=0, is_memory_auto=True, memory=steps)
    run.complete_tasks()
    assert run.request.memory == max(steps, default=None)


def test_few_tasks_start_before_the_first_peak_is_known_but_only_for_30_seconds():
    requirements = {"a": ResourceRequirements(is_memory_auto=True)}
    core = ScriptedCore(100, site={"scheduler": "local"}, group={"requirements": requirements})
    core.connect_site()
    core.send_events(after_seconds=29)
    assert core.count_tasks()["queued"] == 32
    core.send_events(after_seconds=1)
    assert core.count_tasks()["queued"] == 100


def test_short_tasks_on_many_slots_waste_little_memory():
    random = Random(1)
    tasks = [RecordedTask("t", int(random.gauss(300, 10) * MEBIBYTE), random.uniform(5, 25)) for _ in range(5000)]
    assert replay_tasks(tasks, slot_count=1000, default_bytes=2 * GIBIBYTE).reserved_ratio <= 1.5


@pytest.mark.parametrize(
    "draw_mebibytes",
    [
        pytest.param(lambda random, _: random.lognormvariate(7, 0.1), id="lognormal"),
        pytest.param(lambda random, _: random.gauss(900, 20) * (8 if random.random() < 0.003 else 1), id="outliers"),
        pytest.param(lambda random, index: random.gauss(500 if index < 2500 else 3000, 20), id="step"),
        pytest.param(lambda _, index: 500 + index, id="sorted"),
    ],
)
def test_generated_workload_wastes_little_memory_and_is_seldom_killed(draw_mebibytes):
    random = Random(1)
    tasks = [
        RecordedTask("t", int(draw_mebibytes(random, index) * MEBIBYTE), random.uniform(50, 150))
        for index in range(5000)
    ]
    result = replay_tasks(tasks, slot_count=20, default_bytes=2 * GIBIBYTE)
    assert 1 < result.reserved_ratio <= 1.5
    assert result.killed_fraction < 0.02
