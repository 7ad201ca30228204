"""The injectable clock, and the parsing and formatting of timestamps."""

import time
from datetime import UTC, datetime
from typing import Final, Protocol

from pydantic import TypeAdapter, ValidationError

from afterword.errors import AfterwordError
from afterword.model.limits import MAX_TIME_MS, MIN_PLAUSIBLE_TIME_MS

HOUR_MS: Final = 3_600_000
DAY_MS: Final = 24 * HOUR_MS


class Clock(Protocol):
    """The source of processing time. The dataflow reads no other, so that a test can simulate time."""

    def now_ms(self) -> int:
        """Return the wall-clock time, in milliseconds since the epoch."""

    def monotonic_s(self) -> float:
        """Return a time in seconds that never decreases, for measuring durations."""


def now_ms() -> int:
    """Return the system's wall-clock time, in milliseconds since the epoch."""
    return time.time_ns() // 1_000_000


class SystemClock:
    """The operating system's clock."""

    now_ms = staticmethod(now_ms)
    monotonic_s = staticmethod(time.monotonic)


SYSTEM_CLOCK: Final[Clock] = SystemClock()


def format_rfc3339(time_ms: int) -> str:
    """Return `time_ms` as an RFC 3339 timestamp in UTC."""
    timestamp = datetime.fromtimestamp(time_ms / 1000, UTC)
    return timestamp.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def parse_time_ms(text: str | None) -> int:
    """Parse RFC 3339, a date, or epoch seconds or milliseconds. The zone defaults to UTC, and None is now.

    Raises `AfterwordError` for any other text.
    """
    if text is None:
        return now_ms()
    try:
        timestamp = TypeAdapter(datetime).validate_python(text.strip())
    except ValidationError:
        timestamp = None
    time_ms = round(timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp() * 1000) if timestamp else 0
    # Before 1973 a number is far more likely a year, or a date without its hyphens.
    if not MIN_PLAUSIBLE_TIME_MS <= time_ms < MAX_TIME_MS:
        raise AfterwordError(f"{text!r} is not a time: write it like 2027-01-31T12:00:00Z")
    return time_ms
