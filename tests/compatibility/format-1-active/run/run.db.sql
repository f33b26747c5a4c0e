BEGIN TRANSACTION;
CREATE TABLE attempts (
    id INTEGER PRIMARY KEY,
    task_group TEXT NOT NULL,
    number INTEGER NOT NULL,       -- from 1
    site TEXT NOT NULL,
    job INTEGER NOT NULL,
    generation INTEGER NOT NULL,   -- which version of the run's files gave its command
    offered REAL NOT NULL,
    node TEXT NOT NULL,
    started REAL,
    ended REAL,
    exit_code INTEGER,
    -- Empty while it lives, else: done, exit, output, input, walltime, memory, crowded, evicted, lost, refused,
    -- setup, killed or relaunched.
    outcome TEXT NOT NULL,
    blame TEXT,
    reason TEXT NOT NULL,          -- what happened, in plain words; for a live attempt, what is amiss, if anything
    evidence TEXT NOT NULL,        -- why the blame lies where it does
    stderr TEXT NOT NULL,          -- the last few hundred bytes, for a failure
    stop TEXT NOT NULL,            -- a stop that was ordered: kill, requeue, relaunch or cancel
    counts INTEGER NOT NULL,       -- 0 once an operator gives the task a new start, or if it advanced a checkpoint
    pending TEXT NOT NULL DEFAULT ''  -- its outcome, while its files are on their way home
);
INSERT INTO "attempts" VALUES(1,'collecting',1,'collecting',1,1,1799310333.5457349,'node1',1799310333.66399,1799310333.982717,0,'',NULL,'exit 0','','','',1,'done');
INSERT INTO "attempts" VALUES(2,'queued',1,'queued',2,1,1799310333.5740311,'',NULL,NULL,NULL,'',NULL,'','','','',1,'');
INSERT INTO "attempts" VALUES(3,'running',1,'running',3,1,1799310333.5740311,'node1',1799310333.65484,NULL,NULL,'',NULL,'','','','',1,'');
CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    at REAL NOT NULL,
    kind TEXT NOT NULL,            -- decision, action, or alert when a person is needed
    site TEXT NOT NULL,
    task TEXT NOT NULL,
    text TEXT NOT NULL
);
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    site TEXT NOT NULL,
    name TEXT NOT NULL,            -- shared by the members of an array
    member INTEGER NOT NULL,
    scheduler_id TEXT NOT NULL,
    state TEXT NOT NULL,           -- submitting, queued, held, running, leaving, stuck or gone
    reason TEXT NOT NULL,          -- the scheduler's words; for a stuck job, the note for the administrator
    node TEXT NOT NULL,
    lanes INTEGER NOT NULL,        -- attempts at once
    cores INTEGER NOT NULL,        -- for each attempt
    submitted REAL NOT NULL,
    started REAL,
    ended REAL,
    detail BLOB NOT NULL           -- JSON: what adoption needs
);
INSERT INTO "jobs" VALUES(1,'collecting','spqq2rpp-1',0,'spqq2rpp-1_0','running','','node1',1,1,1799310333.5457349,1799310333.6241331,NULL,CAST('{"shape":{"request":{"queue":"","account":"","directives":[],"cores":1,"gpus":0,"walltime":null,"memory":null,"restarts":true},"setup":"","env":[],"shared":true},"span":null,"follows":null,"worker":"up","signalled":null,"starts":1,"closed":false,"rung":"","force":false,"read":88}' AS BLOB));
INSERT INTO "jobs" VALUES(2,'queued','spqq2rpp-2',0,'spqq2rpp-2_0','queued','','',1,1,1799310333.5740311,NULL,NULL,CAST('{"shape":{"request":{"queue":"","account":"","directives":[],"cores":1,"gpus":0,"walltime":null,"memory":null,"restarts":true},"setup":"","env":[],"shared":true},"span":null,"follows":null,"worker":"","signalled":null,"starts":0,"closed":false,"rung":"","force":false,"read":0}' AS BLOB));
INSERT INTO "jobs" VALUES(3,'running','spqq2rpp-3',0,'spqq2rpp-3_0','running','','node1',1,1,1799310333.5740311,1799310333.622005,NULL,CAST('{"shape":{"request":{"queue":"","account":"","directives":[],"cores":1,"gpus":0,"walltime":null,"memory":null,"restarts":true},"setup":"","env":[],"shared":true},"span":null,"follows":null,"worker":"up","signalled":null,"starts":1,"closed":false,"rung":"","force":false,"read":57}' AS BLOB));
CREATE TABLE meta (key TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
INSERT INTO "meta" VALUES('counters',CAST('{"attempt":4,"job":4,"generation":1,"sites":{"queued":[0,0],"running":[0,0],"collecting":[0,0]}}' AS BLOB));
INSERT INTO "meta" VALUES('lineage',CAST('{"8a7a9b09":10}' AS BLOB));
INSERT INTO "meta" VALUES('run',CAST('{"id":"qq2rpp","directory":"/SAMPLE","started":1799310333.2960012}' AS BLOB));
INSERT INTO "meta" VALUES('settings',CAST('{"paused":false,"retries":null,"slots":{},"frozen":{}}' AS BLOB));
INSERT INTO "meta" VALUES('status',CAST('{"state":"running","policy":{"retries":0,"keep_going":true,"no_retry_on":[],"trust_exit_code":false,"restarts":true,"relaunch":"slow-site","notify":"","notify_directory":"","give_up_after":null},"tasks":{"waiting":5,"queued":1,"running":2,"done":0,"failed":0,"skipped":0,"cancelled":0},"sites":{"queued":{"state":"candidate","score":1.0,"reason":"the one slot is in use","queued":1,"running":0,"done":0,"failed":0,"slots":1,"scheduler":"local","host":"","advice":"","connected":true,"stale_since":null,"needs_login":false,"alone_for":1.0,"root":"/SAMPLE/run/sites/queued","nodes":{}},"running":{"state":"candidate","score":1.0,"reason":"the one slot is in use","queued":0,"running":1,"done":0,"failed":0,"slots":1,"scheduler":"local","host":"","advice":"","connected":true,"stale_since":null,"needs_login":false,"alone_for":1.0,"root":"/SAMPLE/run/sites/running","nodes":{"node1":{"state":"candidate","reason":"","running":1,"done":0,"failed":0}}},"collecting":{"state":"candidate","score":1.0,"reason":"the one slot is in use","queued":0,"running":1,"done":0,"failed":0,"slots":1,"scheduler":"local","host":"","advice":"","connected":true,"stale_since":null,"needs_login":false,"alone_for":1.0,"root":"/SAMPLE/run/sites/collecting","nodes":{"node1":{"state":"candidate","reason":"","running":1,"done":0,"failed":0}}}},"groups":{"queued":{"tasks":{"waiting":2,"queued":1,"running":0,"done":0,"failed":0,"skipped":0,"cancelled":0},"reason":"the one slot is in use on queued","task_length":null,"overdue_after":null},"running":{"tasks":{"waiting":2,"queued":0,"running":1,"done":0,"failed":0,"skipped":0,"cancelled":0},"reason":"the one slot is in use on running","task_length":null,"overdue_after":null},"collecting":{"tasks":{"waiting":0,"queued":0,"running":1,"done":0,"failed":0,"skipped":0,"cancelled":0},"reason":"","task_length":null,"overdue_after":null},"merge":{"tasks":{"waiting":1,"queued":0,"running":0,"done":0,"failed":0,"skipped":0,"cancelled":0},"reason":"waits for queued, running, collecting","task_length":null,"overdue_after":null}},"reason":"2 tasks of queued wait: the one slot is in use on queued","advice":"More slots would speed it up: `sitepilot slots SITE N`.","started":1799310333.2960012,"updated":1799310333.796253,"rate":0.0,"remaining":null,"stuck":0}' AS BLOB));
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
INSERT INTO "samples" VALUES('collecting',1799310333.5270131,'candidate',1.0,0,0,0,0);
INSERT INTO "samples" VALUES('queued',1799310333.5270131,'candidate',1.0,0,0,0,0);
INSERT INTO "samples" VALUES('running',1799310333.5270131,'candidate',1.0,0,0,0,0);
CREATE TABLE task_states (
    task_group TEXT NOT NULL,
    block INTEGER NOT NULL,
    states BLOB NOT NULL,
    PRIMARY KEY (task_group, block)
) WITHOUT ROWID;
INSERT INTO "task_states" VALUES('collecting',0,X'02');
INSERT INTO "task_states" VALUES('merge',0,X'00');
INSERT INTO "task_states" VALUES('queued',0,X'010000');
INSERT INTO "task_states" VALUES('running',0,X'020000');
CREATE INDEX attempts_of_task ON attempts (task_group, number);
CREATE INDEX attempts_not_done ON attempts (outcome, ended) WHERE outcome != 'done';
CREATE INDEX jobs_alive ON jobs (site) WHERE state != 'gone';
COMMIT;
PRAGMA user_version = 1;
PRAGMA journal_mode = wal;
