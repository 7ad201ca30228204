"""Replaces byte ranges of a text with a marker, keeping valid JSON valid."""

import re
from collections.abc import Sequence
from typing import Final

import msgspec

from afterword.redaction.rule import ByteRange

_ESCAPE_SEQUENCE: Final = re.compile(rb"\\u[0-9a-fA-F]{4}|\\.", re.DOTALL)
_NUMBER_CHARACTERS: Final = b"0123456789+-.eE"
_JSON_START: Final = re.compile(rb'\s*[\[{"]')


def replace_ranges(data: bytes, ranges: Sequence[ByteRange], marker: bytes) -> bytes:
    """Return `data` with `marker` substituted for each of the sorted `ranges`.

    If `data` is JSON, a range is extended to cover complete escape sequences, and a number that overlaps a
    range is replaced entirely with the quoted marker.
    """
    is_json = _is_json(data)
    chunks: list[bytes] = []
    offset, is_in_string = 0, False
    for start, end in ranges:
        if end <= offset:
            continue
        start, quote = max(start, offset), b""
        if is_json:
            is_in_string ^= _ESCAPE_SEQUENCE.sub(b"", data[offset:start]).count(b'"') % 2 == 1
            if is_in_string:
                start, end = _extend_to_escape_boundaries(data, offset, start, end)
            elif not data[start:end].strip(_NUMBER_CHARACTERS):
                start, quote = offset + len(data[offset:start].rstrip(_NUMBER_CHARACTERS)), b'"'
                while data[end] in _NUMBER_CHARACTERS:
                    end += 1
        chunks += data[offset:start], quote, marker, quote
        offset = end
    return b"".join((*chunks, data[offset:]))


def _is_json(data: bytes) -> bool:
    """Return True if `data` is a JSON object, array or string."""
    if not _JSON_START.match(data):
        return False
    try:
        # Escapes are removed first, because msgspec rejects the lone surrogates that most parsers accept.
        msgspec.json.decode(_ESCAPE_SEQUENCE.sub(b"", data), type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True


def _extend_to_escape_boundaries(data: bytes, scan_offset: int, start: int, end: int) -> ByteRange:
    """Return the range from `start` to `end`, extended so that it splits no escape sequence of `data`.

    `scan_offset` is an offset at or before `start` that is not inside an escape sequence.
    """
    for escape in _ESCAPE_SEQUENCE.finditer(data, scan_offset, end + 5):
        if escape.start() < start < escape.end():
            start = escape.start()
        if escape.start() < end < escape.end():
            end = escape.end()
    return start, end
