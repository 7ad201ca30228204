-- Format 2 of the console's store. A change here needs a higher FORMAT_VERSION in store.py, and a migration.
-- A `session_hash` is the hash of a session id, so that an erasure can be recorded without storing the id.

-- Every output row except aggregates and alerts: its published JSON in `body`, and the fields that queries use.
CREATE TABLE rows (
    id INTEGER PRIMARY KEY,
    row_id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    time_ms INTEGER NOT NULL,
    trace_id TEXT,
    started_ms INTEGER,
    session_hash BLOB,
    release TEXT,
    slice TEXT,
    scenario TEXT,
    scorer TEXT,
    scorer_version TEXT,
    passed INTEGER,
    sample_priority REAL, -- Set on a verdict that can be labelled. The lowest is sampled first.
    cost_usd REAL NOT NULL DEFAULT 0,
    failed TEXT, -- Set on a failure: its `failed` field, as a JSON array.
    body BLOB NOT NULL
);
CREATE INDEX rows_by_time ON rows (time_ms);
CREATE INDEX rows_by_trace ON rows (trace_id);
CREATE INDEX rows_by_session ON rows (session_hash);
-- These three indexes cover every column that a listing filters by, so a selective filter reads only its matches.
CREATE INDEX verdicts_by_scorer ON rows (scorer, time_ms, slice, release, scenario, scorer_version, passed)
    WHERE kind = 'verdict';
CREATE INDEX verdicts_by_slice ON rows (scorer, slice, time_ms, release, scenario, scorer_version, passed)
    WHERE kind = 'verdict';
CREATE INDEX failures_by_time ON rows (time_ms, slice, release, started_ms, failed) WHERE kind = 'failure';
CREATE INDEX verdicts_by_sample_priority ON rows (passed, sample_priority, time_ms)
    WHERE sample_priority IS NOT NULL;

-- The count and cost of `rows` by kind and hour, so that no page has to scan that table.
CREATE TABLE hourly_counts (
    kind TEXT,
    hour_ms INTEGER,
    row_count INTEGER NOT NULL,
    cost_usd REAL NOT NULL,
    PRIMARY KEY (kind, hour_ms)
) WITHOUT ROWID;
-- Both statements use OR IGNORE: if one could abort, SQLite would journal every page that an insert modifies.
CREATE TRIGGER update_hourly_counts AFTER INSERT ON rows BEGIN
    INSERT OR IGNORE INTO hourly_counts VALUES (new.kind, new.time_ms - new.time_ms % 3600000, 0, 0);
    UPDATE OR IGNORE hourly_counts SET row_count = row_count + 1, cost_usd = cost_usd + new.cost_usd
    WHERE kind = new.kind AND hour_ms = new.time_ms - new.time_ms % 3600000;
END;

-- The highest revision of each series in each window. The columns are fields of an aggregate row.
CREATE TABLE windows (
    scorer TEXT, slice TEXT, scenario TEXT, release TEXT, judge_prompt_version TEXT, judge_model TEXT,
    window_start_ms INTEGER, window_end_ms INTEGER, revision INTEGER,
    joined INTEGER, judged INTEGER, passed INTEGER, judge_errors INTEGER, check_errors INTEGER,
    unsampled INTEGER, pending INTEGER, not_applicable INTEGER, no_outcome INTEGER, late INTEGER,
    weighted_judged REAL, weighted_passed REAL, sum_mm REAL, sum_my REAL, sum_yy REAL,
    PRIMARY KEY (scorer, slice, scenario, release, judge_prompt_version, judge_model, window_start_ms)
) WITHOUT ROWID;
CREATE INDEX windows_by_end ON windows (window_end_ms) WHERE joined > 0;

CREATE TABLE alerts (
    alert_id TEXT,
    state TEXT,
    time_ms INTEGER NOT NULL,
    body BLOB NOT NULL,
    PRIMARY KEY (alert_id, state)
);

-- Verdicts that are queued for a human label, or have one. A row has no text, and is exempt from retention.
CREATE TABLE labels (
    row_id TEXT PRIMARY KEY,
    session_hash BLOB NOT NULL,
    time_ms INTEGER NOT NULL,
    scorer TEXT NOT NULL,
    scorer_version TEXT NOT NULL,
    judge_model TEXT NOT NULL,
    slice TEXT NOT NULL,
    judge_passed INTEGER NOT NULL,
    queue_day INTEGER, -- Days since the epoch. Null if the label is not blind: it was given on a trace's page.
    queue_index INTEGER, -- The order within that day's queue.
    human_label TEXT CHECK (human_label IN ('pass', 'fail', 'skip'))
);
CREATE INDEX labels_by_day ON labels (queue_day, queue_index);
CREATE INDEX labels_by_session ON labels (session_hash);

-- The representative failure of each cluster that awaits review.
CREATE TABLE review_queue (row_id TEXT PRIMARY KEY, cluster_size INTEGER NOT NULL);

-- Reviewed failures: confirmed cases, and rejections.
CREATE TABLE cases (
    id TEXT PRIMARY KEY,
    session_hash BLOB NOT NULL,
    fingerprint BLOB NOT NULL,
    body BLOB -- The eval case as JSON. Null for a rejection.
);

CREATE TABLE erased_sessions (session_hash BLOB PRIMARY KEY) WITHOUT ROWID;

-- The sizes and modification times of the replay files that the rows were loaded from.
CREATE TABLE loaded_replay (signature TEXT NOT NULL);
