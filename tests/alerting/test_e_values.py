from itertools import product
from math import exp, log1p, prod
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterword.alerting.canary import TwoSampleTest
from afterword.alerting.e_values import (
    LAMBDAS,
    compute_one_sample_log_growth,
    compute_two_sample_log_growth,
    split_stationary_segments,
)
from afterword.clock import HOUR_MS
from afterword.scoring.scores import encode_results
from afterword.scoring.sessions import SessionAggregator
from afterword.scoring.state import SessionScore
from afterword.scoring.statistics import (
    ZERO_MOMENTS,
    ScorerGroup,
    SeriesStatistics,
    SessionMoments,
    WindowSchedule,
)
from tests.support.alerting import build_moments, build_series
from tests.support.inputs import T0


def compute_e_values(windows):
    """Return a two-sample test's e-value after each (candidate, baseline) in `windows`."""
    test, e_values = TwoSampleTest(), []
    for hour, arms in enumerate(windows, 1):
        candidate, baseline = (SeriesStatistics({(1, 0): moments}) for moments in arms)
        test.add_window(hour * HOUR_MS, HOUR_MS, candidate, baseline)
        e_values.append(test.sequential_test.e_value)
    return e_values


def list_segment_sizes(candidate, baseline):
    """Return both arms' session counts in each stationary segment."""
    return [
        (arms.candidate.session_count, arms.baseline.session_count)
        for arms in split_stationary_segments(candidate, baseline)
    ]


def test_e_values_match_golden_values():
    windows = 3 * [(SessionMoments(10, 3, 1.8), SessionMoments(30, 3, 1.4))]
    assert compute_e_values(windows) == pytest.approx([2.12724, 7.48164, 31.82597], abs=1e-5)
    windows = [(build_moments(300, 54), build_moments(600, 66))]
    assert compute_e_values(windows) == pytest.approx([16.834], abs=1e-3)


@given(
    st.lists(st.floats(0.01, 1), min_size=3, max_size=3),
    st.integers(1, 3),
    st.integers(1, 3),
    st.floats(0.01, 0.99),
)
def test_expected_growth_is_at_most_1_between_equal_releases(odds, candidate_count, baseline_count, center):
    """The expectation is exact: it enumerates every result of sessions with two turns."""
    expectations = [0.0] * len(LAMBDAS)
    for failure_counts in product(range(3), repeat=candidate_count + baseline_count):
        sessions = [SessionMoments.from_session(2, failed) for failed in failure_counts]
        log_growths = compute_two_sample_log_growth(
            sum(sessions[:candidate_count], ZERO_MOMENTS),
            sum(sessions[candidate_count:], ZERO_MOMENTS),
            center,
        )
        probability = prod(odds[failed] / sum(odds) for failed in failure_counts)
        for index, log_growth in enumerate(log_growths):
            expectations[index] += probability * exp(log_growth)
    assert max(expectations) <= 1 + 1e-9


@given(st.lists(st.integers(0, 7), min_size=1, max_size=20))
def test_log_growth_from_moments_is_a_lower_bound_on_that_of_the_sessions(failure_counts):
    moments = sum((SessionMoments.from_session(7, failed) for failed in failure_counts), ZERO_MOMENTS)
    for lambda_, log_growth in zip(LAMBDAS, compute_one_sample_log_growth(moments, 0.1), strict=True):
        assert log_growth <= sum(log1p(lambda_ * (failed / 7 - 0.1)) for failed in failure_counts) + 1e-6


def test_window_is_split_only_where_the_traffic_share_or_the_sampling_rate_changed():
    constant = {(1, slot): build_moments(50, 0) for slot in range(12)}
    assert list_segment_sizes(constant, constant) == [(600, 600)]
    share_step = {(1, slot): build_moments(1 if slot < 4 else 50, 0) for slot in range(12)}
    assert list_segment_sizes(share_step, constant) == [(4, 200), (400, 400)]
    rate_step = {(10 if slot < 6 else 1, slot): build_moments(50, 0) for slot in range(12)}
    assert list_segment_sizes(rate_step, rate_step) == [(300, 300), (300, 300)]


def test_step_inside_a_slot_does_not_attribute_a_shared_incident_to_the_growing_release():
    before = build_moments(500, 50), build_moments(9500, 950)
    during = build_moments(2750, 1275), build_moments(7250, 1725)
    after = build_moments(5000, 2500), build_moments(5000, 2500)
    slots = [*5 * [before], during, *6 * [after]]
    candidate, baseline = ({(1, slot): arms[index] for slot, arms in enumerate(slots)} for index in (0, 1))
    assert all(
        arms.candidate.mean_failure_rate == arms.baseline.mean_failure_rate
        for arms in split_stationary_segments(candidate, baseline)
    )


def test_traffic_share_that_changes_in_every_slot_is_tested_slot_by_slot():
    candidate = {(1, slot): build_moments(9000 if slot % 2 else 1000, 0) for slot in range(12)}
    baseline = {(1, slot): build_moments(5000, 0) for slot in range(12)}
    assert list_segment_sizes(candidate, baseline) == 6 * [(1000, 5000), (9000, 5000)]


def test_new_release_does_not_fire_while_only_its_short_sessions_have_closed():
    """On both releases, short sessions fail 20% and long ones 5%. The new one has half from minute 30 on."""
    rng, aggregator = Random(0), SessionAggregator(WindowSchedule(HOUR_MS, 60_000, 0))
    for _ in range(20_000):
        started_ms, is_long = T0 + rng.randrange(HOUR_MS), rng.random() < 0.5
        release = "new" if started_ms > T0 + HOUR_MS / 2 and rng.random() < 0.5 else "old"
        passed = rng.random() > (0.05 if is_long else 0.2)
        results = encode_results(ScorerGroup.CHECKS, 1.0, ((build_series(release), passed),))
        scores = [
            SessionScore(
                session_time_ms=started_ms + 60_000 * turn, window_start_ms=T0, encoded_results=results
            )
            for turn in range(20 if is_long else 1)
        ]
        aggregator.close_session(ScorerGroup.CHECKS, scores, T0 + HOUR_MS)
    statistics, test = aggregator.get_statistics(), TwoSampleTest()
    candidate, baseline = (statistics[ScorerGroup.CHECKS, T0, build_series(name)] for name in ("new", "old"))
    test.add_window(T0, HOUR_MS, candidate, baseline)
    assert test.candidate.session_count > 2000
    assert test.sequential_test.e_value < 20
