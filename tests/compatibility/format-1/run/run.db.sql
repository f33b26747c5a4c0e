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
INSERT INTO "attempts" VALUES(1,'prepare',1,'here',1,1,1799178485.1683755,'node1',1799178485.280503,1799178485.2816501,0,'done',NULL,'exit 0','','','',1,'');
INSERT INTO "attempts" VALUES(2,'fit',1,'here',1,1,1799178485.4006305,'node1',1799178485.4762139,1799178485.491014,0,'done',NULL,'exit 0','','','',1,'');
INSERT INTO "attempts" VALUES(3,'fit',2,'here',1,1,1799178485.499428,'node1',1799178485.524353,1799178485.548322,3,'exit','task','exit 3','other tasks went well there at the time; retries are off, so it does not start again','fitting broken
','',1,'');
INSERT INTO "attempts" VALUES(4,'fit',3,'here',1,1,1799178485.5781047,'node1',1799178485.622401,NULL,NULL,'',NULL,'','','','',1,'');
CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    at REAL NOT NULL,
    kind TEXT NOT NULL,            -- decision, action, or alert when a person is needed
    site TEXT NOT NULL,
    task TEXT NOT NULL,
    text TEXT NOT NULL
);
INSERT INTO "events" VALUES(1,1799178486.6341863,'action','','','the operator turned retries off');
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
INSERT INTO "jobs" VALUES(1,'here','spqu5y6f-1',0,'spqu5y6f-1_0','running','','node1',1,1,1799178485.1683755,1799178485.2483909,NULL,CAST('{"shape":{"request":{"queue":"","account":"","directives":[],"cores":1,"gpus":0,"walltime":null,"memory":null,"restarts":true},"setup":"","env":[],"shared":true},"span":null,"follows":null,"worker":"up","signalled":null,"starts":4,"closed":false,"rung":"","force":false,"read":246}' AS BLOB));
CREATE TABLE meta (key TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
INSERT INTO "meta" VALUES('counters',CAST('{"attempt":5,"job":2,"generation":1,"sites":{"here":[2,1]}}' AS BLOB));
INSERT INTO "meta" VALUES('lineage',CAST('{"3222fcb9":12}' AS BLOB));
INSERT INTO "meta" VALUES('run',CAST('{"id":"qu5y6f","directory":"/SAMPLE","started":1799178485.0074122}' AS BLOB));
INSERT INTO "meta" VALUES('settings',CAST('{"paused":false,"retries":0,"slots":{},"frozen":{}}' AS BLOB));
INSERT INTO "meta" VALUES('status',CAST('{"state":"running","policy":{"retries":0,"keep_going":true,"no_retry_on":[],"trust_exit_code":false,"restarts":true,"relaunch":"slow-site","notify":"","notify_directory":"","give_up_after":null},"tasks":{"waiting":1,"queued":0,"running":1,"done":2,"failed":1,"skipped":0,"cancelled":0},"sites":{"here":{"state":"candidate","score":1.0,"reason":"the one slot is in use","queued":0,"running":1,"done":2,"failed":1,"slots":1,"scheduler":"local","host":"","advice":"","connected":true,"stale_since":null,"needs_login":false,"alone_for":0.007973551750183105,"root":"/SAMPLE/run/sites/here","nodes":{"node1":{"state":"candidate","reason":"","running":1,"done":2,"failed":1}}}},"groups":{"prepare":{"tasks":{"waiting":0,"queued":0,"running":0,"done":1,"failed":0,"skipped":0,"cancelled":0},"reason":"","task_length":0.014800071716308594,"overdue_after":null},"fit":{"tasks":{"waiting":0,"queued":0,"running":1,"done":1,"failed":1,"skipped":0,"cancelled":0},"reason":"","task_length":0.014800071716308594,"overdue_after":null},"merge":{"tasks":{"waiting":1,"queued":0,"running":0,"done":0,"failed":0,"skipped":0,"cancelled":0},"reason":"waits for fit","task_length":0.014800071716308594,"overdue_after":null}},"reason":"waiting for 1 running task; merge waits for fit","advice":"","started":1799178485.0074122,"updated":1799178486.6341863,"rate":1.993949810365062,"remaining":1.003034273783366,"stuck":0}' AS BLOB));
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
INSERT INTO "samples" VALUES('here',1799178485.1296349,'candidate',1.0,0,0,0,0);
INSERT INTO "samples" VALUES('here',1799178485.6501751,'candidate',1.0,0,1,2,1);
INSERT INTO "samples" VALUES('here',1799178486.6341863,'candidate',1.0,0,1,2,1);
CREATE TABLE task_states (
    task_group TEXT NOT NULL,
    block INTEGER NOT NULL,
    states BLOB NOT NULL,
    PRIMARY KEY (task_group, block)
) WITHOUT ROWID;
INSERT INTO "task_states" VALUES('fit',0,X'030402');
INSERT INTO "task_states" VALUES('merge',0,X'00');
INSERT INTO "task_states" VALUES('prepare',0,X'03');
CREATE INDEX attempts_of_task ON attempts (task_group, number);
CREATE INDEX attempts_not_done ON attempts (outcome, ended) WHERE outcome != 'done';
CREATE INDEX jobs_alive ON jobs (site) WHERE state != 'gone';
COMMIT;
PRAGMA user_version = 1;
PRAGMA journal_mode = wal;
