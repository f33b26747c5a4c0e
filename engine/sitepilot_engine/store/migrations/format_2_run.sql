-- Upgrades run.db from format 1 to format 2, in one transaction. ../schema.sql describes the result.

ALTER TABLE jobs ADD COLUMN protocol INTEGER NOT NULL DEFAULT 1;
CREATE TABLE applied_requests (id TEXT PRIMARY KEY, response TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE pinned_specifications (attempt_id INTEGER PRIMARY KEY, specification TEXT NOT NULL);
CREATE TABLE replaced_definitions (attempt_id INTEGER PRIMARY KEY, definition BLOB NOT NULL);
CREATE TABLE rerun_reasons (
    task_group TEXT NOT NULL, task_number INTEGER NOT NULL, reason TEXT NOT NULL, PRIMARY KEY (task_group, task_number)
) WITHOUT ROWID;

ALTER TABLE attempts RENAME COLUMN number TO task_number;
ALTER TABLE attempts RENAME COLUMN job TO job_id;
ALTER TABLE attempts RENAME COLUMN offered TO assigned_at;
ALTER TABLE attempts RENAME COLUMN started TO started_at;
ALTER TABLE attempts RENAME COLUMN ended TO ended_at;
ALTER TABLE attempts RENAME COLUMN stop TO stop_reason;
ALTER TABLE attempts RENAME COLUMN counts TO is_counted;
ALTER TABLE attempts RENAME COLUMN pending TO pending_outcome;
ALTER TABLE attempts ADD COLUMN rule_id TEXT;
ALTER TABLE attempts ADD COLUMN memory_limit INTEGER;
ALTER TABLE attempts ADD COLUMN walltime_limit REAL;
ALTER TABLE attempts ADD COLUMN cpu_seconds REAL;
ALTER TABLE attempts ADD COLUMN max_rss_bytes INTEGER;
ALTER TABLE attempts ADD COLUMN sampled_at REAL;
ALTER TABLE attempts ADD COLUMN idle_since REAL;
CREATE INDEX attempts_by_memory ON attempts (task_group, max_rss_bytes) WHERE max_rss_bytes IS NOT NULL;
CREATE INDEX attempts_by_duration ON attempts (task_group, ended_at - started_at) WHERE max_rss_bytes IS NOT NULL;
-- The first condition selects the partial index.
UPDATE attempts SET outcome = 'shared_limit_exceeded' WHERE outcome != 'done' AND outcome = 'crowded';
UPDATE attempts SET pending_outcome = 'shared_limit_exceeded' WHERE outcome != 'done' AND pending_outcome = 'crowded';

DROP INDEX jobs_alive;
ALTER TABLE jobs RENAME COLUMN member TO array_index;
ALTER TABLE jobs RENAME COLUMN lanes TO slot_count;
ALTER TABLE jobs RENAME COLUMN submitted TO submitted_at;
ALTER TABLE jobs RENAME COLUMN started TO started_at;
ALTER TABLE jobs RENAME COLUMN ended TO ended_at;
ALTER TABLE jobs RENAME COLUMN detail TO recovery_state;
UPDATE jobs SET state = 'terminating' WHERE state = 'leaving';
UPDATE jobs SET state = 'finished' WHERE state = 'gone';
UPDATE jobs SET recovery_state = json_set(CAST(recovery_state AS TEXT), '$.rung', 'notified')
    WHERE json_extract(CAST(recovery_state AS TEXT), '$.rung') = 'told';
UPDATE jobs SET recovery_state = json_set(CAST(recovery_state AS TEXT), '$.worker', 'exited')
    WHERE json_extract(CAST(recovery_state AS TEXT), '$.worker') = 'left';
ALTER TABLE jobs ADD COLUMN allocated_cores INTEGER NOT NULL DEFAULT 0;
CREATE INDEX jobs_active ON jobs (site) WHERE state != 'finished';
