"""Computes the e-values of anytime-valid tests, which may be evaluated after every window.

Under the null hypothesis an e-value's expected growth factor is at most 1, so by Ville's inequality it
reaches 20 with probability at most 1/20. On binary data the two-sample e-value is that of Turner, Ly and
Grünwald (2024), and the restart increments follow Shin, Ramdas and Rinaldo (2023). The extension from single
rows to sessions is from neither: benchmarks/studies/alerts simulates it.
"""

from collections.abc import Iterator, Sequence
from math import log1p
from typing import Final, NamedTuple

from afterword.scoring.statistics import ZERO_MOMENTS, MomentsByStratum, SessionMoments

ALPHA: Final = 0.05
"""The bound on the probability of a false alarm."""
LAMBDAS: Final = (0.2, 0.4, 0.8, 1.6)
"""The values of λ in the growth factor 1 + λ (x - center). A test averages one e-value for each.

A small λ detects a small drop eventually, and a large λ detects a large drop quickly.
"""

# With a constant traffic split, the chi-square statistic exceeds this value in under 1% of windows.
_CHANGE_POINT_CHI_SQUARE: Final = 12


class Arms(NamedTuple):
    """The two samples that a test compares."""

    candidate: SessionMoments
    baseline: SessionMoments


def compute_two_sample_log_growth(
    candidate: SessionMoments, baseline: SessionMoments, center: float
) -> list[float]:
    """Return, for each λ, the log growth of the e-value for "`candidate` fails more than `baseline`".

    `center` is an estimate of the failure rate. Any value that is independent of these samples is valid.
    """
    candidate_share = candidate.session_count / (candidate.session_count + baseline.session_count)
    # The baseline's evidence is its passes, so its failure rates are complemented.
    baseline_passes = SessionMoments(
        session_count=baseline.session_count,
        rate_sum=baseline.session_count - baseline.rate_sum,
        rate_square_sum=baseline.session_count - 2 * baseline.rate_sum + baseline.rate_square_sum,
    )
    return [
        _compute_min_log_growth(candidate, lambda_ * (1 - candidate_share), center)
        + _compute_min_log_growth(baseline_passes, lambda_ * candidate_share, 1 - center)
        for lambda_ in clip_lambdas(candidate_share, center)
    ]


def clip_lambdas(candidate_share: float, center: float) -> list[float]:
    """Return `LAMBDAS`, clipped so that no session can reduce a two-sample e-value to 0."""
    max_lambda = 0.9 / max(candidate_share * (1 - center), (1 - candidate_share) * center)
    return [min(lambda_, max_lambda) for lambda_ in LAMBDAS]


def compute_one_sample_log_growth(sample: SessionMoments, failure_rate: float) -> list[float]:
    """Return, for each λ, the log growth of the e-value for "`sample` fails more than `failure_rate`"."""
    max_lambda = 0.9 / failure_rate
    return [_compute_min_log_growth(sample, min(lambda_, max_lambda), failure_rate) for lambda_ in LAMBDAS]


def _compute_min_log_growth(moments: SessionMoments, lambda_: float, center: float) -> float:
    """Return the minimum of Σ ln(1 + `lambda_` (x - `center`)) over all session rates x with `moments`.

    The bound is exact if every x is 0 or 1.
    """
    session_count, rate_sum, square_sum = moments.session_count, moments.rate_sum, moments.rate_square_sum
    zero_log_growth = log1p(-lambda_ * center)
    if rate_sum <= 0 or square_sum <= 0:
        return session_count * zero_log_growth
    nonzero_count = rate_sum * rate_sum / square_sum
    nonzero_log_growth = log1p(lambda_ * (square_sum / rate_sum - center))
    return nonzero_count * nonzero_log_growth + (session_count - nonzero_count) * zero_log_growth


def split_stationary_segments(candidate: MomentsByStratum, baseline: MomentsByStratum) -> Iterator[Arms]:
    """Yield the totals of each segment of a window with a constant sampling rate and traffic split.

    A test across such a change would attribute an incident in both arms to the arm whose share grew.
    """
    strata = sorted(candidate.keys() | baseline.keys())
    for weight in dict.fromkeys(weight for weight, _ in strata):
        slots = [
            Arms(candidate.get(stratum, ZERO_MOMENTS), baseline.get(stratum, ZERO_MOMENTS))
            for stratum in strata
            if stratum[0] == weight
        ]
        segments = list(_split_at_change_points(slots))
        # A slot that differs from both neighbours contains the change, and is excluded. If most slots do,
        # the split is unstable throughout, and excluding them would leave the test without data.
        multi_slot_segments = [segment for segment in segments if len(segment) > 1]
        is_mostly_stationary = 2 * sum(map(len, multi_slot_segments)) > len(slots)
        yield from map(sum_arms, multi_slot_segments if is_mostly_stationary else segments)


def sum_arms(samples: Sequence[Arms]) -> Arms:
    """Return the total of each arm over `samples`."""
    return Arms(
        sum((arms.candidate for arms in samples), ZERO_MOMENTS),
        sum((arms.baseline for arms in samples), ZERO_MOMENTS),
    )


def _split_at_change_points(slots: Sequence[Arms]) -> Iterator[Sequence[Arms]]:
    """Split `slots` where the candidate's traffic share changes, by binary segmentation.

    It reads only session counts, never scores, so the bound on false alarms still holds.
    """
    candidate_total = sum(arms.candidate.session_count for arms in slots)
    total = sum(arms.candidate.session_count + arms.baseline.session_count for arms in slots)
    max_chi_square, split_index = float(_CHANGE_POINT_CHI_SQUARE), 0
    candidate_before = total_before = 0.0
    for index, (candidate, baseline) in enumerate(slots[:-1], 1):
        candidate_before += candidate.session_count
        total_before = total_before + candidate.session_count + baseline.session_count
        if denominator := total_before * (total - total_before) * candidate_total * (total - candidate_total):
            chi_square = (
                total * (candidate_before * total - total_before * candidate_total) ** 2 / denominator
            )
            if chi_square > max_chi_square:
                max_chi_square, split_index = chi_square, index
    if split_index:
        yield from _split_at_change_points(slots[:split_index])
        yield from _split_at_change_points(slots[split_index:])
    else:
        yield slots
