"""The review queue: clusters failures, queues one for each cluster, and records reviewers' decisions."""

from collections.abc import Sequence
from datetime import date
from itertools import chain
from typing import Final

import msgspec
from msgspec import Struct

from afterword.analysis.clustering import cluster_texts
from afterword.analysis.minhash import compute_fingerprint
from afterword.console.store import Store, hash_session_id
from afterword.gate.cases import EvalCase
from afterword.model.rows import FailureRow, compute_row_id

_MAX_QUEUE_SIZE: Final = 200
# A prefix of this length distinguishes texts, and bounds the cost of long ones.
_MAX_COMPARED_LENGTH: Final = 1000

_decode_failure: Final = msgspec.json.Decoder(FailureRow).decode


class ClusteringSummary(Struct, frozen=True):
    """The counts from one run of `cluster_failures`."""

    activation_count: int
    """Failed activations that have user text."""
    cluster_count: int
    """Clusters of those activations, excluding near-duplicates of a reviewed failure."""
    queued_count: int


def cluster_failures(store: Store) -> ClusteringSummary:
    """Cluster the stored failures, and replace the review queue with one failure of each largest cluster.

    An activation counts once. A rubric's failure is excluded if a human labelled its verdict as a pass.
    """
    # Maps an activation to the `row_id` and the text of its first failure.
    by_activation: dict[tuple[str, int], tuple[str, str]] = {}
    for [body] in store.execute(
        """SELECT body FROM rows INDEXED BY failures_by_time WHERE kind = 'failure' AND NOT EXISTS (
               SELECT 1 FROM rows AS verdict JOIN labels USING (row_id)
               WHERE verdict.trace_id = rows.trace_id AND verdict.started_ms = rows.started_ms
               AND human_label = 'pass' AND NOT judge_passed AND rows.failed = json_array(labels.scorer))"""
    ):
        if (failure := _decode_failure(body)).transcript.user_text:
            activation_key = failure.trace_id, failure.started_ms
            by_activation.setdefault(activation_key, (failure.row_id, _build_comparison_text(failure)))
    row_ids = [row_id for row_id, _ in by_activation.values()]
    clusters = cluster_texts([text for _, text in by_activation.values()], _get_reviewed_fingerprints(store))
    with store:
        store.execute("DELETE FROM review_queue")
        queue = [(row_ids[members[0]], len(members)) for members in clusters[:_MAX_QUEUE_SIZE]]
        store.executemany("INSERT INTO review_queue VALUES (?, ?)", queue)
        # A review may have been recorded during the clustering.
        _dequeue_near_duplicates(store, _get_reviewed_fingerprints(store))
    return ClusteringSummary(len(by_activation), len(clusters), len(get_review_queue(store)))


def get_review_queue(store: Store) -> list[tuple[FailureRow, int]]:
    """Return each queued failure with the size of its cluster, largest first."""
    query = """SELECT body, cluster_size FROM review_queue CROSS JOIN rows USING (row_id)
               ORDER BY cluster_size DESC, row_id"""
    return [(_decode_failure(body), cluster_size) for body, cluster_size in store.execute(query)]


def get_activation_failures(store: Store, failure_id: str) -> list[FailureRow]:
    """Return the failure whose `row_id` is `failure_id`, followed by the other failures of its activation.

    The list is empty if that failure is not stored, or has no user text, which a case requires.
    """
    cursor = store.execute(
        """SELECT sibling.body
           FROM rows AS target CROSS JOIN rows AS sibling USING (trace_id, started_ms, kind)
           WHERE target.row_id = ? AND target.kind = 'failure'
           ORDER BY sibling.id != target.id, sibling.row_id""",
        [failure_id],
    )
    failures = [_decode_failure(body) for [body] in cursor]
    return failures if failures and failures[0].transcript.user_text else []


def compute_case_id(failure: FailureRow) -> str:
    """Return the id of the case for `failure`. All failures of one activation have the same case id."""
    return compute_row_id("case", failure.agent_id, failure.trace_id, failure.started_ms)[:12]


def record_review(store: Store, failure_id: str, expected: str | None, review_date: date) -> bool:
    """Confirm the failure `failure_id` as a case with the `expected` behaviour, or reject it if that is None.

    Either decision removes its near-duplicates from the queue. A rejection never overwrites a confirmed case.
    Commits, and returns False if the failure is no longer stored.
    """
    with store:
        # Take the write lock first, so that the session cannot be erased between the read and the write.
        store.execute("BEGIN IMMEDIATE")
        if not (failures := get_activation_failures(store, failure_id)):
            return False
        failure, body = failures[0], None
        if expected is not None:
            body = msgspec.json.encode(_build_case(failures, expected, review_date))
        fingerprint = compute_fingerprint(_build_comparison_text(failure))
        store.execute(
            "INSERT INTO cases VALUES (?, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET body = coalesce(excluded.body, body)",
            (compute_case_id(failure), hash_session_id(failure.session_id), fingerprint, body),
        )
        _dequeue_near_duplicates(store, [fingerprint])
    return True


def _build_case(failures: list[FailureRow], expected: str, review_date: date) -> EvalCase:
    """Return the eval case for one activation's `failures`, with the transcript of the first."""
    first = failures[0]
    return EvalCase(
        id=compute_case_id(first),
        user_text=first.transcript.user_text,
        expected=expected,
        bad_answer=first.transcript.final_text,
        slice=first.slice,
        failed=tuple(sorted({name for failure in failures for name in failure.failed})),
        trace_id=first.trace_id,
        session_id=first.session_id,
        release=first.release,
        date=review_date,
    )


def _dequeue_near_duplicates(store: Store, fingerprints: Sequence[bytes]) -> None:
    """Remove each queued failure that is a near-duplicate of one of `fingerprints`. The caller commits."""
    failures = [failure for failure, _ in get_review_queue(store)]
    clusters = cluster_texts([_build_comparison_text(failure) for failure in failures], fingerprints)
    retained_indexes = set(chain.from_iterable(clusters))
    removed_ids = [[row.row_id] for index, row in enumerate(failures) if index not in retained_indexes]
    store.executemany("DELETE FROM review_queue WHERE row_id = ?", removed_ids)


def _get_reviewed_fingerprints(store: Store) -> list[bytes]:
    """Return the fingerprints of all confirmed and rejected failures."""
    return [fingerprint for [fingerprint] in store.execute("SELECT fingerprint FROM cases ORDER BY id")]


def _build_comparison_text(failure: FailureRow) -> str:
    """Return the text by which `failure` is clustered: its user text, and its answer or error.

    The answer is included so that a review of one wrong answer to a question does not hide a different one.
    """
    transcript = failure.transcript
    response = transcript.final_text or transcript.error
    return f"{transcript.user_text[:_MAX_COMPARED_LENGTH]}\n{response[:_MAX_COMPARED_LENGTH]}"
