"""MinHash fingerprints of texts (Broder, 1997). The fraction of equal slots estimates Jaccard similarity.

The console stores fingerprints, so any change to the result would queue every reviewed cluster again.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import batched, chain, pairwise
from typing import Final

import numpy as np
from xxhash import xxh32_intdigest

SLOT_COUNT: Final = 128
SLOT_DTYPE: Final = np.dtype("<u2")

_UNSPACED_SCRIPTS: Final = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese.
_WORD_PATTERN: Final = re.compile(rf"[^\W{_UNSPACED_SCRIPTS}]+|[{_UNSPACED_SCRIPTS}]")
_NUMBER_OR_ID_PATTERN: Final = re.compile(r"(?<![\w-])[a-z_-]*+\d[\w-]*", re.ASCII)

# Each slot permutes the hashes with an odd factor and an offset. NumPy keeps `RandomState` streams stable.
_random: Final = np.random.RandomState(1)
_FACTORS: Final = _random.randint(2**31, size=(SLOT_COUNT, 1), dtype=np.uint32) * np.uint32(2) + np.uint32(1)
_OFFSETS: Final = _random.randint(2**32, size=(SLOT_COUNT, 1), dtype=np.uint32)
# Large enough to amortize the overhead of NumPy calls, and small enough to fit in the CPU cache.
_BATCH_SIZE: Final = 16


def compute_fingerprint(text: str) -> bytes:
    """Return the MinHash fingerprint of `text`.

    The text cannot be recovered from it, though a guess at the text can be tested against it.
    """
    return next(compute_fingerprints([text]))


def compute_fingerprints(texts: Iterable[str]) -> Iterator[bytes]:
    """Yield the MinHash fingerprint of each of `texts`, in order."""
    for feature_lists in batched(map(_extract_features, texts), _BATCH_SIZE):
        hashes = np.fromiter(map(xxh32_intdigest, chain.from_iterable(feature_lists)), np.uint32)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):  # MurmurHash3's finalizer.
            hashes = (hashes ^ hashes >> np.uint32(shift)) * np.uint32(factor)
        ranks = _FACTORS * hashes
        ranks += _OFFSETS
        text_offsets = np.cumsum([0, *map(len, feature_lists[:-1])])
        min_ranks = np.minimum.reduceat(ranks, text_offsets, axis=1)
        yield from map(np.ndarray.tobytes, min_ranks.T.astype(SLOT_DTYPE))


def _extract_features(text: str) -> list[bytes]:
    """Return the normalized words and bigrams of `text`, or the whole text if it has no words.

    All numbers and ids map to one token, since they differ between otherwise identical texts.
    """
    normalized = unicodedata.normalize("NFKC", text).casefold()
    words = " ".join(_WORD_PATTERN.findall(_NUMBER_OR_ID_PATTERN.sub("0", normalized))).encode().split()
    return [*words, *map(b" ".join, pairwise(words))] or [normalized.strip().encode(errors="replace")]
