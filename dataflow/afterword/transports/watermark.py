"""Estimates the watermark of a subscription whose broker, like Pub/Sub, has none and keeps no order."""

from collections import deque
from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from afterword.model.envelopes import SourceProgress, Watermarks
from afterword.model.limits import MAX_TIMESTAMP_MS

_BUCKETS_PER_LOOKBACK: Final = 20
# Backfilled messages hold the watermark back once they are most of the traffic, and exceed both of these.
_MIN_BACKFILL_MESSAGES: Final = 10
_MIN_BACKFILL_MESSAGES_PER_S: Final = 1


class SubscriptionHealth(Struct, frozen=True, kw_only=True):
    """How long a subscription has been able to deliver, as of one poll."""

    last_response_ms: int
    healthy_duration_ms: int
    """The total time for which it has been reachable and not limited by flow control."""
    redelivery_deadline_ms: int
    """The `healthy_duration_ms` by which messages lost to the last start or error will have returned."""


class HealthTracker:
    """Tells an idle subscription from an unreachable one.

    Healthy time accrues between responses that are at most `max_response_gap_ms` apart, with no error or
    flow control in between. `redelivery_ms` is the longest that an unacknowledged message takes to return.
    """

    def __init__(self, max_response_gap_ms: int, max_out_of_order_ms: int, redelivery_ms: int) -> None:
        self._max_response_gap_ms = max_response_gap_ms
        self._max_out_of_order_ms = max_out_of_order_ms
        self._redelivery_ms = redelivery_ms
        self._last_response_ms = 0
        self._healthy_duration_ms = 0
        self._redelivery_deadline_ms = 0
        self._is_continuous = False
        self.record_failure()  # An earlier process may have died while it held messages.

    def record_response(self, clock_ms: int) -> None:
        """Record that a pull succeeded at `clock_ms`, with or without messages."""
        gap_ms = clock_ms - self._last_response_ms
        if self._is_continuous and gap_ms > self._max_response_gap_ms:
            # This process was frozen, and its first response says little about the time that it missed.
            self._redelivery_deadline_ms = max(
                self._redelivery_deadline_ms, self._healthy_duration_ms + self._max_out_of_order_ms
            )
        elif self._is_continuous:
            self._healthy_duration_ms += max(gap_ms, 0)
        self._last_response_ms, self._is_continuous = clock_ms, True

    def record_flow_control(self) -> None:
        """Record that pulling has paused because the subscriber's buffer is full."""
        self._is_continuous = False

    def record_failure(self) -> None:
        """Record that a pull failed, and so may have lost messages that will be redelivered."""
        self._is_continuous = False
        self._redelivery_deadline_ms = (
            self._healthy_duration_ms + self._redelivery_ms + self._max_out_of_order_ms
        )

    def get_health(self) -> SubscriptionHealth:
        """Return the health as of the last response."""
        return SubscriptionHealth(
            last_response_ms=self._last_response_ms,
            healthy_duration_ms=self._healthy_duration_ms,
            redelivery_deadline_ms=self._redelivery_deadline_ms,
        )


class _Bucket(Struct, gc=False):
    """A summary of the messages received in a short interval of healthy time."""

    end_ms: int
    message_count: int = 0
    backfilled_count: int = 0
    """The messages that were published more than the allowed out-of-orderness after their event time."""
    lower_bound_ms: int = MAX_TIMESTAMP_MS
    """On the times of later messages, with each backfilled message counted at its publish time."""
    backfill_lower_bound_ms: int = MAX_TIMESTAMP_MS
    """Likewise, with each backfilled message counted at its event time."""


