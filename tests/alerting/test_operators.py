from functools import partial

import pytest

from afterword.clock import HOUR_MS
from afterword.model.envelopes import NO_WATERMARK, Watermarks
from afterword.model.series import Scorer
from afterword.operators.alert import AlertOperator
from afterword.operators.operational_alert import OperationalAlertOperator
from afterword.operators.sessions import WindowInput
from afterword.operators.window import WindowOperator
from afterword.scoring.statistics import ScorerGroup, SeriesStatistics, WindowSchedule
from afterword.state import keys
from tests.support.alerting import (
    OperatorHarness,
    build_count_deltas,
    build_moments,
    build_series,
    build_traffic,
)
from tests.support.inputs import T0

DEBOUNCE_MS = 5000
HORIZON_HOURS = 2
SCORERS = {
    ScorerGroup.CHECKS: Scorer("no_error", "v1"),
    ScorerGroup.RESPONSES: Scorer("response", "v1", "model"),
    ScorerGroup.LABELS: Scorer("no_bad_outcome", "v1"),
    ScorerGroup.OUTCOMES: Scorer("outcome", "v1", "model"),
}
# The failures in 100 sessions, by release.
REGRESSED, EQUAL = {"r1": 10, "r2": 40}, {"r1": 10, "r2": 10}

for_each_outcome_scorer = pytest.mark.parametrize(
    "group", [ScorerGroup.LABELS, ScorerGroup.OUTCOMES], ids=["no_bad_outcome", "outcome"]
)


def get_hour_ms(hour):
    """Return the start of the window with the index `hour`."""
    return T0 + hour * HOUR_MS


def build_input(hour, failures_by_release, groups, has_traffic=True):
    """Return one window with 100 sessions for each release, which the scorers of `groups` have scored."""
    start_ms, payload = get_hour_ms(hour), WindowInput()
    for release, failed in failures_by_release.items():
        if has_traffic:
            payload.traffic_counts.append(build_traffic(start_ms, 100, release))
        for group in groups:
            scenario = "refund" if group is ScorerGroup.OUTCOMES else ""
            series = build_series(release, scenario=scenario, scorer=SCORERS[group])
            payload.count_deltas += build_count_deltas(start_ms, series, 100)
            payload.statistics[group, start_ms, series] = SeriesStatistics(
                {(1.0, 0): build_moments(100, failed)}
            )
    return payload


class Pipeline:
    """A window operator that feeds an alert operator, with one-hour windows."""

    def __init__(self, database):
        self.alerts, self.statuses, self.late_score_count = [], {}, 0
        create_window_operator = partial(
            WindowOperator,
            window_ms=HOUR_MS,
            allowed_lateness_ms=48 * HOUR_MS,
            revision_interval_ms=DEBOUNCE_MS,
            first_revision=0,
        )
        create_alert_operator = partial(
            AlertOperator,
            agent_id="agent",
            schedule=WindowSchedule(HOUR_MS, 60_000, HORIZON_HOURS * HOUR_MS),
            configured_baseline="",
            debounce_ms=DEBOUNCE_MS,
            on_release_statuses=lambda statuses: self.statuses.update(statuses),
        )
        self.window = OperatorHarness(database, keys.WINDOW, create_window_operator)
        self.alert = OperatorHarness(database, keys.ALERT, create_alert_operator)

    def run_epoch(self, hour, payloads=(), *, delay_ms=0, judged_hour=None, is_final=False):
        """Run both operators with the watermark at `hour`. Return True if either has more work."""
        time_ms = get_hour_ms(hour) + delay_ms
        judged_ms = get_hour_ms(hour if judged_hour is None else judged_hour)
        watermarks = Watermarks(event_time_ms=get_hour_ms(hour), judged_ms=judged_ms, is_final=is_final)
        window_result, _ = self.window.run_epoch(time_ms, list(payloads), watermarks)
        alert_result, output = self.alert.run_epoch(
            time_ms,
            [window_result.payload] if window_result.payload else [],
            NO_WATERMARK if window_result.has_more_work else watermarks,
        )
        self.alerts += output.decode_rows("alerts")
        self.late_score_count += output.counters.dispositions.get("score_late", 0)
        return window_result.has_more_work or alert_result.has_more_work

    def run_hours(self, hours, failures_by_release, groups, **options):
        """Send each window of `hours` at its end, and wait for the debounce interval."""
        for hour in hours:
            self.run_epoch(hour + 1, [build_input(hour, failures_by_release, groups)], **options)
            self.run_epoch(hour + 1, delay_ms=DEBOUNCE_MS, **options)

    def run_replay(self, end_hour, payloads):
        """Send `payloads` with final watermarks at `end_hour`, and run until those are passed on."""
        while self.run_epoch(end_hour, payloads, is_final=True):
            payloads = ()

    def list_states(self):
        """Return the name, the state and the scorer of each alert row so far."""
        return [(row.alert, row.state, row.scorer) for row in self.alerts]


@pytest.fixture
def pipeline(database):
    return Pipeline(database)


@for_each_outcome_scorer
def test_regression_fires_after_the_horizon_with_only_an_outcome_scorer(pipeline, group):
    pipeline.run_hours(range(HORIZON_HOURS), REGRESSED, [group])
    assert pipeline.alerts == []
    pipeline.run_hours(range(HORIZON_HOURS, 6), REGRESSED, [group])
    assert pipeline.list_states() == [("regression", "firing", SCORERS[group].name)]
    [row] = pipeline.alerts
    assert (row.release, row.baseline, row.advisory) == ("r2", "r1", False)
    assert row.event_time_ms == get_hour_ms(1 + HORIZON_HOURS)
    assert pipeline.statuses["r2"].standing == "regression"


