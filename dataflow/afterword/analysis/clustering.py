"""Groups near-duplicate texts by leader clustering, with locality-sensitive hashing of their fingerprints."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched, chain, compress
from math import ceil
from typing import Final

import numpy as np
from numpy.typing import NDArray

from afterword.analysis.minhash import SLOT_COUNT, SLOT_DTYPE, compute_fingerprints

_MIN_MATCHING_SLOTS: Final = ceil(0.6 * SLOT_COUNT)
"""The number of equal slots from which two texts are near-duplicates: a Jaccard similarity of 0.6."""
# Boilerplate puts dissimilar texts in one bucket, and comparing all of them would take quadratic time.
_MAX_LEADERS_PER_BUCKET: Final = 4
# A batch of this many fingerprints fits in the CPU cache.
_COMPARISON_BATCH_SIZE: Final = 2048


def cluster_texts(texts: Sequence[str], excluded_fingerprints: Sequence[bytes] = ()) -> list[list[int]]:
    """Return the clusters of near-duplicates in `texts` as lists of indexes, largest cluster first.

    A cluster's first member, its leader, is the most typical one. Every member is a near-duplicate of the
    leader, so clusters do not chain, and the leader's fingerprint is enough to exclude the whole cluster.
    Near-duplicates of any of `excluded_fingerprints` are omitted.
    """
    indexes_by_fingerprint: dict[bytes, list[int]] = defaultdict(list)
    for index, fingerprint in enumerate(compute_fingerprints(texts)):
        indexes_by_fingerprint[fingerprint].append(index)
    fingerprints = _remove_near_duplicates(sorted(indexes_by_fingerprint), excluded_fingerprints)
    if not fingerprints:
        return []
    slots = _build_slot_matrix(fingerprints)
    text_indexes = [indexes_by_fingerprint[fingerprint] for fingerprint in fingerprints]
    buckets, bucket_sizes = _assign_buckets(slots, list(map(len, text_indexes)))

    leaders_by_bucket: dict[int, list[int]] = defaultdict(list)
    members_by_leader: dict[int, list[int]] = {}
    for row in np.argsort(-bucket_sizes.sum(axis=1), kind="stable").tolist():
        leader_lists = [leaders_by_bucket[bucket] for bucket in buckets[row][bucket_sizes[row] > 1].tolist()]
        if (leader := _find_nearest_row(slots, row, set(chain.from_iterable(leader_lists)))) is not None:
            members_by_leader[leader] += text_indexes[row]
            continue
        members_by_leader[row] = text_indexes[row]
        for leaders in leader_lists:
            if len(leaders) < _MAX_LEADERS_PER_BUCKET:
                leaders.append(row)
    return sorted(members_by_leader.values(), key=len, reverse=True)


def _build_slot_matrix(fingerprints: Sequence[bytes]) -> NDArray[np.uint16]:
    """Return a matrix with a row for each of `fingerprints` and a column for each slot."""
    return np.frombuffer(b"".join(fingerprints), SLOT_DTYPE).reshape(-1, SLOT_COUNT)


def _remove_near_duplicates(fingerprints: list[bytes], excluded: Sequence[bytes]) -> list[bytes]:
    """Return the `fingerprints` that are not near-duplicates of any in `excluded`.

    It compares every pair, since no match may be missed. `excluded` comes from reviews, so it is small.
    """
    retained: list[bytes] = []
    for batch in batched(fingerprints, _COMPARISON_BATCH_SIZE):
        transposed, max_matches = _build_slot_matrix(batch).T.copy(), np.zeros(len(batch), np.uint8)
        for excluded_slots in _build_slot_matrix(excluded):
            match_counts = (transposed == excluded_slots[:, None]).view(np.uint8).sum(axis=0, dtype=np.uint8)
            max_matches = np.maximum(max_matches, match_counts)
        retained += compress(batch, max_matches < _MIN_MATCHING_SLOTS)
    return retained


def _find_nearest_row(slots: NDArray[np.uint16], row: int, candidates: set[int]) -> int | None:
    """Return the most similar near-duplicate of `row` among the rows `candidates` of `slots`, or None.

    The highest index wins a tie.
    """
    if not candidates:
        return None
    rows = np.fromiter(candidates, np.intp, len(candidates))
    match_counts = (slots.take(rows, axis=0) == slots[row]).view(np.uint8).sum(axis=1, dtype=np.uint8)
    max_matches = match_counts.max()
    return int(rows[match_counts == max_matches].max()) if max_matches >= _MIN_MATCHING_SLOTS else None


def _assign_buckets(
    slots: NDArray[np.uint16], text_counts: list[int]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the LSH bucket of each row of `slots` for each band of four slots, and those buckets' sizes.

    A size counts texts. `text_counts` is the number of texts that have each row's fingerprint.
    """
    bands = slots.view("<u8")
    buckets = np.unique(bands, return_inverse=True)[1].reshape(bands.shape)
    return buckets, np.bincount(np.repeat(buckets, text_counts, axis=0).ravel())[buckets]
