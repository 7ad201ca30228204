"""A gRPC client for the Pub/Sub methods that Afterword calls, and the translation of their errors.

Capture imports this module in the agent's process, so it must not import Bytewax, RocksDB or orjson.
"""

import os
from functools import cache, partial
from typing import Any, Final
from urllib.parse import urlencode

import grpc
from google.auth.exceptions import GoogleAuthError
from google.iam.v1.iam_policy_pb2 import TestIamPermissionsRequest, TestIamPermissionsResponse
from google.protobuf.empty_pb2 import Empty
from google.pubsub_v1 import types
from google.pubsub_v1.services.subscriber.transports import SubscriberGrpcTransport
from grpc import StatusCode

from afterword.errors import AfterwordError, BrokerUnreachableError

RETRYABLE_CODES: Final = frozenset(
    {
        StatusCode.ABORTED,
        StatusCode.CANCELLED,
        StatusCode.DEADLINE_EXCEEDED,
        StatusCode.INTERNAL,
        StatusCode.RESOURCE_EXHAUSTED,
        StatusCode.UNAVAILABLE,
        StatusCode.UNKNOWN,
    }
)
"""The status codes that Google's client retries."""

LOOKUP_TIMEOUT_S: Final = 10

_CHANNEL_OPTIONS: Final = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_metadata_size", 4 << 20),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.max_reconnect_backoff_ms", 10_000),
]

parse_pull_response: Final = types.PullResponse.pb().FromString


class UnreachableError(BrokerUnreachableError):
    """Pub/Sub was unavailable, or did not respond before the timeout."""

    summary = "cannot reach Pub/Sub: check the network and PUBSUB_EMULATOR_HOST"


class RpcMethod:
    """A unary gRPC method on raw protobuf messages. A call is not retried, and raises `grpc.RpcError`.

    Field 1 of every request is the name of its resource, which is also sent in the routing header.
    If `response_type` is None, a call returns the serialized response.
    """

    def __init__(
        self, channel: grpc.Channel, service: str, name: str, request_type: Any, response_type: Any
    ) -> None:
        self._request_type = _unwrap_message_type(request_type)
        self._resource_field = self._request_type.DESCRIPTOR.fields_by_number[1].name
        self._stub = channel.unary_unary(
            f"/{service}/{name}",
            self._request_type.SerializeToString,
            response_type and _unwrap_message_type(response_type).FromString,
        )

    def __call__(self, resource: str, timeout_s: float = 30, **fields: Any) -> Any:
        """Send a request for `resource` with `fields`, and block until its response."""
        return self.send_request(self.build_request(resource, **fields), timeout_s)

    def build_request(self, resource: str, **fields: Any) -> Any:
        """Return a request message for `resource` with `fields`."""
        return self._request_type(**{self._resource_field: resource}, **fields)

    def send_request(self, request: Any, timeout_s: float) -> Any:
        """Send `request`, and block for up to `timeout_s` until its response."""
        # Not through `start_call`: a future needs a thread, which an exiting interpreter cannot start.
        metadata = _build_routing_metadata(self._resource_field, getattr(request, self._resource_field))
        return self._stub(request, timeout_s, metadata)

    def start_call(self, resource: str, timeout_s: float, **fields: Any) -> "grpc.Future[Any]":
        """Send a request for `resource` with `fields` without blocking, and return the response's future."""
        request = self.build_request(resource, **fields)
        return self._stub.future(request, timeout_s, _build_routing_metadata(self._resource_field, resource))


class PubSubClient:
    """One gRPC channel to Pub/Sub, or to `PUBSUB_EMULATOR_HOST`, with an `RpcMethod` for each API method.

    It is thread-safe. The constructor raises `AfterwordError` if it finds no credentials.
    """

    def __init__(self) -> None:
        self._channel = _open_channel()

        bind = partial(RpcMethod, self._channel, "google.pubsub.v1.Publisher")
        self.create_topic = bind("CreateTopic", types.Topic, types.Topic)
        self.get_topic = bind("GetTopic", types.GetTopicRequest, types.Topic)
        self.list_topic_subscriptions = bind(
            "ListTopicSubscriptions",
            types.ListTopicSubscriptionsRequest,
            types.ListTopicSubscriptionsResponse,
        )
        self.publish = bind("Publish", types.PublishRequest, types.PublishResponse)

        bind = partial(RpcMethod, self._channel, "google.pubsub.v1.Subscriber")
        self.create_subscription = bind("CreateSubscription", types.Subscription, types.Subscription)
        self.get_subscription = bind("GetSubscription", types.GetSubscriptionRequest, types.Subscription)
        self.delete_subscription = bind("DeleteSubscription", types.DeleteSubscriptionRequest, Empty)
        self.seek = bind("Seek", types.SeekRequest, types.SeekResponse)
        self.pull = bind("Pull", types.PullRequest, types.PullResponse)
        self.pull_serialized = bind("Pull", types.PullRequest, None)
        """Returns bytes for `parse_pull_response`. Measuring a parsed response would serialize it again."""
        self.acknowledge = bind("Acknowledge", types.AcknowledgeRequest, Empty)
        self.modify_ack_deadline = bind("ModifyAckDeadline", types.ModifyAckDeadlineRequest, Empty)

        bind = partial(RpcMethod, self._channel, "google.iam.v1.IAMPolicy")
        self.test_iam_permissions = bind(
            "TestIamPermissions", TestIamPermissionsRequest, TestIamPermissionsResponse
        )

    def close(self) -> None:
        """Close the channel, which cancels the calls in flight."""
        self._channel.close()


