"""Limits calls to the rate that the provider allows, which is estimated from its rejections alone."""

from math import inf
from typing import Final

from afterword.clock import Clock

_MAX_RETRY_AFTER_S: Final = 300
_SLOW_START_RATE: Final = 4
_SLOW_START_OVERSHOOT_FACTOR: Final = 0.7
_MIN_RATE: Final = 0.05
_DECREASE_FRACTION: Final = 0.15
_MIN_RECOVERY_S: Final = 15
_MIN_RECOVERY_CALLS: Final = 60


class AdaptiveRateLimiter:
    """Controls the number of calls per second as TCP CUBIC controls a congestion window.

    The rate is unlimited until the first rejection. It then doubles each second (slow start) until the next.
    After that each rejection decreases it, and it follows a cubic curve that plateaus at the rejected rate
    and then accelerates. This works for limits on requests and on tokens, and for a shared account.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._rate = inf
        self._plateau_rate: float | None = None
        """The rate at the latest rejection. None during slow start."""
        self._saturated_s = 0.0
        """How long calls have been limited since the latest rejection. Idle time does not raise the rate."""
        self._calls_since_rejection = 0
        self._last_rejection_s = self._next_call_s = -inf

    def get_delay_s(self) -> float:
        """Return the time until the next call may start, or 0 if it may start now."""
        return max(0.0, self._next_call_s - self._clock.monotonic_s())

    def record_call(self) -> float:
        """Record that a call starts now, and return its start time for `record_rejection`."""
        now_s, interval_s = self._clock.monotonic_s(), 1 / self._rate
        if now_s < self._next_call_s + interval_s:
            self._saturated_s += interval_s
            self._rate = self._compute_rate()
        # Measured from when the call was due, so that a late timer does not lower the rate.
        self._next_call_s = max(self._next_call_s, now_s - interval_s / 2) + interval_s
        self._calls_since_rejection += 1
        return now_s

    def record_rejection(self, call_start_s: float, retry_after_s: float) -> None:
        """Delay calls by `retry_after_s` and lower the rate, as the call at `call_start_s` was rejected."""
        now_s = self._clock.monotonic_s()
        self._next_call_s = max(self._next_call_s, now_s + min(retry_after_s or 1, _MAX_RETRY_AFTER_S))
        if call_start_s < self._last_rejection_s:  # The call was in flight before the latest decrease.
            return
        # If even a single call is rejected, the rate is not the cause.
        if self._rate == inf or self._calls_since_rejection <= 1:
            self._plateau_rate = None
        else:
            factor = 1 if self._plateau_rate else _SLOW_START_OVERSHOOT_FACTOR
            self._plateau_rate = max(_MIN_RATE, self._rate * factor)
        self._last_rejection_s, self._saturated_s, self._calls_since_rejection = now_s, 0.0, 0
        self._rate = self._compute_rate()

    def _compute_rate(self) -> float:
        """Return the calls per second at `_saturated_s` on the slow-start curve or the cubic curve."""
        if not self._plateau_rate:
            return _SLOW_START_RATE * 2**self._saturated_s
        recovery_s = max(_MIN_RECOVERY_S, _MIN_RECOVERY_CALLS / self._plateau_rate)
        return self._plateau_rate * (1 + _DECREASE_FRACTION * (self._saturated_s / recovery_s - 1) ** 3)
