-- staging.db. It runs at every connection, also after store/migrations/format_2_staging.sql.
-- Paths are blobs, since a file's name need not be valid Unicode.

-- The task that wrote each local output.
CREATE TABLE IF NOT EXISTS output_owners (
    task_id TEXT, path BLOB, size INTEGER, mtime_ns INTEGER, PRIMARY KEY (task_id, path)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS output_owners_by_path ON output_owners (path);

-- The SHA-256 of every version of each output that the run has downloaded.
CREATE TABLE IF NOT EXISTS output_digests (path BLOB, digest BLOB, PRIMARY KEY (path, digest)) WITHOUT ROWID;

-- The version of each local file, valid while its size and timestamps match `signature`.
CREATE TABLE IF NOT EXISTS file_digests (path BLOB PRIMARY KEY, signature TEXT, version TEXT) WITHOUT ROWID;

-- JSON: the versions that an attempt read, the replicas that were linked into its directory, and what it produced.
CREATE TABLE IF NOT EXISTS attempt_files (
    attempt_id INTEGER PRIMARY KEY, task_group TEXT, task_number INTEGER, inputs TEXT, links TEXT, manifest TEXT
);
CREATE INDEX IF NOT EXISTS attempt_files_by_task ON attempt_files (task_group, task_number);

-- JSON: the version of each file of an input that is a directory, a glob or a group.
CREATE TABLE IF NOT EXISTS listings (version TEXT PRIMARY KEY, files TEXT);

-- The fields of Replica. A row is only a hint until the site confirms the file's size and mtime.
CREATE TABLE IF NOT EXISTS replicas (
    version TEXT, path BLOB, site TEXT, root_directory TEXT, store_directory TEXT,
    size INTEGER, mtime INTEGER, mode INTEGER, task_id TEXT,
    PRIMARY KEY (path, site, store_directory)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS replicas_by_version ON replicas (version, path);
