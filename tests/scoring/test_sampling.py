"""Tests of sampling sessions for the judge, and of adapting the rate to its queue."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterword.model.activation import Activation
from afterword.scoring.sampling import AdaptiveSamplingController, Sampler

SESSION_IDS = [f"session-{index}" for index in range(20_000)]


def sample_session(sampler, session_id, slice="slice", scenario="scenario"):
    """Return the weight that `sampler` gives to an activation of the session `session_id`."""
    activation = Activation(
        record_type="turn",
        agent_id="agent",
        trace_id="t",
        started_ms=1,
        release="r",
        slice=slice,
        session_id=session_id,
    )
    return sampler.sample(activation, scenario)


def sample_session_ids(rate, salt=""):
    """Return those of `SESSION_IDS` that are sampled at `rate` with `salt`."""
    sampler = Sampler(default_rate=rate, salt=salt)
    return {session_id for session_id in SESSION_IDS if sample_session(sampler, session_id)}


@given(st.text(), st.text(), st.floats(0, 1), st.floats(0, 1))
def test_sample_at_a_lower_rate_is_a_subset_of_the_sample_at_a_higher_rate(
    session_id, salt, first_rate, second_rate
):
    low_rate_weight, high_rate_weight = (
        sample_session(Sampler(default_rate=rate, salt=salt), session_id)
        for rate in sorted((first_rate, second_rate))
    )
    assert high_rate_weight or not low_rate_weight


@pytest.mark.parametrize("rate", [0.05, 0.5, 1])
def test_weights_sum_to_the_population_size(rate):
    weights = [sample_session(Sampler(default_rate=rate), session_id) for session_id in SESSION_IDS]
    assert sum(weights) == pytest.approx(len(SESSION_IDS), rel=0.1)
    assert set(weights) <= {0, 1 / rate}


def test_zero_rate_samples_nothing():
    assert sample_session_ids(0) == set()


def test_different_salts_give_independent_samples():
    assert len(sample_session_ids(0.5, "a") & sample_session_ids(0.5, "b")) == pytest.approx(
        len(SESSION_IDS) / 4, rel=0.05
    )


def test_rate_of_the_slice_overrides_rate_of_the_scenario():
    sampler = Sampler(default_rate=0, rates={"billing": 1, "howto": 0, "refund": 1})
    pairs = [("billing", "howto"), ("howto", "refund"), ("other", "refund"), ("other", "other")]
    assert [sample_session(sampler, "session", *pair) for pair in pairs] == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("queue_length", "rate_factor"), [(100, 1), (101, 0.5), (200, 1 / 16), (10**6, 1 / 4096)]
)
def test_queue_over_its_limit_lowers_the_rate(queue_length, rate_factor):
    controller = AdaptiveSamplingController(queue_limit=100)
    controller.update(queue_length=queue_length, call_usd=0, remaining_usd=10, daily_usd=10, clock_ms=0)
    assert controller.rate_factor == rate_factor
    assert controller.limiting_resource == ("queue" if rate_factor < 1 else None)
