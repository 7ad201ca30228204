"""Estimates the judge's agreement with human labels, and the pass rate corrected for the judge's errors."""

from collections import Counter
from math import hypot, sqrt
from typing import Final, Self

from msgspec import Struct, field

from afterword.aggregation.estimators import Z_95, compute_row_moments, estimate_pass_rate

# The test is repeated daily for every slice, so at 95% confidence it would give a false warning within days.
_AGREEMENT_DROP_Z: Final = 3.3


class ConfusionMatrix(Struct, frozen=True, kw_only=True):
    """Counts of turns by the judge's verdict and the human label. `calibrate --json` prints these fields."""

    both_pass: int = 0
    judge_only_pass: int = 0
    human_only_pass: int = 0
    both_fail: int = 0

    @classmethod
    def from_counts(cls, counts: Counter[tuple[bool, bool]]) -> Self:
        """Return the matrix for `counts`, whose keys are `(judge_passed, human_passed)`."""
        return cls(
            both_pass=counts[True, True],
            judge_only_pass=counts[True, False],
            human_only_pass=counts[False, True],
            both_fail=counts[False, False],
        )

    @property
    def judge_pass_count(self) -> int:
        """The number of labelled turns that the judge passed."""
        return self.both_pass + self.judge_only_pass

    @property
    def judge_fail_verdict_count(self) -> int:
        """The number of labelled turns that the judge failed."""
        return self.human_only_pass + self.both_fail


class Calibration(Struct, frozen=True, kw_only=True):
    """The judge's agreement with human labels, Cohen's kappa and the corrected pass rate.

    Intervals are at 95% confidence. A value is None if the labels do not determine it. `calibrate --json`
    prints these fields.
    """

    label_count: int = field(name="n")
    agreement: float | None = None
    agreement_low: float | None = None
    agreement_high: float | None = None
    kappa: float | None = None
    corrected_rate: float | None = None
    corrected_low: float | None = None
    corrected_high: float | None = None


class _Stratum(Struct, frozen=True):
    """The labels of the judge's passes or of its failures, which make up `population_share` of all turns."""

    population_share: float
    success_count: int
    label_count: int


def compute_calibration(
    matrix: ConfusionMatrix, judge_pass_rate: float | None = None, judged_count: float | None = None
) -> Calibration:
    """Return the calibration for `matrix`, post-stratified by verdict so that failures may be oversampled.

    `judge_pass_rate` is the judge's rate over all turns. If it is None, the labels are treated as a simple
    random sample. `judged_count` is that rate's effective sample size. If it is None, the rate is treated as
    exact. Raises `ValueError` if `judge_pass_rate` is outside [0, 1].
    """
    pass_count, failure_count = matrix.judge_pass_count, matrix.judge_fail_verdict_count
    if not (label_count := pass_count + failure_count):
        return Calibration(label_count=0)
    if judge_pass_rate is None:
        judge_pass_rate, judged_count = pass_count / label_count, label_count
    if not 0 <= judge_pass_rate <= 1:
        raise ValueError(f"judge_pass_rate must be from 0 to 1, not {judge_pass_rate}")
    if (judge_pass_rate > 0 and not pass_count) or (judge_pass_rate < 1 and not failure_count):
        return Calibration(label_count=label_count)

    judge_failure_rate = 1 - judge_pass_rate
    passes = _Stratum(judge_pass_rate, matrix.both_pass, pass_count)
    agreement, agreement_low, agreement_high = _estimate_stratified_rate(
        passes, _Stratum(judge_failure_rate, matrix.both_fail, failure_count), judged_count
    )
    corrected_rate, corrected_low, corrected_high = _estimate_stratified_rate(
        passes, _Stratum(judge_failure_rate, matrix.human_only_pass, failure_count), judged_count
    )
    chance_agreement = judge_pass_rate * corrected_rate + judge_failure_rate * (1 - corrected_rate)
    return Calibration(
        label_count=label_count,
        agreement=agreement,
        agreement_low=agreement_low,
        agreement_high=agreement_high,
        kappa=(agreement - chance_agreement) / (1 - chance_agreement) if chance_agreement < 1 else None,
        corrected_rate=corrected_rate,
        corrected_low=corrected_low,
        corrected_high=corrected_high,
    )


