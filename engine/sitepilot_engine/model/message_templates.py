"""The text of every reason code. Codes are stored in a run's status, so a code is never reused for another meaning.

Format specifications, in addition to Python's: `duration` and `size`; `count=NOUN` pluralizes; `shell` quotes;
`join=SEPARATOR` joins a tuple; `optional=TEXT` is empty for an empty value, and otherwise TEXT with the value for
`%s`. `{run}` is the option that selects the run in a suggested command.
"""

_SCHEDULER_REASON = "{scheduler_reason:optional=; the scheduler says: %s}"

_FRAGMENTS = {
    "list": "{parts}",
    "with_advice": "{reason}. {advice}",
    "labelled": "{label}: {reason}",
    "job": "job {job}",
    "job_count": "{count:count=job}",
    "task_count": "{count:count=task}",
    "state_count": "{count:,} {state}",
    "this_machine": "this machine",
}

_RERUN_REASONS = {
    "rerun_requested": "an operator asked for it",
    "predecessor_reruns": "a predecessor is new or runs again",
    "predecessor_may_change": "only if the results of its predecessors change",
    "predecessor_ran_later": "{task} has run since, and no declared input shows what it changed",
    "predecessors_changed": "its predecessors in {group} changed",
    "definition_changed": "its `{key}` changed",
    "input_changed": "its input {path} changed",
    "input_file_changed": 'in its input "{name}", {path} {change}',
    "input_unresolvable": "its inputs changed: {error}",
    "output_lost": "its output {path} was deleted or modified",
    "not_done": "not done yet",
    "tasks_reset": "reset {count:count=task} to run again; `sitepilot why TASK{run}` gives the reason for each",
}

_ATTEMPT_RESULTS = {
    "exit_code": "exit {exit_code}",
    "exit_not_executable": "exit 126: not executable",
    "exit_not_found": "exit 127: command not found",
    "exit_signal": "exit {exit_code}: killed by SIG{signal}",
    "exit_sigkill": "exit 137: killed by SIGKILL, often for memory",
    "exit_with_full_disk": "exit {exit_code}, while the work directory's disk or quota was full",
    "directory_inaccessible": "its directory could not be entered: {error}",
    "preparation_failed": "its directory or inputs could not be prepared: {error}",
    "worker_error": "{error}{node:optional= (on %s)}",
    "slot_killed": "the shell that ran it was killed, so its exit status is unknown",
    "walltime_limit_kill": "killed at its walltime limit of {seconds:duration}",
    "idle_timeout_kill": "killed at its idle_timeout: it used no CPU and wrote nothing",
    "memory_limit_kill": "killed at its memory limit of {byte_count:size}",
    "queue_limit_kill": "killed at the queue's default {resource} limit",
    "shared_limit_kill": "interrupted by the {resource} limit of a job that it shared",
    "probable_memory_kill": "probably {reason}: it received SIGKILL",
    "sigkill_in_shared_job": "killed by SIGKILL in a job that it shared, possibly for another task's memory use",
    "process_memory_kill": "exit {exit_code}; one of its processes was {reason}",
    "shared_process_memory_kill": "exit {exit_code}, but a process was killed for memory in a job that it shared",
    "job_memory_kill": "exit 0, but job {job} had a process killed for memory",
    "shared_job_memory_kill": "exit 0, but job {job}, which it shared, had a process killed for memory",
    "killed_by_operator": "killed by the operator",
    "stopped_for_requeue": "stopped, to run again",
    "stopped_by_cancel": "stopped because the run was cancelled",
    "stopped_overdue": "stopped for being overdue, to run elsewhere",
    "stop_not_acknowledged": "its job ended without acknowledging the request to stop it",
    "ended_during_requeue": "it ended while it was being requeued",
    "abandoned_in_stuck_job": "abandoned by the operator; its job is stuck, so it may still run",
    "abandoned_on_unreachable_site": "abandoned by the operator; {site} is unreachable, so it may still run there",
    "job_refused": "the scheduler refused the job: {error}",
    "job_not_created": "the scheduler did not create the job: {reason}",
    "job_unschedulable": "its job can never start: {scheduler_reason}",
    "job_ended_in_queue": "its job was {cause} before it started" + _SCHEDULER_REASON,
    "job_restarted": "the scheduler restarted its job" + _SCHEDULER_REASON,
    "evicted_in_restart_loop": "restart loop: the scheduler restarted its job before it could finish",
    "job_preempted": "its job was preempted" + _SCHEDULER_REASON,
    "job_terminated_externally": "its job was terminated externally" + _SCHEDULER_REASON,
    "indeterminate_start": "the submission of job {job} had no clear result, so the command may have started",
    "status_file_missing": (
        "no status file was found: {path} has no exit record. "
        "Job {job} ran on {node}, which could access the work directory; {end}"
    ),
    "journal_empty": (
        "no status file was found: {path} is empty. "
        "Job {job} wrote nothing to the work directory from {node}, so check that it is mounted there; {end}"
    ),
    "unknown_node": "a node that the scheduler did not name",
    "scheduler_says": "the scheduler says: {scheduler_reason}",
    "end_not_reported": "the scheduler does not say how it ended",
    "worker_died": "its worker has died",
    # Live attempts
    "waiting_for_status_file": (
        "state unknown: its job is no longer in the queue; waiting {seconds:duration} for its status file"
    ),
    "stop_requested": "stop requested; waiting for its worker to confirm the exit",
    "running_in_stuck_job": "state unknown: job {job} is stuck, so it may still be running",
    "job_held": "its job is held: {scheduler_reason}",
    "job_is": "its job is {reason}",
    "raw_job_state": "in state {raw_state}{scheduler_reason:optional= (%s)}",
}

