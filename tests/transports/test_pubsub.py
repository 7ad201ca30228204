"""Tests of the Pub/Sub transport. Those that take `pubsub` run against both the emulator and the fake."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from uuid import uuid4

import pytest
from grpc import StatusCode

from afterword.cli.topics import create_resources
from afterword.clock import now_ms
from afterword.config.settings import Settings
from afterword.errors import AfterwordError
from afterword.model.output import OutputBatch
from afterword.model.rows import STREAMS
from afterword.transports.pubsub.publisher import Publisher
from afterword.transports.pubsub.retention import fetch_retained_messages
from afterword.transports.pubsub.subscriber import PubSubSubscriber
from afterword.transports.registry import open_transports
from afterword.transports.watermark import HealthTracker
from tests.support.waiting import wait_until

MAX_OUT_OF_ORDER_S = 0.5
# The real service rejects a deadline this short. It keeps the wait for redelivery short.
ACK_DEADLINE_S = 2


class Project:
    """A uniquely named project, so that tests can share one emulator."""

    def __init__(self, client):
        self.id = f"p-{uuid4().hex[:8]}"
        self.traces_topic = self.get_resource_name("topics", "traces")
        self.traces_subscription = self.get_resource_name("subscriptions", "traces")
        self._client = client

    def get_resource_name(self, collection, resource_id):
        return f"projects/{self.id}/{collection}/{resource_id}"

    def create_traces_input(self):
        """Create the traces topic, with retention, and its subscription."""
        self._client.create_topic(self.traces_topic, message_retention_duration={"seconds": 3600})
        self._client.create_subscription(
            self.traces_subscription, topic=self.traces_topic, ack_deadline_seconds=ACK_DEADLINE_S
        )

    def publish(self, payloads):
        """Publish `payloads` to the traces topic, and wait until Pub/Sub has accepted them."""
        with closing(Publisher(self._client)) as publisher:
            publisher.publish(self.traces_topic, [(payload, {}) for payload in payloads])
            publisher.flush()


class SubscriberHarness:
    """Starts `subscriber`, and accumulates the messages and leases that it receives."""

    def __init__(self, subscriber):
        self.subscriber, self.messages, self.leases = subscriber, [], []
        subscriber.start()

    def poll_health(self):
        """Collect the received messages, and return the subscription's health."""
        buffer, health = self.subscriber._puller.drain_buffer()
        self.messages += buffer.messages
        self.leases += buffer.leases
        return health

    def is_redelivery_complete(self):
        return is_past_redelivery_deadline(self.poll_health())

    def wait_for_payloads(self, message_count):
        """Wait until `message_count` messages have arrived in total, and return all payloads, sorted."""
        wait_until(lambda: self.poll_health() and len(self.messages) >= message_count)
        return sorted(message.data for message in self.messages)

    def wait_for_healthy_time(self, duration_s):
        """Collect messages until the subscription has been healthy for another `duration_s`."""
        end_ms = self.poll_health().healthy_duration_ms + 1000 * duration_s
        wait_until(lambda: self.poll_health().healthy_duration_ms >= end_ms)


def is_past_redelivery_deadline(health):
    return health.healthy_duration_ms >= health.redelivery_deadline_ms


def build_payloads(count, size_bytes=0):
    """Return `count` distinct payloads in sorted order, padded to `size_bytes`."""
    return [(b"%05d" % index).ljust(size_bytes) for index in range(count)]


@pytest.fixture
def project(client):
    return Project(client)


@pytest.fixture
def start_subscriber(client, project):
    """Create the traces input, and yield a function that starts a `SubscriberHarness` on it."""
    project.create_traces_input()
    with ExitStack() as stack:

        def start():
            subscriber = PubSubSubscriber(client, project.traces_subscription, MAX_OUT_OF_ORDER_S)
            return SubscriberHarness(stack.enter_context(closing(subscriber)))

        yield start


@pytest.fixture
def settings(project):
    """Settings whose one input is the traces subscription. All of their resources exist."""
    project.create_traces_input()
    settings = Settings(project=project.id, traces_subscription="traces", settle_s=MAX_OUT_OF_ORDER_S)
    create_resources(settings, with_console=False)
    return settings