def compute_subgroup_calibration(
    subgroup: ConfusionMatrix,
    overall: ConfusionMatrix,
    judge_pass_rate: float | None,
    judged_count: float | None,
) -> Calibration:
    """Return the calibration for `subgroup`, a subset of the labels in `overall`, such as one slice.

    `judge_pass_rate` and `judged_count` describe the overall population. The subgroup's pass rate is inferred
    from its share of each stratum, which assumes that the labels were sampled by verdict alone.
    """
    if judge_pass_rate is None:
        return compute_calibration(subgroup)
    pass_count, failure_count = subgroup.judge_pass_count, subgroup.judge_fail_verdict_count
    if not (pass_count and failure_count):
        return Calibration(label_count=pass_count + failure_count)
    pass_share = judge_pass_rate * pass_count / overall.judge_pass_count
    failure_share = (1 - judge_pass_rate) * failure_count / overall.judge_fail_verdict_count
    subgroup_rate = pass_share / (pass_share + failure_share)
    # `subgroup_rate` is itself an estimate. The variance of its log odds gives its effective sample size.
    log_odds_variance = (1 / pass_count - 1 / overall.judge_pass_count) + (
        1 / failure_count - 1 / overall.judge_fail_verdict_count
    )
    if judged_count and 0 < judge_pass_rate < 1:
        log_odds_variance += 1 / (judged_count * judge_pass_rate * (1 - judge_pass_rate))
    inverse_size = subgroup_rate * (1 - subgroup_rate) * log_odds_variance
    return compute_calibration(subgroup, subgroup_rate, 1 / inverse_size if inverse_size else None)


def has_agreement_dropped(previous: Calibration, current: Calibration) -> bool:
    """Return True if agreement is significantly lower in `current` than in `previous`.

    The two must share no label. The test is Newcombe's (1998) interval for a difference, widened to
    `_AGREEMENT_DROP_Z`. It uses agreement because kappa also changes with the pass rate.
    """
    if previous.agreement is None or previous.agreement_low is None:
        return False
    if current.agreement is None or current.agreement_high is None:
        return False
    margin = hypot(previous.agreement - previous.agreement_low, current.agreement_high - current.agreement)
    return previous.agreement - current.agreement > _AGREEMENT_DROP_Z / Z_95 * margin


def _estimate_stratified_rate(
    passes: _Stratum, failures: _Stratum, judged_count: float | None
) -> tuple[float, float, float]:
    """Return the success rate over the strata `passes` and `failures`, and its lower and upper 95% limits.

    Each stratum's Wilson margin and the margin of the population shares, whose effective sample size is
    `judged_count`, are added in quadrature.
    """
    strata = [
        (
            stratum.population_share,
            estimate_pass_rate(compute_row_moments(1, stratum.label_count, stratum.success_count)),
        )
        for stratum in (passes, failures)
        if stratum.population_share
    ]
    rate = sum(share * estimate.rate for share, estimate in strata)
    rate_difference = strata[0][1].rate - strata[-1][1].rate
    share_variance = passes.population_share * failures.population_share / judged_count if judged_count else 0
    share_margin = Z_95 * rate_difference * sqrt(share_variance)
    low_margin = hypot(share_margin, *(share * (estimate.rate - estimate.low) for share, estimate in strata))
    high_margin = hypot(
        share_margin, *(share * (estimate.high - estimate.rate) for share, estimate in strata)
    )
    return rate, max(0.0, rate - low_margin), min(1.0, rate + high_margin)
