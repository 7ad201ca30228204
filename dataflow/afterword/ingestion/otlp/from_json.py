"""Converts OTLP JSON to protobuf, so that one decoder serves both encodings.

Protobuf's JSON parser is unsuitable: it misreads hex ids as base64, and rejects a whole request for one
invalid value. Here an invalid id or timestamp stays invalid, and the decoder rejects that span alone.
"""

from base64 import b64decode
from typing import Any, Final

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status, TracesData

from afterword.ingestion.otlp.attributes import get_field, to_list
from afterword.ingestion.sanitizer import InvalidMessageError

_MAX_VALUE_DEPTH: Final = 32
_RESOURCE_SPANS_KEYS: Final = ("resourceSpans", "resource_spans", "batches")
_SCOPE_SPANS_KEYS: Final = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_ERROR_STATUS_CODES: Final = (Status.STATUS_CODE_ERROR, "2", "STATUS_CODE_ERROR", "ERROR")
_INVALID_ID: Final = b"?"


def convert_json_request(document: Any) -> TracesData:
    """Return the protobuf form of `document`, which is one parsed JSON export request or an array of them.

    Raises `InvalidMessageError` if its structure is invalid above the level of a span.
    """
    request = TracesData()
    for json_request in to_list(document):
        if not isinstance(json_request, dict) or (
            json_request and json_request.keys().isdisjoint(_RESOURCE_SPANS_KEYS)
        ):
            raise InvalidMessageError("not_traces", "JSON without resourceSpans")
        for json_resource in _get_object_array(json_request, *_RESOURCE_SPANS_KEYS):
            target = request.resource_spans.add()
            _copy_attributes(
                target.resource.attributes, get_field(json_resource.get("resource"), "attributes")
            )
            spans = target.scope_spans.add().spans
            for json_scope in _get_object_array(json_resource, *_SCOPE_SPANS_KEYS):
                for json_span in to_list(json_scope.get("spans")):
                    _copy_span(spans.add(), json_span)
    return request


def _get_object_array(parent: dict[str, Any], *keys: str) -> list[dict[str, Any]]:
    """Return the objects under the first of `keys` in `parent`. Other values raise `InvalidMessageError`."""
    elements = to_list(get_field(parent, *keys))
    if not all(isinstance(element, dict) for element in elements):
        raise InvalidMessageError("invalid_field", f"{keys[0]} is not an array of objects")
    return elements


def _copy_span(target: Span, source: Any) -> None:
    """Copy the fields that the decoder reads from the JSON span `source` to `target`."""
    if not isinstance(source, dict):
        return
    get = source.get
    target.trace_id = _parse_id(get("traceId") or get("trace_id"))
    target.span_id = _parse_id(get("spanId") or get("span_id"))
    target.parent_span_id = _parse_id(get("parentSpanId") or get("parent_span_id"))
    target.start_time_unix_nano = _parse_unsigned(get("startTimeUnixNano") or get("start_time_unix_nano"), 64)
    target.end_time_unix_nano = _parse_unsigned(get("endTimeUnixNano") or get("end_time_unix_nano"), 64)
    target.flags = _parse_unsigned(get("flags"), 32)
    target.name = _get_string_or_empty(get("name"))
    _copy_attributes(target.attributes, get("attributes"))
    if status := get("status"):
        if get_field(status, "code") in _ERROR_STATUS_CODES:
            target.status.code = Status.STATUS_CODE_ERROR
        target.status.message = _get_string_or_empty(get_field(status, "message"))
    for json_event in to_list(get("events")):
        event = target.events.add(name=_get_string_or_empty(get_field(json_event, "name")))
        _copy_attributes(event.attributes, get_field(json_event, "attributes"))


def _copy_attributes(target: RepeatedCompositeFieldContainer[KeyValue], source: Any, depth: int = 0) -> None:
    """Append the JSON attributes in `source` to `target`, skipping those without a string key."""
    for json_attribute in to_list(source):
        if isinstance(json_attribute, dict) and isinstance(key := json_attribute.get("key"), str):
            attribute = target.add()
            attribute.key = key
            _copy_value(attribute.value, json_attribute.get("value"), depth)


def _copy_value(target: AnyValue, source: Any, depth: int) -> None:
    """Copy the JSON attribute value `source` to `target`, unless it is invalid or `depth` is too great."""
    if not isinstance(source, dict) or depth > _MAX_VALUE_DEPTH:
        return
    for field_name, value in source.items():
        try:
            match field_name:
                case "stringValue" | "string_value":
                    target.string_value = value
                case "intValue" | "int_value":
                    target.int_value = int(value)
                case "doubleValue" | "double_value":
                    target.double_value = float(value)
                case "boolValue" | "bool_value":
                    target.bool_value = value
                case "arrayValue" | "array_value":
                    target.array_value.SetInParent()
                    for element in to_list(get_field(value, "values")):
                        _copy_value(target.array_value.values.add(), element, depth + 1)
                case "kvlistValue" | "kvlist_value":
                    target.kvlist_value.SetInParent()
                    _copy_attributes(target.kvlist_value.values, get_field(value, "values"), depth + 1)
        except (TypeError, ValueError, OverflowError):
            continue


def _parse_id(value: Any) -> bytes:
    """Return the bytes of the trace or span id `value`, or `_INVALID_ID` if it is neither hex nor base64.

    OTLP specifies hex, and protobuf's JSON mapping writes base64. The length distinguishes the two.
    """
    if not value:
        return b""
    try:
        if len(value) in (16, 32):
            return bytes.fromhex(value)
        return b64decode(value + "==", altchars="-_") or _INVALID_ID
    except (TypeError, ValueError):
        return _INVALID_ID


def _parse_unsigned(value: Any, bit_count: int) -> int:
    """Return `value` as an integer clamped to `bit_count` unsigned bits, or 0 if it is not a number."""
    try:
        number = int(value or 0)
    except (TypeError, ValueError, OverflowError):
        return 0
    return min(max(number, 0), (1 << bit_count) - 1) if number >> bit_count else number


def _get_string_or_empty(value: Any) -> str:
    """Return `value` if it is a string, and "" otherwise."""
    return value if isinstance(value, str) else ""
