"""Estimates a weighted pass rate and its confidence interval. docs/results.md has the formulas."""

from collections.abc import Iterable
from math import fsum, sqrt
from typing import Final

from msgspec import Struct

Z_95: Final = 1.959963984540054
"""The standard normal quantile of a two-sided 95% interval."""


class Moments(Struct, frozen=True):
    """Weighted sums over sessions, from which a pass rate is estimated. Named as in an aggregate row.

    In `sum_mm`, `sum_my` and `sum_yy`, m is the weight of a session's rows and y that of its passed rows.
    """

    weighted_judged: float = 0.0
    weighted_passed: float = 0.0
    sum_mm: float = 0.0
    sum_my: float = 0.0
    sum_yy: float = 0.0


class Estimate(Struct, frozen=True):
    """A pass rate with its 95% confidence interval and its effective sample size."""

    rate: float
    low: float
    high: float
    effective_n: float


def compute_row_moments(weight: float, judged: int, passed: int) -> Moments:
    """Return the moments of `judged` single-row sessions of weight `weight`, of which `passed` passed."""
    squared_weight = weight * weight
    return Moments(
        weighted_judged=weight * judged,
        weighted_passed=weight * passed,
        sum_mm=squared_weight * judged,
        sum_my=squared_weight * passed,
        sum_yy=squared_weight * passed,
    )


def compute_pair_moments(weight_product: float, pair_counts: Iterable[int]) -> Moments:
    """Return the cross terms that pairs of rows from one session add to the rows' own moments.

    `weight_product` is the product of a pair's two weights, and `pair_counts` holds the numbers of pairs with
    0, 1 and 2 passed rows. The square of a sum is the sum of the squares plus twice the pairwise products.
    """
    none_passed, one_passed, both_passed = pair_counts
    return Moments(
        sum_mm=2 * weight_product * (none_passed + one_passed + both_passed),
        sum_my=weight_product * (one_passed + 2 * both_passed),
        sum_yy=2 * weight_product * both_passed,
    )


def sum_moments(terms: Iterable[Moments]) -> Moments:
    """Return the field-wise sum of `terms`. It is correctly rounded, so their order has no effect."""
    terms = list(terms)
    return Moments(
        weighted_judged=fsum([term.weighted_judged for term in terms]),
        weighted_passed=fsum([term.weighted_passed for term in terms]),
        sum_mm=fsum([term.sum_mm for term in terms]),
        sum_my=fsum([term.sum_my for term in terms]),
        sum_yy=fsum([term.sum_yy for term in terms]),
    )


def estimate_pass_rate(moments: Moments) -> Estimate:
    """Return the pass rate of `moments`, with Wilson's (1927) 95% interval at an effective sample size.

    `moments` must contain at least one row. Kish's effective size is too large when failures correlate with
    weights or with each other, so the size comes from the linearised, cluster-robust variance of the ratio.
    It is shrunk towards Kish's size over sessions while passes or failures are too few to estimate that
    variance. For single-row sessions of equal weight, the result is the plain Wilson interval.
    """
    judged, passed = moments.weighted_judged, moments.weighted_passed
    sum_mm, sum_my, sum_yy = moments.sum_mm, moments.sum_my, moments.sum_yy
    rate = min(passed / judged, 1.0)
    failure_square_sum = sum_mm - 2 * sum_my + sum_yy
    minority_size = variance = 0.0
    if 0 < rate < 1 and sum_yy > 0 and failure_square_sum > 0:
        minority_size = min(passed**2 / sum_yy, (judged - passed) ** 2 / failure_square_sum)
        variance = max(0, sum_yy - 2 * rate * sum_my + rate**2 * sum_mm) / (rate * (1 - rate))
    effective_n = judged**2 * (minority_size + 3) / (minority_size * variance + 3 * sum_mm)

    center = rate + Z_95**2 / (2 * effective_n)
    margin = Z_95 * sqrt(rate * (1 - rate) / effective_n + Z_95**2 / (4 * effective_n**2))
    scale = 1 + Z_95**2 / effective_n
    return Estimate(
        rate=rate,
        low=(center - margin) / scale if rate > 0 else 0.0,
        high=(center + margin) / scale if rate < 1 else 1.0,
        effective_n=effective_n,
    )
