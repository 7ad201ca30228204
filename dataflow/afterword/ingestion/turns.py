"""Decodes turn records, each of which is one whole activation in JSON."""

from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Annotated, Any, Final

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict

from afterword.ingestion.base import DecodeContext, DecodeResult, decode_activation_messages
from afterword.ingestion.identity import normalize_trace_id
from afterword.ingestion.lenient_json import extract_fields, parse_json_message
from afterword.ingestion.sanitizer import InputSanitizer, InvalidMessageError, validate_timestamp
from afterword.model.activation import Activation, Versions
from afterword.model.envelopes import Message
from afterword.model.limits import MAX_NAME_LENGTH, MAX_TIME_MS, MAX_TOKENS, MIN_PLAUSIBLE_TIME_MS
from afterword.model.transcript import Transcript, build_transcript

_Count = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]


class _RawVersions(Struct, frozen=True, gc=False):
    """A turn's field `versions`, before normalization and redaction."""

    code: str | int | None = None
    instruction: str | int | None = None
    model: str | int | None = None
    tools: str | int | None = None


class _TurnRecord(Struct, gc=False):
    """The input schema of a turn, before normalization and redaction."""

    turn_id: Annotated[str, Meta(max_length=MAX_NAME_LENGTH)] | int
    at: str | float
    session_id: str | int = ""
    release: str | int = ""
    slice: str | int = ""
    user_text: str = ""
    final_text: str = ""
    tool_calls: list[str] = []
    tool_errors: list[str] | None = None
    latency_ms: Annotated[float, Meta(ge=0, le=MAX_TIME_MS)] | None = None
    error: str | bool | int | dict[str, Any] = ""
    truncated: bool = False
    versions: _RawVersions | None = None
    input_tokens: _Count = 0
    output_tokens: _Count = 0
    llm_calls: _Count = 0


_FIELD_NAMES: Final = frozenset(_TurnRecord.__struct_fields__)


def decode_turns(messages: Sequence[Message], context: DecodeContext) -> DecodeResult:
    """The `Decoder` of turn records."""
    return decode_activation_messages(messages, context, decode_turn)


def decode_turn(message: Message, context: DecodeContext) -> tuple[Activation, Transcript]:
    """Return the activation and the redacted transcript of one turn. Raises `InvalidMessageError`."""
    record, sanitizer = parse_json_message(_parse_record, message.data), context.sanitizer
    if not (turn_id := sanitizer.redactor.pseudonymize(str(record.turn_id))):
        raise InvalidMessageError("no_identity", "turn_id is empty")
    started_ms = _parse_start_time_ms(record.at)
    validate_timestamp(started_ms, "at", context.clock_ms)
    trace_id, attributes = normalize_trace_id(turn_id), message.attributes
    activation = Activation(
        record_type="turn",
        agent_id=context.agent_id,
        trace_id=trace_id,
        turn_id=None if turn_id == trace_id else turn_id,
        started_ms=started_ms,
        ended_ms=started_ms,
        status="error" if record.error else "completed",
        session_id=sanitizer.sanitize_session_id(str(record.session_id)) or None,
        release=sanitizer.resolve_dimension(
            str(record.release), attributes.get("release"), context.default_release
        ),
        slice=sanitizer.resolve_dimension(str(record.slice), attributes.get("slice")),
        versions=_sanitize_versions(record.versions, sanitizer) if record.versions else None,
        input_tokens=record.input_tokens,
        output_tokens=record.output_tokens,
        billed_llm_calls=record.llm_calls,
    )
    return activation, _build_redacted_transcript(record, sanitizer)


def _parse_record(data: bytes) -> _TurnRecord:
    """Parse a turn's JSON, accepting camelCase names and numbers as text."""
    return msgspec.convert(extract_fields(data, _FIELD_NAMES), _TurnRecord, strict=False)


def _build_redacted_transcript(record: _TurnRecord, sanitizer: InputSanitizer) -> Transcript:
    """Return the transcript of `record`, redacted and then truncated."""
    redact, error = sanitizer.redactor, record.error or ""
    return build_transcript(
        user_text=redact(record.user_text),
        final_text=redact(record.final_text),
        tool_calls=list(map(sanitizer.sanitize_name, record.tool_calls)),
        tool_errors=record.tool_errors and list(map(sanitizer.sanitize_name, record.tool_errors)),
        latency_ms=None if record.latency_ms is None else round(record.latency_ms),
        error=error and redact(error if isinstance(error, str) else msgspec.json.encode(error).decode()),
        truncated=record.truncated,
    )


@lru_cache(maxsize=32)
def _sanitize_versions(raw_versions: _RawVersions, sanitizer: InputSanitizer) -> Versions | None:
    """Return the versions as sanitized names, or None if all are blank."""
    parts = {name: sanitizer.sanitize_name(str(value or "")) for name, value in asdict(raw_versions).items()}
    return Versions(**parts) if any(parts.values()) else None


def _parse_start_time_ms(at: str | float) -> int:
    """Return the field `at`, which is RFC 3339 or epoch seconds or milliseconds, in epoch milliseconds.

    Raises `InvalidMessageError` if it is none of those, or has no time zone.
    """
    try:
        if isinstance(at, str) and not at.replace(".", "", 1).isdecimal():
            if (timestamp := datetime.fromisoformat(at.strip().upper())).tzinfo is None:
                raise InvalidMessageError(
                    "invalid_field", "at has no time zone: add Z, or an offset like +02:00"
                )
            at = timestamp.timestamp()
        number = float(at)
        # Rounded through microseconds, so that a float just below its millisecond is not rounded down.
        return int(number) if number >= MIN_PLAUSIBLE_TIME_MS else round(number * 1e6) // 1000
    except (ValueError, OverflowError):
        raise InvalidMessageError("invalid_field", "at is neither RFC 3339 nor epoch seconds") from None
