"""The stored form of an OpenTelemetry span, and its conversion from protobuf."""

from collections.abc import Mapping
from functools import cache
from typing import Final

from msgspec.structs import replace
from opentelemetry.proto.trace.v1 import trace_pb2
from xxhash import xxh3_64_intdigest

from afterword.ingestion.otlp import content, conventions
from afterword.ingestion.otlp.attributes import Attributes, get_text, get_token_count, index_attributes
from afterword.ingestion.otlp.conventions import SpanKind
from afterword.ingestion.sanitizer import InputSanitizer, InvalidMessageError
from afterword.model.limits import MAX_CLOCK_SKEW_MS, MAX_TEXT_LENGTH, MAX_TOOL_CALLS
from afterword.model.stored import StoredValue
from afterword.model.transcript import truncate_text

_REMOTE_PARENT_MASK: Final = trace_pb2.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK
_ZERO_TRACE_ID: Final = bytes(16)
_ZERO_SPAN_ID: Final = bytes(8)
_KINDS_WITHOUT_CONTENT: Final = (SpanKind.OTHER, SpanKind.AUXILIARY)
_NS_PER_MS: Final = 1_000_000
# Any date from 2001 on, sent in milliseconds or microseconds, lies between these two.
_MIN_WRONG_UNIT_TIMESTAMP: Final = 10**12
_MIN_PLAUSIBLE_TIME_NS: Final = 10**17


class SpanDimensions(StoredValue, frozen=True, order=True, omit_defaults=True):
    """The release, slice and session of one span. An empty field may be set by another span of the trace."""

    fallback_release: str = ""
    """From the message's attributes or the subscription. It applies only if no span has a `release`."""
    fallback_slice: str = ""
    """From the message's attributes. It applies only if no span has a `slice`."""
    release: str = ""
    slice: str = ""
    session_id: str = ""
    """Pseudonymised."""
    session_rank: int = 0
    """The precedence of the attribute that set `session_id`. The lowest rank in a trace is used."""
    service_version: str = ""


class Span(StoredValue, frozen=True, order=True, omit_defaults=True):
    """A redacted, truncated OpenTelemetry span. Equal spans are duplicates, and spans sort by start time."""

    start_ms: int
    offset_ns: int
    """The start time's nanoseconds after `start_ms`, which order tool calls within one millisecond."""
    end_ms: int
    span_id: bytes
    parent_id: bytes
    """Empty if the span has no parent."""
    has_remote_parent: bool
    dimensions: SpanDimensions
    kind: SpanKind = SpanKind.OTHER
    name: str = ""
    """The model's name, the tool's name or the agent's version, depending on `kind`."""
    error: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    user_text: str = ""
    final_text: str = ""
    requested_tools: tuple[str, ...] = ()
    """At most `MAX_TOOL_CALLS` + 1 names, so that the transcript can detect truncation."""
    call_digest: int = 0
    """The hash of the tool call's id, or 0 if it has none."""
    user_text_truncated: bool = False
    final_text_truncated: bool = False
    has_json_output: bool = False
    """Whether an agent's output was a JSON object, from which `final_text` may have been unwrapped."""


