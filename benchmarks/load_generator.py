"""Publishes synthetic traffic to a service's input topics, in event-time order."""

import heapq
import time
from collections import Counter, defaultdict
from typing import NamedTuple

import orjson

from afterword.clock import now_ms
from afterword.transports.pubsub.client import PubSubClient
from afterword.transports.pubsub.publisher import Publisher
from tests.support.waiting import wait_until

_PUBLISH_INTERVAL_S = 0.05
# A pull costs the emulator time in proportion to its backlog, so it never recovers from a large one.
_MAX_BACKLOG = 10_000
# Each scrape of the metrics costs the service CPU time.
_MIN_SCRAPE_INTERVAL_S = 0.25


class _ScheduledMessage(NamedTuple):
    """An input message, and the earliest time at which it may be published."""

    due_ms: int
    format_name: str
    data: bytes


class LoadGenerator:
    """Publishes each message of some traffic once it is due, and limits the service's backlog."""

    def __init__(self, topics, traffic, fetch_read_count, time_compression=1):
        """Prepare to publish the messages of `traffic` whose format name is a key of `topics`.

        `fetch_read_count` returns the number of messages that the service has read. The delay from an
        activation to its outcome is divided by `time_compression`.
        """
        self.sent_counts = Counter()
        """By format name."""
        self._topics, self._fetch_read_count = topics, fetch_read_count
        self._read_count, self._next_scrape_s = 0, 0
        self._messages = (
            message
            for message in _schedule_messages(traffic, time_compression)
            if message.format_name in topics
        )
        self._next_message = next(self._messages)
        self._client = PubSubClient()
        self._publisher = Publisher(self._client)

    def publish_for(self, duration_s):
        """Block for `duration_s`, and publish the messages that become due."""
        deadline_s = time.monotonic() + duration_s
        while time.monotonic() < deadline_s:
            self._publish_due_messages()
            time.sleep(_PUBLISH_INTERVAL_S)

    def publish_remaining(self, timeout_s):
        """Block until every message is published. Raises `AssertionError` after `timeout_s`."""
        wait_until(
            lambda: self._publish_due_messages() or not self._next_message, timeout_s, _PUBLISH_INTERVAL_S
        )

    def close(self):
        """Close the publisher and its client."""
        self._publisher.close()
        self._client.close()

    def _publish_due_messages(self):
        """Publish the due messages that the backlog limit allows, and block until they are delivered."""
        if self._get_backlog() > _MAX_BACKLOG / 2 and time.monotonic() > self._next_scrape_s:
            self._read_count = self._fetch_read_count()
            self._next_scrape_s = time.monotonic() + _MIN_SCRAPE_INTERVAL_S
        batches, time_ms = defaultdict(list), now_ms()
        while (
            (message := self._next_message)
            and message.due_ms <= time_ms
            and self._get_backlog() < _MAX_BACKLOG
        ):
            batches[message.format_name].append((message.data, {}))
            self.sent_counts[message.format_name] += 1
            self._next_message = next(self._messages, None)
        for format_name, batch in batches.items():
            self._publisher.publish(self._topics[format_name], batch)
        self._publisher.flush()

    def _get_backlog(self):
        """Return an upper bound on the number of published messages that the service has not read."""
        return self.sent_counts.total() - self._read_count


def _schedule_messages(traffic, time_compression):
    """Yield a `_ScheduledMessage` for each event and outcome of `traffic`, in order of due time."""
    pending_outcomes = []
    for events, outcomes in traffic.generate_activations():
        start_ms = events[0].start_ms
        while pending_outcomes and pending_outcomes[0].due_ms <= start_ms:
            yield heapq.heappop(pending_outcomes)
        yield from (_ScheduledMessage(start_ms, "traces", event.SerializeToString()) for event in events)
        for outcome in outcomes:
            due_ms = start_ms + 1 + (outcome["event_time_ms"] - start_ms) // time_compression
            data = orjson.dumps(outcome | {"event_time_ms": due_ms})
            heapq.heappush(pending_outcomes, _ScheduledMessage(due_ms, "outcomes", data))
    yield from sorted(pending_outcomes)
