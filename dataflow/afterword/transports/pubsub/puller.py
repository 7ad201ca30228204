"""Keeps pull requests to one subscription in flight, and buffers their messages."""

import logging
import threading
import time
from typing import Any, Final

import grpc
from grpc import StatusCode
from msgspec import Struct

from afterword.backoff import generate_backoff_delays
from afterword.clock import now_ms
from afterword.logs import RateLimitedLogger
from afterword.transports.pubsub.client import (
    RETRYABLE_CODES,
    PubSubClient,
    parse_pull_response,
    translate_rpc_error,
)
from afterword.transports.pubsub.leases import Lease, LeaseManager, compute_limit_fraction
from afterword.transports.watermark import HealthTracker, SubscriptionHealth

_CONCURRENT_LONG_POLLS: Final = 4
# Below the default `SETTLE_S`, because a crashed process's pulls can lease messages until they time out.
_LONG_POLL_TIMEOUT_S: Final = 20
_HEARTBEAT_TIMEOUT_S: Final = 10
_MAX_MESSAGES_PER_PULL: Final = 1000
# A pull costs as much CPU as hundreds of messages. So it is repeated immediately only if its response had
# this many messages, or a message of this age. Otherwise its replacement waits for the refill interval.
_BACKLOG_MESSAGE_COUNT: Final = 100
_BACKLOG_AGE_MS: Final = 1000
_REFILL_INTERVAL_S: Final = 0.1

_log = RateLimitedLogger(logging.getLogger(__name__))


class ReceiveBuffer(Struct):
    """The messages that were received since the last `drain_buffer`."""

    messages: list[Any] = []
    publish_times_ms: list[int] = []
    leases: list[Lease] = []
    size_bytes: int = 0


