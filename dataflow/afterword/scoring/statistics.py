"""Sufficient statistics for the sequential tests. A session counts once, in the window in which it closes."""

from enum import IntEnum
from functools import lru_cache
from typing import Final

from msgspec import Struct

from afterword.model.series import SeriesKey
from afterword.model.stored import StoredRecord, StoredValue

MAX_EXAMPLES: Final = 5
"""The maximum number of example `trace_id`s in an alert."""
SLOTS_PER_WINDOW: Final = 12
"""A window's sessions are grouped into slots by start time, so that it can be split at a rollout step.

Grouping by close time would bias the test: just after a step, only the short sessions of the release whose
traffic share grew have closed.
"""
EARLIEST_SLOT: Final = -4 * SLOTS_PER_WINDOW
"""The slot of every session that started four or more windows before the window in which it closes."""

# Failure rates are rounded to multiples of this value, so that their sums are exact in any order.
_RATE_RESOLUTION: Final = 2.0**-30


class ScorerGroup(IntEnum):
    """Scorers whose scores for a window are complete at the same time.

    Each group is tested separately, so a judge outage does not delay the alerts on checks.
    """

    CHECKS = 0
    RESPONSES = 1
    LABELS = 2
    OUTCOMES = 3

    @property
    def is_judged(self) -> bool:
        """Whether the group's scores come from the judge."""
        return self in (ScorerGroup.RESPONSES, ScorerGroup.OUTCOMES)


class WindowSchedule(Struct, frozen=True):
    """Computes window boundaries, session gaps, and the time at which a window's scores are complete."""

    window_ms: int
    idle_ms: int
    horizon_ms: int

    def get_window_start_ms(self, time_ms: int) -> int:
        """Return the start of the window that contains `time_ms`."""
        return time_ms - time_ms % self.window_ms

    def get_session_gap_ms(self, group: ScorerGroup) -> int:
        """Return the idle time that closes a session in `group`. It is longer for outcomes, being sparser."""
        return self.idle_ms * (4 if group is ScorerGroup.OUTCOMES else 1)

    def get_completion_ms(self, group: ScorerGroup, start_ms: int) -> int:
        """Return when `group` has all scores of the sessions that closed in the window at `start_ms`.

        The result is a window boundary: groups that depend on outcomes add the horizon, rounded up.
        """
        horizon_windows = -(-self.horizon_ms // self.window_ms) if group >= ScorerGroup.LABELS else 0
        return start_ms + (1 + horizon_windows) * self.window_ms


class SessionMoments(StoredValue, frozen=True):
    """Unweighted sums over sessions: of their failure rates, and of their judged and failed rows."""

    session_count: float = 0
    rate_sum: float = 0
    """The sum of the sessions' failure rates."""
    rate_square_sum: float = 0
    """The sum of the squares of the sessions' failure rates."""
    judged: float = 0
    """The number of scored rows."""
    failed: float = 0
    """The number of failed rows."""

    @staticmethod
    @lru_cache(maxsize=4096)
    def from_session(judged: int, failed: int) -> "SessionMoments":
        """Return the moments of one session with `judged` scored rows, of which `failed` failed."""
        rate = failed / judged
        return SessionMoments(
            session_count=1,
            rate_sum=round(rate / _RATE_RESOLUTION) * _RATE_RESOLUTION,
            rate_square_sum=round(rate**2 / _RATE_RESOLUTION) * _RATE_RESOLUTION,
            judged=judged,
            failed=failed,
        )

    @property
    def mean_failure_rate(self) -> float:
        """The mean of the sessions' failure rates. Requires at least one session."""
        return self.rate_sum / self.session_count

    def __add__(self, other: "SessionMoments") -> "SessionMoments":
        """Return the moments of the sessions of both operands."""
        return SessionMoments(
            session_count=self.session_count + other.session_count,
            rate_sum=self.rate_sum + other.rate_sum,
            rate_square_sum=self.rate_square_sum + other.rate_square_sum,
            judged=self.judged + other.judged,
            failed=self.failed + other.failed,
        )

    def __mul__(self, factor: float) -> "SessionMoments":
        """Return the moments with every session counted `factor` times."""
        return SessionMoments(
            session_count=self.session_count * factor,
            rate_sum=self.rate_sum * factor,
            rate_square_sum=self.rate_square_sum * factor,
            judged=self.judged * factor,
            failed=self.failed * factor,
        )


ZERO_MOMENTS: Final = SessionMoments()

MomentsByStratum = dict[tuple[float, int], SessionMoments]
"""Moments by the sessions' sampling weight and the slot in which they started."""


class SeriesStatistics(StoredRecord):
    """The session moments and example failures of one series in one window."""

    strata: MomentsByStratum = {}
    examples: list[str] = []
    """The lowest `trace_id`s of failed rows, which makes the selection independent of arrival order."""

    def add_moments(self, weight: float, slot: int, moments: SessionMoments) -> None:
        """Add `moments` to the stratum of sessions with sampling weight `weight` that started in `slot`."""
        existing = self.strata.get((weight, slot))
        self.strata[weight, slot] = moments if existing is None else existing + moments

    def add_examples(self, trace_ids: list[str]) -> None:
        """Add `trace_ids` to the examples, and keep the lowest `MAX_EXAMPLES`."""
        self.examples = sorted({*self.examples, *trace_ids})[:MAX_EXAMPLES]

    def merge(self, other: "SeriesStatistics") -> None:
        """Add the moments and examples of `other` to this record."""
        for (weight, slot), moments in other.strata.items():
            self.add_moments(weight, slot, moments)
        if other.examples:
            self.add_examples(other.examples)

    def sum_strata(self) -> SessionMoments:
        """Return the moments of all strata together."""
        return sum(self.strata.values(), ZERO_MOMENTS)


StatisticsByWindow = dict[tuple[ScorerGroup, int, SeriesKey], SeriesStatistics]
"""Statistics by scorer group, window start and series."""
