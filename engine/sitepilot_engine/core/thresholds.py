"""The tunable numbers of the core."""

# Failure attribution
SIGNIFICANCE_LEVEL = 0.001  # consecutive failures with a lower probability are not attributed to the tasks
MIN_CONSECUTIVE_FAILURES = 3
MIN_COMPARISON_GROUP_SIZE = 4  # all smaller task groups share one comparison group
HEALTHY_RUNTIME_FACTOR = 3  # an attempt that runs this many times as long as the failures shows a healthy domain
MIN_HEALTHY_RUNTIME_SECONDS = 0.5
MAX_SETUP_SECONDS = 300  # for a container image or a file transfer, during which an attempt counts as running
EARLY_FAILURE_FRACTION = 0.25  # of the median task duration
MAX_STARTUP_SECONDS = 5  # a longer attempt has passed its start-up, even if its task is much shorter than the median
Z_SCORE_THRESHOLD = 3.0  # standard errors by which a domain's failure rate must exceed its peers'
MIN_RATE_SAMPLES = 3  # failures in a domain, and successes in its peers, before their rates are compared
MAX_FLAKY_FAILURE_RATE = 0.75  # a domain with a higher rate is treated as broken
MIN_FLAKY_EARLY_FAILURES = 2  # failures whose task then succeeded in a much longer attempt
MIN_FLAKY_EARLY_FAILURE_RATE = 0.05
FLAKY_EARLY_FAILURE_FACTOR = 4  # times the peers' rate
EARLY_FAILURE_MARGIN = 1.25  # times a site's longest recent early failure: a shorter runtime does not show it healthy
COMMON_FAULT_SIGNIFICANCE = 0.1  # for failures in a group that has succeeded, beside those of one that has not
EXPECTED_FIRST_FAILURE_RATE = 0.95  # above it, a task's first failure is no evidence against a domain
FAILURE_RATE_DECAY = 0.995  # for each observed attempt
SCORE_DECAY = 0.9  # for each of a site's recent attempts
SCORE_WINDOW_ATTEMPTS = 40
MAX_RETAINED_FAILURES = 4096  # for each domain; the blame of older failures is final
EVALUATED_FAILURES = 200  # the newest consecutive failures; older ones are assumed to be similar
INCIDENT_SAMPLE_FAILURES = 50  # the failures of an incident that are compared with their tasks' other failures
INCIDENT_NODE_SAMPLE_FAILURES = 20  # the failures of an incident that are checked for a common node

# Circuit breaker
MIN_PROBE_INTERVAL_SECONDS = 1
MAX_PROBE_INTERVAL_SECONDS = 3600
RECOVERY_PROBE_FRACTION = 0.25  # of the task duration: the probe interval of a domain that has had successes
MIN_COSTLY_PROBE_INTERVAL_SECONDS = 30  # where a failed probe fails its task permanently
MAX_WAIT_SECONDS = 6 * 3600  # for an outage, a stalled run or a costly probe
OUTAGE_TASK_DURATIONS = 20  # the outage timeout, in task durations
BAD_ROW_TASK_DURATIONS = 8  # the same for the last tasks of a group in which others have failed early by themselves

# Order of attempts
RETRY_DELAY_FRACTION = 0.5  # of the task duration: the delay after a second failure that may be an outage; it doubles
SAMPLED_RETRIES = 50  # from the head of each retry queue
LAST_TASKS_PER_SLOT = 3  # with no more ready tasks, a stage goes before its dependents

