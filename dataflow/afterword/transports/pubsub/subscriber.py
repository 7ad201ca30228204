"""An at-least-once reader of one Pub/Sub subscription."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import compress, repeat
from typing import Any, Final

import grpc

from afterword.errors import AfterwordError
from afterword.model.envelopes import SourcePosition
from afterword.transports.pubsub.client import PubSubClient, fetch_subscription
from afterword.transports.pubsub.leases import Lease, LeaseManager
from afterword.transports.pubsub.puller import Puller
from afterword.transports.subscriptions import PollResult
from afterword.transports.watermark import HealthTracker, HeuristicWatermarkEstimator

_TOPIC_CHECK_INTERVAL_S: Final = 60
_READ_INTERVAL_S: Final = 0.05
# A response that is this much later than its heartbeat was due means that the process was frozen.
_MAX_HEARTBEAT_DELAY_MS: Final = 4000
# The range of ack deadlines that Pub/Sub allows.
_MIN_ACK_DEADLINE_S: Final = 10
_MAX_ACK_DEADLINE_S: Final = 600

_log = logging.getLogger(__name__)


class PubSubSubscriber:
    """A `Subscriber` that keeps each message leased until it is acked. An unacked one is redelivered.

    The constructor blocks to read the configuration of the subscription `name`, and raises `AfterwordError`
    if the subscription or its topic does not exist.
    """

    def __init__(self, client: PubSubClient, name: str, max_out_of_order_s: float) -> None:
        self._client = client
        self._name = name
        ack_deadline_s, redelivery_delay_s = _fetch_lease_timeouts_s(client, name)
        max_out_of_order_ms = round(1000 * max_out_of_order_s)
        heartbeat_interval_s = min(1.0, max_out_of_order_s / 5)
        self._watermark_estimator = HeuristicWatermarkEstimator(max_out_of_order_ms)
        self._lease_manager = LeaseManager(
            client, name, ack_deadline_s=ack_deadline_s, retry_delay_s=heartbeat_interval_s
        )
        self._puller = Puller(
            client,
            name,
            lease_manager=self._lease_manager,
            health_tracker=HealthTracker(
                max_response_gap_ms=round(1000 * heartbeat_interval_s) + _MAX_HEARTBEAT_DELAY_MS,
                max_out_of_order_ms=max_out_of_order_ms,
                redelivery_ms=1000 * redelivery_delay_s,
            ),
            heartbeat_interval_s=heartbeat_interval_s,
        )
        self._lease_thread: threading.Thread | None = None

    def start(self) -> None:
        """Start the threads that pull, manage the leases and check that the topic exists."""
        self._lease_thread = self._start_thread(self._lease_manager.run)
        self._start_thread(self._puller.run)
        self._start_thread(self._monitor_topic)

    def poll(self) -> PollResult:
        """Return the messages received since the last call, without blocking. Raises any thread's error."""
        buffer, health = self._puller.drain_buffer()

        def get_position(index: int) -> SourcePosition:
            """Return the publish time, subscription and id of the message at `index`."""
            return SourcePosition(
                published_ms=buffer.publish_times_ms[index],
                subscription=self._name,
                message_id=buffer.messages[index].message_id,
            )

        return PollResult(
            messages=buffer.messages,
            get_position=get_position,
            estimate_progress=partial(
                self._watermark_estimator.estimate_progress, health, buffer.publish_times_ms
            ),
            acknowledge=partial(self.ack, buffer.leases),
        )

    def get_buffer_usage(self) -> float:
        """Return the size of what `poll` would return, as a fraction of the flow control limit."""
        return self._puller.get_buffer_usage()

    def read_until_idle(
        self, idle_timeout_s: float, max_published_ms: float = math.inf
    ) -> Iterator[tuple[list[Any], list[Lease]]]:
        """Start pulling, and yield messages with their leases until none has arrived for `idle_timeout_s`.

        For commands, in place of `start` and `poll`. The timeout counts only healthy time. Messages published
        after `max_published_ms` are yielded, but do not reset it. The iteration also ends if the caller
        leaves so much unacked that flow control stops the pulls.
        """
        self.start()
        idle_since_ms = 0
        while True:
            buffer, health = self._puller.drain_buffer()
            if buffer.messages:
                if min(buffer.publish_times_ms) <= max_published_ms:
                    idle_since_ms = health.healthy_duration_ms
                yield buffer.messages, buffer.leases
            is_blocked = self._lease_manager.is_full_without_pending_acks() and not self.get_buffer_usage()
            if is_blocked or health.healthy_duration_ms - idle_since_ms >= 1000 * idle_timeout_s:
                return
            time.sleep(_READ_INTERVAL_S)

    def ack(self, leases: list[Lease], mask: Iterable[bool] = repeat(True)) -> None:
        """Ack the messages of `leases` in the background, and end those leases.

        `mask` has a flag for each message, in order. A message whose flag is False is redelivered.
        """
        flags = iter(mask)
        self._lease_manager.schedule_acks({lease: list(compress(lease.ack_ids, flags)) for lease in leases})

    def stop_pulling(self) -> None:
        """Start no more pulls. Those in flight continue."""
        self._puller.stop_event.set()

    def wait_for_pulls(self, timeout_s: float) -> None:
        """Stop pulling, wait up to `timeout_s` for the pulls in flight, and cancel the rest."""
        self._puller.finish_pulls(timeout_s)

    def close(self) -> None:
        """Cancel the pulls, and block for one attempt to send the requested acks.

        It acks nothing else, because it also runs after the dataflow has failed.
        """
        self.wait_for_pulls(0)
        self._lease_manager.close()
        if self._lease_thread:
            self._lease_thread.join()

    def _start_thread(self, target: Callable[[], None]) -> threading.Thread:
        """Run `target` on a daemon thread. If it raises, the next `poll` raises that error."""

        def run_and_record_error() -> None:
            try:
                target()
            except Exception as error:
                self._puller.record_error(error)

        thread = threading.Thread(target=run_and_record_error, name=self._name, daemon=True)
        thread.start()
        return thread

    def _monitor_topic(self) -> None:
        """Check the subscription periodically, and raise `AfterwordError` once its topic has been deleted."""
        while not self._puller.stop_event.wait(_TOPIC_CHECK_INTERVAL_S):
            try:
                fetch_subscription(self._client, self._name)
            except AfterwordError as error:
                if not isinstance(error.__cause__, grpc.RpcError):  # The pulls report RPC errors.
                    raise


def compute_redelivery_delay_s(config: Any) -> int:
    """Return the maximum time that a subscription with `config` takes to redeliver an abandoned message."""
    return int(config.ack_deadline_seconds + config.retry_policy.maximum_backoff.seconds)


def _fetch_lease_timeouts_s(client: PubSubClient, name: str) -> tuple[int, int]:
    """Return the ack deadline and the maximum redelivery delay of the subscription `name`.

    If its configuration cannot be read, they are the shortest and the longest ack deadline possible.
    """
    if (config := fetch_subscription(client, name)) is None:
        _log.warning(
            f"permission to read the ack deadline of {name} is denied, so each start or error pauses its "
            f"watermark for {_MAX_ACK_DEADLINE_S} s: grant roles/pubsub.viewer on it"
        )
        return _MIN_ACK_DEADLINE_S, _MAX_ACK_DEADLINE_S
    if config.HasField("dead_letter_policy"):
        _log.warning(f"{name} has a dead-letter policy, which can dead-letter valid messages in a crash loop")
    return config.ack_deadline_seconds, compute_redelivery_delay_s(config)