_EVIDENCE = {
    "other_tasks_succeeded": "other tasks succeeded there at the time",
    "same_failure_on_healthy_site": "it fails the same way on {site}, where other tasks succeed",
    "recurred_after_probe": "it has failed this way before, and the probe {probe} has since succeeded",
    "incident_confirmed": "{task} also failed there, and has since succeeded",
    "ran_longer_elsewhere": "another attempt ran for {seconds:duration}, and tasks seldom fail so early elsewhere",
    "fail_on_healthy_sites": "the tasks that failed there also fail on healthy sites",
    "fail_on_every_site": "these tasks fail everywhere",
    "outage_timeout": "no site recovered within {factor} task durations",
    "checkpoint_advanced": "it advanced its checkpoint, so it is not counted",
    "attempt_overdue": "it is overdue: the median duration is {seconds:duration}",
    # Why a task gets no further attempt
    "next_step_rejected": "no site accepts a job with its next step of `walltime` or `memory`",
    "site_input_missing": "the site input {path} is missing on {sites}",
    "site_lacks_inputs": "{site} lacks the site inputs of {count:count=task} of {group}, such as {path}",
    "input_edited": "{path} has changed; tasks get the version that the run first read, until it is resumed",
    "task_waits": "{task} waits: {reason}",
    "replica_lost": "{consumer} reads an output of it that has no copy any more",
    "recomputing": "running {target} again for {consumer}, whose {reason}",
    "recomputation_refused": "{reason}; with `retries = 0`, its producer needs `sitepilot retry {task:shell}{run}`",
    "uploading": "uploading inputs, {size:size} of {total_size:size}",
    "downloading": "downloading outputs, {size:size} so far",
    "input_still_missing": "another attempt would lack the same input",
    "retries_off": "retries are off, so it does not start again",
    "no_retry_code": "exit {exit_code} is in no_retry_on",
    "no_higher_limit": "it is not retried at the same limit: raise `{resource}`, or give a list of steps",
    "retry_limit_reached": "retry limit reached after {count:count=attempt}",
    "eviction_limit_reached": "it was evicted {count} times: give it a `checkpoint`, or use a site that lets it finish",
    "start_limit_reached": "it has started {count} times, which is the limit regardless of blame",
}

