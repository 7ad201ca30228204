"""`SubscriptionSource` over a Pub/Sub subscriber, polled and committed as an engine would."""

from contextlib import closing

import pytest

from afterword.telemetry.status import RuntimeStatus
from afterword.transports.base import FlowControl
from afterword.transports.pubsub.publisher import Publisher
from afterword.transports.pubsub.subscriber import PubSubSubscriber
from afterword.transports.subscriptions import InputSubscription, SubscriptionSource
from tests.simulation.clock import SimulatedClock
from tests.support.waiting import wait_until

TOPIC = "projects/test/topics/traces"
SUBSCRIPTION = "projects/test/subscriptions/traces"


@pytest.fixture
def control():
    """Return a `FlowControl` on a simulated clock, with no recent backlog."""
    control = FlowControl(SimulatedClock())
    control.clock.advance(1)
    return control


@pytest.fixture
def subscriber(fake, client):
    """Yield an unstarted subscriber of a new subscription."""
    client.create_topic(TOPIC)
    client.create_subscription(SUBSCRIPTION, topic=TOPIC, ack_deadline_seconds=10)
    with closing(PubSubSubscriber(client, SUBSCRIPTION, 0.5)) as subscriber:
        yield subscriber


@pytest.fixture
def source(subscriber, control):
    """Return a started source that has had the first tick of its epoch."""
    subscribers = {InputSubscription("traces", SUBSCRIPTION): subscriber}
    source = SubscriptionSource(subscribers, control, RuntimeStatus(control.clock), max_out_of_order_ms=500)
    source.start()
    assert poll_batch_sizes(source) == [0]
    return source


def publish_messages(client, message_count):
    with closing(Publisher(client)) as publisher:
        publisher.publish(TOPIC, [(b"x", {})] * message_count)
        publisher.flush()


def poll_batch_sizes(source):
    """Poll `source`, and return the number of messages in each batch."""
    return [len(batch.messages) for batch in source.poll()]


def test_a_few_messages_wait_for_the_single_tick_of_the_next_epoch(source, subscriber, client):
    publish_messages(client, 1)
    wait_until(subscriber.get_buffer_usage)
    assert poll_batch_sizes(source) == []
    source.prepare_commit()
    assert (poll_batch_sizes(source), poll_batch_sizes(source)) == ([1], [])


def test_many_messages_cause_an_extra_tick(source, client):
    publish_messages(client, 3000)
    [message_count] = wait_until(lambda: poll_batch_sizes(source))
    assert message_count > 2000


def test_an_operator_with_a_backlog_gets_one_extra_tick(source, control):
    control.report_backlog()
    control.clock.advance(0.01)
    assert (poll_batch_sizes(source), poll_batch_sizes(source)) == ([0], [])


def test_shutdown_is_passed_on_within_the_epoch(source, control):
    control.shutdown_event.set()
    assert [batch.is_stopping for batch in source.poll()] == [True]


def test_source_ends_two_epochs_after_shutdown_with_everything_acked(
    source, subscriber, control, client, fake
):
    publish_messages(client, 1)
    wait_until(subscriber.get_buffer_usage)
    control.shutdown_event.set()
    for expected_sizes in ([1], [0]):
        assert poll_batch_sizes(source) == expected_sizes
        source.prepare_commit()
    assert source.poll() is None
    wait_until(lambda: fake.count_unacked(SUBSCRIPTION) == 0)
