"""`afterword redrive` for the service: sends failed rows back. It is idempotent, so it keeps no state."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Final

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from afterword.clock import now_ms
from afterword.config.file import load_config
from afterword.config.settings import Settings
from afterword.errors import AfterwordError
from afterword.ingestion.base import DecodeContext, decode_messages
from afterword.ingestion.registry import INPUT_FORMATS
from afterword.ingestion.sanitizer import InputSanitizer
from afterword.model.envelopes import FileMessage, Message
from afterword.model.rows import DeadLetterRow, JudgeErrorRow, UnmatchedOutcomeRow
from afterword.state.redrive_message import RedriveMessage
from afterword.transports.lines import read_file_batches
from afterword.transports.pubsub.client import PubSubClient, fetch_topic_name, is_subscription_visible
from afterword.transports.pubsub.names import (
    get_output_subscription_name,
    get_redrive_subscription,
    list_input_subscriptions,
)
from afterword.transports.pubsub.publisher import Publisher
from afterword.transports.pubsub.retention import fetch_retained_messages
from afterword.transports.pubsub.subscriber import PubSubSubscriber

type FailedRow = JudgeErrorRow | UnmatchedOutcomeRow | DeadLetterRow

_ROW_TYPES: Final[dict[str, type[FailedRow]]] = {
    "judge_errors": JudgeErrorRow,
    "orphaned_outcomes": UnmatchedOutcomeRow,
    "dead_letters": DeadLetterRow,
}
_DUPLICATE_REASON: Final = "are duplicates, which a re-drive cannot join"

_log = logging.getLogger(__name__)


class RedrivePlan(Struct, kw_only=True):
    """The messages to publish for a set of rows, and the reasons why the other rows have none."""

    messages: dict[str, RedriveMessage] = {}
    """By `row_id`."""
    skip_reasons: dict[str, str] = {}
    """By `row_id`. Each is printed after a row count, so it is a plural predicate."""

    def encode_messages(self) -> list[bytes]:
        """Return the payloads to publish to the re-drive topic."""
        return [msgspec.msgpack.encode(message) for message in self.messages.values()]

    def is_retryable(self, row_id: str) -> bool:
        """Return True if the row `row_id` was skipped for a reason that the user can fix."""
        return self.skip_reasons.get(row_id) not in (None, _DUPLICATE_REASON)

    def format_summary(self) -> str:
        """Return a line with the number of re-driven rows, followed by one for each skip reason."""
        row_count = len(self.messages) + len(self.skip_reasons)
        lines = [f"  {count:,} {reason}" for reason, count in Counter(self.skip_reasons.values()).items()]
        return "\n".join([f"re-drove {len(self.messages):,} of {row_count:,} rows", *lines])


class RedrivePlanner(Struct, frozen=True, kw_only=True):
    """Converts failed rows to re-drive messages, independently of the transport."""

    context: DecodeContext
    releases_by_subscription: Mapping[str, str]
    """The default release of each input subscription."""
    fetch_originals: Callable[[str, Mapping[str, int]], Mapping[str, Message]]
    """Takes a subscription and publish times by message id. Returns the retained messages by id."""

    def plan_rows(self, rows: Iterable[FailedRow]) -> RedrivePlan:
        """Return a message or a skip reason for each distinct row. Blocks while `fetch_originals` does."""
        plan = RedrivePlan()
        dead_letters: dict[str, list[DeadLetterRow]] = defaultdict(list)
        for row in {row.row_id: row for row in rows}.values():
            match row:
                case JudgeErrorRow():
                    retry = (row.row_id, row.session_id)
                    plan.messages[row.row_id] = RedriveMessage(version=2, judge_retries=[retry])
                case UnmatchedOutcomeRow(reason="duplicate"):
                    plan.skip_reasons[row.row_id] = _DUPLICATE_REASON
                case UnmatchedOutcomeRow():  # The row has all the fields of an outcome message.
                    outcome = FileMessage(msgspec.json.encode(row))
                    _add_decoded_message(plan, row.row_id, "outcomes", outcome, self.context)
                case DeadLetterRow(subscription=str(name)) if name in self.releases_by_subscription:
                    dead_letters[name].append(row)
                case _:
                    plan.skip_reasons[row.row_id] = "are not from a subscription that the settings name"
        for subscription, subscription_rows in dead_letters.items():
            self._add_dead_letters(plan, subscription, subscription_rows)
        return plan

    def _add_dead_letters(self, plan: RedrivePlan, subscription: str, rows: Sequence[DeadLetterRow]) -> None:
        """Fetch the original messages of `rows` from the topic of `subscription`, and add them to `plan`."""
        published_ms_by_id = {row.message_id or "": row.event_time_ms for row in rows}
        _log.info("fetching %d original messages from the topic of %s", len(published_ms_by_id), subscription)
        originals = self.fetch_originals(subscription, published_ms_by_id)
        context = replace(self.context, default_release=self.releases_by_subscription[subscription])
        for row in rows:
            if (original := originals.get(row.message_id or "")) is None:
                plan.skip_reasons[row.row_id] = "are no longer retained"
            else:
                _add_decoded_message(plan, row.row_id, row.input, original, context)


def _add_decoded_message(
    plan: RedrivePlan, row_id: str, format_name: str, message: Message, context: DecodeContext
) -> None:
    """Decode `message`, and add its records to `plan` under `row_id`, or else its first decode error."""
    result = decode_messages(INPUT_FORMATS[format_name], [message], context)
    if result.errors:
        plan.skip_reasons[row_id] = f"are still unreadable: {result.errors[0].detail}"
    else:
        plan.messages[row_id] = RedriveMessage(version=2, updates=result.updates)


def parse_failed_rows(stream: str, payloads: Iterable[bytes]) -> list[FailedRow]:
    """Parse each of `payloads` as a JSON row of `stream`. Raises `AfterwordError` if one is not."""
    parse_row = msgspec.json.Decoder(_ROW_TYPES[stream], strict=False).decode
    try:
        rows = [parse_row(payload) for payload in payloads]
    except (msgspec.DecodeError, UnicodeError) as error:
        raise AfterwordError(f"these are not rows of {stream}: {error}") from None
    for row in rows:
        if isinstance(row, DeadLetterRow) and row.input not in INPUT_FORMATS:
            raise AfterwordError(
                f"these are not rows of {stream}: `input` is none of {', '.join(INPUT_FORMATS)}"
            )
    return rows


def redrive_stream(settings: Settings, stream: str, rows_file: Path | None) -> None:
    """Re-drive the rows in `rows_file`, or else those on the subscription of `stream`, and print a summary.

    Blocks until Pub/Sub has accepted every message. Raises `AfterwordError` if `stream` cannot be re-driven.
    """
    if stream not in _ROW_TYPES:
        raise AfterwordError(f"{stream} can't be re-driven: choose from {', '.join(_ROW_TYPES)}")
    with closing(PubSubClient()) as client:
        publish_rows = partial(_publish_rows, client, settings, _fetch_redrive_topic(client, settings))
        if rows_file:
            batches = read_file_batches("outcomes", [rows_file], now_ms())  # For its JSON Lines framing.
            payloads = (message.data for batch in batches for message in batch.messages)
            plan = publish_rows(parse_failed_rows(stream, payloads))
        else:
            plan = _redrive_subscription(client, settings, stream, publish_rows)
    print(plan.format_summary())


def _fetch_redrive_topic(client: PubSubClient, settings: Settings) -> str:
    """Return the topic of the service's re-drive subscription. Raises `AfterwordError` if there is none."""
    subscription = get_redrive_subscription(settings).name
    if not is_subscription_visible(client, subscription):
        raise AfterwordError(
            f"cannot see {subscription}: create it with Terraform or `afterword setup`, and restart"
        )
    return fetch_topic_name(client, subscription)