_SITE_HEALTH = {
    "consecutive_failures": (
        "{count:count=attempt} in a row failed within {seconds:duration} "
        "({cause}{stderr_line:optional=: %s}); {comparison}"
    ),
    "group_has_succeeded": "the same group has succeeded before",
    "group_runs_elsewhere": "the same group is running elsewhere",
    "high_failure_rate": "{rate:.0%} of first attempts fail there, against {peer_rate:.0%} elsewhere",
    "high_early_failure_rate": "{rate:.0%} of attempts fail early there, against {peer_rate:.0%} elsewhere",
    "domain_slow": (
        "slow: {count:count=attempt} there ran for {seconds:duration} without ending, "
        "against {expected_seconds:duration} for adjacent tasks elsewhere"
    ),
    "site_slower": "tasks take {factor:.1f} times as long on {site}, so it would end sooner in an idle slot elsewhere",
    "attempts_hang_elsewhere": "no task is left to probe it with, and the attempts on {site} hang",
    "last_usable_site": "it is only slow, and no other site is usable",
    "restart_loop": (
        "restart loop: jobs are restarted after about {period_seconds:duration}, "
        "{lost_seconds:duration} of work lost" + _SCHEDULER_REASON
    ),
    "frozen_before_resume": "it was frozen when the run last stopped",
    "domain_is": "{domain} is {reason}",
    "probe_succeeded": "{task} succeeded there",
    "probe_running": "{task} has run there for {seconds:duration} without failing",
    "operator_request": "requested by the operator",
    "freeze_expired": "the operator's freeze has expired",
}

_LOG_ENTRIES = {
    "domain_frozen": "{domain} frozen: {reason}",
    "domain_thawed": "{domain} thawed: {reason}",
    "site_flaky": "{site} is flaky: {reason}",
    "probe_started": "{domain} is being probed with {task} (probe {number})",
    "relaunching": "relaunching {task}: {reason}",
    "task_moved": "moving {task} to {target}, which has free slots: it waited {seconds:duration} in {site}'s queue",
    "task_overtaken": "moving {task} to {target}, which is ahead: it waited {seconds:duration} in {site}'s queue",
    "group_never_succeeded": "{group} has failed everywhere and never succeeded: the fault is in the tasks",
    "group_fails_everywhere": "{group} fails everywhere and {reason}: the failures are now attributed to the tasks",
    "stopping_on_failure": "{task} failed and keep_going is false: no more tasks will start",
    "success_revoked": "the success of {task} is revoked: {reason}",
    "dependent_cancelled": "{task} is cancelled: it used a revoked result, and retries are off",
    "unattributed_memory_kill": (
        "job {job} on {site} had a process killed for memory at an unknown time. "
        "Check the results of {tasks}, which exited 0; `sitepilot retry TASK{run}` repeats one"
    ),
    "and_later_tasks": "{tasks} and any later tasks of that job",
    "site_connected": "{site} is connected",
    "site_needs_login": "{site} needs login{error:optional=: %s}",
    "transfer_failed": "{site}: file transfer failed: {error}",
    "status_query_failed": "{site}: the status query failed, so its jobs keep their states: {error}",
    "job_held_alert": "job {job} on {site} is held: {scheduler_reason}",
}

_JOB_TERMINATION = {
    "cancel_request": "cancel request",
    "sigkill_request": "SIGKILL request",
    "forced_deletion": "forced deletion",
    "cancel_failed": "the {method} for {target} was not acknowledged: {error}",
    "step_acknowledged": " The {method} was acknowledged.",
    "step_not_acknowledged": " The {method} was not acknowledged ({error}).",
    "job_stuck": (
        "Job {job} ({name}) on {host} is still in state {raw_state}{node:optional= on node %s}"
        "{scheduler_reason:optional= (%s)}.{steps:join=} Please check the node and purge the job."
    ),
    "job_stuck_alert": 'A job is stuck. For the administrator: "{reason}"{advice:optional= %s}',
    "stuck_job_finished": "job {job} on {site}, which was stuck, is no longer in the queue",
}

_OPERATOR_ACTIONS = {
    "operator_action": "the operator {action}",
    "action_freeze": "froze {domain} until it is thawed",
    "action_timed_freeze": "froze {domain} for {seconds:duration}",
    "action_thaw": "thawed {domain}",
    "action_retries": "set retries to {retries}",
    "action_retries_off": "turned retries off",
    "action_slots": "set {site} to {count:count=slot}",
    "action_pause": "paused the run: running tasks continue, and no more start",
    "action_unpause": "unpaused the run",
    "action_kill": "asked to kill {target}{unreachable_sites:optional=; %s}",
    "action_requeue": "asked to kill {target}, to run again{unreachable_sites:optional=; %s}",
    "action_cancel_tasks": "cancelled {target}",
    "action_retry": "reset {target} for retry",
    "action_cancel": "cancelled the run{unreachable_sites:optional=; %s}",
    "jobs_with_tasks": "{count:count=job} ({jobs}) with {task_count:count=task}",
    "with_force": "{target}, by force",
    "request_not_sent": "{site} is unreachable, so the request has not been sent yet",
}

