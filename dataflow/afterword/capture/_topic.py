"""The Pub/Sub destination. It is a separate module so that gRPC is imported only for a topic.

It doesn't use the service's publisher, whose thread pool Python joins at exit: during an outage, that
would keep the agent from exiting.
"""

import re
from collections.abc import Sequence
from typing import Final

import grpc

from afterword.capture._outbox import RetryableSendError
from afterword.transports.pubsub.client import RETRYABLE_CODES, PubSubClient, translate_rpc_error

_PUBLISH_TIMEOUT_S: Final = 30


def validate_topic_name(topic: str) -> None:
    """Raise `ValueError` unless `topic` is a full resource name."""
    if not re.fullmatch(r"projects/[^/]+/topics/[^/]+", topic):
        raise ValueError(f"the topic {topic!r} must be a full name: projects/PROJECT/topics/TOPIC")


class TopicDestination:
    """A destination that publishes to `topic` at least once: a request that timed out may have succeeded."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._client = PubSubClient()

    def send(self, messages: Sequence[bytes]) -> None:
        """Publish `messages` in one request. Raise `RetryableSendError`, or `AfterwordError` if permanent."""
        try:
            self._client.publish(
                self._topic, _PUBLISH_TIMEOUT_S, messages=[{"data": data} for data in messages]
            )
        except grpc.RpcError as error:
            failure = translate_rpc_error(error, self._topic)
            raise (RetryableSendError(failure) if error.code() in RETRYABLE_CODES else failure) from error

    def close(self) -> None:
        """Close the gRPC channel."""
        self._client.close()
