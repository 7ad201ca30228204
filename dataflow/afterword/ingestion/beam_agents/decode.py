"""Decodes beam-agents `TraceEvent` messages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Final

from google.protobuf.message import DecodeError
from xxhash import xxh3_64_intdigest

from afterword.ingestion.base import DecodeContext, DecodeResult, TraceUpdate
from afterword.ingestion.sanitizer import InvalidMessageError, build_too_large_error, validate_timestamp
from afterword.ingestion.trace_event_pb2 import TraceEvent
from afterword.model.envelopes import Message
from afterword.model.events import ActivationMetadata, Event, EventKind
from afterword.model.limits import (
    MAX_KEY_BYTES,
    MAX_MESSAGE_BYTES,
    MAX_SUSPENSION_MS,
    MAX_TOKENS,
    MIN_PLAUSIBLE_TIME_MS,
)

_MAX_BYTES_PER_PROTO: Final = 32 << 10
_ERROR_KINDS: Final = {"hitl_timeout": EventKind.HITL_TIMEOUT, "orphaned_result": EventKind.ORPHANED_RESULT}
_END_KINDS: Final = {"completed": EventKind.END_COMPLETED, "suspended": EventKind.END_SUSPENDED}
_TOOL_KINDS: Final = {TraceEvent.TOOL_CALL: EventKind.TOOL_CALL, TraceEvent.INTENT_EMITTED: EventKind.INTENT}

# Bound once, since a lookup on a protobuf class costs as much as reading a field.
_ACTIVATION_START: Final = TraceEvent.ACTIVATION_START
_LLM_CALL: Final = TraceEvent.LLM_CALL
_ACTIVATION_END: Final = TraceEvent.ACTIVATION_END
_ERROR: Final = TraceEvent.ERROR
_SUSPENDED: Final = TraceEvent.SUSPENDED


def decode_events(messages: Sequence[Message], context: DecodeContext) -> DecodeResult:
    """The `Decoder` of beam-agents trace events."""
    result = DecodeResult()
    events_by_trace = result.decode_and_group_messages(messages, create_event_decoder(context))
    result.updates = [
        (trace_id.hex(), TraceUpdate(events=events)) for trace_id, events in events_by_trace.items()
    ]
    return result


def create_event_decoder(context: DecodeContext) -> Callable[[Message], tuple[bytes, int, Event]]:
    """Return a function that decodes a message to its `trace_id`, event time and event.

    It parses every message into one protobuf object, which saves an allocation each. That object frees
    nothing while it lives, so it is replaced after `_MAX_BYTES_PER_PROTO`.
    """
    proto, parsed_bytes = TraceEvent(), 0
    parse, serialize = proto.ParseFromString, proto.SerializePartialToString
    sanitizer, clock_ms = context.sanitizer, context.clock_ms
    sanitize_name, keys = sanitizer.sanitize_name, sanitizer.attribute_keys

    def decode_event(message: Message) -> tuple[bytes, int, Event]:
        """Return the `trace_id`, time and `Event` of `message`. Raises `InvalidMessageError`."""
        nonlocal proto, parsed_bytes, parse, serialize
        data = message.data
        if (size := len(data)) > MAX_MESSAGE_BYTES:
            raise build_too_large_error()
        if (parsed_bytes := parsed_bytes + size) > _MAX_BYTES_PER_PROTO:
            proto, parsed_bytes = TraceEvent(), size
            parse, serialize = proto.ParseFromString, proto.SerializePartialToString
        try:
            parse(data)
        except DecodeError:
            raise InvalidMessageError("invalid_protobuf", "not a TraceEvent") from None
        trace_id, time_ms, event_type = proto.trace_id, proto.start_ms, proto.event_type
        if len(trace_id) != 16:
            raise InvalidMessageError("invalid_field", "trace_id is not 16 bytes")
        if not MIN_PLAUSIBLE_TIME_MS <= time_ms <= clock_ms:
            validate_timestamp(time_ms, "start_ms", clock_ms)

        attributes = proto.attributes
        if event_type == _ACTIVATION_START:
            if attributes.get("beam_agents.activation.kind") == "resume":
                return trace_id, time_ms, Event(time_ms, EventKind.RESUME)
            return (
                trace_id,
                time_ms,
                Event(time_ms, EventKind.START, metadata=read_metadata(attributes, message)),
            )
        if event_type == _ACTIVATION_END:
            kind = _END_KINDS.get(attributes.get("beam_agents.activation.status", ""), EventKind.OTHER)
            return trace_id, time_ms, Event(time_ms, kind)

        # Of the content and not the bytes, since two encodings may order the attributes differently.
        digest = xxh3_64_intdigest(serialize(deterministic=True))
        if event_type == _LLM_CALL:
            model = sanitize_name(attributes.get("gen_ai.request.model", ""))
            if attributes.get("beam_agents.billed") == "true":
                event = Event(
                    time_ms,
                    EventKind.BILLED_LLM_CALL,
                    digest=digest,
                    name=model,
                    input_tokens=_parse_count(attributes.get("gen_ai.usage.input_tokens"), "input_tokens"),
                    output_tokens=_parse_count(attributes.get("gen_ai.usage.output_tokens"), "output_tokens"),
                )
            else:
                event = Event(time_ms, EventKind.UNBILLED_LLM_CALL, digest=digest, name=model)
        elif event_type in _TOOL_KINDS:
            tool = sanitize_name(attributes.get("beam_agents.tool_name", ""))
            event = Event(time_ms, _TOOL_KINDS[event_type], digest=digest, name=tool)
        elif event_type == _SUSPENDED:
            until_ms = _parse_count(
                attributes.get("beam_agents.deadline_ms"), "deadline_ms", time_ms + MAX_SUSPENSION_MS
            )
            event = Event(time_ms, EventKind.SUSPENSION, digest=digest, until_ms=until_ms)
        elif event_type == _ERROR:
            reason = attributes.get("beam_agents.reason", "")
            event = Event(
                time_ms,
                _ERROR_KINDS.get(reason, EventKind.ERROR),
                digest=digest,
                name=sanitize_name(": ".join(filter(None, (reason, attributes.get("error.type"))))),
                metadata=read_metadata(attributes, message),
            )
        else:
            event = Event(time_ms, EventKind.OTHER, digest=digest)
        return trace_id, time_ms, event

    def read_metadata(attributes: Mapping[str, str], message: Message) -> ActivationMetadata:
        """Return the identity and dimensions of the event that was parsed last."""
        if len(entity_key := proto.entity_key) > MAX_KEY_BYTES:
            raise InvalidMessageError("invalid_field", f"entity_key is over {MAX_KEY_BYTES} bytes")
        message_attributes = message.attributes
        return ActivationMetadata(
            agent_id=context.agent_id,
            entity_key=entity_key.hex(),
            seq=proto.seq,
            session_id=sanitizer.sanitize_session_id(attributes.get(keys.session, "")),
            release=sanitizer.resolve_dimension(
                attributes.get(keys.release), message_attributes.get("release"), context.default_release
            ),
            slice=sanitizer.resolve_dimension(attributes.get(keys.slice), message_attributes.get("slice")),
        )

    return decode_event


def _parse_count(text: str | None, field_name: str, maximum: int = MAX_TOKENS) -> int:
    """Return an attribute as an integer from 0 to `maximum`, or 0 if it is absent.

    Raises `InvalidMessageError` for any other text.
    """
    try:
        if 0 <= (number := int(text or 0)) <= maximum:
            return number
    except ValueError:
        pass
    raise InvalidMessageError("invalid_field", f"{field_name} is not a whole number from 0 to {maximum}")