@for_each_outcome_scorer
def test_equal_release_is_ok_with_only_an_outcome_scorer(pipeline, group):
    pipeline.run_hours(range(4), EQUAL, [group])
    status = pipeline.statuses["r2"]
    assert (pipeline.alerts, status.standing, status.sessions) == ([], "ok", {SCORERS[group].name: 200})


@for_each_outcome_scorer
def test_silent_slice_fires_and_resolves_with_only_an_outcome_scorer(pipeline, group):
    pipeline.run_hours(range(3), {"r1": 10}, [group])
    pipeline.run_hours([3], {}, [group])
    assert pipeline.list_states() == [("silent_slice", "firing", None)]
    # No activation of this window has a score yet.
    pipeline.run_hours([4], {"r1": 10}, [])
    assert pipeline.list_states() == [("silent_slice", "firing", None), ("silent_slice", "resolved", None)]


@pytest.mark.parametrize(("failures", "expected_status"), [(REGRESSED, "regression"), (EQUAL, "ok")])
def test_replay_has_a_status_when_all_outcomes_follow_the_traffic(pipeline, failures, expected_status):
    outcomes = build_input(3, failures, [ScorerGroup.OUTCOMES], has_traffic=False)
    pipeline.run_replay(24, [build_input(0, failures, []), outcomes])
    assert pipeline.statuses["r2"].standing == expected_status
    assert "silent_slice" not in {row.alert for row in pipeline.alerts}


def test_final_watermarks_are_withheld_until_every_window_is_evaluated(pipeline):
    payloads = [build_input(hour, EQUAL, [ScorerGroup.CHECKS]) for hour in range(250)]
    pipeline.run_replay(300, payloads)
    assert (pipeline.alerts, pipeline.statuses["r2"].sessions) == ([], {"no_error": 25_000})


def test_lagging_judge_delays_the_alert_on_a_rubric_but_not_on_a_check(pipeline):
    pipeline.run_hours(range(2), REGRESSED, [ScorerGroup.CHECKS, ScorerGroup.RESPONSES], judged_hour=0)
    assert [row.scorer for row in pipeline.alerts] == ["no_error"]
    pipeline.run_epoch(2, delay_ms=2 * DEBOUNCE_MS)
    assert [row.scorer for row in pipeline.alerts] == ["no_error", "response"]


def test_window_is_tested_after_the_debounce_interval_and_later_scores_are_late(pipeline):
    payload = build_input(0, EQUAL, [ScorerGroup.CHECKS])
    pipeline.run_epoch(1, [payload])
    pipeline.run_epoch(1, [payload], delay_ms=DEBOUNCE_MS - 1)
    assert pipeline.statuses == {}
    pipeline.run_epoch(1, delay_ms=2 * DEBOUNCE_MS)
    pipeline.run_epoch(1, delay_ms=3 * DEBOUNCE_MS)
    pipeline.run_epoch(1, [payload], delay_ms=4 * DEBOUNCE_MS)
    assert (pipeline.statuses["r2"].sessions, pipeline.late_score_count) == ({"no_error": 200}, 200)


def test_revision_with_judge_errors_fires_an_alert(pipeline):
    pipeline.run_hours([0], {"r1": 10}, [ScorerGroup.RESPONSES])
    errors = WindowInput(
        count_deltas=build_count_deltas(get_hour_ms(0), build_series("r1"), 0, error_count=40)
    )
    pipeline.run_epoch(1, [errors], delay_ms=2 * DEBOUNCE_MS)
    assert pipeline.list_states() == [("judge_errors", "firing", "response")]


def test_buffered_windows_and_statuses_survive_a_restart(pipeline):
    pipeline.run_epoch(1, [build_input(0, REGRESSED, [ScorerGroup.CHECKS])])
    pipeline.alert.restart()
    pipeline.run_epoch(1, delay_ms=DEBOUNCE_MS)
    assert pipeline.list_states() == [("regression", "firing", "no_error")]
    pipeline.statuses.clear()
    pipeline.alert.restart()
    assert pipeline.statuses["r2"].standing == "regression"


@pytest.fixture
def operational(database):
    create_operator = partial(OperationalAlertOperator, agent_id="agent", timeout_ms=1000)
    return OperatorHarness(database, keys.OPERATIONAL_ALERT, create_operator)


def report_conditions(harness, offset_ms, *conditions):
    """Report each process's `conditions` at `offset_ms` after `T0`, and return the alert rows."""
    _, output = harness.run_epoch(T0 + offset_ms, list(conditions), NO_WATERMARK)
    return output.decode_rows("alerts")


@pytest.mark.parametrize(
    ("alert", "timeout_ms"), [("judge_paused", 1000), ("config_refused", 1000), ("sampling_reduced", 20_000)]
)
def test_operational_alert_fires_once_and_resolves_when_no_process_reports_it(operational, alert, timeout_ms):
    [fired] = report_conditions(operational, 0, {alert: "The cause."}, {})
    assert (fired.alert, fired.state, fired.message, fired.event_time_ms) == (
        alert,
        "firing",
        "The cause.",
        T0,
    )
    assert report_conditions(operational, 500, {}, {alert: "Another cause."}) == []
    assert report_conditions(operational, 500 + timeout_ms, {}, {}) == []
    [resolved] = report_conditions(operational, 501 + timeout_ms)
    assert (resolved.state, resolved.alert_id, resolved.since_ms) == ("resolved", fired.alert_id, T0)


def test_operational_alert_survives_a_restart_with_an_extended_timeout(operational):
    [fired] = report_conditions(operational, 0, {"judge_paused": "The cause."})
    operational.restart()
    assert report_conditions(operational, 2000) == []
    [resolved] = report_conditions(operational, 2001)
    assert resolved.alert_id == fired.alert_id
