"""Random fault injection into a live run, and a check of the run's guarantees afterwards."""

import random
import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack

from tests.support.clusters import make_task_group
from tests.support.fault_tolerance import find_worker_processes, send_signal_to_pids
from tests.support.waiting import wait_until

SLEEP_COMMAND = "sleep 0.$(({n} % 5))"
DETECT_OVERLAP_COMMAND = (
    'exec 9>"$SHARED_DIR/lock-$SITEPILOT_TASK"; flock -n 9 || echo "$SITEPILOT_TASK" >>"$SHARED_DIR/overlaps"'
)


def write_chaos_workload(harness, task_count, staged_fraction=0.3):
    """Write a run with a group without retries and a three-stage pipeline. Return the expected content by path."""
    stage_size = int(task_count * staged_fraction)
    no_retry_count = task_count - 2 * stage_size - 1
    (harness.work_directory / "seed.txt").write_text("seed\n")
    prefix = f"{DETECT_OVERLAP_COMMAND}; {SLEEP_COMMAND}"
    make_command = f"{prefix}; (cat seed.txt; echo {{n}}) >made/{{n}}"
    # The shell's builtin `echo` exits 0 even if close() loses the data.
    use_command = f'{prefix}; text=$(cat made/{{n}}; echo used); echo "$text" >used/{{n}}'
    gather_command = "LC_ALL=C; cat used/* >all.txt"
    harness.write_run_file(
        *([make_task_group(SLEEP_COMMAND, no_retry_count, "once", retries=0, walltime="5m")] if no_retry_count else []),
        make_task_group(make_command, stage_size, "make", inputs=["seed.txt"], outputs=["made/{n}"]),
        make_task_group(use_command, stage_size, "use", after=["make"], inputs=["@make"], outputs=["used/{n}"]),
        make_task_group(gather_command, name="gather", after=["use"], inputs=["@use"], outputs=["all.txt"])
        | {"sites": [harness.sites[-1].name]},  # otherwise a short run may end before any batch job has started
    )
    task_numbers = range(1, stage_size + 1)
    make_outputs = {f"made/{number}": f"seed\n{number}\n" for number in task_numbers}
    use_outputs = {f"used/{number}": f"seed\n{number}\nused\n" for number in task_numbers}
    return make_outputs | use_outputs | {"all.txt": "".join(use_outputs[path] for path in sorted(use_outputs))}


