"""Deletes data from the store: rows past their retention period, and sessions that a user erases."""

from typing import Final

from msgspec import Struct

from afterword.console.store import Store, get_id_variants, hash_session_id
from afterword.errors import AfterwordError

_DELETE_BATCH_SIZE: Final = 5000


class ErasureCounts(Struct, frozen=True):
    """The numbers of rows and confirmed cases that `erase_session` deleted."""

    row_count: int
    case_count: int


def delete_expired_rows(store: Store, cutoff_ms: int) -> bool:
    """Delete one batch of the rows older than `cutoff_ms`, commit, and return True if more may remain.

    Batches keep the write lock short. The last one also deletes expired counts, windows and resolved alerts.
    """
    delete_batch = "DELETE FROM rows WHERE id IN (SELECT id FROM rows WHERE time_ms < ? LIMIT ?)"
    with store:
        if store.execute(delete_batch, [cutoff_ms, _DELETE_BATCH_SIZE]).rowcount == _DELETE_BATCH_SIZE:
            return True
        for statement in (
            "DELETE FROM hourly_counts WHERE hour_ms + 3600000 < ?",
            "DELETE FROM windows WHERE window_end_ms < ?",
            # An alert that is still firing is retained at any age.
            "DELETE FROM alerts WHERE alert_id IN "
            "(SELECT alert_id FROM alerts WHERE state = 'resolved' AND time_ms < ?)",
        ):
            store.execute(statement, [cutoff_ms])
    return False


def erase_session(store: Store, session_id: str) -> ErasureCounts:
    """Permanently delete the rows and cases of `session_id`, and block its later rows from being inserted.

    Aggregates and human labels contain no text, and are retained. Blocks while it rewrites the database file.
    Raises `AfterwordError` if another connection prevents the truncation of the write-ahead log.
    """
    hashes = [[hash_session_id(variant)] for variant in get_id_variants(session_id)]
    with store:
        store.executemany("INSERT OR IGNORE INTO erased_sessions VALUES (?)", hashes)
        store.executemany("DELETE FROM labels WHERE session_hash = ? AND human_label IS NULL", hashes)
        row_count = store.executemany("DELETE FROM rows WHERE session_hash = ?", hashes).rowcount
        # Rejections are deleted first, so that `case_count` counts only confirmed cases.
        store.executemany("DELETE FROM cases WHERE session_hash = ? AND body IS NULL", hashes)
        case_count = store.executemany("DELETE FROM cases WHERE session_hash = ?", hashes).rowcount
    # Split or rebuilt pages and the write-ahead log can contain stale copies of the text, so rewrite both.
    store.execute("VACUUM")
    [[is_busy, _, _]] = store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    if is_busy:
        raise AfterwordError(
            "the store is busy, so its write-ahead log may still contain the text: run this command again"
        )
    return ErasureCounts(row_count, case_count)
