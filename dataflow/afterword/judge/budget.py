"""The judge's daily spending limit."""

from pathlib import Path
from typing import Final

from afterword.clock import DAY_MS, SYSTEM_CLOCK, Clock
from afterword.state.files import DailySpend, read_json_file, write_json_file

_WRITE_AHEAD_FRACTION: Final = 0.01
_MOVING_AVERAGE_CALLS: Final = 100
_OVERRUN_TOLERANCE: Final = 1.005
# A request without a known price reserves this multiple of the average cost.
_UNKNOWN_COST_FACTOR: Final = 4


class Budget:
    """Limits the judge's spend in a UTC day to `daily_usd`, and persists the spend in `file`.

    Each call in flight reserves its maximum cost, so only the last call can exceed the limit. The persisted
    amount is written ahead of the actual spend and is trusted at start-up, so a crash loop cannot overspend.
    Only the executor's event loop modifies a budget, except for `daily_usd`.
    """

    def __init__(self, daily_usd: float, file: Path, clock: Clock = SYSTEM_CLOCK) -> None:
        self.daily_usd = daily_usd
        self.average_call_usd = 0.0
        """The moving average of the cost of one request. 0 until a call has succeeded."""
        self._file = file
        self._clock = clock
        self._spend = read_json_file(file, DailySpend) or DailySpend()
        self._persisted_usd = self._spend.usd
        self._reserved_usd = 0.0
        self._in_flight_count = self._averaged_call_count = 0

    def reserve_cost(self, max_cost_usd: float | None, request_count: int = 1) -> float | None:
        """Reserve `max_cost_usd` for a call and return the amount, or return None if the budget is too low.

        If `max_cost_usd` is None, the amount is estimated. Follow each reservation with `commit_cost`.
        """
        self._reset_if_new_day()
        # Without an average, as after each restart, a crash must forfeit the maximum cost.
        expected_request_usd = self.average_call_usd or (max_cost_usd or 0) / request_count
        if max_cost_usd is None:
            estimated_usd = _UNKNOWN_COST_FACTOR * self.average_call_usd * request_count
            max_cost_usd = estimated_usd if self._averaged_call_count else self.daily_usd
        allocated_usd = self._spend.usd + self._reserved_usd
        projected_usd = allocated_usd + self.average_call_usd * request_count
        if allocated_usd >= self.daily_usd or projected_usd > self.daily_usd * _OVERRUN_TOLERANCE:
            return None
        self._reserved_usd += max_cost_usd
        self._in_flight_count += request_count
        expected_spend_usd = self._spend.usd + self._in_flight_count * expected_request_usd
        if expected_spend_usd >= self._persisted_usd:
            self._persist_spend(expected_spend_usd + self.daily_usd * _WRITE_AHEAD_FRACTION)
        return max_cost_usd

    def commit_cost(
        self, reserved_usd: float, cost_usd: float, request_count: int = 1, *, succeeded: bool = True
    ) -> None:
        """Release `reserved_usd` and charge `cost_usd`, which updates the average if the call `succeeded`."""
        self._reset_if_new_day()
        self._in_flight_count -= request_count
        self._reserved_usd = self._reserved_usd - reserved_usd if self._in_flight_count else 0.0
        self._spend.usd += cost_usd
        if succeeded:
            self._averaged_call_count = min(self._averaged_call_count + 1, _MOVING_AVERAGE_CALLS)
            deviation_usd = cost_usd / request_count - self.average_call_usd
            self.average_call_usd += deviation_usd / self._averaged_call_count
        if self._spend.usd > self._persisted_usd:
            self._persist_spend(self._spend.usd)

    @property
    def last_charged_batch_key(self) -> str:
        """The key of the most recent batch that was passed to `charge_batch`."""
        return self._spend.last_batch

    def charge_batch(self, batch_key: str, cost_usd: float, average_call_usd: float | None) -> None:
        """Charge `cost_usd` for a finished batch, and persist it atomically with `batch_key`.

        Nothing is written ahead for a batch, because the journal holds its reservation across a crash.
        """
        self._reset_if_new_day()
        self._spend.usd += cost_usd
        self._spend.last_batch = batch_key
        self.average_call_usd = average_call_usd or self.average_call_usd
        self._persist_spend(self._spend.usd)

    def has_reservations(self) -> bool:
        """Return True if calls are in flight, so that a refused `reserve_cost` may succeed when they end."""
        return bool(self._in_flight_count)

    def get_remaining_usd(self) -> float:
        """Return today's unspent amount, ignoring reservations. Any thread may call this."""
        spent_usd = self._spend.usd if self._spend.day >= self._clock.now_ms() // DAY_MS else 0.0
        return max(0.0, self.daily_usd - spent_usd)

    def close(self) -> None:
        """Persist the spend without its write-ahead margin. Calls in flight count, as they may be billed."""
        self._persist_spend(self._spend.usd + self._in_flight_count * self.average_call_usd)

    def _reset_if_new_day(self) -> None:
        """Reset the spend to 0 if a later UTC day has begun."""
        if (today := self._clock.now_ms() // DAY_MS) > self._spend.day:
            self._spend, self._persisted_usd = DailySpend(today), 0.0

    def _persist_spend(self, spend_usd: float) -> None:
        """Write `spend_usd` to the file as the current day's spend."""
        write_json_file(self._file, DailySpend(self._spend.day, spend_usd, self._spend.last_batch))
        self._persisted_usd = spend_usd
