"""The normalization, redaction and validation that all input formats share."""

from collections.abc import Callable
from typing import Final
from unicodedata import normalize

from msgspec import Struct

from afterword.model.limits import (
    MAX_CLOCK_SKEW_MS,
    MAX_MESSAGE_BYTES,
    MAX_NAME_LENGTH,
    MIN_PLAUSIBLE_TIME_MS,
)
from afterword.redaction import Redactor

# Any date from 2001 on, in epoch seconds, lies between this and `MIN_PLAUSIBLE_TIME_MS`.
_MIN_EPOCH_SECONDS: Final = 10**9
_NAME_CACHE_SIZE: Final = 4096


class InvalidMessageError(Exception):
    """A message can't be decoded. `reason` and `detail` go into its dead letter, so they never quote it."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


class AttributeKeys(Struct, frozen=True):
    """The attributes under which a trace names its session, release and slice."""

    session: str = "session_id"
    release: str = "release"
    slice: str = "slice"


class _NameCache(dict[str, str]):
    """Maps a raw name to its trimmed, Unicode-normalized, redacted and truncated form, computed on a miss."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor

    def __missing__(self, raw_name: str) -> str:
        name = self._redactor(normalize("NFC", raw_name.strip()))[:MAX_NAME_LENGTH]
        if len(self) >= _NAME_CACHE_SIZE:
            self.clear()
        if len(raw_name) <= MAX_NAME_LENGTH:
            self[raw_name] = name
        return name


class InputSanitizer:
    """Normalizes and redacts the names, ids and texts of any input. Nothing from outside bypasses it."""

    def __init__(self, attribute_keys: AttributeKeys, redactor: Redactor) -> None:
        self.attribute_keys = attribute_keys
        self.redactor = redactor
        self.sanitize_name: Callable[[str], str] = _NameCache(redactor).__getitem__
        """Returns the canonical form of a release, slice, tool or other name. A blank name becomes empty."""

    def resolve_dimension(
        self, in_record: str | None, in_message: str | None, default: str = "default"
    ) -> str:
        """Return the release or slice: the record's, else the message's, or `default` if both are blank."""
        return self.sanitize_name(in_record or "") or self.sanitize_name(in_message or "") or default

    def sanitize_session_id(self, session_id: str) -> str:
        """Return `session_id` within the length limit, as a pseudonym if it holds personal data."""
        return session_id and self.redactor.pseudonymize(session_id)[:MAX_NAME_LENGTH]


def validate_timestamp(time_ms: int, field_name: str, clock_ms: int) -> None:
    """Raise `InvalidMessageError` if `time_ms` is missing, in seconds, or far ahead of `clock_ms`."""
    if time_ms <= 0:
        raise InvalidMessageError("invalid_field", f"{field_name} is missing or negative")
    if _MIN_EPOCH_SECONDS <= time_ms < MIN_PLAUSIBLE_TIME_MS:
        raise InvalidMessageError("invalid_field", f"{field_name} looks like seconds, not milliseconds")
    if time_ms > clock_ms + MAX_CLOCK_SKEW_MS:
        raise InvalidMessageError("invalid_field", f"{field_name} is more than a day in the future")


def build_too_large_error() -> InvalidMessageError:
    """Return the error for a message of over `MAX_MESSAGE_BYTES`."""
    return InvalidMessageError("too_large", f"over {MAX_MESSAGE_BYTES} bytes")
