"""Decodes an OTLP export request to redacted, truncated spans, grouped by trace."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from afterword.ingestion.base import DecodeContext, DecodeError, DecodeResult, TraceUpdate
from afterword.ingestion.otlp.attributes import index_attributes
from afterword.ingestion.otlp.request import extract_request
from afterword.ingestion.otlp.spans import Span, SpanDecoder
from afterword.ingestion.sanitizer import InputSanitizer, InvalidMessageError
from afterword.model.envelopes import Message
from afterword.model.limits import MAX_REQUEST_SPANS

_JUDGE_RESOURCE_KEY: Final = "afterword.agent_id"


class DecodedRequest(Struct):
    """The valid spans of one export request, and a record of those that were dropped."""

    spans_by_trace: dict[str, list[Span]] = {}
    """The keys are trace ids in lowercase hex."""
    judge_span_count: int = 0
    """The number of spans from Afterword's judge, which are dropped so that it doesn't score itself."""
    span_errors: list[tuple[str, str]] = []
    """The dead-letter reason and detail for each invalid span."""


def decode_requests(messages: Sequence[Message], context: DecodeContext) -> DecodeResult:
    """The `Decoder` of OTLP export requests. A request's event time is the earliest end of its spans."""
    result = DecodeResult()

    def decode(message: Message) -> tuple[None, int, DecodedRequest]:
        request = decode_request(message, context.sanitizer, context.default_release, context.clock_ms)
        end_times_ms = [span.end_ms for spans in request.spans_by_trace.values() for span in spans]
        for (reason, detail), count in Counter(request.span_errors).items():
            result.errors.append(
                DecodeError(len(result.event_times_ms), reason, f"in {count} of its spans, {detail}")
            )
        span_count = len(end_times_ms) + request.judge_span_count + len(request.span_errors)
        result.counters.add_disposition("span_read", span_count)
        result.counters.add_disposition("span_own", request.judge_span_count)
        result.counters.add_disposition("span_dead", len(request.span_errors))
        return None, min(end_times_ms, default=0), request

    spans_by_trace: dict[str, list[Span]] = defaultdict(list)
    for request in result.decode_and_group_messages(messages, decode)[None]:
        for trace_id, spans in request.spans_by_trace.items():
            spans_by_trace[trace_id] += spans
    result.updates = [(trace_id, TraceUpdate(spans=spans)) for trace_id, spans in spans_by_trace.items()]
    return result


def decode_request(
    message: Message, sanitizer: InputSanitizer, default_release: str, clock_ms: int
) -> DecodedRequest:
    """Return the spans of the export request in `message`, redacted by `sanitizer`.

    `default_release` applies if neither the spans nor `message` name a release. An invalid span, such as one
    more than a day ahead of `clock_ms`, is listed in the result and doesn't affect the others. Raises
    `InvalidMessageError` if the request as a whole can't be parsed or exceeds a limit.
    """
    decoded, span_count = DecodedRequest(), 0
    decoder = SpanDecoder(message.attributes, sanitizer, default_release, clock_ms)
    for resource_spans in extract_request(message).resource_spans:
        resource_attributes = index_attributes(resource_spans.resource.attributes)
        decoder.set_resource(resource_attributes)
        for scope_spans in resource_spans.scope_spans:
            span_count += len(raw_spans := scope_spans.spans)
            if span_count > MAX_REQUEST_SPANS:
                raise InvalidMessageError("too_large", f"over {MAX_REQUEST_SPANS} spans")
            if _JUDGE_RESOURCE_KEY in resource_attributes:
                decoded.judge_span_count += len(raw_spans)
                continue
            for raw_span in raw_spans[:]:
                try:
                    trace_id, span = decoder.decode_span(raw_span)
                    decoded.spans_by_trace.setdefault(trace_id, []).append(span)
                except InvalidMessageError as error:
                    decoded.span_errors.append(error.args)
    return decoded
