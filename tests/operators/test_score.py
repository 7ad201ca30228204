"""Tests of `no_bad_outcome` in the score operator, behind a real join. The horizon is 50 s."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from afterword.scoring.outcome_labels import OutcomeLabelScorer
from tests.support import spans
from tests.support.inputs import (
    OtlpRequest,
    build_end,
    build_error,
    build_outcome,
    build_start,
    build_suspension,
    build_turn,
    build_turn_outcome,
    generate_input_sequences,
)
from tests.support.joining import BAD_LABEL_SCORER, JoinHarness, stream_inputs


@pytest.fixture
def harness(database):
    return JoinHarness(database, label_scorer=BAD_LABEL_SCORER)


def list_changes(harness):
    """Return the result and the row count of each delta of `no_bad_outcome`, in order."""
    return [(delta.result, delta.row_count) for delta in harness.label_deltas]


def count_by_window(harness):
    """Return the net counts of `no_bad_outcome`, by window, series and result."""
    counts = Counter()
    for delta in harness.label_deltas:
        counts[delta.window_start_ms, delta.series, delta.result] += delta.row_count
    return counts


@pytest.mark.parametrize(
    ("outcomes", "expected_result"),
    [
        ([], "passed"),
        ([build_turn_outcome(50, "bad")], "failed"),
        ([build_turn_outcome(50.001, "bad")], "passed"),
        ([build_turn_outcome(10, "good"), build_turn_outcome(20, "bad")], "failed"),
    ],
)
def test_activation_fails_if_a_bad_outcome_is_within_the_horizon(harness, outcomes, expected_result):
    assert list_changes(harness.send([build_turn(0), *outcomes]).advance(49.999)) == [("drawn", 1)]
    assert list_changes(harness.advance(1000)) == [("drawn", 1), (expected_result, 1)]
    assert harness.list_record_keys() == []


def test_backfilled_bad_outcome_changes_a_pass_to_a_failure_once(harness):
    harness.send([build_turn(0)]).advance(60)
    harness.send([build_turn_outcome(5, "bad")]).advance(70)
    harness.send([build_turn_outcome(6, "bad")]).advance(1000)
    assert list_changes(harness) == [("drawn", 1), ("passed", 1), ("passed", -1), ("failed", 1)]


@pytest.mark.parametrize("first_arrival_s", [10, 60], ids=["within the horizon", "after the horizon"])
@pytest.mark.parametrize("is_start_first", [True, False])
def test_late_start_does_not_turn_a_bad_outcome_into_a_pass(harness, is_start_first, first_arrival_s):
    late_inputs = [build_start(4), build_outcome(8, "bad")]
    harness.send([build_error(5)]).advance(first_arrival_s)
    for record in late_inputs if is_start_first else reversed(late_inputs):
        harness.send([record]).advance(first_arrival_s + 1)
    assert harness.advance(1000).count_label_results() == {"drawn": 1, "failed": 1}
    assert harness.list_record_keys() == []


@pytest.mark.parametrize("is_resume_first", [True, False])
def test_bad_outcome_fails_both_scores_of_activations_that_a_late_event_merges(harness, is_resume_first):
    """The resume makes the error part of the first activation, after both were emitted as completed."""
    late_inputs = [build_start(3, "resume"), build_outcome(8, "bad")]
    harness.send([build_start(0), build_end(1), build_error(5)]).advance(10)
    assert len(harness.completed) == 2
    for record in late_inputs if is_resume_first else reversed(late_inputs):
        harness.send([record]).advance(11)
    assert harness.advance(1000).count_label_results() == {"drawn": 2, "failed": 2}
    assert harness.list_record_keys() == []


@pytest.mark.parametrize("redelivery_s", [None, 1, 30, 120, 900, 3000])
@pytest.mark.parametrize("is_backlog", [False, True])
@pytest.mark.parametrize("expects_outcomes", [False, True])
def test_no_state_remains_after_everything_has_expired(database, expects_outcomes, is_backlog, redelivery_s):
    inputs = [
        *(build_start(0), build_end(5), build_error(20), build_end(0, key="bb")),
        *(build_start(0, key="cc"), build_suspension(1, 200, "cc"), build_end(1, "suspended", "cc")),
        *(
            build_turn(0),
            build_turn(0, final_text="A conflicting answer."),
            build_turn(10),
            build_turn(0, "u"),
        ),
        OtlpRequest(spans.encode_request(*spans.build_trace())),
        OtlpRequest(spans.encode_request(*spans.build_trace(trace=2)[:-1])),
    ]
    if expects_outcomes:
        inputs += [build_outcome(6, "bad"), build_turn_outcome(3), build_turn_outcome(3, id="unknown")]
        inputs.append(build_turn_outcome(5, "bad", spans.format_trace_id()))
    harness = JoinHarness(
        database,
        expects_outcomes=expects_outcomes,
        label_scorer=BAD_LABEL_SCORER if expects_outcomes else OutcomeLabelScorer(50_000),
        is_backlog=is_backlog,
    )
    assert harness.send(inputs, published_s=1).list_record_keys()
    if redelivery_s:
        harness.advance(redelivery_s).restart().send(inputs, published_s=redelivery_s + 1)
    assert harness.advance(10_000).list_record_keys() == []
    assert harness.waiting_count == 0


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    inputs=generate_input_sequences(["aa"], 18),
    horizon_ms=st.sampled_from([20_000, 50_000, 100_000]),
    random=st.randoms(use_true_random=False),
)
def test_live_stream_gives_the_label_scores_of_a_backlog(database, inputs, horizon_ms, random):
    label_scorer = OutcomeLabelScorer(horizon_ms, frozenset({"bad", "thumbs_down"}))
    backlog = JoinHarness(database, label_scorer=label_scorer, is_backlog=True)
    backlog.send(inputs).advance(2000, is_final=True)
    live = stream_inputs(JoinHarness(database, label_scorer=label_scorer), inputs, random)
    assert count_by_window(live) == count_by_window(backlog)
    assert live.list_record_keys() == backlog.list_record_keys() == []
