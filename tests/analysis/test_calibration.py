"""The calibration estimators, on simulated labels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterword.analysis.calibration import (
    Calibration,
    ConfusionMatrix,
    compute_calibration,
    has_agreement_dropped,
)


def build_matrix(both_pass, judge_only_pass, human_only_pass, both_fail):
    """Return the confusion matrix with these counts."""
    return ConfusionMatrix(
        both_pass=both_pass,
        judge_only_pass=judge_only_pass,
        human_only_pass=human_only_pass,
        both_fail=both_fail,
    )


def simulate_calibration(random, label_count, confirm_rate=0.987, overturn_rate=0.6):
    """Return the calibration of `label_count` simulated labels, half of them of the judge's failures.

    A label is a pass with probability `confirm_rate` if the judge passed, and `overturn_rate` if it failed.
    """
    stratum_size = label_count // 2
    confirmed, overturned = (
        int(random.binomial(stratum_size, confirm_rate)),
        int(random.binomial(stratum_size, overturn_rate)),
    )
    return compute_calibration(
        build_matrix(confirmed, stratum_size - confirmed, overturned, stratum_size - overturned), 0.775
    )


def test_random_sample_gives_cohens_kappa_and_the_human_pass_rate():
    result = compute_calibration(build_matrix(20, 10, 5, 15))
    assert (result.label_count, result.agreement, result.kappa, result.corrected_rate) == pytest.approx(
        (50, 0.7, 0.4, 0.5)
    )


def test_oversampling_failures_changes_no_estimate():
    proportional, oversampled = (
        compute_calibration(build_matrix(85, 5, 4, 6)),
        compute_calibration(build_matrix(85, 5, 36, 54), 0.9),
    )
    for name in ("agreement", "kappa", "corrected_rate"):
        assert getattr(oversampled, name) == pytest.approx(getattr(proportional, name))


def test_small_judged_count_widens_the_interval():
    exact, estimated = (
        compute_calibration(build_matrix(48, 2, 5, 45), 0.8, judged_count) for judged_count in (None, 100)
    )
    assert estimated.corrected_low < exact.corrected_low < exact.corrected_high < estimated.corrected_high


def test_undetermined_values_are_none():
    assert compute_calibration(ConfusionMatrix(), 0.9) == Calibration(label_count=0)
    assert compute_calibration(ConfusionMatrix(both_pass=9), 0.9) == Calibration(label_count=9)
    unanimous = compute_calibration(ConfusionMatrix(both_pass=9))
    assert (unanimous.agreement, unanimous.kappa) == (1, None)
    assert not has_agreement_dropped(unanimous, Calibration(label_count=0))


@given(st.tuples(*[st.integers(0, 500)] * 4), st.none() | st.floats(0, 1), st.none() | st.floats(0.1, 1e6))
def test_estimates_lie_within_their_intervals(counts, rate, judged_count):
    result = compute_calibration(build_matrix(*counts), rate, judged_count)
    if result.agreement is not None:
        assert 0 <= result.agreement_low <= result.agreement <= result.agreement_high <= 1
        assert 0 <= result.corrected_low <= result.corrected_rate <= result.corrected_high <= 1
        assert result.kappa is None or abs(result.kappa) <= 1 + 1e-9


@pytest.mark.parametrize("label_count", [50, 700])
def test_intervals_cover_the_true_values(label_count):
    random = np.random.default_rng(label_count)
    results = [simulate_calibration(random, label_count) for _ in range(3000)]
    rate, agreement = 0.775 * 0.987 + 0.225 * 0.6, 0.775 * 0.987 + 0.225 * 0.4
    assert np.mean([result.corrected_low <= rate <= result.corrected_high for result in results]) >= 0.94
    assert np.mean([result.agreement_low <= agreement <= result.agreement_high for result in results]) >= 0.94


def test_drop_test_has_few_false_positives_and_detects_a_real_drop():
    random = np.random.default_rng(0)
    assert (
        sum(
            has_agreement_dropped(simulate_calibration(random, 350), simulate_calibration(random, 50))
            for _ in range(2000)
        )
        <= 6
    )
    assert (
        sum(
            has_agreement_dropped(
                simulate_calibration(random, 700), simulate_calibration(random, 100, confirm_rate=0.7)
            )
            for _ in range(100)
        )
        >= 90
    )
