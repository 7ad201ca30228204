"""The messages between operators. Every item is a batch, and watermarks travel with the batches."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Final, Protocol

import msgspec
from msgspec import Struct

_BACKFILL_TIMEOUT_MS: Final = 3_600_000


class Watermarks(Struct, frozen=True, kw_only=True):
    """The progress of a stream in event time."""

    event_time_ms: int
    """All records up to and including this time have been sent. It is an estimate, and may decrease."""
    is_final: bool = False
    """Whether the input has ended. Only files end: a service that stops is not final."""
    backfill_published_ms: int = 0
    """The publish time of the latest backfilled message.

    Until `event_time_ms` reaches it, more may follow.
    """
    judged_ms: int = 0
    """Downstream of the judge: every task from before this time has been judged."""

    def get_backfill_deadline_ms(self, published_ms: int) -> int:
        """Return the watermark until which a record backfilled at `published_ms` waits for related ones.

        That is for as long as backfilled messages keep being published, up to a timeout.
        """
        return min(max(published_ms, self.backfill_published_ms), published_ms + _BACKFILL_TIMEOUT_MS)


NO_WATERMARK: Final = Watermarks(event_time_ms=0)


class Message(Protocol):
    """An input message, from any transport."""

    @property
    def data(self) -> bytes:
        """The payload."""

    @property
    def attributes(self) -> Mapping[str, str]:
        """The transport's headers, which may name a release and a slice."""


class FileMessage(Struct, frozen=True, gc=False):
    """A `Message` read from a file. A line of a beam-agents file is its JSON, with `data` in base64."""

    data: bytes
    attributes: Mapping[str, str] = MappingProxyType({})


# The field names are hashed into a dead letter's `row_id`.
class SourcePosition(Struct, frozen=True, kw_only=True):
    """Where a message came from, so that a dead letter can point to its original."""

    published_ms: int = 0
    subscription: str | None = None
    message_id: str | None = None
    file: str | None = None
    line: int | None = None


class InvalidMessage(Struct, frozen=True, kw_only=True):
    """A message that could not be decoded, and becomes a dead letter."""

    data: bytes
    position: SourcePosition
    reason: str
    detail: str


class SourceProgress(Struct, frozen=True, kw_only=True):
    """A transport's watermarks after one batch, and which of the batch's event times are behind them."""

    watermarks: Watermarks
    received_ms: int | None = None
    """When the transport last answered, if it can redeliver messages."""
    max_late_time_ms: int = 0
    """An event time up to this one is behind a watermark that was already emitted."""
    max_backfilled_time_ms: int = 0
    """The latest event time in the batch that was published long after it happened."""


type WatermarkEstimator = Callable[[Sequence[int]], SourceProgress]
"""Takes the event time of each message of a batch, or 0 if it has none. It is called once, after decoding."""


class SourceBatch(Struct, frozen=True, kw_only=True):
    """The messages of one poll of one input. An empty batch is a tick, which drives timers and commits."""

    input_name: str
    """A subscription's name, or for files the format's."""
    format_name: str
    messages: Sequence[Message]
    get_position: Callable[[int], SourcePosition]
    """Takes an index into `messages`."""
    estimate_progress: WatermarkEstimator
    clock_ms: int
    """The processing time against which a timestamp from the future is rejected."""
    default_release: str = "default"
    invalid_lines: Sequence[InvalidMessage] = ()
    """Lines of a file that hold no message."""
    is_stopping: bool = False
    """Whether this process has just begun to shut down."""


class Envelope[T](Struct, frozen=True, kw_only=True):
    """One sender's batch for one operator instance."""

    sender: str
    watermarks: Watermarks | None
    """None on a side input, which holds no watermark back."""
    payload: T | None
    """None on a tick."""


class MsgpackPickleMixin(Struct, dict=True):
    """Pickles a payload as MessagePack, since pickle is slow on many small records."""

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        return _decode_payload, (type(self), self._encoded)

    @cached_property
    def _encoded(self) -> bytes:
        """Its MessagePack encoding."""
        # Cached because Bytewax pickles each item twice, the first time to measure it.
        return msgspec.msgpack.encode(self)


def _decode_payload[T](payload_type: type[T], data: bytes) -> T:
    """Unpickle a `MsgpackPickleMixin`."""
    return msgspec.msgpack.decode(data, type=payload_type)
