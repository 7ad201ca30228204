from functools import partial

import pytest

from afterword.aggregation.cardinality import MAX_RELEASES
from afterword.model.envelopes import Watermarks
from afterword.model.rows import LabelCount
from afterword.model.series import Scorer
from afterword.operators.sessions import WindowInput
from afterword.operators.window import WindowOperator
from afterword.scoring.counts import CountDelta
from afterword.state import keys
from tests.support.alerting import OperatorHarness, build_series, build_traffic
from tests.support.inputs import to_epoch_ms

SCORER = Scorer("outcome", "v1", "model")
SERIES = build_series("r1", "billing", "refund", SCORER)
DAY_S = 86_400


class WindowHarness:
    """Runs a `WindowOperator` with 60 s windows, revisions every 5 s and two days of allowed lateness."""

    def __init__(self, database):
        create_operator = partial(
            WindowOperator,
            window_ms=60_000,
            allowed_lateness_ms=2000 * DAY_S,
            revision_interval_ms=5000,
            first_revision=0,
        )
        self._harness = OperatorHarness(database, keys.WINDOW, create_operator)
        self.summaries = []

    def run_epoch(self, watermark_s, *deltas, traffic=(), clock_s=None, is_final=False):
        """Return the published rows of single slices. The clock defaults to the watermark."""
        payload = WindowInput(count_deltas=list(deltas), traffic_counts=list(traffic))
        watermarks = Watermarks(event_time_ms=to_epoch_ms(watermark_s), is_final=is_final)
        result, output = self._harness.run_epoch(to_epoch_ms(clock_s or watermark_s), [payload], watermarks)
        self.summaries += [summary for _, summary in result.payload.summaries] if result.payload else []
        return [row for row in output.decode_rows("aggregates") if row.slice != "*"]


@pytest.fixture
def harness(database):
    return WindowHarness(database)


def build_delta(row_count, result, series=SERIES, **fields):
    """Return a delta for the first window."""
    return CountDelta(
        row_count=row_count, window_start_ms=to_epoch_ms(0), series=series, result=result, **fields
    )


def build_pending(row_count, series=SERIES):
    """Return a delta of sampled rows with the label `good`."""
    return build_delta(row_count, "drawn", series, outcome_label="good")


def build_verdicts(row_count, score):
    """Return a delta that gives pending rows `score`."""
    result = "passed" if score >= 4 else "failed"
    return build_delta(row_count, result, is_reclassification=True, weight=1, score=score)


def test_window_is_published_once_when_the_watermark_passes_its_end(harness):
    unsampled = build_delta(3, "unsampled", outcome_label="bad", is_ambiguous=True)
    assert harness.run_epoch(10, build_pending(2), unsampled) == []
    assert harness.run_epoch(59.999) == []
    [row] = harness.run_epoch(60)
    assert (row.revision, row.joined, row.pending, row.unsampled, row.ambiguous) == (0, 5, 2, 3, 3)
    assert row.agent_id == SERIES.agent_id
    assert row.outcome_labels == [LabelCount("bad", 3), LabelCount("good", 2)]
    assert (row.mean_score, row.pass_rate, row.pass_rate_low) == (None, None, None)
    assert harness.run_epoch(500) == []


def test_late_verdicts_revise_a_window_while_the_watermark_is_stalled(harness):
    [first_row] = harness.run_epoch(60, build_pending(4))
    assert harness.run_epoch(60, build_verdicts(2, 5), build_verdicts(1, 2), clock_s=61) == []
    [row] = harness.run_epoch(60, build_delta(1, "error", is_reclassification=True), clock_s=65)
    assert (row.revision, row.joined, row.judged, row.judge_errors, row.pending) == (1, 4, 3, 1, 0)
    assert (row.mean_score, row.pass_rate) == (4, pytest.approx(2 / 3))
    assert row.row_id != first_row.row_id


def test_row_for_a_closed_window_is_counted_as_late_in_the_current_window(harness):
    harness.run_epoch(60, build_pending(1), build_verdicts(1, 5))
    harness.run_epoch(60 + 2 * DAY_S)
    assert harness.run_epoch(61 + 2 * DAY_S, build_pending(2), build_verdicts(2, 1)) == []
    [row] = harness.run_epoch(120 + 2 * DAY_S)
    assert (row.window_start_ms, row.late, row.joined, row.judged) == (to_epoch_ms(60 + 2 * DAY_S), 2, 0, 0)