@pytest.fixture
def transport(settings):
    with open_transports(settings) as (transport, _):
        yield transport


@pytest.mark.parametrize(
    "payloads", [build_payloads(2500), build_payloads(14, 1_000_000)], ids=["many", "large"]
)
def test_messages_beyond_the_request_limits_are_all_delivered(pubsub, start_subscriber, project, payloads):
    project.publish(payloads)
    assert start_subscriber().wait_for_payloads(len(payloads)) == payloads


@pytest.mark.integration
def test_message_is_leased_until_acked_and_redelivered_if_never_acked(pubsub, start_subscriber, project):
    first = start_subscriber()
    project.publish([b"acked"])
    first.wait_for_payloads(1)
    project.publish([b"unacked"])
    first.wait_for_payloads(2)
    first.wait_for_healthy_time(2 * ACK_DEADLINE_S)
    assert len(first.messages) == 2
    first.subscriber.ack(first.leases[:1])
    first.subscriber.close()

    second = start_subscriber()
    wait_until(second.is_redelivery_complete)
    assert second.wait_for_payloads(1) == [b"unacked"]


def test_message_masked_out_of_an_ack_is_redelivered(fake, start_subscriber, project):
    fake.max_messages_per_pull = 2
    project.publish(build_payloads(5))
    harness = start_subscriber()
    harness.wait_for_payloads(5)
    harness.subscriber.ack(harness.leases, mask=[message.data != b"00003" for message in harness.messages])
    harness.wait_for_payloads(6)
    assert harness.messages[5].data == b"00003"
    assert fake.count_unacked(project.traces_subscription) == 1


def test_acks_beyond_the_request_limit_are_all_sent(fake, start_subscriber, project):
    project.publish(build_payloads(6000))
    harness = start_subscriber()
    harness.wait_for_payloads(6000)
    harness.subscriber.ack(harness.leases)
    assert wait_until(lambda: fake.count_unacked(project.traces_subscription) == 0)


def test_error_names_a_missing_subscription(pubsub, client, project):
    with pytest.raises(AfterwordError, match="subscriptions/absent does not exist"):
        PubSubSubscriber(client, project.get_resource_name("subscriptions", "absent"), 1)


def test_error_names_a_missing_topic(pubsub, project):
    with pytest.raises(AfterwordError, match="topics/traces does not exist"):
        project.publish([b"x"])


def test_flow_control_pauses_pulls_and_healthy_time(fake, start_subscriber, project, monkeypatch):
    monkeypatch.setattr("afterword.transports.pubsub.leases.MAX_OUTSTANDING_MESSAGES", 100)
    fake.max_messages_per_pull = 10
    project.publish(build_payloads(500))
    harness = start_subscriber()
    harness.wait_for_payloads(100)
    time.sleep(0.5)
    paused_health = harness.poll_health()
    time.sleep(0.5)
    assert harness.poll_health().healthy_duration_ms == paused_health.healthy_duration_ms
    assert len(harness.messages) <= 150

    def ack_and_count_messages():
        harness.subscriber.ack(harness.leases)
        harness.poll_health()
        return len(harness.messages)

    wait_until(lambda: ack_and_count_messages() == 500)


@pytest.mark.integration
def test_idle_long_poll_timeout_is_not_a_failure(fake, start_subscriber, monkeypatch):
    monkeypatch.setattr("afterword.transports.pubsub.puller._LONG_POLL_TIMEOUT_S", 0.2)
    assert wait_until(start_subscriber().is_redelivery_complete)


@pytest.mark.integration
def test_outage_pauses_healthy_time_and_pulls_resume_after_it(fake, start_subscriber, project):
    harness = start_subscriber()
    wait_until(harness.is_redelivery_complete)
    fake.faults["Pull", "traces"] = StatusCode.UNAVAILABLE
    wait_until(lambda: not harness.is_redelivery_complete())
    project.publish([b"during outage"])
    paused_health = harness.poll_health()
    time.sleep(1)
    assert harness.poll_health().healthy_duration_ms == paused_health.healthy_duration_ms

    fake.faults.clear()
    assert harness.wait_for_payloads(1) == [b"during outage"]