_SITE_STATUS = {
    "connecting": "connecting",
    "working": "working",
    "needs_login": "needs login: {error}",
    "no_ready_task": "no task is ready for it",
    "no_allowed_group": "no group may use it",
    "frozen_by_operator": "frozen by the operator",
    "frozen_by_operator_until": "frozen by the operator for {seconds:duration} more",
    "frozen_until_probe": "frozen: {reason}; next probe in {seconds:duration}",
    "frozen_without_probe": "frozen: {reason}; no task is eligible as a probe",
    "probing": "probing{task:optional= with %s} after: {reason}",
    "flaky_for_group": "flaky for {group}: {reason}",
    "frozen_for_group": "frozen for {group}: {reason}",
    "nodes_down": "the scheduler reports {count:count=node} down ({nodes}), with jobs of this run",
    "node_without_success": "{count:count=attempt} failed and none succeeded, but nothing shows that it is at fault",
    "inputs_uploading": "uploading the inputs of {count:count=job} for {seconds:duration}",
    "nodes_frozen": "{count:count=node} frozen: {nodes}",
    "jobs_queued": "{count:count=job} in the queue for {seconds:duration}{scheduler_reason:optional=: %s}",
    "jobs_held": "{count:count=job} held for {seconds:duration}{scheduler_reason:optional=: %s}",
    "jobs_stuck": "{count:count=job} stuck: {reason}",
    "slow_setup": "{count:count=job} started up to {seconds:duration} ago, and `setup` has not ended",
    "attempts_unknown": (
        "{count:count=attempt} with state unknown: their jobs are no longer in the queue, and have no status file yet"
    ),
    "scheduler_unreachable": "the scheduler does not respond: {error}",
    "queue_full_alert": "{site} accepts no more jobs, although none of this run's is queued there: {error}",
    "slots_limited": "jobs on {site} now run at most {maximum:count=task} at once: {scheduler_reason}",
    "walltime_limited": "jobs on {site} are no longer extended beyond {maximum:duration}: {scheduler_reason}",
    "queue_full": "the scheduler's limit on queued jobs is reached: {error}",
    "submission_indeterminate": "a submission had no clear result ({error}); searching for the job by its name",
    "no_slots": "its slots are set to 0",
    "one_slot_in_use": "the one slot is in use",
    "all_slots_in_use": "all {count:,} slots are in use",
}

_GROUP_STATUS = {
    "tasks_verifying": "checking whether the earlier results of {count:count=task} are still current",
    "not_selected": "--limit, --only or --where did not select them",
    "waits_for_groups": "waits for {groups}",
    "not_expanded": "is not expanded yet: its tasks depend on the outputs of {groups}",
    "expansion_failed": "{group} cannot be expanded: {error}",
    "run_paused": "the run is paused",
    "dispatch_blocked": "the run starts no more tasks",
    "possible_outage": (
        "the group has succeeded before and now fails everywhere, which may be an outage "
        "(probing for {seconds:duration} more)"
    ),
    "site_unreachable": "{site} is unreachable",
    "site_frozen": "{site} is frozen",
    "site_probing": "{site} is being probed",
    "predecessors_failed": "tasks are skipped, because tasks of {groups} did not succeed",
    "on_sites": "{reason} on {sites}",
    "throttled": "several tasks have just failed there; waiting for the results of the next ones",
    "restart_period_too_short": "it restarts jobs before these tasks could finish",
    "faster_sites_suffice": "faster sites will finish the rest sooner",
    "submitting": "submitting jobs",
    "site_inputs_elsewhere": "it lacks the site inputs of these tasks",
    "checking_site_inputs": "checking the site inputs",
    "awaiting_peaks": 'with memory = "auto", more tasks start once the first have been measured',
    "retries_delayed": "these tasks failed early, which may be an outage, so their retries wait while other tasks run",
    "new_group_delayed": (
        "the group has never succeeded and fails here, which may be an outage, so it waits while other groups run"
    ),
    "retries_wait": "these retries are waiting for a site with a lower failure rate",
}

