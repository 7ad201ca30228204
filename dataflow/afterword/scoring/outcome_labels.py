"""The scorer `no_bad_outcome`, which fails an activation that gets a bad outcome label within a horizon.

A score is pending until the horizon, so that all releases are compared at the same age.
"""

from collections import Counter
from typing import Final

from msgspec import Struct

from afterword.model.activation import EvaluationContext
from afterword.model.envelopes import Watermarks
from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.model.outcome import Outcome
from afterword.model.output import ScoreResult
from afterword.model.series import Scorer, SeriesKey
from afterword.scoring.counts import CountDelta, get_series_key
from afterword.scoring.scores import ScoreBatch, encode_results
from afterword.scoring.state import LabelScoreState, PendingLabelScore, SessionScore
from afterword.scoring.statistics import ScorerGroup

OUTCOME_LABEL_SCORER_NAME: Final = "no_bad_outcome"
# Labels that are not bad are kept only in case the config changes before the activation completes.
_MAX_RECORDED_LABELS: Final = 100


class OutcomeLabelScorer(Struct, frozen=True):
    """One version of `no_bad_outcome`.

    Without `bad_labels` it scores nothing, and only its horizon is used.
    """

    horizon_ms: int
    """Also how long alerts on outcome rubrics wait for outcomes."""
    bad_labels: frozenset[str] = frozenset()
    version: str = ""

    def create_score(self, context: EvaluationContext) -> PendingLabelScore:
        """Return the pending score of an activation that has completed."""
        activation = context.activation
        horizon_end_ms = activation.started_ms + self.horizon_ms
        return PendingLabelScore(
            series=get_series_key(activation, Scorer(OUTCOME_LABEL_SCORER_NAME, self.version)),
            bad_labels=self.bad_labels,
            started_ms=activation.started_ms,
            horizon_end_ms=horizon_end_ms,
            trace_id=activation.published_trace_id,
            session_id=None if activation.is_single_turn_session else activation.published_session_id,
            completed_within_horizon=context.event_time_ms <= horizon_end_ms,
        )

    def record_outcome(self, state: LabelScoreState, outcome: Outcome) -> None:
        """Note the label of `outcome` in `state`, if a current or future score could count it as bad."""
        label, label_times_ms = outcome.label, state.label_times_ms
        if (
            any(label in score.bad_labels for score in state.scores)
            or label in self.bad_labels
            or (not state.scores and len(label_times_ms) < _MAX_RECORDED_LABELS)
        ):
            label_times_ms[label] = min(outcome.event_time_ms, label_times_ms.get(label, MAX_TIMESTAMP_MS))


def merge_label_states(target: LabelScoreState, absorbed: LabelScoreState) -> None:
    """Move the scores and labels of an activation that a late event has absorbed into `target`."""
    target.scores += absorbed.scores
    target.backfill_published_ms = max(target.backfill_published_ms, absorbed.backfill_published_ms)
    for label, time_ms in absorbed.label_times_ms.items():
        target.label_times_ms[label] = min(time_ms, target.label_times_ms.get(label, MAX_TIMESTAMP_MS))


class LabelScoreCollector:
    """Finalizes label scores, and adds their changes to a `ScoreBatch`, by the window of their start."""

    def __init__(self, scores: ScoreBatch, window_ms: int) -> None:
        self._scores = scores
        self._window_ms = window_ms
        self._counts: Counter[tuple[int, SeriesKey, ScoreResult]] = Counter()

    def add_pending(self, score: PendingLabelScore) -> None:
        """Count a new `score` as pending."""
        self._counts[self._get_window_start_ms(score), score.series, "drawn"] += 1

    def finalize_scores(self, state: LabelScoreState, watermarks: Watermarks) -> int:
        """Decide the scores of `state` whose horizon has passed. Return when the next is due, if ever.

        A pass becomes a failure if a backfilled outcome shows it to be one. Alerts don't see that change.
        """
        backfill_deadline_ms = state.backfill_published_ms and watermarks.get_backfill_deadline_ms(
            state.backfill_published_ms
        )
        hold_until_ms, next_due_ms = max(backfill_deadline_ms, state.defer_until_ms), MAX_TIMESTAMP_MS
        for score in state.scores:
            passed = not any(
                label in score.bad_labels and time_ms <= score.horizon_end_ms
                for label, time_ms in state.label_times_ms.items()
            )
            window_start_ms = self._get_window_start_ms(score)
            if score.passed is None:
                if (due_ms := max(score.horizon_end_ms, hold_until_ms)) > watermarks.event_time_ms:
                    next_due_ms = min(next_due_ms, due_ms)
                    continue
                self._add_session_score(score, passed)
            elif score.passed and not passed:
                self._counts[window_start_ms, score.series, "passed"] -= 1
            else:
                continue
            score.passed = passed
            self._counts[window_start_ms, score.series, "passed" if passed else "failed"] += 1
        return next_due_ms

    def flush(self) -> None:
        """Add the accumulated counts to the batch."""
        self._scores.count_deltas += [
            CountDelta(
                row_count=row_count,
                window_start_ms=window_start_ms,
                series=series,
                result=result,
                is_reclassification=result != "drawn",
                weight=1.0,
                score=int(result == "passed"),
            )
            for (window_start_ms, series, result), row_count in self._counts.items()
            if row_count
        ]
        self._counts.clear()

    def _add_session_score(self, score: PendingLabelScore, passed: bool) -> None:
        """Add a decided `score` to its session, for the regression tests."""
        session_score = SessionScore(
            session_time_ms=score.started_ms if score.completed_within_horizon else None,
            window_start_ms=self._get_window_start_ms(score),
            encoded_results=encode_results(ScorerGroup.LABELS, 1.0, ((score.series, passed),)),
            failed_trace_id=None if passed else score.trace_id,
        )
        self._scores.add_session_score(ScorerGroup.LABELS, score.session_id, session_score)

    def _get_window_start_ms(self, score: PendingLabelScore) -> int:
        """Return the start of the window in which the activation of `score` began."""
        return score.started_ms - score.started_ms % self._window_ms