def test_denied_pull_raises(fake, start_subscriber):
    fake.faults["Pull", "*"] = StatusCode.PERMISSION_DENIED
    with pytest.raises(AfterwordError, match="PERMISSION_DENIED"):
        start_subscriber().wait_for_payloads(1)


def test_subscriber_does_not_need_the_viewer_role(fake, start_subscriber, project):
    fake.faults["GetSubscription", "*"] = StatusCode.PERMISSION_DENIED
    project.publish([b"x"])
    assert start_subscriber().wait_for_payloads(1) == [b"x"]


def test_failed_ack_is_retried(fake, start_subscriber, project):
    fake.faults["Acknowledge", "*"] = StatusCode.UNAVAILABLE
    project.publish([b"x"])
    harness = start_subscriber()
    harness.wait_for_payloads(1)
    harness.subscriber.ack(harness.leases)
    wait_until(lambda: fake.call_counts["Acknowledge", "traces"] > 1)
    fake.faults.clear()
    wait_until(lambda: fake.count_unacked(project.traces_subscription) == 0)
    assert harness.wait_for_payloads(1) == [b"x"]


@pytest.mark.parametrize(
    "code",
    [
        StatusCode.UNAVAILABLE,
        StatusCode.RESOURCE_EXHAUSTED,
        StatusCode.INTERNAL,
        StatusCode.DEADLINE_EXCEEDED,
    ],
)
def test_failed_publish_is_retried(fake, start_subscriber, client, project, code):
    fake.faults["Publish", "*"] = code
    with closing(Publisher(client)) as publisher:
        publisher.publish(project.traces_topic, [(b"x", {})])
        publisher.send_partial_batches()
        wait_until(lambda: fake.call_counts["Publish", "traces"] > 1)
        fake.faults.clear()
        publisher.flush()
    assert start_subscriber().wait_for_payloads(1) == [b"x"]


def test_gap_between_responses_extends_the_redelivery_deadline():
    tracker = HealthTracker(max_response_gap_ms=5, max_out_of_order_ms=10, redelivery_ms=20)

    def is_past_deadline_after(*response_times_ms):
        for time_ms in response_times_ms:
            tracker.record_response(time_ms)
        return is_past_redelivery_deadline(tracker.get_health())

    assert not is_past_deadline_after(*range(30))
    assert is_past_deadline_after(30)
    assert not is_past_deadline_after(*range(9000, 9010))
    assert is_past_deadline_after(9010)


def test_acked_message_is_fetched_from_retention(pubsub, start_subscriber, client, project):
    project.publish([b"other", b"expected"])
    harness = start_subscriber()
    harness.wait_for_payloads(2)
    harness.subscriber.ack(harness.leases)
    harness.subscriber.close()
    [original] = [message for message in harness.messages if message.data == b"expected"]

    published_ms_by_id = {original.message_id: original.publish_time.ToMilliseconds()}
    retained = fetch_retained_messages(client, project.traces_subscription, published_ms_by_id, 5)

    assert {key: message.data for key, message in retained.items()} == {original.message_id: b"expected"}
    assert client.list_topic_subscriptions(project.traces_topic).subscriptions == [
        project.traces_subscription
    ]


@pytest.mark.integration
def test_poll_gives_positions_and_the_idle_watermark_passes_them(pubsub, transport, project):
    [subscriber, _] = transport.open_subscribers().values()
    start_ms = now_ms()
    project.publish([b"x"])
    subscriber.start()
    wait_until(subscriber.get_buffer_usage)

    result = subscriber.poll()
    position = result.get_position(0)
    assert [message.data for message in result.messages] == [b"x"]
    assert position.subscription == project.traces_subscription
    assert position.message_id == result.messages[0].message_id
    assert start_ms - 1000 <= position.published_ms <= now_ms()
    assert result.estimate_progress([position.published_ms]).watermarks.event_time_ms < position.published_ms
    wait_until(
        lambda: subscriber.poll().estimate_progress([]).watermarks.event_time_ms > position.published_ms
    )


