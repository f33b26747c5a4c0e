"""Site health with `shared_files = false`, where a status reply stands for the start of a worker."""

from sitepilot_engine.core import events
from sitepilot_engine.model.batch_jobs import JobReport
from tests.support.scripted_core import ScriptedCore


def start_first_job(core, node):
    """Report the oldest queued job as running on `node`, and return it."""
    while not (queued_jobs := [job for job in core.state.jobs.values() if job.attempts and not job.worker_state]):
        core.send_events(after_seconds=1)
    job = queued_jobs[0]
    core.send_events(events.JobsSubmitted((job.id,), (str(job.id),)))
    reports = [
        JobReport(scheduler_id=str(each.id), name=each.name, state="running" if each is job else "queued", node=node)
        for each in core.state.jobs.values()
    ]
    core.send_events(events.StatusQueryCompleted("a", core.now, reports), after_seconds=1)
    return job


def fail_setup(core, job):
    core.send_events(
        events.WorkerStarted(job.id, core.now, "n1"),
        events.WorkerReported(job.id, core.now, "error", "setup failed with exit 1"),
        events.WorkerReported(job.id, core.now, "exited"),
        after_seconds=1,
    )


def connect_core(task_count):
    core = ScriptedCore(task_count, site={"shared_files": False})
    core.connect_site()
    return core


def test_running_job_with_no_node_name_adds_no_node():
    core = connect_core(1)
    assert start_first_job(core, node="").worker_state == "up"
    assert core.site.nodes == {}


def test_job_that_may_still_be_in_setup_does_not_show_that_setup_works():
    core = connect_core(4)
    fail_setup(core, start_first_job(core, "n1"))
    start_first_job(core, "n1")
    core.send_events(after_seconds=30)
    assert len(core.site.domain.consecutive_failures) == 1
