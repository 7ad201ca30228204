"""The arguments and the result of every decoder."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pkgutil import resolve_name

from msgspec import Struct, field

from afterword.ingestion.identity import compute_transcript_id
from afterword.ingestion.otlp.spans import Span
from afterword.ingestion.registry import InputFormat
from afterword.ingestion.sanitizer import InputSanitizer, InvalidMessageError
from afterword.model.activation import Activation
from afterword.model.envelopes import Message
from afterword.model.events import Event
from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.model.outcome import Outcome
from afterword.model.output import CounterDeltas
from afterword.model.stored import StoredRecord
from afterword.model.transcript import Transcript


class TraceUpdate(StoredRecord, omit_defaults=True, kw_only=True):
    """The records that one batch of one input has for one `trace_id`. The times are as in `JoinState`."""

    events: Sequence[Event] = ()
    outcomes: Sequence[Outcome] = ()
    activations: Sequence[Activation] = ()
    transcripts: Sequence[Transcript] = ()
    """One for each of `activations`."""
    spans: Sequence[Span] = ()
    retain_until_ms: int = 0
    defer_until_ms: int = 0
    backfill_published_ms: int = 0
    is_redriven: bool = False

    def get_min_event_time_ms(self) -> int:
        """Return the earliest event time in it. A span counts at its end, which is when it is exported."""
        if self.events:
            return min([event.time_ms for event in self.events])
        if self.activations:
            return min([activation.started_ms for activation in self.activations])
        if self.outcomes:
            return min([outcome.event_time_ms for outcome in self.outcomes])
        return min((span.end_ms for span in self.spans), default=MAX_TIMESTAMP_MS)


class DecodeContext(Struct, frozen=True, kw_only=True):
    """The sanitizer, defaults and clock with which a batch is decoded."""

    sanitizer: InputSanitizer
    agent_id: str
    clock_ms: int
    """The processing time against which a timestamp from the future is rejected."""
    default_release: str = "default"
    """For records that name no release, in messages that name none."""


class DecodeError(Struct, frozen=True):
    """Why the message at `message_index`, or a part of it, becomes a dead letter."""

    message_index: int
    reason: str
    detail: str


class DecodeResult(Struct, kw_only=True):
    """Everything that a batch of messages decoded to."""

    updates: list[tuple[str, TraceUpdate]] = []
    """The `trace_id` and the update of each trace."""
    judge_retries: list[tuple[str, str]] = []
    """The `row_id` and `session_id` of each re-driven judge error."""
    event_times_ms: list[int] = []
    """The event time of each message, or 0 if it has none."""
    errors: list[DecodeError] = []
    invalid_message_count: int = 0
    counters: CounterDeltas = field(default_factory=CounterDeltas)

    def decode_and_group_messages[K, V](
        self, messages: Sequence[Message], decode: Callable[[Message], tuple[K, int, V]]
    ) -> dict[K, list[V]]:
        """Return the records of `messages` grouped by key, and note each message's event time or error.

        `decode` returns a message's key, event time and record, or raises `InvalidMessageError`.
        """
        records_by_key: dict[K, list[V]] = defaultdict(list)
        event_times_ms = self.event_times_ms
        for message in messages:
            try:
                key, event_time_ms, record = decode(message)
            except InvalidMessageError as error:
                self.errors.append(DecodeError(len(event_times_ms), error.reason, error.detail))
                self.invalid_message_count += 1
                event_times_ms.append(0)
            else:
                records_by_key[key].append(record)
                event_times_ms.append(event_time_ms)
        return records_by_key


type Decoder = Callable[[Sequence[Message], DecodeContext], DecodeResult]
"""Decodes a batch. It never raises for a bad message, and passes all text through the sanitizer."""


def decode_messages(
    input_format: InputFormat, messages: Sequence[Message], context: DecodeContext
) -> DecodeResult:
    """Decode `messages` with the decoder of `input_format`, and count them."""
    if not messages:
        return DecodeResult()
    decode: Decoder = resolve_name(input_format.decoder)
    result = decode(messages, context)
    result.counters.add_disposition(input_format.read_disposition, len(messages))
    result.counters.add_disposition(input_format.invalid_disposition, result.invalid_message_count)
    return result


def decode_activation_messages(
    messages: Sequence[Message],
    context: DecodeContext,
    decode_activation: Callable[[Message, DecodeContext], tuple[Activation, Transcript]],
) -> DecodeResult:
    """Decode a batch in which each message is one activation, which `decode_activation` returns."""
    transcripts: dict[str, list[Transcript]] = defaultdict(list)

    def decode(message: Message) -> tuple[str, int, Activation]:
        activation, transcript = decode_activation(message, context)
        activation.transcript_id = compute_transcript_id(activation, transcript)
        transcripts[activation.trace_id].append(transcript)
        return activation.trace_id, activation.started_ms, activation

    result = DecodeResult()
    result.updates = [
        (trace_id, TraceUpdate(activations=activations, transcripts=transcripts[trace_id]))
        for trace_id, activations in result.decode_and_group_messages(messages, decode).items()
    ]
    return result
