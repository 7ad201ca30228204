import msgspec
import pytest

from afterword.alerting.evaluator import AlertEvaluator
from afterword.model.series import Scorer
from tests.support.alerting import EvaluatorHarness, build_moments

GOOD, BAD, RESIDUAL = build_moments(100, 10), build_moments(100, 30), build_moments(1, 0)
FIRED, RESOLVED = ("regression", "firing"), ("regression", "resolved")
EDITED_SCORER = Scorer("response", "v2", "model")


@pytest.fixture
def harness():
    """A harness in which the release `old` has served for one hour, and so is the baseline."""
    return EvaluatorHarness().run_hours(1, {"old": GOOD})


def test_regression_fires_once_and_resolves_once_after_a_fix(harness):
    assert harness.run_hours(48, {"old": GOOD, "new": BAD}).list_states() == [FIRED]
    assert harness.get_status_code("new") == "regression"
    assert harness.run_hours(48, {"old": GOOD, "new": GOOD}).list_states() == [FIRED, RESOLVED]
    assert harness.get_status_code("new") == "ok"
    fired, resolved = (transition.build_row("agent", 1) for transition in harness.transitions)
    assert fired.message == "The pass rate of response in all dropped from 90.0% on old to 70.0% on new."
    assert (fired.alert_id, fired.threshold, fired.advisory) == (resolved.alert_id, 20, False)
    assert harness.run_hours(48, {"old": GOOD, "new": BAD}).list_states() == [FIRED, RESOLVED, FIRED]


def test_regression_that_was_overestimated_when_it_fired_does_not_resolve(harness):
    assert harness.run_hours(1, {"old": GOOD, "new": BAD}).list_states() == [FIRED]
    assert harness.run_hours(100, {"old": GOOD, "new": build_moments(100, 16)}).list_states() == [FIRED]


def test_late_drop_is_reported_from_its_onset(harness):
    onset_ms = harness.run_hours(200, {"old": GOOD, "new": GOOD}).start_ms
    [transition] = harness.run_hours(24, {"old": GOOD, "new": BAD}).transitions
    assert (transition.since_ms, transition.pass_rate) == (onset_ms, 0.7)


def test_rollback_resolves_the_alert_but_keeps_the_status_and_a_redeployment_fires_again(harness):
    harness.run_hours(5, {"old": GOOD, "new": BAD}).run_hours(5, {"old": GOOD})
    assert (harness.list_states(), harness.get_status_code("new")) == ([FIRED, RESOLVED], "regression")
    assert harness.run_hours(1, {"old": GOOD, "new": BAD}).list_states() == [FIRED, RESOLVED, FIRED]


def test_better_new_release_causes_an_alert_only_as_the_configured_baseline():
    arms = {"r9": BAD, "r10": GOOD}
    assert EvaluatorHarness().run_hours(9, arms).list_states() == []
    transitions = EvaluatorHarness(configured_baseline="r10").run_hours(9, arms).transitions
    assert [transition.release for transition in transitions] == ["r9"]


def test_baseline_changes_when_the_oldest_release_has_only_residual_traffic(harness):
    harness.run_hours(1, {"old": GOOD, "mid": GOOD}).run_hours(5, {"old": RESIDUAL, "mid": GOOD, "new": BAD})
    assert [(transition.release, transition.baseline) for transition in harness.transitions] == [
        ("new", "mid")
    ]


def test_threshold_counts_the_baseline_series_and_later_series_are_advisory():
    harness = EvaluatorHarness().run_hours(1, {("old", "a"): GOOD, ("old", "b"): GOOD})
    arms = {("old", "a"): GOOD, ("old", "b"): GOOD, ("new", "a"): GOOD}
    harness.run_hours(1, arms).run_hours(9, arms | {("old", "c"): GOOD, ("new", "c"): BAD})
    [transition] = harness.transitions
    assert (transition.slice, transition.threshold, transition.advisory) == ("c", 40, True)
    assert harness.get_status_code("new") == "not_enough_data"


def test_different_scorer_versions_are_never_compared(harness):
    for _ in range(9):
        harness.run_hours(1, {"old": build_moments(10, 0)})
        harness.run_hours(1, {"new": build_moments(10, 10)}, EDITED_SCORER)
    assert harness.list_states() == []


def test_status_is_not_enough_data_until_100_sessions_are_compared(harness):
    arms = {"old": GOOD, "new": build_moments(10, 1)}
    assert harness.run_hours(9, arms).get_status_code("new") == "not_enough_data"
    assert harness.run_hours(1, arms).get_status_code("new") == "ok"


def test_drift_is_advisory_detects_a_cutover_and_resolves(harness):
    harness.run_hours(100, {"old": GOOD}).run_hours(100, {"old": build_moments(100, 11)})
    assert harness.list_states() == []
    [drift] = harness.run_hours(24, {"new": BAD}).transitions
    assert (drift.alert, drift.release, drift.advisory, drift.pass_rate) == ("drift", "new", True, 0.7)
    assert harness.run_hours(24, {"new": GOOD}).list_states() == [("drift", "firing"), ("drift", "resolved")]


def test_slice_that_is_idle_every_night_fires_only_during_the_day():
    harness, night_arms = EvaluatorHarness(), {("r", "shop"): GOOD}
    day_arms = night_arms | {("r", "office"): GOOD}
    harness.run_hours(8, day_arms).run_hours(16, night_arms).run_hours(8, day_arms).transitions.clear()
    for _ in range(3):
        harness.run_hours(16, night_arms).run_hours(8, day_arms)
    assert harness.run_hours(16, night_arms).list_states() == []
    harness.run_hours(3, night_arms).run_hours(1, day_arms)
    assert [(transition.slice, transition.state) for transition in harness.transitions] == [
        ("office", "firing"),
        ("office", "resolved"),
    ]


def test_judge_errors_fire_and_resolve(harness):
    assert harness.run_hours(3, {"old": GOOD}, error_count=4).list_states() == []
    harness.run_hours(3, {"old": GOOD}, error_count=40).run_hours(3, {"old": GOOD})
    assert harness.list_states() == [("judge_errors", "firing"), ("judge_errors", "resolved")]


def test_state_survives_encoding_and_is_evicted_after_30_idle_days(harness):
    evaluator = harness.run_hours(5, {"old": GOOD, "new": BAD}).evaluator
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(evaluator), type=AlertEvaluator) == evaluator
    harness.run_hours(31 * 24, {})
    assert (evaluator.releases.by_name, evaluator.comparisons) == ({}, {})
    assert (evaluator.drift_detectors, evaluator.slice_monitors) == ({}, {})
    assert sorted(harness.list_states()) == [
        FIRED,
        RESOLVED,
        ("silent_slice", "firing"),
        ("silent_slice", "resolved"),
    ]


def test_alert_resolves_after_its_scorer_version_is_replaced(harness):
    harness.run_hours(5, {"old": GOOD, "new": BAD}).run_hours(80, {"old": GOOD, "new": GOOD}, EDITED_SCORER)
    assert harness.list_states() == [FIRED, RESOLVED]


def test_drift_tests_a_release_whose_baseline_has_only_residual_traffic(harness):
    harness.run_hours(100, {"old": GOOD}).run_hours(24, {"old": RESIDUAL, "new": BAD})
    assert harness.list_states() == [("drift", "firing")]
