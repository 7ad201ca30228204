"""Lease management and flow control for the messages that were received and not yet acked."""

import logging
import threading
import time
from collections.abc import Iterable
from itertools import batched, chain
from typing import Final

import grpc
from msgspec import Struct

from afterword.logs import RateLimitedLogger
from afterword.transports.pubsub.client import RETRYABLE_CODES, PubSubClient, RpcMethod, translate_rpc_error

MAX_OUTSTANDING_MESSAGES: Final = 50_000
MAX_OUTSTANDING_BYTES: Final = 64 << 20

# Pub/Sub accepts 512 KB of ack ids in a request, and does not specify the length of one.
_MAX_REQUEST_BYTES: Final = 500_000
_MAX_REQUEST_ACK_IDS: Final = 2000
_ACK_ID_OVERHEAD_BYTES: Final = 3

_log = RateLimitedLogger(logging.getLogger(__name__))


class Lease(Struct, eq=False):
    """The ack ids and the size of one pull response, whose messages are extended and released together."""

    ack_ids: list[str]
    size_bytes: int


class LeaseManager:
    """Extends the ack deadlines of one subscription's outstanding messages, and sends their acks.

    One thread calls `run`, which makes every RPC. The other methods are thread-safe and do not block.
    """

    def __init__(
        self, client: PubSubClient, subscription: str, *, ack_deadline_s: int, retry_delay_s: float
    ) -> None:
        self._client = client
        self._subscription = subscription
        self._ack_deadline_s = ack_deadline_s
        self._extension_age_s = ack_deadline_s / 6
        """Most leases are acked before this age. The others are extended before twice this age."""
        self._retry_delay_s = retry_delay_s
        self._condition = threading.Condition()  # Guards the attributes below.
        self._renewal_times_s: dict[Lease, float] = {}
        """The monotonic time at which each outstanding lease was received or last extended."""
        self._outstanding_messages = self._outstanding_bytes = 0
        self._pending_acks: dict[Lease, list[str]] = {}
        self._is_closed = False

    def add_lease(self, lease: Lease) -> None:
        """Start extending `lease`, and count it against the flow control limits."""
        with self._condition:
            self._renewal_times_s[lease] = time.monotonic()
            self._outstanding_messages += len(lease.ack_ids)
            self._outstanding_bytes += lease.size_bytes

    def schedule_acks(self, ack_ids_by_lease: dict[Lease, list[str]]) -> None:
        """Queue the given acks, after which their leases end. A message that is omitted is redelivered."""
        with self._condition:
            self._pending_acks |= ack_ids_by_lease
            self._condition.notify()

    def is_full(self) -> bool:
        """Return True if the outstanding messages have reached a flow control limit."""
        return compute_limit_fraction(self._outstanding_messages, self._outstanding_bytes) >= 1

    def is_full_without_pending_acks(self) -> bool:
        """Return True if a flow control limit is reached and no queued ack will free capacity."""
        with self._condition:
            return self.is_full() and not self._pending_acks

    def close(self) -> None:
        """Make `run` return after one more attempt to send the queued acks."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()

    def run(self) -> None:
        """Send queued acks and extend old leases, until `close` is called."""
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._pending_acks or self._is_closed, self._extension_age_s)
                acks, is_closed = self._pending_acks.copy(), self._is_closed
            if is_sent := self._send_ack_ids(self._client.acknowledge, [*chain.from_iterable(acks.values())]):
                self._remove_leases(acks)
            if is_closed:
                return
            self._extend_old_leases()
            if not is_sent:
                time.sleep(self._retry_delay_s)

    def _remove_leases(self, leases: Iterable[Lease]) -> None:
        """Stop tracking `leases`, whose acks were sent, and free their flow control capacity."""
        with self._condition:
            for lease in leases:
                del self._pending_acks[lease]
                if self._renewal_times_s.pop(lease, None) is not None:
                    self._outstanding_messages -= len(lease.ack_ids)
                    self._outstanding_bytes -= lease.size_bytes

    def _extend_old_leases(self) -> None:
        """Reset the ack deadline of every lease that has reached `_extension_age_s`."""
        now_s = time.monotonic()
        with self._condition:
            old_leases = [
                lease
                for lease, renewal_time_s in self._renewal_times_s.items()
                if now_s - renewal_time_s >= self._extension_age_s
            ]
        ack_ids = [ack_id for lease in old_leases for ack_id in lease.ack_ids]
        if self._send_ack_ids(
            self._client.modify_ack_deadline, ack_ids, ack_deadline_seconds=self._ack_deadline_s
        ):
            with self._condition:
                self._renewal_times_s |= dict.fromkeys(old_leases, now_s)

    def _send_ack_ids(self, method: RpcMethod, ack_ids: list[str], **fields: int) -> bool:
        """Call `method` on `ack_ids` in concurrent requests. Return False if any had a retryable error."""
        max_ack_id_bytes = max(map(len, ack_ids), default=0) + _ACK_ID_OVERHEAD_BYTES
        batch_size = min(_MAX_REQUEST_ACK_IDS, _MAX_REQUEST_BYTES // max_ack_id_bytes)
        timeout_s = self._ack_deadline_s / 3 + 1
        calls = [
            method.start_call(self._subscription, timeout_s, ack_ids=batch, **fields)
            for batch in batched(ack_ids, batch_size)
        ]
        errors = [error for call in calls if isinstance(error := call.exception(), grpc.RpcError)]
        for error in errors:
            # No data is lost: the messages are redelivered, and the pulls raise any permanent error.
            _log.warning(f"could not ack or extend leases: {translate_rpc_error(error, self._subscription)}")
        return not any(error.code() in RETRYABLE_CODES for error in errors)


def compute_limit_fraction(message_count: int, size_bytes: int) -> float:
    """Return the larger of `message_count` and `size_bytes` as a fraction of its flow control limit."""
    return max(message_count / MAX_OUTSTANDING_MESSAGES, size_bytes / MAX_OUTSTANDING_BYTES)