_RUN_STATUS = {
    "starting": "starting",
    "tasks_waiting": "{count:count=task} of {group} waiting{reason:optional=: %s}",
    "tasks_failed": "{count:,} of {ended_count:count=ended task} failed",
    "attempts_failed": "{count:count=attempt} failed and none succeeded",
    "with_failure_cause": "{reason}{cause:optional=: %s}",
    "example_cause": "for example, {cause}",
    "more_sites": "and {count:count=more site}",
    "task_idle": "{task} on {site} has used no CPU and written nothing for {seconds:duration}{others:optional= (%s)}",
    "other_idle_tasks": "like {count:count=other task}",
    "tasks_running": "waiting for {count:count=running task}",
    "tasks_collecting": "downloading the files of {count:count=task}",
    "group_waits": "{group} {reason}",
    "paused_by_operator": "the operator has paused the run",
    "blocked_by_failure": "{task} failed and keep_going is false",
    "run_stalled": "no site can run tasks{deadline:optional=; %s}{site_errors:optional=. %s}",
    "stalled_on_input": "{reason}{deadline:optional=; %s}",
    "stops_in": "the run stops in {seconds:duration} (policy.give_up_after)",
    "verifying_job_exits": "verifying that its jobs have ended: {count:,} left",
    "selection_finished": "the selected tasks have ended{counts:optional= (%s)}; {count:,} not selected",
    "all_done": "every task is done",
    "finished_with": "finished with {counts:join=, }",
    "allocation_ending": "the job that sitepilot runs in has too little walltime left for the remaining tasks",
    "whole_nodes_observed": "a job was allocated all {count} cores of its node, so later jobs fill their nodes",
    "submission_warning": "the scheduler accepted a job with a warning: {warning}",
    "worker_step_ended": "its worker on this node ended, while the job continues on the others",
    "stopped_on_failure": "a task failed and keep_going is false",
    "stopped_on_stall": "stopped, since no site could run tasks{errors:optional=. %s}",
    "stopped_on_input": "stopped, since {reason}",
    "run_cancelled": "the run was cancelled",
    "jobs_not_cancelled": "{count:count=job} could not be cancelled or verified: {jobs}",
    "cancel_unverified": "the run was cancelled, but the removal of {count:count=job} could not be verified",
    "awaiting_tasks": "waiting for its script to add tasks",
    "engine_stopped": "no engine is running",
    "engine_stopped_with_tasks": (
        "no engine is running; {count:count=task} left on the sites, whose jobs may still be running"
    ),
    "engine_stopped_with_jobs": "no engine is running; {count:count=job} left on the sites",
}

