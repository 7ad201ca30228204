from math import inf
from random import Random

import pytest
from msgspec.structs import replace

from afterword.alerting.sample_size import (
    POWER,
    DetectionGoal,
    compute_required_sessions_per_day,
    plan_sampling,
)
from benchmarks.studies.alerts.plans import estimate_power

GOAL = DetectionGoal(pass_rate=0.9, drop=0.05, days=1, canary_share=0.5, series_count=10)
REQUIRED_SESSIONS = compute_required_sessions_per_day(GOAL)


@pytest.mark.parametrize(
    "goal", [GOAL, replace(GOAL, canary_share=0.1, turns_per_session=5, correlation=0.3)]
)
def test_planned_sample_has_approximately_the_stated_power(goal):
    assert 100 * POWER - 3 < estimate_power(Random(0), goal, run_count=400).value < 95


@pytest.mark.parametrize(
    "changes",
    [{"drop": 0.03}, {"days": 0.5}, {"canary_share": 0.1}, {"series_count": 100}, {"pass_rate": 0.7}],
)
def test_stricter_goal_requires_more_sessions(changes):
    assert compute_required_sessions_per_day(replace(GOAL, **changes)) > REQUIRED_SESSIONS


def test_perfectly_correlated_turns_count_as_one_turn():
    goal = replace(GOAL, turns_per_session=5, correlation=1)
    assert compute_required_sessions_per_day(goal) == pytest.approx(REQUIRED_SESSIONS)


def test_sampling_rate_is_rounded_up():
    assert plan_sampling(GOAL, REQUIRED_SESSIONS / 0.0121).rate == 0.013


def test_small_slice_is_fully_sampled_and_reports_its_days_to_detect():
    plan = plan_sampling(GOAL, 100)
    assert (plan.rate, plan.calls_per_day) == (1, 100)
    extended_goal = replace(GOAL, days=plan.days_to_detect)
    assert compute_required_sessions_per_day(extended_goal) == pytest.approx(100, rel=1e-3)


def test_drop_too_small_for_the_smallest_lambda_is_never_detected():
    assert plan_sampling(replace(GOAL, drop=0.005), 1e9).days_to_detect == inf