class HeuristicWatermarkEstimator:
    """Keeps the watermark below all messages of the last `max_out_of_order_ms`, and that far behind now.

    That lookback is measured in healthy time, so an outage is never taken for idleness. No message counts as
    newer than its publish time, so neither a backlog nor a timestamp from the future is taken for progress.
    """

    def __init__(self, max_out_of_order_ms: int) -> None:
        self._lookback_ms = max_out_of_order_ms
        self._estimate_ms = 0
        self._max_watermark_ms = 0
        self._backfill_published_ms = 0
        self._buckets: deque[_Bucket] = deque()
        self._holds: deque[tuple[int, int]] = deque()
        """For each recent failure: its redelivery deadline, and the watermark that it holds until then."""

    def estimate_progress(
        self, health: SubscriptionHealth, publish_times_ms: Sequence[int], event_times_ms: Sequence[int]
    ) -> SourceProgress:
        """Return the progress after one poll. An event time of 0 means that the message has none."""
        healthy_ms, buckets, holds = health.healthy_duration_ms, self._buckets, self._holds
        if not holds or holds[-1][0] < health.redelivery_deadline_ms:
            holds.append((health.redelivery_deadline_ms, self._estimate_ms))
        while holds and holds[0][0] <= healthy_ms:
            holds.popleft()
        while buckets and buckets[0].end_ms + self._lookback_ms <= healthy_ms:
            buckets.popleft()
        max_backfilled_time_ms = (
            self._add_messages(healthy_ms, publish_times_ms, event_times_ms) if event_times_ms else 0
        )

        is_backfill = self._is_backfill()
        bounds_ms = (
            bucket.backfill_lower_bound_ms if is_backfill else bucket.lower_bound_ms for bucket in buckets
        )
        self._estimate_ms = max(0, min([health.last_response_ms - self._lookback_ms, *bounds_ms]))
        watermark_ms = min([self._estimate_ms, *(hold_watermark_ms for _, hold_watermark_ms in holds)])
        self._max_watermark_ms = max(self._max_watermark_ms, watermark_ms)
        return SourceProgress(
            watermarks=Watermarks(
                event_time_ms=watermark_ms, backfill_published_ms=self._backfill_published_ms
            ),
            received_ms=health.last_response_ms,
            max_late_time_ms=self._max_watermark_ms,
            max_backfilled_time_ms=max_backfilled_time_ms,
        )

    def _add_messages(
        self, healthy_ms: int, publish_times_ms: Sequence[int], event_times_ms: Sequence[int]
    ) -> int:
        """Add a poll's messages to the current bucket. Return the latest backfilled event time, or 0."""
        if not self._buckets or self._buckets[-1].end_ms < healthy_ms:
            self._buckets.append(_Bucket(healthy_ms + self._lookback_ms // _BUCKETS_PER_LOOKBACK))
        on_time_ms, backfilled_ms, backfill_published_ms = [], [], []
        lookback_ms = self._lookback_ms
        for event_ms, published_ms in zip(event_times_ms, publish_times_ms, strict=True):
            if not 0 < event_ms < published_ms:
                on_time_ms.append(published_ms)
            elif published_ms - event_ms <= lookback_ms:
                on_time_ms.append(event_ms)
            else:
                backfilled_ms.append(event_ms)
                backfill_published_ms.append(published_ms)
        bucket = self._buckets[-1]
        bucket.message_count += len(event_times_ms)
        bucket.backfilled_count += len(backfilled_ms)
        on_time_ms = _get_extremes(on_time_ms)
        bucket.lower_bound_ms = min(
            bucket.lower_bound_ms, _get_lower_bound_ms(on_time_ms + backfill_published_ms)
        )
        bucket.backfill_lower_bound_ms = min(
            bucket.backfill_lower_bound_ms, _get_lower_bound_ms(on_time_ms + backfilled_ms)
        )
        self._backfill_published_ms = max([self._backfill_published_ms, *backfill_published_ms])
        return max(backfilled_ms, default=0)

    def _is_backfill(self) -> bool:
        """Return whether backfilled messages dominate the recent traffic."""
        message_count = sum(bucket.message_count for bucket in self._buckets)
        backfilled_count = sum(bucket.backfilled_count for bucket in self._buckets)
        return backfilled_count > max(
            _MIN_BACKFILL_MESSAGES, _MIN_BACKFILL_MESSAGES_PER_S * self._lookback_ms / 1000, message_count / 2
        )


def _get_extremes(times_ms: list[int]) -> list[int]:
    """Return the minimum and the maximum of `times_ms`, or an empty list."""
    return [min(times_ms), max(times_ms)] if times_ms else []


def _get_lower_bound_ms(times_ms: list[int]) -> int:
    """Return a time that later messages should exceed: the oldest, less a quarter of the spread."""
    oldest_ms, newest_ms = min(times_ms), max(times_ms)
    return oldest_ms - 1 - (newest_ms - oldest_ms) // 4