class Puller:
    """Receives one subscription's messages by concurrent long polls, and tracks the subscription's health.

    Pulls are unary, because each gives flow control and ends in either a response or an error. The real
    service lets an idle long poll reach its deadline, which is indistinguishable from a dead connection.
    So after `heartbeat_interval_s` without a response, a heartbeat pull asks for an immediate one.

    Responses are handled on gRPC's thread, because waking another costs a quarter as much as the call.
    """

    def __init__(
        self,
        client: PubSubClient,
        subscription: str,
        *,
        lease_manager: LeaseManager,
        health_tracker: HealthTracker,
        heartbeat_interval_s: float,
    ) -> None:
        self._client = client
        self._subscription = subscription
        self._lease_manager = lease_manager
        self._heartbeat_interval_s = heartbeat_interval_s
        self.stop_event = threading.Event()
        """Once it is set, no pull is started."""
        self._condition = threading.Condition()  # Guards the attributes below.
        self._health_tracker = health_tracker
        self._buffer = ReceiveBuffer()
        self._active_pulls: dict[grpc.Future[bytes], bool] = {}
        """Maps each pull in flight to True for a long poll, and to False for a heartbeat."""
        self._next_heartbeat_s = self._next_retry_s = 0.0
        self._retry_delays = generate_backoff_delays(0.1, 10)
        self._error: Exception | None = None

    def run(self) -> None:
        """Periodically replace completed long polls and send due heartbeats, until `stop_event` is set."""
        while not self.stop_event.is_set():
            with self._condition:
                if all(self._active_pulls.values()) and time.monotonic() >= self._next_heartbeat_s:
                    self._start_pull(is_long_poll=False)
                for _ in range(_CONCURRENT_LONG_POLLS - sum(self._active_pulls.values())):
                    self._start_pull(is_long_poll=True)
            self.stop_event.wait(min(_REFILL_INTERVAL_S, self._heartbeat_interval_s))

    def drain_buffer(self) -> tuple[ReceiveBuffer, SubscriptionHealth]:
        """Remove and return the buffered messages, with the health as of the last response.

        Raises the error that `record_error` stored, if any.
        """
        with self._condition:
            if self._error:
                raise self._error
            buffer, self._buffer = self._buffer, ReceiveBuffer()
            return buffer, self._health_tracker.get_health()

    def get_buffer_usage(self) -> float:
        """Return the size of the buffer as a fraction of the flow control limit."""
        return compute_limit_fraction(len(self._buffer.messages), self._buffer.size_bytes)

    def record_error(self, error: Exception) -> None:
        """Stop starting pulls, and make `drain_buffer` raise `error`."""
        self._error = error

    def finish_pulls(self, timeout_s: float) -> None:
        """Stop pulling, wait up to `timeout_s` for the pulls in flight, and cancel the rest.

        Cancelling can lose a response in transit, whose messages then stay leased until their ack deadline.
        """
        self.stop_event.set()
        with self._condition:
            self._condition.wait_for(lambda: not self._active_pulls, timeout_s)
            for pull in list(self._active_pulls):
                pull.cancel()
            self._condition.wait_for(lambda: not self._active_pulls)

    def _start_pull(self, *, is_long_poll: bool) -> None:
        """Start a pull, unless stopped, failed, flow-controlled or backing off. The caller holds the lock."""
        if (
            self.stop_event.is_set()
            or self._error
            or self._lease_manager.is_full()
            or time.monotonic() < self._next_retry_s
        ):
            return
        pull = self._client.pull_serialized.start_call(
            self._subscription,
            _LONG_POLL_TIMEOUT_S if is_long_poll else _HEARTBEAT_TIMEOUT_S,
            max_messages=_MAX_MESSAGES_PER_PULL,
            return_immediately=not is_long_poll,
        )
        self._active_pulls[pull] = is_long_poll
        pull.add_done_callback(self._handle_completed_pull)

    def _handle_completed_pull(self, pull: "grpc.Future[bytes]") -> None:
        """Process the response or error of `pull`, and repeat a long poll that found a backlog."""
        with self._condition:
            is_long_poll = self._active_pulls.pop(pull)
            self._condition.notify_all()
            try:
                if pull.cancelled():
                    return
                if isinstance(rpc_error := pull.exception(), grpc.RpcError):
                    self._handle_pull_error(rpc_error, is_long_poll=is_long_poll)
                elif self._buffer_response(pull.result()) and is_long_poll:
                    self._start_pull(is_long_poll=True)
            except Exception as error:
                self.record_error(error)

    def _buffer_response(self, response: bytes) -> bool:
        """Buffer and lease the messages in `response`. Return True if their count or age shows a backlog."""
        self._health_tracker.record_response(now_ms())
        self._next_heartbeat_s = time.monotonic() + self._heartbeat_interval_s
        self._retry_delays = generate_backoff_delays(0.1, 10)
        buffer = self._buffer
        if deliveries := parse_pull_response(response).received_messages[:]:
            messages = [delivery.message for delivery in deliveries]
            buffer.publish_times_ms += [
                (timestamp := message.publish_time).seconds * 1000 + timestamp.nanos // 1_000_000
                for message in messages
            ]
            buffer.messages += messages
            buffer.size_bytes += len(response)
            lease = Lease([delivery.ack_id for delivery in deliveries], len(response))
            buffer.leases.append(lease)
            self._lease_manager.add_lease(lease)
        if self._lease_manager.is_full():
            self._health_tracker.record_flow_control()
        return bool(deliveries) and (
            len(deliveries) >= _BACKLOG_MESSAGE_COUNT
            or buffer.publish_times_ms[-1] < now_ms() - _BACKLOG_AGE_MS
        )

    def _handle_pull_error(self, error: grpc.RpcError, *, is_long_poll: bool) -> None:
        """Back off if `error` is retryable, and raise it otherwise. A long poll's timeout is ignored."""
        if error.code() not in RETRYABLE_CODES:
            raise translate_rpc_error(error, self._subscription) from error
        if is_long_poll and error.code() == StatusCode.DEADLINE_EXCEEDED:
            return
        _log.warning(f"{translate_rpc_error(error, self._subscription)}; its watermark is paused")
        self._health_tracker.record_failure()
        if time.monotonic() >= self._next_retry_s:  # Concurrent failures advance the backoff only once.
            self._next_retry_s = time.monotonic() + next(self._retry_delays)
