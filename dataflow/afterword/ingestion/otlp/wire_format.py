"""Scans an encoded export request without parsing it.

Element limits must be checked before parsing: an empty span is 2 bytes encoded and about 200 parsed.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Final

from afterword.model.limits import MAX_JSON_CONTAINERS, MAX_PROTOBUF_FIELDS

_RESOURCE_SPANS_TAG: Final = 0x0A
_SCOPE_SPANS_TAG: Final = 0x12
_WIRE_TYPE_VARINT: Final = 0
_WIRE_TYPE_LENGTH_DELIMITED: Final = 2
_FIXED_SIZE_BY_WIRE_TYPE: Final = {1: 8, 5: 4}


def exceeds_json_container_limit(data: bytes) -> bool:
    """Return True if `data` has more than `MAX_JSON_CONTAINERS` opening brackets, in strings or not."""
    return data.count(b"{") + data.count(b"[") > MAX_JSON_CONTAINERS


def exceeds_protobuf_field_limit(data: bytes) -> bool:
    """Return True if `data` has more than `MAX_PROTOBUF_FIELDS` fields, not counting those inside spans.

    The scan stops at malformed data, which the parser rejects later.
    """
    if len(data) > 2 * MAX_PROTOBUF_FIELDS:
        with suppress(IndexError, ValueError):
            tags = _iterate_tags(data, 0, len(data), (_RESOURCE_SPANS_TAG, _SCOPE_SPANS_TAG))
            return any(True for _ in islice(tags, MAX_PROTOBUF_FIELDS, None))
    return False


def find_last_resource_boundary(data: bytearray) -> int:
    """Return the offset after the last complete `resource_spans` field at the start of `data`, or 0.

    The bytes before that offset are an export request by themselves.
    """
    boundary = 0
    with suppress(IndexError, ValueError):
        while data[boundary] == _RESOURCE_SPANS_TAG:
            size, offset = _read_varint(data, boundary + 1)
            if offset + size > len(data):
                break
            boundary = offset + size
    return boundary


def _iterate_tags(data: bytes, offset: int, end: int, nested_tags: tuple[int, ...]) -> Iterator[int]:
    """Yield the tag of each field in `data[offset:end]`, descending along the path `nested_tags`."""
    while offset < end:
        tag, offset = _read_varint(data, offset)
        yield tag
        if (wire_type := tag & 7) == _WIRE_TYPE_LENGTH_DELIMITED:
            size, offset = _read_varint(data, offset)
            if tag in nested_tags[:1]:
                yield from _iterate_tags(data, offset, offset + size, nested_tags[1:])
            offset += size
        elif wire_type == _WIRE_TYPE_VARINT:
            _, offset = _read_varint(data, offset)
        else:
            offset += _FIXED_SIZE_BY_WIRE_TYPE.get(wire_type, 0)


def _read_varint(data: bytes | bytearray, offset: int) -> tuple[int, int]:
    """Return the varint at `offset` and the offset after it.

    Raises `IndexError` if it is truncated, and `ValueError` if it is too long.
    """
    value = 0
    for index in range(10):
        value |= ((byte := data[offset + index]) & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError(f"the varint at offset {offset} is longer than 10 bytes")
