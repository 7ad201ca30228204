"""Pub/Sub as the service's transport: its subscribers, its sink and its health checks."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Final, TypedDict, cast

import msgspec

from afterword.config.settings import Settings
from afterword.model.output import OutputBatch
from afterword.model.rows import STREAMS
from afterword.transports.base import Sink
from afterword.transports.pubsub.client import PubSubClient, fetch_resource, is_subscription_visible
from afterword.transports.pubsub.health_checks import inspect_subscription, inspect_topic
from afterword.transports.pubsub.names import (
    get_output_topic_name,
    get_redrive_subscription,
    resolve_subscription_names,
)
from afterword.transports.pubsub.publisher import Publisher
from afterword.transports.pubsub.subscriber import PubSubSubscriber
from afterword.transports.registry import HealthCheck
from afterword.transports.subscriptions import InputSubscription, Subscriber

_log = logging.getLogger(__name__)


class PubSubTransport:
    """An `OutputTransport` whose subscribers and sink share one gRPC channel.

    The constructor makes no call. It raises `AfterwordError` if the project or the credentials are missing,
    or if two of `subscriptions` have the same full name.
    """

    def __init__(self, settings: Settings, subscriptions: Sequence[InputSubscription]) -> None:
        self._max_out_of_order_s = settings.settle_s
        self._input_subscriptions = resolve_subscription_names(settings, subscriptions)
        self._redrive_subscription = get_redrive_subscription(settings)
        self._topics_by_stream = {stream: get_output_topic_name(settings, stream) for stream in STREAMS}
        self._exit_stack = ExitStack()
        self._client = self._exit_stack.enter_context(closing(PubSubClient()))

    def open_subscribers(self) -> dict[InputSubscription, Subscriber]:
        """Return an unstarted subscriber for each input, and for re-drives if their subscription is visible.

        Raises `AfterwordError` if an input's subscription or topic does not exist.
        """
        subscribers = {
            subscription: self._open_subscriber(subscription) for subscription in self._input_subscriptions
        }
        redrive = self._redrive_subscription
        if is_subscription_visible(self._client, redrive.name):
            subscribers[redrive] = self._open_subscriber(redrive)
        else:
            _log.warning("%s is missing or not readable, so re-drives are not read", redrive.name)
        return subscribers

    def open_sink(self) -> Sink:
        """Return the sink of the output topics. Raises `AfterwordError` if one of them does not exist."""
        for topic in self._topics_by_stream.values():
            fetch_resource(self._client.get_topic, topic)
        publisher = self._exit_stack.enter_context(closing(Publisher(self._client)))
        return PubSubSink(publisher, self._topics_by_stream)

    def list_health_checks(self) -> dict[str, HealthCheck]:
        """Return a check for each subscription and each output topic, by the resource's full name."""
        checks: dict[str, HealthCheck] = {
            subscription.name: partial(inspect_subscription, self._client, subscription)
            for subscription in [*self._input_subscriptions, self._redrive_subscription]
        }
        for topic in self._topics_by_stream.values():
            checks[topic] = partial(inspect_topic, self._client, topic)
        return checks

    def close(self) -> None:
        """Close the subscribers, which send their requested acks, the publisher, and then the channel."""
        self._exit_stack.close()

    def _open_subscriber(self, subscription: InputSubscription) -> Subscriber:
        """Return a subscriber of `subscription` that is closed with this transport."""
        subscriber = PubSubSubscriber(self._client, subscription.name, self._max_out_of_order_s)
        return self._exit_stack.enter_context(closing(subscriber))


class _MessageAttributes(TypedDict, total=False):
    """The row fields that are also message attributes, so that a subscription can filter on them."""

    kind: str
    row_id: str
    release: str
    slice: str


_decode_attributes: Final = cast(
    Callable[[bytes], list[dict[str, str]]], msgspec.json.Decoder(_MessageAttributes).decode_lines
)


class PubSubSink:
    """A `Sink` that publishes each row as one message, to the topic of its stream."""

    def __init__(self, publisher: Publisher, topics_by_stream: Mapping[str, str]) -> None:
        self._publisher = publisher
        self._topics_by_stream = topics_by_stream

    def write(self, batch: OutputBatch) -> None:
        """Start publishing the rows of `batch`. Blocks while too many requests are pending."""
        for stream, blocks in batch.encoded_rows.items():
            for block in blocks:
                messages = zip(block.splitlines(), _decode_attributes(block), strict=True)
                self._publisher.publish(self._topics_by_stream[stream], messages)
        self._publisher.send_partial_batches()

    def flush(self) -> None:
        """Block until Pub/Sub has accepted every written row. Raises `AfterwordError` if it rejects one."""
        self._publisher.flush()

    def is_blocked(self) -> bool:
        """Return True if a publish request is waiting for Pub/Sub. It is thread-safe."""
        return self._publisher.has_pending_requests()
