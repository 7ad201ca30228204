"""The sequential test that regression and drift alerts share: when an alert fires, and when it resolves."""

from collections.abc import Sequence
from math import exp, sqrt
from typing import Final, Literal, Self

from msgspec import field

from afterword.alerting.e_values import LAMBDAS, Arms
from afterword.clock import DAY_MS
from afterword.model.series import Scorer, SeriesKey
from afterword.model.stored import StoredRecord, StoredValue
from afterword.scoring.statistics import MAX_EXAMPLES, ZERO_MOMENTS, SessionMoments

FALSE_ALARM_PERIOD_MS: Final = 30 * DAY_MS
"""The period for which the bound on false alarms is stated."""

_MAX_LOG_GROWTH: Final = 200
_MAX_E_VALUE: Final = 1e100
_MIN_RATE_DIFFERENCE: Final = 0.01
_RESOLVE_LOG_LIKELIHOOD_RATIO: Final = 9
# The onset of a drop is estimated from the log growth at this index of LAMBDAS.
_ONSET_LAMBDA_INDEX: Final = 1

AlertState = Literal["firing", "resolved"]


class ComparisonKey(StoredValue, frozen=True, order=True, cache_hash=True):
    """A series key without its agent and release. Releases are compared on series with equal keys."""

    slice: str
    scenario: str
    scorer: Scorer

    @classmethod
    def from_series(cls, series: SeriesKey) -> Self:
        """Return the key under which `series` is compared with other releases."""
        return cls(series.slice, series.scenario, series.scorer)


class CusumState(StoredRecord):
    """Page's CUSUM statistic, with the totals of the windows since it was last 0.

    `since_ms`, the start of the first of those windows, estimates when a change began.
    """

    score: float = 0.0
    since_ms: int = 0
    candidate: SessionMoments = ZERO_MOMENTS
    baseline: SessionMoments = ZERO_MOMENTS

    def add_window(self, start_ms: int, score: float, arms: Arms) -> None:
        """Add the `score` and the `arms` of the window at `start_ms`."""
        self.score += score
        self.since_ms = self.since_ms or start_ms
        self.candidate += arms.candidate
        self.baseline += arms.baseline

    def compute_z_score(self) -> float | None:
        """Return the two-proportion z statistic over rows, or None if all rows have the same result.

        It is corrected neither for correlation within sessions nor for repeated testing.
        """
        candidate, baseline = self.candidate, self.baseline
        pooled_rate = (candidate.failed + baseline.failed) / (candidate.judged + baseline.judged)
        variance = pooled_rate * (1 - pooled_rate) * (1 / candidate.judged + 1 / baseline.judged)
        difference = candidate.failed / candidate.judged - baseline.failed / baseline.judged
        return difference / sqrt(variance) if variance else None


class SequentialTest(StoredRecord):
    """An anytime-valid test for a rise in one series' failure rate.

    It fires when its e-value reaches a threshold, and resolves when a CUSUM test finds no difference left.
    """

    e_values: list[float]
    """One for each of `LAMBDAS`."""
    fired_ms: int = 0
    """The start of the window in which it fired, or 0 unless it is firing."""
    degradation: CusumState = field(default_factory=CusumState)
    """The windows since the estimated onset of the drop."""
    recovery: CusumState = field(default_factory=CusumState)
    """While it is firing, the windows since the estimated end of the drop."""
    examples: list[str] = []
    """The `trace_id`s of recent failures."""

    @classmethod
    def from_e_value(cls, initial_e_value: float) -> Self:
        """Return a test without data whose e-value is `initial_e_value`."""
        return cls([initial_e_value] * len(LAMBDAS))

    @property
    def e_value(self) -> float:
        """The mean of `e_values`, which an alert row reports as `evidence`."""
        return sum(self.e_values) / len(self.e_values)

    def add_window(
        self,
        start_ms: int,
        log_growths: Sequence[float],
        restart_increment: float,
        arms: Arms,
        examples: list[str],
    ) -> None:
        """Update the test with the window at `start_ms`, which must have sessions in both `arms`.

        Each e-value is increased by `restart_increment`, and then grows by its element of `log_growths`.
        """
        self.e_values = [
            min((e_value + restart_increment) * exp(min(log_growth, _MAX_LOG_GROWTH)), _MAX_E_VALUE)
            for e_value, log_growth in zip(self.e_values, log_growths, strict=True)
        ]
        self.examples = [*examples, *self.examples][:MAX_EXAMPLES]
        if self.fired_ms:
            self._update_recovery(start_ms, arms)
            return
        if self.degradation.score <= 0:
            self.degradation = CusumState()
        self.degradation.add_window(start_ms, log_growths[_ONSET_LAMBDA_INDEX], arms)

    def get_next_state(self, threshold: float) -> AlertState | None:
        """Return the state that the alert must change to, or None. It fires at an e-value of `threshold`."""
        if self.fired_ms:
            return "resolved" if self.recovery.score >= _RESOLVE_LOG_LIKELIHOOD_RATIO else None
        return "firing" if self.e_value >= threshold else None

    def _update_recovery(self, start_ms: int, arms: Arms) -> None:
        """Add to `recovery` the log likelihood ratio of "no difference" to the difference observed so far.

        The ratio is that of the window's `arms`, in the normal approximation.
        """
        (candidate, baseline), degradation = arms, self.degradation
        observed = degradation.candidate.mean_failure_rate - degradation.baseline.mean_failure_rate
        pooled = degradation.candidate + degradation.baseline
        smoothed_count = 2 + pooled.session_count
        variance = (1 + pooled.rate_square_sum) / smoothed_count - (
            (1 + pooled.rate_sum) / smoothed_count
        ) ** 2
        standard_error = sqrt(
            variance * (1 / degradation.candidate.session_count + 1 / degradation.baseline.session_count)
        )
        # A test tends to fire when noise inflates the difference. Compared with that estimate, the true
        # difference would look like none, so the estimate is shrunk.
        difference = max(_MIN_RATE_DIFFERENCE, observed / 2, observed - 2 * standard_error)
        session_count = candidate.session_count + baseline.session_count
        precision = candidate.session_count * baseline.session_count / session_count / variance
        log_likelihood_ratio = (
            precision
            * difference
            * (difference / 2 - candidate.mean_failure_rate + baseline.mean_failure_rate)
        )
        self.recovery.add_window(start_ms, log_likelihood_ratio, arms)
        if self.recovery.score <= 0:
            degradation.add_window(start_ms, 0, Arms(self.recovery.candidate, self.recovery.baseline))
            self.recovery = CusumState()
