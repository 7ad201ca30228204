"""The service's source, over the subscribers of any transport."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Final, Protocol

from msgspec import Struct

from afterword.clock import format_rfc3339
from afterword.logs import RateLimitedLogger
from afterword.model.envelopes import Message, SourceBatch, SourcePosition, SourceProgress, WatermarkEstimator
from afterword.telemetry.status import RuntimeStatus
from afterword.transports.base import FlowControl

# One epoch commits the last messages, and another publishes the rows that this commit released.
_DRAIN_EPOCH_COUNT: Final = 2
_LAST_PULL_TIMEOUT_S: Final = 1
# At this usage of a subscriber's buffer, the waiting work costs ten times as much as a tick.
_BUFFER_USAGE_TO_TICK: Final = 0.04
_WATERMARK_LAG_TO_WARN_MS: Final = 900_000

_log = RateLimitedLogger(logging.getLogger(__name__))


class InputSubscription(Struct, frozen=True):
    """One subscription that the service reads."""

    format_name: str
    name: str
    default_release: str = "default"
    """For messages that name no release."""


class PollResult(Struct, frozen=True, kw_only=True):
    """The messages that a subscriber has received since its last poll."""

    messages: Sequence[Message]
    get_position: Callable[[int], SourcePosition]
    estimate_progress: WatermarkEstimator
    acknowledge: Callable[[], None]
    """Acknowledges `messages`, without blocking. Until it is called, a crash has them redelivered."""


class Subscriber(Protocol):
    """An at-least-once reader of one subscription, which also estimates its watermark."""

    def start(self) -> None:
        """Begin to receive messages in the background."""

    def poll(self) -> PollResult:
        """Return what has been received since the last call, without blocking. Raises a fatal error."""

    def get_buffer_usage(self) -> float:
        """Return what `poll` would return, as a fraction of the flow-control limit."""

    def stop_pulling(self) -> None:
        """Request no more messages."""

    def wait_for_pulls(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for the requests in flight.

        One more `poll` then returns all that was received.
        """


class SubscriptionSource:
    """A `Source` that acknowledges a message only after the epoch that read it has been committed.

    Every process reads every subscription, which spreads the decoding. At shutdown it stops pulling,
    acknowledges what it has read and ends. It is never final, so a stop expires nothing.
    """

    def __init__(
        self,
        subscribers: Mapping[InputSubscription, Subscriber],
        control: FlowControl,
        status: RuntimeStatus,
        max_out_of_order_ms: int,
    ) -> None:
        self.formats_by_input = {subscription.name: subscription.format_name for subscription in subscribers}
        self._subscribers = subscribers
        self._control = control
        self._status = status
        self._max_lag_ms = max_out_of_order_ms + _WATERMARK_LAG_TO_WARN_MS
        self._current_epoch_acks: list[Callable[[], None]] = []
        self._prepared_acks: list[Callable[[], None]] = []
        self._drain_epochs_left: int | None = None
        self._last_tick_s: float | None = None
        """None until this epoch has had a tick."""

    def start(self) -> None:
        """Start every subscriber."""
        for subscriber in self._subscribers.values():
            subscriber.start()

    def poll(self) -> list[SourceBatch] | None:
        """Acknowledge the committed messages, and return a batch for each subscription if a tick is due."""
        # Being polled after `prepare_commit` proves the commit. Nothing else acknowledges.
        for acknowledge in self._prepared_acks:
            acknowledge()
        self._prepared_acks = []
        if self._drain_epochs_left == 0:
            return None
        if is_stopping := self._drain_epochs_left is None and self._control.shutdown_event.is_set():
            self._drain_epochs_left = _DRAIN_EPOCH_COUNT
            self._stop_pulling()
        elif not self._is_tick_due():
            return []
        self._last_tick_s = self._control.clock.monotonic_s()
        return [self._poll_subscription(subscription, is_stopping) for subscription in self._subscribers]

    def get_poll_delay_s(self) -> float:
        """Return the delay until the next poll, which is short while an operator is catching up."""
        return self._control.get_tick_delay_s()

    def prepare_commit(self) -> None:
        """End the epoch, and queue its acknowledgements until after the commit."""
        self._prepared_acks += self._current_epoch_acks
        self._current_epoch_acks, self._last_tick_s = [], None
        if self._drain_epochs_left:
            self._drain_epochs_left -= 1

    def _is_tick_due(self) -> bool:
        """Return whether to run the operators. An epoch has only one tick, unless work is accumulating."""
        return (
            self._last_tick_s is None
            or self._control.get_caught_up_s() <= self._control.clock.monotonic_s() - self._last_tick_s
            or any(
                subscriber.get_buffer_usage() > _BUFFER_USAGE_TO_TICK
                for subscriber in self._subscribers.values()
            )
        )

    def _stop_pulling(self) -> None:
        """Stop all subscribers, and wait for their last requests under one shared timeout."""
        clock = self._control.clock
        deadline_s = clock.monotonic_s() + _LAST_PULL_TIMEOUT_S
        for subscriber in self._subscribers.values():
            subscriber.stop_pulling()
        for subscriber in self._subscribers.values():
            subscriber.wait_for_pulls(deadline_s - clock.monotonic_s())

    def _poll_subscription(self, subscription: InputSubscription, is_stopping: bool) -> SourceBatch:
        """Return the next batch of `subscription`, and register its acknowledgement with this epoch.

        `is_stopping` marks the first batch after a shutdown request, which stops the other processes too.
        """
        result, clock_ms = self._subscribers[subscription].poll(), self._control.clock.now_ms()
        if result.messages:
            self._current_epoch_acks.append(result.acknowledge)

        def estimate_and_report_progress(event_times_ms: Sequence[int]) -> SourceProgress:
            progress = result.estimate_progress(event_times_ms)
            watermark_ms = progress.watermarks.event_time_ms
            self._status.record_poll(
                subscription.format_name, subscription.name, watermark_ms, has_messages=bool(event_times_ms)
            )
            if watermark_ms and clock_ms - watermark_ms > self._max_lag_ms:
                _log.warning(f"{subscription.name} holds the watermark at {format_rfc3339(watermark_ms)}")
            return progress

        return SourceBatch(
            input_name=subscription.name,
            format_name=subscription.format_name,
            messages=result.messages,
            get_position=result.get_position,
            estimate_progress=estimate_and_report_progress,
            clock_ms=clock_ms,
            default_release=subscription.default_release,
            is_stopping=is_stopping,
        )
