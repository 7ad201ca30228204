"""Power analysis: the sample that the regression test needs to detect a drop, from its e-value's growth."""

from collections.abc import Callable
from math import ceil, exp, expm1, floor, inf, log, log10, sqrt
from statistics import NormalDist, fmean
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from afterword.alerting.canary import TwoSampleTest
from afterword.alerting.e_values import ALPHA, clip_lambdas, compute_two_sample_log_growth
from afterword.scoring.statistics import SessionMoments

POWER: Final = 0.8
"""The probability with which a planned sample detects the drop in time."""

_WINDOWS_PER_DAY: Final = 24
_POWER_QUANTILE: Final = NormalDist().inv_cdf(POWER)


class DetectionGoal(Struct, frozen=True, kw_only=True):
    """A drop in the pass rate to detect within `days`, in a canary that has it from the start."""

    pass_rate: float
    drop: float
    days: float
    canary_share: float
    series_count: int
    """The number of tested series, which the docs call K."""
    turns_per_session: float = 1
    """The number of judged turns in each session."""
    correlation: float = 0
    """Between the results of two turns of one session."""


class SamplingPlan(Struct, frozen=True):
    """The sampling rate that one slice needs for a goal, and the resulting judge calls."""

    rate: float
    calls_per_day: float
    days_to_detect: float
    """The goal's `days`, or more if the slice has too little traffic."""


def plan_sampling(goal: DetectionGoal, sessions_per_day: float) -> SamplingPlan:
    """Return the plan that meets `goal` in a slice with `sessions_per_day`, or else samples all of it."""
    if (rate := compute_required_sessions_per_day(goal) / sessions_per_day) > 1:
        days = _find_minimum(lambda days: _is_drop_detected(replace(goal, days=days), sessions_per_day))
        return SamplingPlan(1, sessions_per_day * goal.turns_per_session, days)
    # Rounded up to two significant digits, since users copy the rate into their settings.
    scale = 10 ** (1 - floor(log10(rate)))
    rate = ceil(rate * scale) / scale
    return SamplingPlan(rate, rate * sessions_per_day * goal.turns_per_session, goal.days)


def compute_required_sessions_per_day(goal: DetectionGoal) -> float:
    """Return the judged sessions per day that `goal` requires in one slice, over both releases."""
    return _find_minimum(lambda sessions_per_day: _is_drop_detected(goal, sessions_per_day))


def _is_drop_detected(goal: DetectionGoal, sessions_per_day: float) -> bool:
    """Return True if the e-value ends above its threshold with probability `POWER` at `sessions_per_day`.

    The log e-value is approximated as normal. The result is conservative, since an e-value can also cross the
    threshold earlier and fall back.
    """
    # The test compares within a window, which costs it one session in each non-empty window.
    sessions_per_window = sessions_per_day / _WINDOWS_PER_DAY
    session_count = (sessions_per_window + expm1(-sessions_per_window)) * _WINDOWS_PER_DAY * goal.days

    share, failure_rate = goal.canary_share, 1 - goal.pass_rate
    candidate = _compute_expected_moments(goal, failure_rate + goal.drop)
    baseline = _compute_expected_moments(goal, failure_rate)
    center = failure_rate + share * goal.drop
    session_log_growths = compute_two_sample_log_growth(candidate * share, baseline * (1 - share), center)
    candidate_variance, baseline_variance = (
        arm.rate_square_sum - arm.rate_sum**2 for arm in (candidate, baseline)
    )
    variance = share * (1 - share) * ((1 - share) * candidate_variance + share * baseline_variance)
    shortfall = _POWER_QUANTILE * sqrt(session_count * variance)
    log_growths = [
        session_count * log_growth - lambda_ * shortfall
        for log_growth, lambda_ in zip(session_log_growths, clip_lambdas(share, center), strict=True)
    ]
    # The maximum is factored out of the mean, so that `exp` cannot overflow.
    max_log_growth = max(log_growths)
    mean_growth = fmean(exp(log_growth - max_log_growth) for log_growth in log_growths)
    initial_e_value = TwoSampleTest().sequential_test.e_value
    return max_log_growth + log(initial_e_value * mean_growth) >= log(goal.series_count / ALPHA)


def _compute_expected_moments(goal: DetectionGoal, failure_rate: float) -> SessionMoments:
    """Return the expected moments of one session whose turns fail at `failure_rate`."""
    design_effect = 1 + (goal.turns_per_session - 1) * goal.correlation
    variance = failure_rate * (1 - failure_rate) * design_effect / goal.turns_per_session
    return SessionMoments(session_count=1, rate_sum=failure_rate, rate_square_sum=variance + failure_rate**2)


def _find_minimum(is_sufficient: Callable[[float], bool]) -> float:
    """Return the smallest positive value for which the monotonic `is_sufficient` holds, by bisection.

    It is infinite if no value suffices, as when even the smallest λ is too large for the drop.
    """
    low, high = 1e-6, 1e12
    if not is_sufficient(high):
        return inf
    while high > low * 1.0001:
        middle = sqrt(low * high)
        low, high = (low, middle) if is_sufficient(middle) else (middle, high)
    return high
