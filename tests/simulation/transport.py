"""An in-memory message broker with Pub/Sub's delivery guarantees, and its `Subscriber` and `Sink`."""

import heapq
import itertools
import json
from dataclasses import dataclass
from functools import partial

from afterword.model.envelopes import SourcePosition
from afterword.model.rows import STREAMS
from afterword.transports.subscriptions import PollResult
from afterword.transports.watermark import HealthTracker, HeuristicWatermarkEstimator

_FLOW_CONTROL_MESSAGES = 50_000
_MAX_HEARTBEAT_DELAY_S = 4


@dataclass(frozen=True)
class BrokerMessage:
    """A published message. It implements `afterword.model.envelopes.Message`."""

    data: bytes
    attributes: dict
    message_id: str
    published_ms: int


class Subscription:
    """A topic with its one subscription: unordered and at least once. A test sets its public attributes."""

    def __init__(self, clock, random):
        self.is_reachable = True
        """While it is False, pulls and acks fail, and leases expire. Publishing still succeeds."""
        self.max_delay_s = 0
        """Each message published from then on is withheld for a random time up to this."""
        self.duplicate_rate = 0
        """The probability that a pulled message is also delivered again."""
        self.max_messages_per_pull = _FLOW_CONTROL_MESSAGES
        """A process pulls once an epoch, so this limits how fast a backlog is read."""
        self.ack_deadline_s = 10
        """How long after its last extension a lease expires. Set it before the service starts."""
        self.messages = []
        """Every message that has been published, in the order of the calls."""
        self._clock = clock
        self._random = random
        self._deliveries = []
        """A heap of (due time in milliseconds, sequence number, message)."""
        self._sequence_numbers = itertools.count()
        self._acked_ids = set()

    def publish(self, data, attributes=None, *, published_ms=None, delay_s=0):
        """Publish `data` at `published_ms`, by default now, and withhold it for `delay_s` after that."""
        message = BrokerMessage(
            data=data,
            attributes=attributes or {},
            message_id=str(len(self.messages) + 1),
            published_ms=self._clock.now_ms() if published_ms is None else published_ms,
        )
        self.messages.append(message)
        delay_s += self._random.uniform(0, self.max_delay_s)
        self._schedule_delivery(message, message.published_ms + round(1000 * delay_s))

    def count_unacked(self):
        """Return the number of messages that have been published by now and never acked."""
        now_ms = self._clock.now_ms()
        return sum(
            message.published_ms <= now_ms and message.message_id not in self._acked_ids
            for message in self.messages
        )

    def pull(self, share):
        """Remove and return about the fraction `share` of the due messages, shuffled.

        The caller must pass each to `acknowledge` or `expire_leases`.
        """
        now_ms, pulled, skipped = self._clock.now_ms(), [], []
        while self._deliveries and self._deliveries[0][0] <= now_ms:
            if len(pulled) == self.max_messages_per_pull:
                break
            delivery = heapq.heappop(self._deliveries)
            (pulled if self._random.random() < share else skipped).append(delivery)
        for delivery in skipped:
            heapq.heappush(self._deliveries, delivery)
        messages = [message for _, _, message in pulled]
        self._random.shuffle(messages)
        for message in messages:
            if self._random.random() < self.duplicate_rate:
                self._schedule_delivery(message, now_ms + 1)
        return messages

    def acknowledge(self, messages):
        """Record that `messages` are acked. A redelivery that is already scheduled still happens."""
        self._acked_ids.update(message.message_id for message in messages)

    def expire_leases(self, messages):
        """Redeliver each of `messages` at a random time within the ack deadline."""
        for message in messages:
            delay_ms = round(1000 * self._random.uniform(0, self.ack_deadline_s))
            self._schedule_delivery(message, self._clock.now_ms() + delay_ms)

    def _schedule_delivery(self, message, due_ms):
        heapq.heappush(self._deliveries, (due_ms, next(self._sequence_numbers), message))


