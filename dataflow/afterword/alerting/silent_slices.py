"""Detects a slice without activations at a time when it usually has some."""

from collections.abc import Iterator
from typing import Final

from afterword.alerting.releases import MIN_MISSING_ACTIVATIONS
from afterword.alerting.transitions import AlertTransition
from afterword.clock import DAY_MS, HOUR_MS, format_rfc3339
from afterword.model.stored import StoredRecord

TRAFFIC_HISTORY_MS: Final = 7 * DAY_MS


class SliceTrafficMonitor(StoredRecord):
    """Emits the `silent_slice` alerts of one slice, from a week of its hourly activation counts."""

    first_seen_ms: int
    last_active_ms: int = 0
    """The end of the last window with an activation."""
    activations_by_hour: dict[int, int] = {}
    """By the start of the hour, in ascending order."""
    is_firing: bool = False

    @property
    def can_fire(self) -> bool:
        """Whether it is not firing, and its history has enough traffic for an absence to be significant."""
        return not self.is_firing and sum(self.activations_by_hour.values()) >= MIN_MISSING_ACTIVATIONS

    def process_window(
        self, slice: str, start_ms: int, end_ms: int, activation_count: int
    ) -> Iterator[AlertTransition]:
        """Record the `activation_count` of `slice` in a window, and yield the transition, if any."""
        if activation_count:
            if self.is_firing:
                yield self.resolve_alert(slice, f"The slice {slice} has activations again.")
            hour_ms = start_ms - start_ms % HOUR_MS
            evict_hours_before(self.activations_by_hour, hour_ms - TRAFFIC_HISTORY_MS)
            self.activations_by_hour[hour_ms] = self.activations_by_hour.get(hour_ms, 0) + activation_count
            self.last_active_ms = end_ms
        elif self.can_fire and (expected := self._estimate_activations(end_ms)) >= MIN_MISSING_ACTIVATIONS:
            self.is_firing = True
            yield self._build_transition(
                slice,
                f"The slice {slice} has had no activation since {format_rfc3339(self.last_active_ms)}, "
                f"where about {expected:,.0f} are usual.",
            )

    def resolve_alert(self, slice: str, message: str) -> AlertTransition:
        """Resolve the firing alert on `slice`, and return the transition with `message`."""
        self.is_firing = False
        return self._build_transition(slice, message)

    def _estimate_activations(self, until_ms: int) -> float:
        """Return the number of activations expected between `last_active_ms` and `until_ms`.

        It is the lower of the counts in the same period a day and a week earlier, so that idle nights and
        weekends do not fire. With less than a day of history, it is extrapolated from the mean rate.
        """
        seasonal_counts = [
            sum(
                activation_count
                for hour_ms, activation_count in self.activations_by_hour.items()
                if self.last_active_ms <= hour_ms + lag_ms <= until_ms - HOUR_MS
            )
            for lag_ms in (DAY_MS, TRAFFIC_HISTORY_MS)
            if self.first_seen_ms + lag_ms <= self.last_active_ms
        ]
        mean_per_ms = sum(self.activations_by_hour.values()) / (self.last_active_ms - self.first_seen_ms)
        return min(seasonal_counts, default=mean_per_ms * (until_ms - self.last_active_ms))

    def _build_transition(self, slice: str, message: str) -> AlertTransition:
        """Return the transition of the alert on `slice` to its current state."""
        return AlertTransition(
            alert="silent_slice",
            state="firing" if self.is_firing else "resolved",
            message=message,
            fired_ms=self.last_active_ms,
            slice=slice,
            since_ms=self.last_active_ms,
        )


def evict_hours_before[V](values_by_hour: dict[int, V], cutoff_ms: int) -> None:
    """Delete the hours before `cutoff_ms` from `values_by_hour`, whose keys must be in ascending order."""
    while values_by_hour and (oldest_ms := next(iter(values_by_hour))) < cutoff_ms:
        del values_by_hour[oldest_ms]
