"""Reads acked messages again from their topic's retention."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, Final
from uuid import uuid4

import grpc

from afterword.errors import AfterwordError
from afterword.transports.pubsub.client import (
    PubSubClient,
    fetch_resource,
    fetch_topic_name,
    translate_rpc_error,
)
from afterword.transports.pubsub.subscriber import PubSubSubscriber

# A subscription's TTL may not be shorter than its message retention, which is a week by default.
_TEMPORARY_SUBSCRIPTION_TTL_S: Final = 7 * 86_400


def fetch_retained_messages(
    client: PubSubClient, subscription: str, published_ms_by_id: Mapping[str, int], idle_timeout_s: float
) -> dict[str, Any]:
    """Return, by id, the messages in `published_ms_by_id` that the topic of `subscription` still retains.

    It reads a temporary subscription, so `subscription` is unaffected, and blocks until it has every message
    or has been idle for twice `idle_timeout_s`. Raises `AfterwordError` if the topic has no retention.
    """
    topic = fetch_topic_name(client, subscription)
    topic_config = fetch_resource(client.get_topic, topic)
    if topic_config and not topic_config.message_retention_duration.seconds:
        raise AfterwordError(
            f"{topic} retains no messages, so the originals cannot be read: publish them again"
        )
    temporary_name = f"{subscription.rpartition('/')[0]}/afterword-scratch-{uuid4().hex[:12]}"
    first_ms, last_ms = min(published_ms_by_id.values()), max(published_ms_by_id.values())
    messages_by_id: dict[str, Any] = {}
    with (
        _create_temporary_subscription(client, temporary_name, topic, first_ms),
        closing(PubSubSubscriber(client, temporary_name, idle_timeout_s)) as subscriber,
    ):
        # The timeout is doubled because a seek does not take effect immediately.
        for messages, leases in subscriber.read_until_idle(2 * idle_timeout_s, last_ms):
            messages_by_id |= {
                message.message_id: message
                for message in messages
                if message.message_id in published_ms_by_id
            }
            subscriber.ack(leases)
            if len(messages_by_id) == len(published_ms_by_id):
                break
    return messages_by_id


@contextmanager
def _create_temporary_subscription(
    client: PubSubClient, name: str, topic: str, start_ms: int
) -> Iterator[None]:
    """Create the subscription `name` on `topic`, seek it to just before `start_ms`, and delete it on exit."""
    try:
        # The TTL removes it if this process is killed.
        expiration_policy = {"ttl": {"seconds": _TEMPORARY_SUBSCRIPTION_TTL_S}}
        client.create_subscription(name, topic=topic, expiration_policy=expiration_policy)
        try:
            client.seek(name, time={"seconds": start_ms // 1000 - 1})
            yield
        finally:
            client.delete_subscription(name)
    except grpc.RpcError as error:
        raise translate_rpc_error(error, name) from error
