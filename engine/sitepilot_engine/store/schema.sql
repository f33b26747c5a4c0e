-- Times are seconds since the epoch, on the engine's clock. `user_version` holds the format version.
-- Every change here needs the same change in migrations/format_2_run.sql.

-- JSON values: `run` (id, directory, start), `status` (the run at a glance), `settings` (what operators changed),
-- `counters` (the next numbers to give out), `lineage` (how many commits each engine has made), `selection`
-- (the `--limit`, `--only` and `--where` of the latest `run` or `resume`).
CREATE TABLE meta (key TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;

-- One byte a task, in blocks of 4,096, so that a million tasks load at once. A byte indexes TASK_STATES, and 7 is a
-- task that the files no longer name. A task past the end of its block, or with no block, is waiting.
CREATE TABLE task_states (
    task_group TEXT NOT NULL,
    block INTEGER NOT NULL,
    states BLOB NOT NULL,
    PRIMARY KEY (task_group, block)
) WITHOUT ROWID;

-- A row is stored before its attempt is assigned to a job, and deleted if the assignment is revoked.
CREATE TABLE attempts (
    id INTEGER PRIMARY KEY,
    task_group TEXT NOT NULL,
    task_number INTEGER NOT NULL,  -- from 1
    site TEXT NOT NULL,
    job_id INTEGER NOT NULL,
    generation INTEGER NOT NULL,   -- of the catalog that gave its command
    assigned_at REAL NOT NULL,
    node TEXT NOT NULL,
    started_at REAL,
    ended_at REAL,
    exit_code INTEGER,
    outcome TEXT NOT NULL,         -- an Outcome of model/states.py; empty while it is live
    blame TEXT,
    reason TEXT NOT NULL,          -- how it ended; for a live attempt, any problem with its job
    evidence TEXT NOT NULL,        -- for the blame
    stderr TEXT NOT NULL,          -- the last few hundred bytes, for a failure
    stop_reason TEXT NOT NULL,     -- a requested stop: kill, requeue, relaunch or cancel
    is_counted INTEGER NOT NULL,   -- 0 once its task is reset, or if it advanced a checkpoint
    pending_outcome TEXT NOT NULL DEFAULT '',  -- its outcome, while its files are being downloaded
    rule_id TEXT,                  -- the AttributionRule that last changed the blame
    memory_limit INTEGER,          -- its request in bytes; NULL if it had none
    walltime_limit REAL,
    cpu_seconds REAL,              -- of all its processes, so far; NULL if unknown
    max_rss_bytes INTEGER,
    sampled_at REAL,               -- when `cpu_seconds` was measured; NULL once it is final
    idle_since REAL                -- when it last used CPU or wrote anything; NULL unless its worker reports it as idle
);
CREATE INDEX attempts_of_task ON attempts (task_group, task_number);
CREATE INDEX attempts_not_done ON attempts (outcome, ended_at) WHERE outcome != 'done';
CREATE INDEX attempts_by_memory ON attempts (task_group, max_rss_bytes) WHERE max_rss_bytes IS NOT NULL;
CREATE INDEX attempts_by_duration ON attempts (task_group, ended_at - started_at) WHERE max_rss_bytes IS NOT NULL;

-- A row is stored before its job is submitted.
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    site TEXT NOT NULL,
    name TEXT NOT NULL,            -- shared by the members of an array
    array_index INTEGER NOT NULL,
    scheduler_id TEXT NOT NULL,
    state TEXT NOT NULL,           -- a JobPhase of model/states.py
    reason TEXT NOT NULL,          -- the scheduler's; for a stuck job, the message for the administrator
    node TEXT NOT NULL,
    slot_count INTEGER NOT NULL,   -- concurrent attempts
    cores INTEGER NOT NULL,        -- for each attempt
    submitted_at REAL NOT NULL,
    started_at REAL,
    ended_at REAL,
    recovery_state BLOB NOT NULL,  -- JSON: _JobRecoveryState of record_codec.py
    protocol INTEGER NOT NULL DEFAULT 1,  -- the version of the worker protocol that its script implements
    allocated_cores INTEGER NOT NULL DEFAULT 0  -- 0 on a plain host, or if unknown
);
CREATE INDEX jobs_active ON jobs (site) WHERE state != 'finished';

-- Decisions with their evidence, and operators' actions.
CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    at REAL NOT NULL,
    kind TEXT NOT NULL,            -- decision, action, or alert when a person is needed
    site TEXT NOT NULL,
    task TEXT NOT NULL,
    text TEXT NOT NULL
);

-- Taken for each site when its state changes, and ever more seldom as the run ages.
CREATE TABLE samples (
    site TEXT NOT NULL,
    at REAL NOT NULL,
    state TEXT NOT NULL,
    score REAL NOT NULL,
    queued INTEGER NOT NULL,
    running INTEGER NOT NULL,
    done INTEGER NOT NULL,         -- attempts so far
    failed INTEGER NOT NULL,
    PRIMARY KEY (site, at)
) WITHOUT ROWID;

-- The request id of each operator's action, committed with its effects, so that a retransmission is not applied again.
CREATE TABLE applied_requests (id TEXT PRIMARY KEY, response TEXT NOT NULL) WITHOUT ROWID;

-- JSON: the command, directory, inputs, outputs and checkpoint of each attempt that was live when the files changed.
CREATE TABLE pinned_specifications (attempt_id INTEGER PRIMARY KEY, specification TEXT NOT NULL);

-- JSON: the Definition that an attempt ran under, once the files define its task differently. Otherwise the catalog has it.
CREATE TABLE replaced_definitions (attempt_id INTEGER PRIMARY KEY, definition BLOB NOT NULL);

-- Why each task was last reset.
CREATE TABLE rerun_reasons (
    task_group TEXT NOT NULL, task_number INTEGER NOT NULL, reason TEXT NOT NULL, PRIMARY KEY (task_group, task_number)
) WITHOUT ROWID;
