BEGIN TRANSACTION;
CREATE TABLE landed (
    task TEXT, path BLOB, size INTEGER, time INTEGER, PRIMARY KEY (task, path)
) WITHOUT ROWID;
CREATE TABLE sent (key BLOB, store TEXT, PRIMARY KEY (key, store)) WITHOUT ROWID;
INSERT INTO "sent" VALUES(X'B7E5799D9440B7D3E44D33CEFFD1DD70','inputs/03/035684ebc93cf4e8/0');
CREATE INDEX landed_by_path ON landed (path);
COMMIT;
PRAGMA user_version = 0;
PRAGMA journal_mode = delete;
