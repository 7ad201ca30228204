"""Distinguishes a provider outage from isolated failed calls."""

import logging
from typing import Final

from afterword.clock import Clock
from afterword.judge.provider import RateLimitError, TransientError
from afterword.logs import RateLimitedLogger

_FAILURE_THRESHOLD: Final = 3
_RATE_LIMIT_GRACE_S: Final = 300

_log = RateLimitedLogger(logging.getLogger(__name__))


class CircuitBreaker:
    """Opens after `_FAILURE_THRESHOLD` consecutive failed calls, and closes at the next successful call."""

    def __init__(self, clock: Clock) -> None:
        self.open_reason = ""
        """The message of the latest error while the breaker is open. Empty while it is closed."""
        self._clock = clock
        self._failure_count = 0
        self._first_failure_s: float | None = None

    @property
    def outage_duration_s(self) -> float:
        """The time since the first of the consecutive failures, or 0 if the latest call succeeded."""
        return 0 if self._first_failure_s is None else self._clock.monotonic_s() - self._first_failure_s

    def record_success(self) -> None:
        """Close the breaker and reset the failure count."""
        self.open_reason, self._failure_count, self._first_failure_s = "", 0, None

    def record_failure(self, error: TransientError) -> None:
        """Count and log `error`. A `RateLimitError` counts only after `_RATE_LIMIT_GRACE_S` of failures."""
        if self._first_failure_s is None:
            self._first_failure_s = self._clock.monotonic_s()
        if isinstance(error, RateLimitError) and self.outage_duration_s < _RATE_LIMIT_GRACE_S:
            return
        self._failure_count += 1
        if self._failure_count >= _FAILURE_THRESHOLD:
            self.open_reason = str(error)
        _log.warning(f"the judge is {'paused' if self.open_reason else 'failing'}: {error}")