def _redrive_subscription(
    client: PubSubClient,
    settings: Settings,
    stream: str,
    publish_rows: Callable[[Sequence[FailedRow]], RedrivePlan],
) -> RedrivePlan:
    """Pass the rows on the subscription of `stream` to `publish_rows`, and ack all but the retryable ones."""
    subscription = get_output_subscription_name(settings, stream)
    _log.info("reading %s until it is idle for %g s", subscription, settings.settle_s)
    with closing(PubSubSubscriber(client, subscription, settings.settle_s)) as subscriber:
        pulls = list(subscriber.read_until_idle(settings.settle_s, now_ms()))
        rows = parse_failed_rows(stream, (message.data for messages, _ in pulls for message in messages))
        plan = publish_rows(rows)
        subscriber.ack(
            [lease for _, leases in pulls for lease in leases],
            mask=(not plan.is_retryable(row.row_id) for row in rows),
        )
    return plan


def _publish_rows(
    client: PubSubClient, settings: Settings, topic: str, rows: Sequence[FailedRow]
) -> RedrivePlan:
    """Publish the re-drive messages for `rows` to `topic`, and return their plan once all are accepted."""
    planner = RedrivePlanner(
        context=DecodeContext(
            sanitizer=InputSanitizer(settings.get_attribute_keys(), load_config(settings).redactor),
            agent_id=settings.agent_id,
            clock_ms=now_ms(),
        ),
        releases_by_subscription={
            subscription.name: subscription.default_release
            for subscription in list_input_subscriptions(settings)
        },
        fetch_originals=partial(fetch_retained_messages, client, idle_timeout_s=settings.settle_s),
    )
    plan = planner.plan_rows(rows)
    with closing(Publisher(client)) as publisher:
        publisher.publish(topic, [(payload, {}) for payload in plan.encode_messages()])
        publisher.flush()
    return plan
