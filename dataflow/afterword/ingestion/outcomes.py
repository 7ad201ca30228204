"""Decodes outcomes, and derives the `trace_id` that each is about."""

from collections.abc import Sequence
from typing import Final

import msgspec
from msgspec.structs import replace

from afterword.ingestion.base import DecodeContext, DecodeResult, TraceUpdate
from afterword.ingestion.identity import derive_trace_id, normalize_trace_id
from afterword.ingestion.lenient_json import extract_fields, parse_json_message
from afterword.ingestion.sanitizer import InvalidMessageError, validate_timestamp
from afterword.model.envelopes import Message
from afterword.model.limits import MIN_PLAUSIBLE_TIME_MS
from afterword.model.outcome import Outcome

_FIELD_NAMES: Final = frozenset(Outcome.__struct_fields__)
# Not strict, because protobuf's JSON writes an int64 as "7", and a data frame writes it as 7.0.
_parse_canonical: Final = msgspec.json.Decoder(Outcome, strict=False).decode


def decode_outcomes(messages: Sequence[Message], context: DecodeContext) -> DecodeResult:
    """The `Decoder` of outcomes."""

    def decode(message: Message) -> tuple[str, int, Outcome]:
        trace_id, outcome = decode_outcome(message.data, context)
        return trace_id, outcome.event_time_ms, outcome

    result = DecodeResult()
    outcomes_by_trace = result.decode_and_group_messages(messages, decode)
    result.updates = [
        (trace_id, TraceUpdate(outcomes=outcomes)) for trace_id, outcomes in outcomes_by_trace.items()
    ]
    return result


def decode_outcome(data: bytes, context: DecodeContext) -> tuple[str, Outcome]:
    """Return the `trace_id` that an outcome names, and the sanitized outcome.

    Raises `InvalidMessageError`.
    """
    outcome, sanitizer, clock_ms = (
        parse_json_message(_parse_outcome, data),
        context.sanitizer,
        context.clock_ms,
    )
    if not MIN_PLAUSIBLE_TIME_MS <= outcome.event_time_ms <= clock_ms:
        validate_timestamp(outcome.event_time_ms, "event_time_ms", clock_ms)
    if outcome.activation_time_ms:
        validate_timestamp(outcome.activation_time_ms, "activation_time_ms", clock_ms)
    scenario, label = sanitizer.sanitize_name(outcome.scenario), sanitizer.sanitize_name(outcome.label)
    if not (scenario and label):
        raise InvalidMessageError("invalid_field", "scenario or label is blank")
    if scenario != outcome.scenario or label != outcome.label:
        outcome = replace(outcome, scenario=scenario, label=label)
    if outcome.trace_id or outcome.turn_id:
        outcome = replace(
            outcome,
            trace_id=outcome.trace_id and sanitizer.redactor.pseudonymize(outcome.trace_id),
            turn_id=outcome.turn_id and sanitizer.redactor.pseudonymize(outcome.turn_id),
        )

    # Go and protobuf write an unset field as "" or 0. So an empty key counts only if there is no other id.
    explicit_id = outcome.trace_id or outcome.turn_id
    if outcome.entity_key is not None and outcome.seq is not None and (outcome.entity_key or not explicit_id):
        try:
            entity_key = bytes.fromhex(outcome.entity_key).hex()
        except ValueError:
            raise InvalidMessageError("invalid_field", "entity_key is not hex") from None
        if entity_key != outcome.entity_key:
            outcome = replace(outcome, entity_key=entity_key)
        return derive_trace_id(entity_key, outcome.seq or 0), outcome
    if not explicit_id:
        raise InvalidMessageError("no_identity", "needs entity_key with seq, or trace_id, or turn_id")
    return normalize_trace_id(explicit_id), outcome


def _parse_outcome(data: bytes) -> Outcome:
    """Parse an outcome in one step if it has the canonical field names, and otherwise leniently."""
    try:
        outcome = _parse_canonical(data)
        if outcome.entity_key or outcome.trace_id or outcome.turn_id:
            return outcome
    except msgspec.DecodeError:
        pass
    fields = extract_fields(data, _FIELD_NAMES)
    numeric_ids = {
        name: str(fields[name]) for name in ("trace_id", "turn_id") if type(fields.get(name)) is int
    }
    return msgspec.convert(fields | numeric_ids, Outcome, strict=False)
