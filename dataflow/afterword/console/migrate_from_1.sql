-- Converts a format 1 store to the format of schema.sql. store.py runs this script in one transaction.
-- It rewrites no table row. SQLite cannot rename an index or a trigger, so those are dropped and created.

DROP TRIGGER tally;
DROP INDEX verdicts;
DROP INDEX failures;
DROP INDEX draws;

ALTER TABLE rows RENAME COLUMN session TO session_hash;
ALTER TABLE rows RENAME COLUMN version TO scorer_version;
ALTER TABLE rows RENAME COLUMN draw TO sample_priority;
ALTER TABLE rows RENAME COLUMN usd TO cost_usd;

ALTER TABLE tallies RENAME TO hourly_counts;
ALTER TABLE hourly_counts RENAME COLUMN n TO row_count;
ALTER TABLE hourly_counts RENAME COLUMN usd TO cost_usd;

ALTER TABLE labels RENAME COLUMN session TO session_hash;
ALTER TABLE labels RENAME COLUMN version TO scorer_version;
ALTER TABLE labels RENAME COLUMN model TO judge_model;
ALTER TABLE labels RENAME COLUMN judge TO judge_passed;
ALTER TABLE labels RENAME COLUMN day TO queue_day;
ALTER TABLE labels RENAME COLUMN place TO queue_index;
ALTER TABLE labels RENAME COLUMN human TO human_label;

ALTER TABLE clusters RENAME TO review_queue;
ALTER TABLE review_queue RENAME COLUMN size TO cluster_size;

ALTER TABLE cases RENAME COLUMN session TO session_hash;

ALTER TABLE erased RENAME TO erased_sessions;
ALTER TABLE erased_sessions RENAME COLUMN session TO session_hash;

ALTER TABLE loaded RENAME TO loaded_replay;

CREATE INDEX verdicts_by_scorer ON rows (scorer, time_ms, slice, release, scenario, scorer_version, passed)
    WHERE kind = 'verdict';
CREATE INDEX failures_by_time ON rows (time_ms, slice, release, started_ms, failed) WHERE kind = 'failure';
CREATE INDEX verdicts_by_sample_priority ON rows (passed, sample_priority, time_ms)
    WHERE sample_priority IS NOT NULL;
CREATE TRIGGER update_hourly_counts AFTER INSERT ON rows BEGIN
    INSERT OR IGNORE INTO hourly_counts VALUES (new.kind, new.time_ms - new.time_ms % 3600000, 0, 0);
    UPDATE OR IGNORE hourly_counts SET row_count = row_count + 1, cost_usd = cost_usd + new.cost_usd
    WHERE kind = new.kind AND hour_ms = new.time_ms - new.time_ms % 3600000;
END;