class SpanDecoder:
    """Converts the protobuf spans of one message to `Span`s, caching the redaction of repeated texts."""

    def __init__(
        self,
        message_attributes: Mapping[str, str],
        sanitizer: InputSanitizer,
        default_release: str,
        clock_ms: int,
    ) -> None:
        self._keys = keys = sanitizer.attribute_keys
        self._session_keys = (keys.session, *conventions.SESSION_KEYS)
        self._dimension_keys = frozenset((keys.release, keys.slice, *self._session_keys))
        self._max_time_ns = (clock_ms + MAX_CLOCK_SKEW_MS + 1) * _NS_PER_MS - 1
        self._redactor = sanitizer.redactor
        self._sanitize_name = sanitizer.sanitize_name
        self._pseudonymize_session = cache(sanitizer.sanitize_session_id)
        self._redaction_cache = {"": ""}
        self._message_dimensions = SpanDimensions(
            fallback_release=self._sanitize_name(message_attributes.get("release", "")) or default_release,
            fallback_slice=self._sanitize_name(message_attributes.get("slice", "")),
        )
        self._resource_dimensions = self._message_dimensions
        self._resource_agent_version = ""

    def set_resource(self, attributes: Attributes) -> None:
        """Set the resource `attributes` from which spans inherit in subsequent `decode_span` calls."""
        service_version = self._sanitize_name(get_text(attributes, "service.version"))
        self._resource_dimensions = self._build_dimensions(
            attributes, self._message_dimensions, service_version
        )
        self._resource_agent_version = self._sanitize_name(get_text(attributes, "gen_ai.agent.version"))

    def decode_span(self, raw_span: trace_pb2.Span) -> tuple[str, Span]:
        """Return the hex trace id and the `Span` of `raw_span`.

        Raises `InvalidMessageError` if an id or a timestamp is invalid.
        """
        trace_id, span_id, parent_id = raw_span.trace_id, raw_span.span_id, raw_span.parent_span_id
        if len(trace_id) != 16 or trace_id == _ZERO_TRACE_ID:
            raise InvalidMessageError("invalid_field", "trace_id is zero or not 16 bytes")
        if len(span_id) != 8 or span_id == _ZERO_SPAN_ID:
            raise InvalidMessageError("invalid_field", "span_id is zero or not 8 bytes")
        if len(parent_id) not in (0, 8):
            raise InvalidMessageError("invalid_field", "parent_span_id is not 8 bytes")
        start_ns, end_ns = raw_span.start_time_unix_nano, raw_span.end_time_unix_nano
        if not _MIN_PLAUSIBLE_TIME_NS <= start_ns <= end_ns <= self._max_time_ns:
            self._validate_timestamp(start_ns, "start_time_unix_nano")
            self._validate_timestamp(end_ns, "end_time_unix_nano")
            # The sender's clock may have been set back during the span, which is still valid.
            end_ns = max(start_ns, end_ns)

        attributes, dimensions = index_attributes(raw_span.attributes), self._resource_dimensions
        if not self._dimension_keys.isdisjoint(attributes):
            dimensions = self._build_dimensions(attributes, dimensions, dimensions.service_version)
        kind = conventions.classify_span(raw_span, attributes)
        span = Span(
            start_ms=start_ns // _NS_PER_MS,
            offset_ns=start_ns % _NS_PER_MS,
            end_ms=end_ns // _NS_PER_MS,
            span_id=span_id,
            parent_id=b"" if parent_id == _ZERO_SPAN_ID else parent_id,
            has_remote_parent=raw_span.flags & _REMOTE_PARENT_MASK != 0,
            dimensions=dimensions,
            kind=kind,
        )
        if kind in _KINDS_WITHOUT_CONTENT:
            return trace_id.hex(), span
        if kind == SpanKind.TOOL:
            return trace_id.hex(), self._add_tool_fields(span, raw_span, attributes)
        return trace_id.hex(), self._add_content_fields(span, raw_span, attributes)

    def _add_tool_fields(self, span: Span, raw_span: trace_pb2.Span, attributes: Attributes) -> Span:
        """Return a copy of the tool `span` with the tool's name, error marker and call id digest."""
        has_failed = conventions.extract_error(raw_span, attributes) or conventions.has_error_result(
            attributes
        )
        call_id = get_text(attributes, "gen_ai.tool.call.id", "tool.id")
        return replace(
            span,
            name=self._sanitize_name(conventions.extract_tool_name(raw_span, attributes)),
            error="error" if has_failed else "",
            call_digest=xxh3_64_intdigest(call_id.encode()) >> 1 if call_id else 0,
        )

    def _add_content_fields(self, span: Span, raw_span: trace_pb2.Span, attributes: Attributes) -> Span:
        """Return a copy of the agent, chain or model `span` with its name, texts, error and token counts.

        Adds the attributes of the span's content events to `attributes`.
        """
        events = raw_span.events[:]
        for event in events:
            if event.name in conventions.CONTENT_EVENT_NAMES:
                for attribute in event.attributes:
                    attributes.setdefault(attribute.key, attribute)
        if is_model_span := span.kind == SpanKind.MODEL:
            name = self._sanitize_name(get_text(attributes, *conventions.MODEL_NAME_KEYS))
        else:
            name = self._sanitize_name(get_text(attributes, "gen_ai.agent.version"))
            name = name or self._resource_agent_version
        user_text = self._redact_text(
            content.extract_user_text(attributes, events, is_model_span=is_model_span)
        )
        final_text, requested_tools = content.extract_response(
            attributes, events, is_model_span=is_model_span
        )
        final_text = self._redact_text(final_text)
        return replace(
            span,
            name=name,
            error=truncate_text(self._redact_text(conventions.extract_error(raw_span, attributes))),
            input_tokens=get_token_count(attributes, *conventions.INPUT_TOKEN_KEYS),
            output_tokens=get_token_count(attributes, *conventions.OUTPUT_TOKEN_KEYS),
            user_text=truncate_text(user_text),
            final_text=truncate_text(final_text),
            requested_tools=tuple(map(self._sanitize_name, requested_tools[: MAX_TOOL_CALLS + 1])),
            user_text_truncated=len(user_text) > MAX_TEXT_LENGTH,
            final_text_truncated=len(final_text) > MAX_TEXT_LENGTH,
            has_json_output=not is_model_span and content.has_json_output(attributes),
        )

    def _build_dimensions(
        self, attributes: Attributes, inherited: SpanDimensions, service_version: str
    ) -> SpanDimensions:
        """Return `inherited`, overridden by the session, release and slice in `attributes`.

        A blank release or slice overrides nothing, and neither does a session key of lower precedence.
        """
        session_id, session_rank = inherited.session_id, inherited.session_rank
        session_keys = self._session_keys[: session_rank + 1] if session_id else self._session_keys
        for rank, key in enumerate(session_keys):
            if key in attributes and (raw_session_id := get_text(attributes, key)):
                session_id, session_rank = self._pseudonymize_session(raw_session_id), rank
                break
        return SpanDimensions(
            fallback_release=inherited.fallback_release,
            fallback_slice=inherited.fallback_slice,
            release=self._sanitize_name(get_text(attributes, self._keys.release)) or inherited.release,
            slice=self._sanitize_name(get_text(attributes, self._keys.slice)) or inherited.slice,
            session_id=session_id,
            session_rank=session_rank,
            service_version=service_version,
        )

    def _redact_text(self, text: str) -> str:
        """Return `text` redacted, from the cache if an earlier span had the same text."""
        if (redacted := self._redaction_cache.get(text)) is None:
            redacted = self._redaction_cache[text] = self._redactor(text)
        return redacted

    def _validate_timestamp(self, time_ns: int, field_name: str) -> None:
        """Raise `InvalidMessageError` if `time_ns` is unset, in another unit, or too far in the future."""
        if time_ns < _NS_PER_MS:
            raise InvalidMessageError("invalid_field", f"{field_name} is missing or not a positive number")
        if _MIN_WRONG_UNIT_TIMESTAMP <= time_ns < _MIN_PLAUSIBLE_TIME_NS:
            raise InvalidMessageError("invalid_field", f"{field_name} is not in nanoseconds")
        if time_ns > self._max_time_ns:
            raise InvalidMessageError("invalid_field", f"{field_name} is more than a day in the future")
