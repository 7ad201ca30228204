"""Decodes JSON messages, tolerating camelCase keys, nulls and lone surrogates from other languages."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Final

import msgspec

from afterword.ingestion.sanitizer import InvalidMessageError, build_too_large_error
from afterword.model.envelopes import FileMessage
from afterword.model.limits import MAX_MESSAGE_BYTES

_CAMEL_CASE_BOUNDARY: Final = re.compile(r"(?<=[a-z])(?=[A-Z])")
# Group 1 matches what must be preserved: an escaped backslash or a complete surrogate pair.
_LONE_SURROGATE: Final = re.compile(rb"(?i)(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f][0-9a-f]{2}")
_parse_file_message: Final = msgspec.json.Decoder(FileMessage).decode
_parse_object: Final = msgspec.json.Decoder(dict[str, Any]).decode
_JSON_ERRORS: Final = (msgspec.DecodeError, UnicodeError, RecursionError)


def decode_file_message(line: bytes) -> FileMessage:
    """Return the message that one `line` of an input file encodes. Raises `InvalidMessageError`."""
    try:
        return _parse_file_message(line)
    except _JSON_ERRORS as error:
        is_utf8 = line.decode(errors="ignore").encode() == line
        raise _translate_json_error(error if is_utf8 else UnicodeError()) from None


def try_decode_file_messages(lines: list[bytes]) -> list[FileMessage] | None:
    """Return the message on each of `lines`, or None if any line is invalid."""
    try:
        # msgspec's `decode_lines` is no faster, and would accept two messages on one line.
        return list(map(_parse_file_message, lines))
    except _JSON_ERRORS:
        return None


def parse_json_message[T](parse: Callable[[bytes], T], data: bytes) -> T:
    """Return `parse(data)`. Raises `InvalidMessageError` if `data` is too large or `parse` rejects it."""
    if len(data) > MAX_MESSAGE_BYTES:
        raise build_too_large_error()
    try:
        return parse(data)
    except _JSON_ERRORS as error:
        raise _translate_json_error(error) from None


def extract_fields(data: bytes, field_names: frozenset[str]) -> dict[str, Any]:
    """Return the non-null fields of the JSON object `data` that are in `field_names`, by snake_case name.

    Keys may be snake_case or camelCase. Raises `InvalidMessageError` if both spellings of a field have
    different values. JSON errors propagate, for `parse_json_message` to translate.
    """
    try:
        document = _parse_object(data)
    except msgspec.DecodeError:
        # JavaScript writes a lone surrogate where it truncated a string.
        document = _parse_object(_LONE_SURROGATE.sub(lambda match: match[1] or rb"\ufffd", data))
    fields: dict[str, Any] = {}
    for key, name in _match_keys_to_fields(tuple(document), field_names):
        if (value := document[key]) is not None and fields.setdefault(name, value) != value:
            raise InvalidMessageError("invalid_field", f"{name} is given in two spellings, which differ")
    return fields


@lru_cache(maxsize=64)
def _match_keys_to_fields(keys: tuple[str, ...], field_names: frozenset[str]) -> list[tuple[str, str]]:
    """Return `(key, field name)` for each of `keys` whose snake_case form is in `field_names`."""
    return [
        (key, name) for key in keys if (name := _CAMEL_CASE_BOUNDARY.sub("_", key).lower()) in field_names
    ]


def _translate_json_error(error: Exception) -> InvalidMessageError:
    """Return the `InvalidMessageError` with the dead-letter reason and detail for a parser's `error`."""
    if isinstance(error, msgspec.ValidationError):
        return InvalidMessageError("invalid_field", str(error))
    if isinstance(error, RecursionError):
        return InvalidMessageError("invalid_json", "nested too deeply")
    return InvalidMessageError("invalid_json", "not UTF-8" if isinstance(error, UnicodeError) else str(error))
