"""Samples the sessions that the judge sees, and adapts the rates to its budget and its queue."""

from collections.abc import Mapping
from math import ceil, log2
from typing import Final, Literal

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from afterword.clock import DAY_MS
from afterword.model.activation import Activation

# This fraction of the budget is released evenly over the day. The rest is available for a burst at any time.
_PACED_BUDGET_FRACTION: Final = 0.8
_MAX_HALVINGS: Final = 12


class AdaptiveSamplingController(Struct):
    """Lowers the sampling rates while the budget or the queue can't sustain them.

    The factor depends only on earlier samples, and each row keeps the weight that it was sampled with, so
    pass rates stay unbiased.
    """

    queue_limit: float
    calls_per_sample: int = 1
    rate_factor: float = 1.0
    """A power of two, so that a window has few distinct weights."""
    limiting_resource: Literal["budget", "queue"] | None = None
    _queue_length: int = 0
    _call_usd: float = 0.0
    _available_usd: float = 0.0
    _throttle_threshold_usd: float = 0.0

    def update(
        self, *, queue_length: int, call_usd: float, remaining_usd: float, daily_usd: float, clock_ms: int
    ) -> None:
        """Recompute `rate_factor` from the queue's length, the cost of a call and the remaining budget."""
        day_fraction_left = 1 - clock_ms % DAY_MS / DAY_MS
        self._queue_length, self._call_usd = queue_length, call_usd
        self._available_usd = remaining_usd - _PACED_BUDGET_FRACTION * daily_usd * day_fraction_left
        self._throttle_threshold_usd = daily_usd * (0.01 + 0.09 * day_fraction_left)
        self._adjust_rate_factor()

    def record_sample(self) -> None:
        """Account for one sampled row at once, since one batch can hold more than a small budget pays for."""
        self._queue_length += self.calls_per_sample
        self._adjust_rate_factor()

    def _adjust_rate_factor(self) -> None:
        """Halve the factor as the available budget falls or the queue grows.

        This needs no traffic forecast.
        """
        available_usd = self._available_usd - self._queue_length * self._call_usd
        budget_halvings = (
            ceil(3 * log2(self._throttle_threshold_usd / available_usd))
            if available_usd > 0
            else _MAX_HALVINGS
        )
        queue_halvings = ceil(4 * (self._queue_length / self.queue_limit - 1))
        halvings = max(0, min(max(budget_halvings, queue_halvings), _MAX_HALVINGS))
        self.rate_factor = 0.5**halvings
        self.limiting_resource = (
            None if not halvings else "budget" if budget_halvings >= queue_halvings else "queue"
        )


class Sampler(Struct, frozen=True, kw_only=True):
    """Samples a session if its fixed hash in [0, 1) is below the rate.

    So a session is judged whole or not at all, and a lower rate samples a subset of a higher rate's sample.
    """

    default_rate: float
    rates: Mapping[str, float] = {}
    """By slice or scenario. A slice's rate overrides a scenario's."""
    salt: str = ""
    controller: AdaptiveSamplingController | None = None

    def sample(self, activation: Activation, scenario: str = "") -> float:
        """Return the weight of `activation`, which is one over its rate if it is sampled, and otherwise 0."""
        rate = self.rates.get(activation.slice, self.rates.get(scenario, self.default_rate))
        if controller := self.controller:
            rate *= controller.rate_factor
        if rate == 1 or compute_sample_hash(self.salt, activation.published_session_id) < rate:
            if controller:
                controller.record_sample()
            return 1 / rate
        return 0.0


def compute_sample_hash(salt: str, session_id: str) -> float:
    """Return a uniform number in [0, 1) that is fixed for a session and a salt."""
    return xxh3_64_intdigest(f"{salt}\0{session_id}".encode()) / 2**64
