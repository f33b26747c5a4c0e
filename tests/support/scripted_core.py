"""Drives the core with scripted events, and checks its invariants after each."""

from msgspec.structs import replace

from sitepilot_engine.core import commands, events
from sitepilot_engine.core.invariants import check_invariants
from sitepilot_engine.core.run.recovery import create_state, reconcile_task_states
from sitepilot_engine.core.state_machine import handle_action, handle_event, take_commands
from sitepilot_engine.errors import NotFoundError
from sitepilot_engine.model.actions import OperatorSettings
from sitepilot_engine.model.batch_jobs import JobReport
from sitepilot_engine.model.plan import Policy
from sitepilot_engine.model.reasons import render_message
from sitepilot_engine.simulator.scenario import ClusterSpec, Scenario, SimulatedTask


class ScriptedCore:
    """A core with one batch site "a" and one group "t". No command is answered unless the test does it."""

    def __init__(self, task_count=1, *, site=None, group=None, **policy):
        cluster = ClusterSpec(slot_count=task_count, queue_wait_seconds=1)
        scenario = Scenario({"t": [SimulatedTask(1)] * task_count}, {"a": cluster}, Policy(**policy))
        plan = scenario.plan
        plan.sites["a"] = replace(plan.sites["a"], **site or {})
        plan.groups["t"] = replace(plan.groups["t"], **group or {})
        self.state = create_state(scenario, 1, "sp-", OperatorSettings(), {})
        reconcile_task_states(self.state, scenario)
        self.site = self.state.sites["a"]

    @property
    def now(self):
        return self.state.now

    def send_events(self, *batch, after_seconds=0):
        """Handle `batch`, a completed poll and a tick, and return the resulting commands."""
        now = self.now + after_seconds
        for event in (*batch, events.PollCompleted("a", now), events.Tick()):
            handle_event(self.state, event, now)
            check_invariants(self.state)
        return take_commands(self.state)

    def apply_action(self, action):
        response = handle_action(self.state, action, self._find_task, self.now)
        check_invariants(self.state)
        return render_message(response)

    def connect_site(self):
        return self.send_events(events.SiteConnected("a", "/work", events.SchedulerCapabilities(max_array_size=1)))

    def submit_job(self):
        """Connect, accept the first submission, and return its job and attempt."""
        submission = get_only_command(self.connect_site(), commands.SubmitJobs)
        self.send_events(events.JobsSubmitted(submission.job_ids, ("101",)))
        return self.state.jobs[1], self.state.attempts[1]

    def start_attempt(self):
        """Start the first job and its attempt, and return both."""
        job, attempt = self.submit_job()
        self.send_events(events.WorkerStarted(1, self.now, "n1"), events.AttemptStarted(1, self.now), after_seconds=1)
        return job, attempt

    def report_job(self, job, **fields):
        """Send a status reply that lists `job` with `fields`."""
        report = JobReport(scheduler_id=job.scheduler_id, name=job.name, array_index=job.array_index, **fields)
        return self.send_events(events.StatusQueryCompleted("a", self.now, [report]))

    def count_tasks(self):
        return {name: count for name, count in self.state.groups["t"].table.count_by_state().items() if count}

    def get_log(self, kind=None):
        return [render_message(each.message) for each in self.state.changes.log_entries if kind in (None, each.kind)]

    @staticmethod
    def _find_task(task_id):
        if not task_id.startswith("t."):
            raise NotFoundError(f"There is no task {task_id}.")
        return "t", int(task_id.removeprefix("t."))


def filter_commands(batch, command_type):
    return [command for command in batch if isinstance(command, command_type)]


def get_only_command(batch, command_type):
    [command] = filter_commands(batch, command_type)
    return command
