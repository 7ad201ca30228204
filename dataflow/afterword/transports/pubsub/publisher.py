"""Publishes messages in batches, with a bounded number of concurrent requests."""

import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Final

import grpc

from afterword.backoff import generate_backoff_delays
from afterword.logs import RateLimitedLogger
from afterword.transports.pubsub.client import RETRYABLE_CODES, PubSubClient, translate_rpc_error

_MAX_BATCH_MESSAGES: Final = 1000
# Pub/Sub accepts 10 MB in a request. The margin is for the message that crosses this size, and for overhead.
_FULL_BATCH_BYTES: Final = 4_000_000
_MAX_CONCURRENT_REQUESTS: Final = 4
_MAX_PENDING_REQUESTS: Final = 2 * _MAX_CONCURRENT_REQUESTS
_PUBLISH_TIMEOUT_S: Final = 60

_log = RateLimitedLogger(logging.getLogger(__name__))


class _PublishBatch:
    """A `PublishRequest` under construction, with its message count and approximate size."""

    def __init__(self, request: Any) -> None:
        self.request = request
        self.message_count = 0
        self._size_bytes = 0

    def fill_from(self, messages: Iterator[tuple[bytes, Mapping[str, str]]]) -> bool:
        """Consume `messages` until the batch is full. Return False if they are exhausted first."""
        add_message = self.request.messages.add
        for data, attributes in messages:
            # Assigning the fields takes half the time of passing them to the constructor.
            message = add_message()
            message.data, size_bytes, message_attributes = data, len(data), message.attributes
            for key, value in attributes.items():
                message_attributes[key] = value
                size_bytes += len(value)
            self._size_bytes += size_bytes
            self.message_count += 1
            if self.message_count == _MAX_BATCH_MESSAGES or self._size_bytes >= _FULL_BATCH_BYTES:
                return True
        return False


class Publisher:
    """Batches messages by topic, and publishes them at least once from a thread pool.

    A retryable error is retried until `close`. Any other is raised as `AfterwordError`, by `flush` at the
    latest. Only `has_pending_requests` is thread-safe.
    """

    def __init__(self, client: PubSubClient) -> None:
        self._client = client
        self._partial_batches: dict[str, _PublishBatch] = {}
        """By topic."""
        self._unchecked_requests: deque[Future[None]] = deque()
        """Submitted requests whose result has not been read, oldest first."""
        self._pending_requests: set[Future[None]] = set()
        """Submitted requests that have not completed."""
        self._executor = ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS, "publish")
        self._closed = threading.Event()

    def publish(self, topic: str, messages: Iterable[tuple[bytes, Mapping[str, str]]]) -> None:
        """Add `messages`, as (data, attributes) pairs, to the batch of `topic`, and send each full batch.

        Blocks while too many requests are pending, which is the backpressure during an outage.
        """
        remaining_messages = iter(messages)
        while True:
            batch = self._partial_batches.pop(topic, None) or _PublishBatch(
                self._client.publish.build_request(topic)
            )
            if not batch.fill_from(remaining_messages):
                break
            self._submit_batch(batch)
        if batch.message_count:
            self._partial_batches[topic] = batch

    def send_partial_batches(self) -> None:
        """Send the batches that are not full, without waiting for their responses."""
        while self._partial_batches:
            self._submit_batch(self._partial_batches.popitem()[1])

    def flush(self) -> None:
        """Send all batches, and block until Pub/Sub has accepted every message."""
        self.send_partial_batches()
        while self._unchecked_requests:
            self._unchecked_requests.popleft().result()

    def has_pending_requests(self) -> bool:
        """Return True if a request is queued, in flight or waiting to be retried."""
        return bool(self._pending_requests)

    def close(self) -> None:
        """Stop retrying and discard the unsent messages, without blocking."""
        self._closed.set()
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _submit_batch(self, batch: _PublishBatch) -> None:
        """Queue `batch` on the thread pool, first waiting for the oldest request if the queue is full."""
        if len(self._unchecked_requests) >= _MAX_PENDING_REQUESTS:
            self._unchecked_requests.popleft().result()
        future = self._executor.submit(self._send_with_retries, batch.request)
        self._unchecked_requests.append(future)
        self._pending_requests.add(future)
        future.add_done_callback(self._pending_requests.discard)

    def _send_with_retries(self, request: Any) -> None:
        """Send `request` on a pool thread, retrying with backoff until it succeeds or fails permanently."""
        for delay_s in generate_backoff_delays(0.1, 10):
            try:
                self._client.publish.send_request(request, _PUBLISH_TIMEOUT_S)
                return
            except grpc.RpcError as error:
                if error.code() not in RETRYABLE_CODES or self._closed.wait(delay_s):
                    raise translate_rpc_error(error, request.topic) from error
                _log.warning(f"{translate_rpc_error(error, request.topic)}; retrying")