class FaultInjector:
    """Each fault is a method that returns whether it found a target."""

    def __init__(self, harness, seed, task_count, max_suspend_seconds):
        self.injected_counts = Counter()  # by method name
        self.interrupted_job_ids = set()  # scheduler ids of the jobs on a node whose slurmd was killed
        self._harness, self._task_count, self._max_suspend_seconds = harness, task_count, max_suspend_seconds
        self._random = random.Random(seed)
        self._timers = []
        self._quota_timer = None

    def inject_faults(self, fault_counts):
        """Spread `fault_counts`, by method name, over the run. A fault that finds no target is retried."""
        pending_faults = list(Counter(fault_counts).elements())
        self._random.shuffle(pending_faults)
        try:
            while pending_faults and self._has_unstarted_tasks():
                self._wait_for_next_fault(len(pending_faults))
                if self._has_unstarted_tasks() and getattr(self, pending_faults[-1])():
                    self.injected_counts[pending_faults.pop()] += 1
        finally:
            for timer in self._timers:
                timer.join()

    def kill_engine(self):
        self._harness.kill_engine()
        time.sleep(self._random.choice([0, 0, 0.3, 1]))  # jobs continue without an engine
        self._harness.start_engine("resume")
        return True

    def drop_connections(self):
        return self._random.choice(self._harness.sites).sshd.drop_connections()

    def kill_sessions(self):
        return self._random.choice(self._harness.sites).sshd.kill_sessions()

    def suspend_processes(self):
        """Suspend the engine, one site's SSH connections or one job, for up to `max_suspend_seconds`."""
        engine_pids = [[self._harness.engine.pid]]
        connection_pids = [site.sshd.list_connection_pids() for site in self._harness.sites]
        job_pids = [*find_worker_processes(self._harness).values()] or [[]]
        pids = self._random.choice(self._random.choice([engine_pids, connection_pids, job_pids]))
        send_signal_to_pids(pids, signal.SIGSTOP)
        self._start_timer(self._random.uniform(0, self._max_suspend_seconds), send_signal_to_pids, pids, signal.SIGCONT)
        return bool(pids)

    def exceed_quota(self):
        """Exceed the last site's quota for a few seconds, during which other faults continue."""
        if self._quota_timer and self._quota_timer.is_alive():
            return False
        exit_stack = ExitStack()
        exit_stack.enter_context(self._harness.sites[-1].file_system.exceed_quota())
        self._quota_timer = self._start_timer(self._random.uniform(2, 4), exit_stack.close)
        return True

    def kill_slurmd(self):
        """Kill the slurmd of a busy node. Slurm requeues its jobs while their processes are still running."""
        server = self._harness.sites[-1].server
        nodes_by_job = dict(map(str.split, server.run_shell("squeue -h -r -t R -o '%i %N'").text.splitlines()))
        if not nodes_by_job:
            return False
        node = min(nodes_by_job.values())
        server.kill_node_daemon(node)
        self.interrupted_job_ids.update(server.run_shell(f"squeue -h -r -w {node} -o %i").text.split())
        server.run_shell(f"scontrol update NodeName={node} State=DOWN Reason=not_responding")
        # A requeued job would otherwise wait two minutes.
        expedite_command = "for job in $(squeue -h -r -t PD -o %i); do scontrol update JobId=$job StartTime=now; done"
        for delay_seconds in range(2, 30, 4):
            self._start_timer(delay_seconds, server.run_shell, expedite_command)
        self._start_timer(15, server.start_node, node)
        return True

    def _start_timer(self, delay_seconds, function, *arguments):
        self._timers.append(timer := threading.Timer(delay_seconds, function, arguments))
        timer.start()
        return timer

    def _has_unstarted_tasks(self):
        return self._harness.engine.poll() is None and len(self._harness.start_counts) < self._task_count

    def _wait_for_next_fault(self, pending_fault_count):
        """Usually wait for more tasks to start. Otherwise only sleep briefly, so that the fault interrupts recovery."""
        started_count = len(self._harness.start_counts)
        tasks_per_fault = (0.8 * self._task_count - started_count) / pending_fault_count
        if tasks_per_fault > 0 and self._random.random() < 0.7:
            target_count = started_count + self._random.uniform(0, tasks_per_fault)
            wait_until(lambda: len(self._harness.start_counts) > target_count or not self._has_unstarted_tasks(), 120)
        time.sleep(self._random.uniform(0, 0.3 if tasks_per_fault > 0 else 0.1) * self._random.choice([0.1, 1, 3]))


def count_violations(harness, task_count, expected_outputs, allowed_restarts=None):
    """Count violated guarantees from the execution log, the local files, the queues and the process table.

    `allowed_restarts` counts, by task id, the attempts that an injected fault ended.
    """
    overlap_log = harness.shared_directory / "overlaps"
    done_task_ids = {task_id for task_id, state in harness.get_task_states().items() if state == "done"}
    outputs = {name: path.read_text() for name in expected_outputs if (path := harness.work_directory / name).exists()}
    queued_jobs = [job_id for site in harness.sites if site.server for job_id in site.server.list_jobs()]
    return {
        "lost tasks": task_count - len(done_task_ids & harness.start_counts.keys()),
        "duplicate runs": sum(count > 1 for count in (harness.start_counts - Counter(allowed_restarts)).values()),
        "concurrent copies": len(overlap_log.read_text().split()) if overlap_log.exists() else 0,
        "wrong outputs": sum(outputs.get(name) != content for name, content in expected_outputs.items()),
        "temporary files": len(list(harness.work_directory.rglob(".sitepilot*"))),
        "orphaned jobs": len(queued_jobs) + len(find_worker_processes(harness)),
    }