# Stragglers
OVERDUE_FACTOR = 2  # times the expected duration
OVERDUE_MARGIN_SECONDS = 0.5
RECENT_SUCCESS_COUNT = 96  # retained for each site and group, to compare durations with
ADJACENT_TASK_COUNT = 4  # on each side of a task, whose durations predict its own
MIN_COMPARABLE_SECONDS = 0.3  # a shorter success may be a site that exits 0 without running the task
MAX_DURATION_STEP_FACTOR = 30  # assumed for an idle attempt with no later task to compare with
IDLE_DETECTION_SECONDS = 20  # by then, a sample has shown whether an attempt is idle
SLOW_DOMAIN_SIGNIFICANCE = 0.02  # for a domain in which no attempt has succeeded
DEGRADED_DOMAIN_SIGNIFICANCE = 1e-3  # for a domain in which some have
HANG_FACTOR = 6  # times the overdue threshold; a slow domain is then frozen although its peers have work left
SLOWDOWN_SAMPLE_COUNT = 12  # attempts of a domain that are compared with its peers'
SLOWDOWN_Z_SCORE = 2.3  # standard errors by which the logarithm of a slowdown must exceed 0
MIN_SLOWDOWN = 1.25  # a site's lower duration ratio to the fastest site is ignored
MIN_RELAUNCH_SLOWDOWN = 2.5
MIN_REMAINING_FRACTION = 0.25  # of its runtime: the time that an attempt on a slow site is assumed to have left
RELAUNCH_MARGIN = 1.25  # the time that an attempt has left must exceed its time elsewhere by this factor
SLOW_PROBE_TASKS_PER_SLOT = 4  # with fewer ready tasks, the probe of a slow site would only delay the end
MAX_RELAUNCHES = 3  # for each task, unless it is idle and has a site left from which it was not relaunched
HEARTBEAT_SECONDS = 2  # a running worker replies to a ping within this time, and the reply is valid for as long
HEARTBEAT_TIMEOUT_SECONDS = 60

# Limits of one task, in addition to `retries`
MAX_EVICTIONS = 20
MAX_EXTRA_STARTS = 30
RESTART_LOOP_EVICTIONS = 3  # evictions at a similar job age that make a restart loop

# Packing
LONG_TASK_SECONDS = 600  # a longer task gets its own job, unless the queue is slow
LONG_TASK_QUEUE_WAITS = 5  # a long task also lasts this many expected queue waits
LOCAL_BACKLOG_SECONDS = 1  # of prefetched work for each worker slot, which hides the engine's round trip
BATCH_BACKLOG_SECONDS = 3
BACKLOG_ATTEMPTS_PER_SUCCESS = 32  # a site's backlog grows with its successes
MAX_BACKLOG_ATTEMPTS = 50_000  # for each site
DEFAULT_QUEUE_WAIT_SECONDS = 10
NEW_JOB_SECONDS = 10  # until this age, a job counts as having its full walltime
WORKER_IDLE_SECONDS = 1
OPEN_RUN_WORKER_IDLE_SECONDS = 20  # below the worker's own timeout
KEEP_ALIVE_SECONDS = 1800  # for an idle worker that occupies a frozen node
MAX_FROZEN_NODE_JOBS = 32  # idle jobs on the only known node of a site, before the site is frozen instead

# Jobs
TIMER_INTERVAL_SECONDS = 0.2  # between evaluations of the time-based rules
FAST_POLL_INTERVAL_SECONDS = 5  # between status queries while a job's state is unknown
INDETERMINATE_SUBMIT_SECONDS = 10  # a job that is not listed by then was not created
MISSING_CONFIRMATIONS = 2  # status replies that must omit a job before it counts as missing
MAX_WORKER_FAILURES = 1000  # consecutive, before a worker pauses although its tasks fail everywhere
MAX_SUBMIT_BACKOFF_SECONDS = 60
EXCLUSION_BACKOFF_SECONDS = 600  # without node exclusion, after it made a job unschedulable
TERMINATION_STEP_SECONDS = 15  # the timeout of each termination step
WORKER_STOP_SECONDS = 10  # for a worker to send SIGTERM, then SIGKILL, and record that its tasks have exited
STUCK_CANCEL_INTERVAL_SECONDS = 300  # a stuck job may be cancelled once its node or server has recovered

# Shutdown
INITIAL_STALL_TIMEOUT_SECONDS = 30  # while no site has run a task
UNREACHABLE_STALL_TIMEOUT_SECONDS = 600
ALLOCATION_MARGIN_FRACTION = 0.05  # of the enclosing job's walltime, left to stop tasks and collect checkpoints
MIN_ALLOCATION_MARGIN_SECONDS = 25
MAX_ALLOCATION_MARGIN_SECONDS = 180
STALL_ALERT_SECONDS = 5

TRANSFER_BYTES_PER_SECOND = 10_000_000  # between two sites, through the engine
MIN_LOCALITY_BYTES = 1 << 20  # a smaller difference between two sites does not affect placement