_ADVICE = {
    "log_in": "`sitepilot login {site}{run}` prompts for the credentials.",
    "reconnecting": "Reconnecting to {site} automatically; its jobs continue meanwhile.",
    "resubmitting": "The submission to {site} is retried automatically, at no cost to any task.",
    "thaw": "`sitepilot thaw {site}{run}` lets it run tasks again.",
    "thaw_after_fix": "{site} thaws when a probe succeeds. After fixing it: `sitepilot thaw {site}{run}`.",
    "contact_administrator": "Send that to the administrator.{advice:optional= %s}",
    "requeue_idle_task": (
        "If it hangs: `sitepilot kill {task:shell} --requeue{run}`. `idle_timeout` in [policy] retries such tasks."
    ),
    "force_kill": "To purge it: `sitepilot kill {job:shell} --force{run}`.",
    "release_job": "Release it, or: `sitepilot kill {job:shell} --requeue{run}`.",
    "test_setup": "Run the site's `setup` manually; `sitepilot kill JOB --requeue{run}` frees a job's tasks.",
    "add_checkpoint": "Long tasks go to another site if there is one; otherwise give them a `checkpoint`.",
    "change_preemption": "Give the tasks a `checkpoint`, or ask the administrator of {site} to {settings}.",
    "preemption_settings": "exempt these jobs from preemption and requeueing",
    "preemption_settings_htcondor": (
        "raise MAXJOBRETIREMENTTIME above the tasks' duration, or exempt these jobs from PREEMPT and "
        "PREEMPTION_REQUIREMENTS"
    ),
    "preemption_settings_slurm": (
        "raise PreemptExemptTime above the tasks' duration, or give you a partition or QOS with PreemptMode=OFF"
    ),
    "preemption_settings_pbs": (
        "suspend jobs instead of requeueing them (preempt_order, or PREEMPTPOLICY with Maui and Moab), "
        "or give you a queue that is not preempted"
    ),
    "preemption_settings_lsf": "set NO_PREEMPT_RUN_TIME, or remove PREEMPTABLE from the queue in lsb.queues",
    "preemption_settings_gridengine": "remove the queue from every subordinate_list, and clear its suspend_thresholds",
    "add_slots": "More slots would speed it up: `sitepilot slots {site} {count}{run}`.",
    "add_local_slots": "If {site} has idle cores, add slots: `sitepilot slots {site} {count}{run}`.",
    "restore_slots": "`sitepilot slots {site} {count}{run}` lets it run tasks again.",
    "shorten_queue_wait": "On {site}, request fewer cores or less walltime, or use another queue or site.",
    "inspect_failures": "`sitepilot tasks --state failed{run}` lists the errors.",
    "inspect_attempts": "`sitepilot tasks{run}` lists the errors.",
    "pause_and_inspect": (
        "`sitepilot pause{run}` starts no more tasks; `sitepilot tasks --state failed{run}` lists the errors."
    ),
    "free_disk_space": "Free disk space on this machine, or fix that error: results stay on the sites until then.",
    "make_path_writable": "Make that path writable: the outputs stay on the site, and other tasks continue.",
    "unpause": "`sitepilot unpause{run}` continues the run.",
    "retry_failed": "`sitepilot retry --failed{run}` continues the run.",
    "resume": "`sitepilot resume{run}` continues the run.",
    "resume_or_cancel": "`sitepilot resume{run}` continues and adopts them; `sitepilot cancel{run}` removes them.",
    "resume_expansion": "After the fix, `sitepilot resume{run}` expands the sweep again.",
    "resume_failed": "`sitepilot resume --failed{run}` retries the failed tasks.",
    "resume_unselected": "`sitepilot resume{run}` runs the tasks that were not selected.",
    "resume_unfinished": "`sitepilot resume{run}` runs the unfinished tasks.",
    "resume_after_fix": "Fix that, then: `sitepilot resume{run}`.",
    "cancel_again": "`sitepilot cancel{run}` tries again.",
    "force_cancel": "`sitepilot cancel --force{run}` removes the remaining jobs.{advice:optional= %s}",
}

_EXPLANATION_ADVICE = {
    "explain_task": "`sitepilot why {task:shell}{run}` explains one task.",
    "follow_log": "`sitepilot logs {task:shell} --follow{run}` shows its output.",
    "inspect_and_retry": (
        "`sitepilot logs {task:shell}{run}` shows its stderr. After fixing it: `sitepilot retry {task:shell}{run}`."
    ),
    "resume_stale": "`sitepilot resume{run}` runs it again.",
    "reload_stale": "`sitepilot reload{run}` runs it again.",
    "retry_task": "`sitepilot retry {task:shell}{run}` runs it again.",
    "retry_predecessor": "It runs once that task is retried and succeeds: `sitepilot retry --failed{run}`.",
    "requeue_task": "`sitepilot kill {task:shell} --requeue{run}` starts it again.",
    "thaw_domain": "After fixing it, `sitepilot thaw {domain:shell}{run}` uses it at once.",
    "declare_input": (
        'A task has only the files in its `inputs`: add "{path}" there, then `sitepilot resume FILE --failed{run}`.'
    ),
    "locate_files": "{group} declares no `outputs`: `sitepilot why {task:shell}{run}` says where its files are.",
    "stored_advice": "{text}{run:optional= Add%s to each command.}",  # text from format 1, which has no `{run}`
}

TEMPLATES = frozendict(
    **_FRAGMENTS,
    **_RERUN_REASONS,
    **_ATTEMPT_RESULTS,
    **_EVIDENCE,
    **_SITE_HEALTH,
    **_LOG_ENTRIES,
    **_JOB_TERMINATION,
    **_OPERATOR_ACTIONS,
    **_SITE_STATUS,
    **_GROUP_STATUS,
    **_RUN_STATUS,
    **_ADVICE,
    **_EXPLANATION_ADVICE,
)
