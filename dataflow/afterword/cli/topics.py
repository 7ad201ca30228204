"""`afterword setup`, `publish` and `tail`: the commands for trying the service on Pub/Sub manually."""

import math
import sys
from collections import Counter
from contextlib import closing
from itertools import chain, zip_longest
from typing import Any, Final

import grpc
from grpc import StatusCode

from afterword.clock import now_ms
from afterword.config.settings import Settings
from afterword.errors import AfterwordError
from afterword.ingestion.registry import INPUT_FORMATS
from afterword.model.rows import STREAMS
from afterword.transports.lines import InputFiles, read_file_batches
from afterword.transports.pubsub.client import (
    PubSubClient,
    RpcMethod,
    fetch_topic_name,
    is_subscription_visible,
    translate_rpc_error,
)
from afterword.transports.pubsub.names import (
    get_console_subscription_name,
    get_output_subscription_name,
    get_output_topic_name,
    get_redrive_subscription,
    list_input_subscriptions,
)
from afterword.transports.pubsub.publisher import Publisher
from afterword.transports.pubsub.subscriber import PubSubSubscriber

# Short, because the watermark is paused for this long after each start. Leases are extended as needed.
_ACK_DEADLINE_S: Final = 20
_INPUT_RETENTION_S: Final = 7 * 86_400


def create_resources(settings: Settings, with_console: bool) -> None:
    """Create the missing topics and subscriptions that `settings` name, and print a line for each pair.

    Every output topic gets a subscription, because a topic without one discards its messages. If
    `with_console`, it gets a second one for the console.
    """
    input_names = [subscription.name for subscription in list_input_subscriptions(settings)]
    names = [*input_names, get_redrive_subscription(settings).name]
    names += [get_output_subscription_name(settings, stream) for stream in STREAMS]
    topics_by_subscription = {name: _derive_topic_name(name) for name in names}
    if with_console:
        topics_by_subscription |= {
            get_console_subscription_name(settings, stream): get_output_topic_name(settings, stream)
            for stream in STREAMS
        }
    # An input topic retains its messages, so that a dead letter's original can be read again.
    input_topic_fields = {"message_retention_duration": {"seconds": _INPUT_RETENTION_S}}
    with closing(PubSubClient()) as client:
        for name, topic in topics_by_subscription.items():
            if is_subscription_visible(client, name):
                print(f"exists   {name}, on {fetch_topic_name(client, name)}")
                continue
            _create_if_missing(client.create_topic, topic, input_topic_fields if name in input_names else {})
            # An empty expiration policy disables expiry. By default an idle subscription is deleted.
            fields = {"topic": topic, "ack_deadline_seconds": _ACK_DEADLINE_S, "expiration_policy": {}}
            _create_if_missing(client.create_subscription, name, fields)
            print(f"created  {name}, on {topic}")


def publish_files(settings: Settings, files: InputFiles, release: str | None) -> None:
    """Publish the messages in `files` to their inputs' topics, and print the counts.

    The inputs are interleaved, so that none runs far ahead of another. `release` selects among several
    subscriptions of one input. If a line was skipped, raises `AfterwordError` after publishing the rest.
    """
    published_counts: Counter[str] = Counter()
    skipped_lines: list[str] = []
    with closing(PubSubClient()) as client, closing(Publisher(client)) as publisher:
        topics = {
            format_name: _find_input_topic(client, settings, format_name, release) for format_name in files
        }
        readers = [read_file_batches(format_name, paths, now_ms()) for format_name, paths in files.items()]
        for batch in filter(None, chain.from_iterable(zip_longest(*readers))):
            skipped_lines += [
                f"{invalid.position.file} line {invalid.position.line}: {invalid.detail}"
                for invalid in batch.invalid_lines
            ]
            max_bytes = INPUT_FORMATS[batch.format_name].max_message_bytes
            for index, message in enumerate(batch.messages):
                if 0 < len(message.data) <= max_bytes:
                    publisher.publish(topics[batch.format_name], [(message.data, message.attributes)])
                    published_counts[batch.format_name] += 1
                else:
                    position = batch.get_position(index)
                    skipped_lines.append(
                        f"{position.file} line {position.line}: empty, or over {max_bytes} bytes"
                    )
        publisher.flush()
    for format_name, topic in topics.items():
        print(f"published {published_counts[format_name]:,} messages to {topic}")
    if skipped_lines:
        raise AfterwordError(
            f"{len(skipped_lines):,} lines had no valid message and were skipped, "
            f"the first at {skipped_lines[0]}"
        )


def tail_stream(settings: Settings, stream: str) -> None:
    """Print the rows of `stream` as they arrive and ack them, until the process is interrupted."""
    if stream not in STREAMS:
        raise AfterwordError(f"{stream} is not a stream: choose from {', '.join(STREAMS)}")
    name = get_output_subscription_name(settings, stream)
    with (
        closing(PubSubClient()) as client,
        closing(PubSubSubscriber(client, name, settings.settle_s)) as subscriber,
    ):
        for messages, leases in subscriber.read_until_idle(math.inf):
            sys.stdout.buffer.writelines(message.data + b"\n" for message in messages)
            sys.stdout.buffer.flush()
            subscriber.ack(leases)


def _derive_topic_name(subscription: str) -> str:
    """Return the full name of the topic that has the same project and id as `subscription`."""
    _, project, _, resource_id = subscription.split("/")
    return f"projects/{project}/topics/{resource_id}"


def _create_if_missing(create_method: RpcMethod, resource: str, fields: dict[str, Any]) -> None:
    """Create `resource` with `fields`, unless it exists. Raises `AfterwordError` on any other failure."""
    try:
        create_method(resource, **fields)
    except grpc.RpcError as error:
        if error.code() != StatusCode.ALREADY_EXISTS:
            raise translate_rpc_error(error, resource) from error


def _find_input_topic(client: PubSubClient, settings: Settings, format_name: str, release: str | None) -> str:
    """Return the topic of the subscription for `format_name` and `release`, or raise `AfterwordError`."""
    variable = f"AFTERWORD_{format_name.upper()}_SUBSCRIPTION"
    candidates = [
        candidate for candidate in list_input_subscriptions(settings) if candidate.format_name == format_name
    ]
    if not candidates:
        raise AfterwordError(f"{variable} is not set: name the subscription for --{format_name}")
    if INPUT_FORMATS[format_name].content == "activations" and (release or len(candidates) > 1):
        releases = ", ".join(candidate.default_release for candidate in candidates)
        if not (
            candidates := [candidate for candidate in candidates if candidate.default_release == release]
        ):
            raise AfterwordError(f"give --release, as one of those in {variable}: {releases}")
    return fetch_topic_name(client, candidates[0].name)
