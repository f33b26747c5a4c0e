-- Upgrades staging.db from format 1 to format 2, in one transaction. staging/schema.sql then adds the new tables.

-- Format 1 created its tables one at a time, so a kill could leave some of them missing.
CREATE TABLE IF NOT EXISTS landed (
    task TEXT, path BLOB, size INTEGER, time INTEGER, PRIMARY KEY (task, path)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS landed_by_path ON landed (path);

-- Its uploads have no versions, so they are sent again.
DROP TABLE IF EXISTS sent;

DROP INDEX landed_by_path;
ALTER TABLE landed RENAME TO output_owners;
ALTER TABLE output_owners RENAME COLUMN task TO task_id;
ALTER TABLE output_owners RENAME COLUMN time TO mtime_ns;
CREATE INDEX output_owners_by_path ON output_owners (path);