def fetch_resource(get_method: RpcMethod, resource: str, *, must_exist: bool = True) -> Any:
    """Return the response of `get_method` for `resource`, or None if permission is denied.

    Denial is not an error, because neither the publisher role nor the subscriber role may read a resource.
    A missing resource gives None unless `must_exist`. Any other failure raises `AfterwordError`.
    """
    try:
        return get_method(resource, LOOKUP_TIMEOUT_S)
    except grpc.RpcError as error:
        code = error.code()
        if code == StatusCode.PERMISSION_DENIED or (code == StatusCode.NOT_FOUND and not must_exist):
            return None
        raise translate_rpc_error(error, resource) from error


def is_subscription_visible(client: PubSubClient, subscription: str) -> bool:
    """Return True if `subscription` exists and the caller may read its configuration."""
    return fetch_resource(client.get_subscription, subscription, must_exist=False) is not None


def fetch_subscription(client: PubSubClient, subscription: str) -> Any:
    """Return the configuration of `subscription`, or None if permission is denied.

    Raises `AfterwordError` if it does not exist, or if its topic was deleted: pulls would then succeed, and
    the subscription would appear idle.
    """
    config = fetch_resource(client.get_subscription, subscription)
    if config and config.topic == "_deleted-topic_":
        raise AfterwordError(
            f"the topic of {subscription} was deleted: delete the subscription, and create it again"
        )
    return config


def fetch_topic_name(client: PubSubClient, subscription: str) -> str:
    """Return the full name of the topic of `subscription`. Raises `AfterwordError` if it cannot be read."""
    if (config := fetch_subscription(client, subscription)) is None:
        raise AfterwordError(
            f"permission to read the topic name of {subscription} is denied: grant roles/pubsub.viewer on it"
        )
    return str(config.topic)


def translate_rpc_error(error: grpc.RpcError, resource: str) -> AfterwordError:
    """Return the user-facing error for a call on `resource` that failed with `error`."""
    code = error.code()
    if code == StatusCode.NOT_FOUND:
        return AfterwordError(f"{resource} does not exist: create it with Terraform or `afterword setup`")
    if code in (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED):
        host = os.environ.get("PUBSUB_EMULATOR_HOST") or SubscriberGrpcTransport.DEFAULT_HOST
        return UnreachableError(f"cannot reach Pub/Sub at {host} ({code.name}) for {resource}")
    return AfterwordError(f"Pub/Sub returned {code.name} for {resource}: {error.details()}")


def _open_channel() -> grpc.Channel:
    """Return a channel to the emulator if one is configured, and an authenticated channel otherwise."""
    if emulator_host := os.environ.get("PUBSUB_EMULATOR_HOST"):
        return grpc.insecure_channel(emulator_host, _CHANNEL_OPTIONS)
    try:
        return SubscriberGrpcTransport.create_channel(options=_CHANNEL_OPTIONS)
    except GoogleAuthError as error:
        raise AfterwordError(
            "found no Google credentials: set up Application Default Credentials, or set PUBSUB_EMULATOR_HOST"
        ) from error


def _unwrap_message_type(message_type: Any) -> Any:
    """Return the raw protobuf class of `message_type`, which may be a proto-plus wrapper."""
    return message_type.pb() if hasattr(message_type, "pb") else message_type


@cache
def _build_routing_metadata(field: str, resource: str) -> tuple[tuple[str, str]]:
    """Return the gRPC metadata by which Google routes a request whose `field` names `resource`."""
    return (("x-goog-request-params", urlencode({field: resource}, safe="/")),)
