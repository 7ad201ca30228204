from itertools import combinations
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterword.aggregation.estimators import (
    Moments,
    compute_pair_moments,
    compute_row_moments,
    estimate_pass_rate,
    sum_moments,
)


def estimate_interval(strata):
    """Return the pass rate and its bounds for `strata` of (weight, judged, passed)."""
    estimate = estimate_pass_rate(sum_moments(compute_row_moments(*stratum) for stratum in strata))
    return estimate.rate, estimate.low, estimate.high


@pytest.mark.parametrize("weight", [1, 25])
def test_equal_weights_give_the_wilson_interval(weight):
    assert estimate_interval([(weight, 300, 246)]) == pytest.approx((0.82, 0.772567, 0.859342), abs=1e-6)


@given(st.lists(st.tuples(st.floats(1, 1e6), st.integers(0, 50), st.integers(1, 50)), min_size=1))
def test_interval_contains_the_rate_and_has_positive_width(strata):
    rate, low, high = estimate_interval(
        [(weight, judged, min(passed, judged)) for weight, passed, judged in strata]
    )
    assert 0 <= low <= rate <= high <= 1
    assert low < high


def test_interval_covers_the_true_rate_when_failures_correlate_with_weights():
    rng, strata = Random(0), [(1, 400, 0.97), (20, 30, 0.7)]
    total_weight = sum(weight * judged for weight, judged, _ in strata)
    true_rate = sum(weight * judged * rate for weight, judged, rate in strata) / total_weight
    intervals = [
        estimate_interval(
            (weight, judged, sum(rng.random() < rate for _ in range(judged)))
            for weight, judged, rate in strata
        )
        for _ in range(1000)
    ]
    assert sum(low <= true_rate <= high for _, low, high in intervals) >= 930


@given(st.lists(st.tuples(st.sampled_from([1, 2.5, 40]), st.booleans()), min_size=1, max_size=6))
def test_session_moments_equal_row_moments_plus_pair_moments(rows):
    terms = [compute_row_moments(weight, 1, passed) for weight, passed in rows]
    terms += [
        compute_pair_moments(weight * other_weight, [passes == passed + other_passed for passes in range(3)])
        for (weight, passed), (other_weight, other_passed) in combinations(rows, 2)
    ]
    judged_weight = sum(weight for weight, _ in rows)
    passed_weight = sum(weight * passed for weight, passed in rows)
    assert sum_moments(terms) == Moments(
        weighted_judged=judged_weight,
        weighted_passed=passed_weight,
        sum_mm=judged_weight * judged_weight,
        sum_my=judged_weight * passed_weight,
        sum_yy=passed_weight * passed_weight,
    )
