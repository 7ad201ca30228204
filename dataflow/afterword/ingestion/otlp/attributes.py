"""Accessors for OTLP attributes and the JSON inside them. A value of the wrong type counts as absent."""

import json
from collections.abc import Sequence
from typing import Any, Final

import orjson
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from afterword.model.limits import MAX_TOKENS

type Attributes = dict[str, KeyValue]
"""Attributes by key. A value is converted from protobuf only on access, since most are never read."""

_MAX_TOKEN_COUNT_DIGITS: Final = 20


def index_attributes(attributes: Sequence[KeyValue]) -> Attributes:
    """Return the protobuf `attributes` as a dictionary by key. The last of a duplicate key is used."""
    return {attribute.key: attribute for attribute in attributes[:]}


def get_text(attributes: Attributes, *keys: str) -> str:
    """Return the first non-empty string under one of `keys`, or "".

    An integer is converted to a string, since a release or a session id may be one.
    """
    for key in keys:
        if key in attributes:
            value = attributes[key].value
            if text := value.string_value:
                return text
            if value.HasField("int_value"):
                return str(value.int_value)
    return ""


def get_token_count(attributes: Attributes, *keys: str) -> int:
    """Return the first positive number up to `MAX_TOKENS` under one of `keys`, or 0. It may be a string."""
    for key in keys:
        if key in attributes:
            value = attributes[key].value
            count = value.int_value or value.double_value
            if (
                not count
                and (digits := value.string_value).isdecimal()
                and len(digits) <= _MAX_TOKEN_COUNT_DIGITS
            ):
                count = int(digits)
            if 0 < count <= MAX_TOKENS:
                return int(count)
    return 0


def get_value(attributes: Attributes, *keys: str) -> Any:
    """Return the value of the first of `keys` in `attributes` as a JSON-compatible object, or None."""
    for key in keys:
        if key in attributes:
            return _convert_any_value(attributes[key].value)
    return None


def parse_embedded_json(value: Any) -> Any:
    """Return the JSON object or array that the string `value` encodes, or else `value` unchanged.

    Senders write structured attributes either natively or as JSON text.
    """
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return parse_lenient_json(value)
        except (ValueError, RecursionError):
            pass
    return value


def parse_lenient_json(data: str | bytes) -> Any:
    """Parse `data` as JSON, accepting NaN and replacing lone surrogates so that every string is encodable.

    Raises `ValueError` or `RecursionError`.
    """
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        # Python writes NaN, and JavaScript writes a lone surrogate where it truncated a string.
        return json.loads(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))


def get_field(value: Any, *keys: str) -> Any:
    """Return the first truthy field of `value` among `keys`. Return None if none is, or it is not a dict."""
    if isinstance(value, dict):
        for key in keys:
            if field_value := value.get(key):
                return field_value
    return None


def to_list(value: Any) -> list[Any]:
    """Return `value` if it is a list, an empty list if it is falsy, and otherwise `[value]`."""
    if isinstance(value, list):
        return value
    return [value] if value else []


def _convert_any_value(value: AnyValue) -> Any:
    """Return the protobuf `value` as a JSON-compatible object. Bytes and unset values become None."""
    if text := value.string_value:
        return text
    # The recursion is bounded, since the protobuf parser and the JSON converter both limit the depth.
    match value.WhichOneof("value"):
        case "array_value":
            return [_convert_any_value(element) for element in value.array_value.values]
        case "kvlist_value":
            return {entry.key: _convert_any_value(entry.value) for entry in value.kvlist_value.values}
        case "string_value" | "int_value" | "double_value" | "bool_value" as field_name:
            return getattr(value, field_name)
    return None