class Broker:
    """Holds the input subscriptions and the published rows. It outlives the service's processes."""

    def __init__(self, clock, random):
        self.rows = {stream: [] for stream in STREAMS}
        """By stream, in the order of delivery, with any duplicates."""
        self.accepts_rows = True
        """While it is False, a sink with unflushed rows blocks the commit."""
        self._create_subscription = partial(Subscription, clock, random)
        self._subscriptions = {}

    def get_subscription(self, name):
        """Return the subscription `name`, which is created on first use."""
        if name not in self._subscriptions:
            self._subscriptions[name] = self._create_subscription()
        return self._subscriptions[name]


class InMemorySubscriber:
    """Implements `Subscriber`, with the product's health tracker and watermark estimator.

    In place of a background thread, the engine calls `pull` at least every `pull_interval_s`.
    """

    def __init__(self, name, subscription, *, clock, max_out_of_order_ms, pull_interval_s):
        self._name = name
        self._subscription = subscription
        self._clock = clock
        self._health_tracker = HealthTracker(
            max_response_gap_ms=round(1000 * (pull_interval_s + _MAX_HEARTBEAT_DELAY_S)),
            max_out_of_order_ms=max_out_of_order_ms,
            redelivery_ms=round(1000 * subscription.ack_deadline_s),
        )
        self._watermark_estimator = HeuristicWatermarkEstimator(max_out_of_order_ms)
        self._is_pulling = False
        self._buffer = []
        self._leased_messages = {}
        """By message id: those that were pulled, and whose lease has neither expired nor been acked."""

    def start(self):
        self._is_pulling = True

    def pull(self, share):
        """Buffer about the fraction `share` of the due messages, or record a failure during an outage."""
        if not self._subscription.is_reachable:
            self._health_tracker.record_failure()
            self.abandon_leases()
        elif self._is_pulling:
            messages = self._subscription.pull(share)
            self._buffer += messages
            self._leased_messages |= {message.message_id: message for message in messages}
            self._health_tracker.record_response(self._clock.now_ms())

    def poll(self):
        messages, self._buffer = self._buffer, []
        return PollResult(
            messages=messages,
            get_position=lambda index: SourcePosition(
                published_ms=messages[index].published_ms,
                subscription=self._name,
                message_id=messages[index].message_id,
            ),
            estimate_progress=partial(
                self._watermark_estimator.estimate_progress,
                self._health_tracker.get_health(),
                [message.published_ms for message in messages],
            ),
            acknowledge=partial(self._acknowledge, messages),
        )

    def get_buffer_usage(self):
        return len(self._buffer) / _FLOW_CONTROL_MESSAGES

    def stop_pulling(self):
        self._is_pulling = False

    def wait_for_pulls(self, timeout_s):
        """Return at once, because a simulated pull takes no time."""

    def abandon_leases(self):
        """Stop extending the leases of all unacked messages, so that they are redelivered."""
        self._subscription.expire_leases(self._leased_messages.values())
        self._leased_messages = {}

    def _acknowledge(self, messages):
        """Ack `messages`, unless the subscription is unreachable."""
        if self._subscription.is_reachable:
            self._subscription.acknowledge(messages)
            for message in messages:
                self._leased_messages.pop(message.message_id, None)


class InMemorySink:
    """Implements `Sink`. A row reaches `broker.rows` when it is flushed."""

    def __init__(self, broker):
        self._broker = broker
        self._unflushed_rows = []

    def write(self, batch):
        for stream, blocks in batch.encoded_rows.items():
            self._unflushed_rows += [(stream, json.loads(line)) for line in b"".join(blocks).splitlines()]

    def flush(self):
        assert not self.is_blocked(), "the engine must wait until the broker accepts rows"
        for stream, row in self._unflushed_rows:
            self._broker.rows[stream].append(row)
        self._unflushed_rows = []

    def is_blocked(self):
        return bool(self._unflushed_rows) and not self._broker.accepts_rows

    def deliver_random_subset(self, random):
        """Deliver about half of the unflushed rows and lose the others, as a crash would."""
        delivery_rate = 0.5 if self._broker.accepts_rows else 0
        self._unflushed_rows = [row for row in self._unflushed_rows if random.random() < delivery_rate]
        self.flush()
