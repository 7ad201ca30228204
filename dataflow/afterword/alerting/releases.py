"""Tracks which releases are serving traffic, and selects the baseline among them."""

import re
from collections.abc import Mapping
from math import inf
from typing import Final

from afterword.aggregation.cardinality import has_capacity
from afterword.alerting.sequential import ComparisonKey
from afterword.clock import DAY_MS
from afterword.model.stored import StoredRecord

MIN_MISSING_ACTIVATIONS: Final = 50
"""If this many activations were expected and none came, the absence is significant, even with sessions."""
MIN_BASELINE_SHARE: Final = 0.02
"""The traffic share that a baseline needs, so that an old release's residual traffic does not qualify."""

_SHARE_DECAY: Final = 0.8
_MAX_BASELINE_HISTORY: Final = 1000
_SERIES_RETENTION_MS: Final = 7 * DAY_MS
# Longer than a weekend, during which an active series may have no rows.
_SERIES_IDLE_TIMEOUT_MS: Final = 3 * DAY_MS


class ReleaseActivity(StoredRecord):
    """One release's recent traffic share, and when each of its series and scorers last had rows.

    Every time is the start of a window.
    """

    first_seen_ms: int
    last_seen_ms: int = 0
    decayed_activations: float = 0
    """The exponentially decayed count of its activations."""
    decayed_total: float = 0
    """The same count over all releases. The ratio of the two is its recent traffic share."""
    missing_activations: float = 0
    """The activations expected at that share since `last_seen_ms`."""
    series_last_seen_ms: dict[ComparisonKey, int] = {}
    scorer_last_sampled_ms: dict[str, int] = {}
    """By scorer name, the last window with a sampled row."""

    @property
    def has_stopped_serving(self) -> bool:
        """Whether too many of its expected activations are missing for it to be serving."""
        return self.missing_activations >= MIN_MISSING_ACTIVATIONS

    def record_traffic(self, start_ms: int, activation_count: int, total_count: int) -> None:
        """Update the traffic share with a window in which it served `activation_count` of `total_count`."""
        if activation_count:
            # The other releases' traffic since `last_seen_ms`. It is left out if this release had stopped.
            intervening_count = (
                0
                if self.has_stopped_serving or not self.decayed_activations
                else self.missing_activations * self.decayed_total / self.decayed_activations
            )
            self.decayed_activations = _SHARE_DECAY * self.decayed_activations + activation_count
            self.decayed_total = _SHARE_DECAY * self.decayed_total + intervening_count + total_count
            self.last_seen_ms, self.missing_activations = start_ms, 0
        elif self.decayed_total:
            self.missing_activations += total_count * self.decayed_activations / self.decayed_total

    def is_series_active(self, key: ComparisonKey) -> bool:
        """Return True if the release is serving and recently had rows for `key`.

        A series ends when its scorer is edited or its slice is retired.
        """
        idle_deadline_ms = self.series_last_seen_ms.get(key, -inf) + _SERIES_IDLE_TIMEOUT_MS
        return not self.has_stopped_serving and idle_deadline_ms > self.last_seen_ms

    def evict_expired_series(self) -> None:
        """Remove the series and scorers that had no rows in the week before the last activation."""
        cutoff_ms = self.last_seen_ms - _SERIES_RETENTION_MS
        _evict_until(self.series_last_seen_ms, cutoff_ms)
        _evict_until(self.scorer_last_sampled_ms, cutoff_ms)


class ReleaseTracker(StoredRecord):
    """The activity of all known releases, and the history of the automatically selected baseline."""

    by_name: dict[str, ReleaseActivity] = {}
    baseline_history: list[tuple[int, str]] = []
    """Each baseline, with the start of the window from which it was the oldest serving release."""

    def record_traffic(self, start_ms: int, activations_by_release: Mapping[str, int]) -> None:
        """Update the releases and the baseline with one window's traffic. Windows must come in order."""
        total_count = sum(activations_by_release.values())
        for name in activations_by_release:
            if name not in self.by_name and has_capacity(self.by_name, name):
                self.by_name[name] = ReleaseActivity(first_seen_ms=start_ms)
        for name, release in self.by_name.items():
            release.record_traffic(start_ms, activations_by_release.get(name, 0), total_count)
        eligible = [
            name
            for name, activation_count in activations_by_release.items()
            if name in self.by_name and activation_count >= MIN_BASELINE_SHARE * total_count
        ]
        if eligible and (oldest := min(eligible, key=self.get_sort_key)) != self.get_baseline(start_ms):
            self.baseline_history = [*self.baseline_history[-_MAX_BASELINE_HISTORY:], (start_ms, oldest)]

    def get_baseline(self, start_ms: int) -> str | None:
        """Return the baseline of the window at `start_ms`, or None if no release had served by then."""
        history = reversed(self.baseline_history)
        return next((name for since_ms, name in history if since_ms <= start_ms), None)

    def get_sort_key(self, name: str) -> tuple[int, list[str]]:
        """Return the key that sorts the known release `name` among the others, oldest first."""
        return get_release_sort_key(name, self.by_name[name].first_seen_ms)


def get_release_sort_key(release: str, first_seen_ms: int) -> tuple[int, list[str]]:
    """Return a key that sorts releases by `first_seen_ms`, then in natural order (r9 before r10)."""
    return first_seen_ms, [part.zfill(20) for part in re.split(r"(\d+)", release)]


def _evict_until[K](last_ms_by_key: dict[K, int], cutoff_ms: int) -> None:
    """Delete the entries of `last_ms_by_key` whose time is `cutoff_ms` or earlier."""
    for key in [key for key, last_ms in last_ms_by_key.items() if last_ms <= cutoff_ms]:
        del last_ms_by_key[key]
