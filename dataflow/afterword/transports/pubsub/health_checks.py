"""The checks that `afterword doctor` runs on subscriptions and topics. None of them consumes a message."""

from collections.abc import Iterator
from typing import Final

import grpc
from grpc import StatusCode

from afterword.errors import AfterwordError
from afterword.transports.pubsub.client import (
    LOOKUP_TIMEOUT_S,
    PubSubClient,
    fetch_resource,
    fetch_subscription,
    is_subscription_visible,
    translate_rpc_error,
)
from afterword.transports.pubsub.subscriber import compute_redelivery_delay_s
from afterword.transports.subscriptions import InputSubscription

_MAX_RECOMMENDED_REDELIVERY_DELAY_S: Final = 60
_NON_PULL_DELIVERY_FIELDS: Final = ("push_config", "bigquery_config", "cloud_storage_config")


def inspect_subscription(client: PubSubClient, subscription: InputSubscription) -> Iterator[str]:
    """Yield warnings about the configuration of `subscription`.

    Raises `AfterwordError` if the service could not pull from it.
    """
    name, is_redrive = subscription.name, subscription.format_name == "redrive"
    if is_redrive and not is_subscription_visible(client, name):
        yield (
            "re-drives are not read: create it with Terraform or `afterword setup`, "
            "and grant roles/pubsub.viewer on it"
        )
        return
    config = fetch_subscription(client, name)
    _require_permission(client, name, "pubsub.subscriptions.consume", "roles/pubsub.subscriber")
    if config is None:
        yield "each start will delay the join by ten minutes: grant roles/pubsub.viewer on it"
        return
    if config.detached or any(getattr(config, field).ByteSize() for field in _NON_PULL_DELIVERY_FIELDS):
        raise AfterwordError("it does not support pulls: give Afterword a dedicated pull subscription")
    if config.enable_message_ordering or config.enable_exactly_once_delivery:
        yield "ordering and exactly-once delivery only reduce throughput: create it again without them"
    if config.HasField("dead_letter_policy"):
        yield "a crash loop could dead-letter valid messages: remove its dead-letter policy"
    if config.expiration_policy.HasField("ttl"):
        yield "Pub/Sub will delete it if it is idle: set it never to expire"
    if (delay_s := compute_redelivery_delay_s(config)) > _MAX_RECOMMENDED_REDELIVERY_DELAY_S:
        yield f"each start will delay the join by {delay_s} s: shorten its ack deadline and retry backoff"
    if not is_redrive and not config.topic_message_retention_duration.seconds:
        topic_config = fetch_resource(client.get_topic, config.topic)
        if not (topic_config and topic_config.message_retention_duration.seconds):
            yield f"dead letters cannot be re-driven: turn on message retention for {config.topic}"


def inspect_topic(client: PubSubClient, topic: str) -> Iterator[str]:
    """Yield warnings about the configuration of the output topic `topic`.

    Raises `AfterwordError` if the service could not publish to it, or if Pub/Sub would discard its rows.
    """
    config = fetch_resource(client.get_topic, topic)
    _require_permission(client, topic, "pubsub.topics.publish", "roles/pubsub.publisher")
    if config is None:
        yield "cannot check whether its rows are retained: grant roles/pubsub.viewer on it"
    elif not config.message_retention_duration.seconds:
        response = fetch_resource(client.list_topic_subscriptions, topic)
        if response and not response.subscriptions:
            raise AfterwordError("its rows would be dropped: give it a subscription, or message retention")


def _require_permission(client: PubSubClient, resource: str, permission: str, role: str) -> None:
    """Raise an `AfterwordError` that recommends `role`, unless the caller has `permission` on `resource`."""
    try:
        response = client.test_iam_permissions(resource, LOOKUP_TIMEOUT_S, permissions=[permission])
    except grpc.RpcError as error:
        if error.code() == StatusCode.UNIMPLEMENTED:  # The emulator has no IAM.
            return
        raise translate_rpc_error(error, resource) from error
    if not response.permissions:
        raise AfterwordError(f"{permission} is denied: grant {role} on it")
