"""Human labels of verdicts: the daily queue for blind labelling, and non-blind labels from a trace's page."""

from typing import Final, Literal

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from afterword.clock import DAY_MS
from afterword.console.overview import get_latest_window_end_ms
from afterword.console.store import Store, hash_session_id
from afterword.model.rows import VerdictRow
from afterword.model.transcript import Transcript

Label = Literal["pass", "fail", "skip"]

CALIBRATION_PERIOD_MS: Final = 7 * DAY_MS
"""The period from which verdicts are sampled, and over which their labels are pooled."""

_DAILY_STRATUM_SIZE: Final = 50
"""The number of the judge's passes in a daily queue, and also the number of its failures."""


class LabelingTask(Struct, frozen=True, kw_only=True):
    """One turn to label. It omits the judge's verdict, so that the page cannot reveal it."""

    row_id: str
    scorer: str
    slice: str
    scenario: str
    outcome_label: str
    transcript: Transcript


class LabelingQueue(Struct, frozen=True, kw_only=True):
    """The progress of one day's labelling queue, and the task to show."""

    labeled_count: int
    size: int
    task: LabelingTask | None
    """None if the queue is empty or complete."""
    previous_row_id: str | None


def get_or_fill_queue(store: Store, now_ms: int, row_id: str = "") -> LabelingQueue:
    """Return the queue for the day of `now_ms`, positioned at `row_id` or else at the first unlabelled task.

    If the queue has no unlabelled task, this first fills it up to its daily size, and commits.
    """
    day = now_ms // DAY_MS
    query = """SELECT row_id, human_label IS NOT NULL FROM labels JOIN rows USING (row_id)
               WHERE queue_day = ? ORDER BY queue_index"""
    is_labeled = dict(store.execute(query, [day]))
    if all(is_labeled.values()):
        _fill_queue(store, day)
        is_labeled = dict(store.execute(query, [day]))
    row_ids = list(is_labeled)
    index = row_ids.index(row_id) if row_id in is_labeled else [*is_labeled.values(), False].index(False)
    task = None
    if index < len(row_ids) and (verdict := _get_verdict(store, row_ids[index])) and verdict.transcript:
        task = LabelingTask(
            row_id=verdict.row_id,
            scorer=verdict.scorer,
            slice=verdict.slice,
            scenario=verdict.scenario,
            outcome_label=verdict.outcome_label,
            transcript=verdict.transcript,
        )
    return LabelingQueue(
        labeled_count=sum(is_labeled.values()),
        size=len(row_ids),
        task=task,
        previous_row_id=row_ids[index - 1] if index else None,
    )


def record_blind_label(store: Store, row_id: str, label: Label) -> bool:
    """Commit `label` for the queued verdict `row_id`. Returns False if that verdict is in no queue."""
    with store:
        statement = "UPDATE labels SET human_label = ? WHERE row_id = ? AND queue_day IS NOT NULL"
        return bool(store.execute(statement, [label, row_id]).rowcount)


def record_non_blind_label(store: Store, row_id: str, label: Label) -> VerdictRow | None:
    """Commit `label` from a user who saw the verdict `row_id`. Returns the verdict, or None if it is missing.

    The label is neither sampled nor blind, so calibration excludes it. It never overwrites a blind label.
    """
    if verdict := _get_verdict(store, row_id):
        with store:
            store.execute(
                "DELETE FROM labels WHERE row_id = ? AND (queue_day IS NULL OR human_label IS NULL)", [row_id]
            )
            _insert_label(store, verdict, label=label)
    return verdict


def get_trace_labels(store: Store, trace_ids: set[str]) -> dict[str, tuple[Label, bool]]:
    """Return `(label, is_blind)` for each labelled verdict of `trace_ids`, by the verdict's `row_id`."""
    query = """SELECT row_id, human_label, queue_day IS NOT NULL FROM rows JOIN labels USING (row_id)
               WHERE trace_id = ? AND human_label IS NOT NULL"""
    return {
        row_id: (label, is_blind)
        for trace_id in trace_ids
        for row_id, label, is_blind in store.execute(query, [trace_id])
    }


def _fill_queue(store: Store, day: int) -> None:
    """Sample verdicts into the queue of `day`, delete the unlabelled tasks of earlier days, and commit.

    The sample is stratified by the judge's verdict, is weighted within a stratum, and has at most one verdict
    of a session. It is shuffled, so that a task's position does not reveal its verdict.
    """
    since_ms = get_latest_window_end_ms(store) - CALIBRATION_PERIOD_MS
    with store:
        store.execute("DELETE FROM labels WHERE queue_day < ? AND human_label IS NULL", [day])
        queued_counts = dict(
            store.execute("SELECT judge_passed, count(*) FROM labels WHERE queue_day = ? GROUP BY 1", [day])
        )
        sample: dict[bytes, VerdictRow] = {}
        for passed in (False, True):
            target_size = len(sample) + _DAILY_STRATUM_SIZE - queued_counts.get(passed, 0)
            candidates = store.execute(
                """SELECT session_hash, body FROM rows INDEXED BY verdicts_by_sample_priority
                   WHERE passed = ? AND sample_priority IS NOT NULL AND time_ms >= ?
                   AND NOT EXISTS (SELECT 1 FROM labels WHERE labels.session_hash = rows.session_hash)
                   ORDER BY sample_priority""",
                [passed, since_ms],
            )
            while len(sample) < target_size and (candidate := candidates.fetchone()):
                session_hash, body = candidate
                sample.setdefault(session_hash, msgspec.json.decode(body, type=VerdictRow))
            candidates.close()
        [[last_index]] = store.execute(
            "SELECT coalesce(max(queue_index), 0) FROM labels WHERE queue_day = ?", [day]
        )
        shuffled = sorted(sample.values(), key=lambda row: xxh3_64_intdigest(f"{day} {row.row_id}".encode()))
        for queue_index, verdict in enumerate(shuffled, last_index + 1):
            _insert_label(store, verdict, queue_day=day, queue_index=queue_index)


def _insert_label(
    store: Store,
    verdict: VerdictRow,
    *,
    queue_day: int | None = None,
    queue_index: int | None = None,
    label: Label | None = None,
) -> None:
    """Insert a row for `verdict` into the `labels` table, unless it has one. The caller commits."""
    store.execute(
        "INSERT OR IGNORE INTO labels VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            verdict.row_id,
            hash_session_id(verdict.session_id),
            verdict.event_time_ms,
            verdict.scorer,
            verdict.judge_prompt_version,
            verdict.judge_model,
            verdict.slice,
            verdict.passed,
            queue_day,
            queue_index,
            label,
        ),
    )


def _get_verdict(store: Store, row_id: str) -> VerdictRow | None:
    """Return the verdict with `row_id`, or None if it is not stored."""
    record = store.execute("SELECT body FROM rows WHERE row_id = ? AND kind = 'verdict'", [row_id]).fetchone()
    return msgspec.json.decode(record[0], type=VerdictRow) if record else None
