"""Inserts output rows into the store, idempotently and in any order, and loads a replay's files."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import log
from operator import attrgetter
from pathlib import Path
from typing import Final

import msgspec
from xxhash import xxh3_64_intdigest

from afterword.console.store import DATABASE_FILE_NAME, Store, hash_session_id, open_database
from afterword.errors import AfterwordError
from afterword.ingestion.identity import derive_trace_id
from afterword.model.rows import (
    STREAMS,
    ActivationRow,
    AggregateRow,
    AlertRow,
    AnyRow,
    FailureRow,
    UnmatchedOutcomeRow,
    VerdictRow,
)

decode_row: Final = msgspec.json.Decoder[AnyRow](AnyRow).decode
"""Decodes the JSON of an output row of any kind."""

_encode_json: Final = msgspec.json.Encoder().encode
_WINDOW_KEY_COLUMNS: Final = (
    *("scorer", "slice", "scenario", "release", "judge_prompt_version", "judge_model"),
    "window_start_ms",
)
_WINDOW_VALUE_COLUMNS: Final = (
    *("window_end_ms", "revision", "joined", "judged", "passed", "judge_errors", "check_errors"),
    *("unsampled", "pending", "not_applicable", "no_outcome", "late"),
    *("weighted_judged", "weighted_passed", "sum_mm", "sum_my", "sum_yy"),
)
_WINDOW_COLUMNS: Final = (*_WINDOW_KEY_COLUMNS, *_WINDOW_VALUE_COLUMNS)
_extract_window_columns: Final = attrgetter(*_WINDOW_COLUMNS)
_UPSERT_WINDOW: Final = f"""
    INSERT INTO windows ({", ".join(_WINDOW_COLUMNS)}) VALUES ({", ".join("?" * len(_WINDOW_COLUMNS))})
    ON CONFLICT DO UPDATE SET {", ".join(f"{column} = excluded.{column}" for column in _WINDOW_VALUE_COLUMNS)}
    WHERE excluded.revision > revision"""
_INSERT_ROW: Final = """
    INSERT OR IGNORE INTO rows (
        row_id, kind, time_ms, body, trace_id, started_ms, session_hash, release, slice,
        scenario, scorer, scorer_version, passed, sample_priority, cost_usd, failed)
    SELECT ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?
    WHERE NOT EXISTS (SELECT 1 FROM erased_sessions WHERE session_hash = ?)"""
_BULK_LOAD_CACHE_KIB: Final = 262_144

_log = logging.getLogger(__name__)


def insert_rows(store: Store, rows: Iterable[AnyRow]) -> None:
    """Insert `rows`, except duplicates, superseded revisions and the rows of erased sessions.

    The caller commits.
    """
    for row in rows:
        if isinstance(row, AggregateRow):
            store.execute(_UPSERT_WINDOW, _extract_window_columns(row))
        elif isinstance(row, AlertRow):
            values = row.alert_id, row.state, row.event_time_ms, _encode_json(row)
            store.execute("INSERT OR IGNORE INTO alerts VALUES (?, ?, ?, ?)", values)
        else:
            common = row.row_id, row.__struct_config__.tag, row.event_time_ms, _encode_json(row)
            _, _, session_hash, *_ = activation = _extract_activation_columns(row)
            failed = _encode_json(row.failed).decode() if isinstance(row, FailureRow) else None
            store.execute(
                _INSERT_ROW, (*common, *activation, *_extract_verdict_columns(row), failed, session_hash)
            )


def is_replay_directory(directory: Path) -> bool:
    """Return True if `directory` has the file that `replay` writes for every output stream."""
    return all((directory / f"{stream}.jsonl").is_file() for stream in STREAMS)


@contextmanager
def open_existing_database(directory: Path) -> Iterator[Store]:
    """Yield a connection to the database in `directory`, after loading any replay files there into it.

    Raises `AfterwordError` if `directory` has neither a replay's files nor a database.
    """
    if not (is_replay_directory(directory) or (directory / DATABASE_FILE_NAME).is_file()):
        raise AfterwordError(
            f"{directory} holds neither a replay's results nor a console's store: "
            "give the --out of a replay, or the directory of `console --subscribe`"
        )
    with open_database(directory) as store:
        if is_replay_directory(directory):
            _load_replay(store, directory)
        yield store


def read_rows(path: Path) -> Iterator[AnyRow]:
    """Yield the output rows in the JSON Lines file `path`. Raises `AfterwordError` at an invalid line."""
    with path.open("rb") as lines:
        for line_number, line in enumerate(lines, 1):
            try:
                if not line.isspace():
                    yield decode_row(line)
            except (msgspec.DecodeError, UnicodeError) as error:
                raise AfterwordError(
                    f"{path} line {line_number} is not a valid output row ({error}): run `replay` again"
                ) from None


def _load_replay(store: Store, directory: Path) -> None:
    """Replace the stored rows with those of the replay files in `directory`, if the files have changed.

    Rows are replaced and not merged, since two replays can write different rows with the same `row_id`.
    Human labels and cases are retained.
    """
    paths = [directory / f"{stream}.jsonl" for stream in STREAMS]
    signature = str([(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, paths)])
    if store.execute("SELECT 1 FROM loaded_replay WHERE signature = ?", [signature]).fetchone():
        return
    _log.info(f"loading the rows in {directory} into {DATABASE_FILE_NAME}")
    store.execute(f"PRAGMA cache_size = -{_BULK_LOAD_CACHE_KIB}")
    with store:
        for table in ("rows", "hourly_counts", "windows", "alerts", "loaded_replay"):
            store.execute(f"DELETE FROM {table}")
        store.execute("DELETE FROM labels WHERE human_label IS NULL")
        for path in paths:
            insert_rows(store, read_rows(path))
        store.execute("INSERT INTO loaded_replay VALUES (?)", [signature])
    store.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _extract_activation_columns(row: AnyRow) -> tuple[object, ...]:
    """Return the columns `trace_id` to `slice` of `_INSERT_ROW` for `row`, with None for missing values."""
    if isinstance(row, ActivationRow):
        return row.trace_id, row.started_ms, hash_session_id(row.session_id), row.release, row.slice
    if isinstance(row, UnmatchedOutcomeRow):
        derived_trace_id = (
            None if row.entity_key is None or row.seq is None else derive_trace_id(row.entity_key, row.seq)
        )
        return row.turn_id or row.trace_id or derived_trace_id, None, None, None, None
    return (None,) * 5


def _extract_verdict_columns(row: AnyRow) -> tuple[object, ...]:
    """Return the columns `scenario` to `cost_usd` of `_INSERT_ROW` for `row`. Only a verdict sets them."""
    if isinstance(row, VerdictRow):
        priority = _compute_sample_priority(row)
        return row.scenario, row.scorer, row.judge_prompt_version, row.passed, priority, row.cost_usd
    return None, None, None, None, None, 0


def _compute_sample_priority(verdict: VerdictRow) -> float | None:
    """Return the priority of `verdict` for the labelling queue, or None if it has no weight or no user text.

    The priority is a deterministic exponential variate whose rate is the verdict's weight, so the verdicts
    with the lowest priorities are a weighted sample without replacement.
    """
    if not (verdict.weight and verdict.transcript and verdict.transcript.user_text):
        return None
    return -log((xxh3_64_intdigest(verdict.row_id.encode()) + 1) / 2**64) / verdict.weight
