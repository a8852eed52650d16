CREATE TABLE jobs (
    -- The order of arrival, which is also the order of the queue after a restart.
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    state TEXT NOT NULL,
    -- Unix milliseconds; NULL while the job is queued or running.
    ended_at INTEGER,
    -- Set before a job is told to stop, so that a crash cannot turn a cancel into a resume.
    cancel_requested INTEGER NOT NULL DEFAULT 0,
    -- A keyed hash of the request that started the job.
    fingerprint BLOB NOT NULL,
    -- The request as last amended, encrypted.
    request BLOB NOT NULL,
    -- JSON, free of credentials.
    job TEXT NOT NULL,
    report TEXT
);

CREATE INDEX jobs_by_state ON jobs (state, seq);
CREATE INDEX jobs_by_end ON jobs (ended_at);

CREATE TABLE job_labels (
    job_id TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (job_id, name)
);
