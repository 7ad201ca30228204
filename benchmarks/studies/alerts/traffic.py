"""Synthetic traffic. Sessions with each number of failures are Poisson, so an hour takes few samples."""

from bisect import bisect
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from math import comb, exp, lgamma, log, pi, prod, sin, sqrt

from afterword.alerting.sequential import ComparisonKey
from afterword.model.series import Scorer
from afterword.scoring.statistics import SeriesStatistics, SessionMoments

HOUR_COUNT = 720
RAMP_SHARES = ((0, 0.05), (24, 0.1), (48, 0.25), (96, 0.5))
COMPARISON_KEY = ComparisonKey("all", "", Scorer("response", "v1", "model"))


def sample_poisson(rng, mean):
    """Return a Poisson-distributed count with `mean`."""
    min_count, cumulative = _build_poisson_table(mean)
    return min_count + bisect(cumulative, rng.random())


@cache
def _build_poisson_table(mean):
    """Return the lowest plausible count for `mean`, and the cumulative probabilities from that count on."""
    radius = 7 * sqrt(mean) + 7
    counts = range(max(0, int(mean - radius)), int(mean + radius))
    return counts[0], list(accumulate(exp(count * log(mean) - mean - lgamma(count + 1)) for count in counts))


@cache
def compute_failure_distribution(turn_count, pass_rate, correlation=0.3):
    """Return the beta-binomial probabilities that 0, 1, 2... of a session's `turn_count` turns fail."""
    step = correlation / (1 - correlation)

    def compute_rising_factorial(start, length):
        return prod(start + step * index for index in range(length))

    return [
        comb(turn_count, failed)
        * compute_rising_factorial(1 - pass_rate, failed)
        * compute_rising_factorial(pass_rate, turn_count - failed)
        / compute_rising_factorial(1, turn_count)
        for failed in range(turn_count + 1)
    ]


def sample_sessions(rng, mean_sessions, turn_count, pass_rate):
    """Return the moments of a Poisson number of sessions (mean `mean_sessions`) of `turn_count` turns."""
    total = SessionMoments()
    for (min_count, cumulative), session in _build_session_tables(mean_sessions, turn_count, pass_rate):
        if session_count := min_count + bisect(cumulative, rng.random()):
            total += session * session_count
    return total


@cache
def _build_session_tables(mean_sessions, turn_count, pass_rate):
    """Return, for each number of failed turns, the Poisson table of such sessions and the moments of one."""
    return [
        (_build_poisson_table(mean_sessions * probability), SessionMoments.from_session(turn_count, failed))
        for failed, probability in enumerate(compute_failure_distribution(turn_count, pass_rate))
    ]


def build_statistics(moments):
    """Return `moments` as a single stratum, which is how the test treats a window with a constant split."""
    return SeriesStatistics({(1.0, 0): moments})


def compute_relative_volume(hour):
    """Return the traffic in `hour` relative to the daily mean."""
    return 1 + 0.6 * sin(2 * pi * (hour % 24) / 24)


def apply_daily_cycle(pass_rate, hour):
    """Return the pass rate in `hour`. It varies by ±3 points around 89%, out of phase with the volume."""
    return 1 - (1 - pass_rate) * (1 + 0.27 * sin(2 * pi * (hour % 24 + 6) / 24))


@dataclass(frozen=True)
class Rollout:
    """The traffic of one slice that a canary and its baseline serve."""

    baseline_pass_rate: float = 0.89
    canary_pass_rate: float = 0.89
    regressed_hours: range = range(HOUR_COUNT)
    """Outside these hours, the canary has the baseline's pass rate."""
    shares: tuple = ((0, 0.5),)
    """Each hour at which the canary's traffic share changes, with the new share."""
    shared_drop: float = 0.0
    """The drop in both arms' pass rates from hour 96 on."""
    turns_per_session: int = 1
    turns_per_day: float = 1000

    def generate_hours(self, rng, start_hour=0, end_hour=HOUR_COUNT):
        """Yield each hour with the sampled moments of the canary and of the baseline."""
        for hour, (canary, baseline) in enumerate(self._list_parameters()[start_hour:end_hour], start_hour):
            yield hour, sample_sessions(rng, *canary), sample_sessions(rng, *baseline)

    @cache  # noqa: B019
    def _list_parameters(self):
        """Return `_compute_parameters` for every hour."""
        return [self._compute_parameters(hour) for hour in range(HOUR_COUNT)]

    def _compute_parameters(self, hour):
        """Return the arguments of `sample_sessions` for the canary and for the baseline in `hour`."""
        turn_count = self.turns_per_session
        mean_sessions = self.turns_per_day / 24 / turn_count * compute_relative_volume(hour)
        share = next(share for since_hour, share in reversed(self.shares) if since_hour <= hour)
        canary_pass_rate = self.canary_pass_rate if hour in self.regressed_hours else self.baseline_pass_rate
        drop = self.shared_drop * (hour >= 96)
        return (
            (mean_sessions * share, turn_count, apply_daily_cycle(canary_pass_rate - drop, hour)),
            (
                mean_sessions * (1 - share),
                turn_count,
                apply_daily_cycle(self.baseline_pass_rate - drop, hour),
            ),
        )