def test_window_stays_open_while_a_verdict_is_pending(harness):
    harness.run_epoch(60, build_pending(1))
    harness.run_epoch(9 * DAY_S)
    [row] = harness.run_epoch(9 * DAY_S, build_verdicts(1, 5))
    assert (row.window_start_ms, row.judged, row.late) == (to_epoch_ms(0), 1, 0)


def test_no_outcome_is_retracted_from_the_scorer_that_counted_it(harness):
    counted, other_release = build_series("r1", scorer=SCORER), build_series("r2", scorer=SCORER)
    harness.run_epoch(60, build_delta(3, "no_outcome", other_release), build_delta(3, "no_outcome", counted))
    retracted = build_series("r1", scorer=Scorer("outcome", "v1", "new-model"))
    [row] = harness.run_epoch(65, build_delta(-2, "no_outcome", retracted, is_reclassification=True))
    assert (row.release, row.judge_model, row.no_outcome) == ("r1", "model", 1)


@pytest.mark.parametrize(
    ("templates", "expected_row_count"),
    [
        (("r{}", "s", "c"), 51),
        (("r", "s{}", "c"), 201),
        (("r", "s", "c{}"), 51),
        (("r{1}", "s{2}", "c"), 2001),
    ],
)
def test_dimension_values_over_the_limits_share_one_series(harness, templates, expected_row_count):
    all_series = [
        build_series(*(template.format(index, index % 47, index % 101) for template in templates), SCORER)
        for index in range(3000)
    ]
    harness.run_epoch(1, *(build_pending(1, series) for series in all_series))
    errors = [build_delta(1, "error", series, is_reclassification=True) for series in reversed(all_series)]
    rows = harness.run_epoch(60, *errors)
    assert (len(rows), sum(row.judge_errors for row in rows)) == (expected_row_count, 3000)
    assert not any(row.pending for row in rows)
    assert sum("(other)" in (row.release, row.slice, row.scenario) for row in rows) == 1


def test_labels_over_the_limit_share_one_count(harness):
    [row] = harness.run_epoch(
        60, *(build_delta(1, "unsampled", outcome_label=str(index)) for index in range(80))
    )
    assert (len(row.outcome_labels), row.outcome_labels[0]) == (51, LabelCount("(other)", 30))


def test_unfinished_window_is_marked_partial_at_the_end_of_a_replay(harness):
    [row] = harness.run_epoch(30, build_pending(1), is_final=True)
    assert row.partial


def test_traffic_alone_publishes_a_summary_and_no_row(harness):
    assert harness.run_epoch(60, traffic=[build_traffic(to_epoch_ms(0), 3, "r1")]) == []
    assert harness.run_epoch(65, traffic=[build_traffic(to_epoch_ms(0), 4, "r1")]) == []
    assert [summary.traffic for summary in harness.summaries] == [{("r1", "all"): 3}, {("r1", "all"): 7}]


def test_traffic_gets_the_capacity_that_the_same_batch_of_deltas_leaves(harness):
    deltas = [build_pending(1, build_series(f"r{index}")) for index in range(MAX_RELEASES)]
    traffic = [build_traffic(to_epoch_ms(0), 2, "unscored"), build_traffic(to_epoch_ms(0), 1, "r0")]
    assert "(other)" not in {row.release for row in harness.run_epoch(60, *deltas, traffic=traffic)}
    assert [summary.traffic for summary in harness.summaries] == [{("(other)", "all"): 2, ("r0", "all"): 1}]


def test_traffic_for_a_closed_window_is_ignored(harness):
    traffic = [build_traffic(to_epoch_ms(0), 1, "r1")]
    harness.run_epoch(60, traffic=traffic)
    harness.run_epoch(60 + 2 * DAY_S)
    harness.run_epoch(61 + 2 * DAY_S, traffic=traffic)
    assert harness.run_epoch(200 + 2 * DAY_S) == []
    assert [summary.traffic for summary in harness.summaries] == [{("r1", "all"): 1}]