@pytest.mark.parametrize(("is_acknowledged", "expected_unacked_count"), [(True, 0), (False, 1)])
def test_close_sends_only_the_requested_acks(
    fake, transport, project, is_acknowledged, expected_unacked_count
):
    [subscriber, _] = transport.open_subscribers().values()
    project.publish([b"x"])
    subscriber.start()
    wait_until(subscriber.get_buffer_usage)
    result = subscriber.poll()
    if is_acknowledged:
        result.acknowledge()
    transport.close()
    assert fake.count_unacked(project.traces_subscription) == expected_unacked_count


def test_redrive_subscription_is_optional(pubsub, transport, client, project, caplog):
    redrive_name = project.get_resource_name("subscriptions", "afterword-redrive")
    assert [
        (subscription.format_name, subscription.name) for subscription in transport.open_subscribers()
    ] == [
        ("traces", project.traces_subscription),
        ("redrive", redrive_name),
    ]
    client.delete_subscription(redrive_name)
    assert [subscription.name for subscription in transport.open_subscribers()] == [
        project.traces_subscription
    ]
    assert "re-drives are not read" in caplog.text


def test_short_and_full_name_of_one_subscription_are_rejected(fake, project):
    settings = Settings(
        project=project.id, traces_subscription="traces", outcomes_subscription=project.traces_subscription
    )
    with (
        pytest.raises(AfterwordError, match="subscriptions/traces is named twice"),
        open_transports(settings),
    ):
        pass


def test_sink_publishes_each_row_with_its_filter_attributes(pubsub, transport, client, project):
    attributes = {"kind": "joined", "row_id": "1", "release": "r1", "slice": "billing"}
    row = json.dumps(attributes | {"trace_id": "aa"}).encode()
    sink = transport.open_sink()
    sink.write(OutputBatch(encoded_rows={"joined": [row + b"\n"]}))
    sink.flush()

    [delivery] = client.pull(
        project.get_resource_name("subscriptions", "afterword-joined"), max_messages=10
    ).received_messages
    assert (delivery.message.data, dict(delivery.message.attributes)) == (row, attributes)


def test_sink_is_blocked_until_pubsub_accepts_its_rows(fake, transport):
    sink = transport.open_sink()
    assert not sink.is_blocked()
    fake.faults["Publish", "*"] = StatusCode.UNAVAILABLE
    sink.write(OutputBatch(encoded_rows={"joined": [b"{}\n"]}))
    assert sink.is_blocked()
    fake.faults.clear()
    sink.flush()
    wait_until(lambda: not sink.is_blocked())


def test_open_sink_names_a_missing_topic(fake, transport):
    fake.faults["GetTopic", "afterword-verdicts"] = StatusCode.NOT_FOUND
    with pytest.raises(AfterwordError, match="topics/afterword-verdicts does not exist"):
        transport.open_sink()


def test_health_checks_pass_for_every_resource_that_setup_creates(pubsub, transport, project):
    expected_names = [
        project.traces_subscription,
        project.get_resource_name("subscriptions", "afterword-redrive"),
        *(project.get_resource_name("topics", f"afterword-{stream}") for stream in STREAMS),
    ]
    warnings_by_name = {name: list(check()) for name, check in transport.list_health_checks().items()}
    assert warnings_by_name == {name: [] for name in expected_names}


def test_health_check_names_the_missing_role(fake, transport, project):
    fake.denied_resource_ids.add("traces")
    with pytest.raises(AfterwordError, match=r"grant roles/pubsub\.subscriber"):
        list(transport.list_health_checks()[project.traces_subscription]())


def test_client_and_publisher_import_no_service_dependency():
    """Capture imports them on Python versions for which those packages have no build."""
    program = "import sys, afterword.transports.pubsub.publisher; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "afterword.transports.pubsub.client" in modules
    assert not modules & {"bytewax", "rocksdict", "orjson"}
