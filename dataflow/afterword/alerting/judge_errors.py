"""Detects a rubric for which the judge too often returns no score."""

from collections.abc import Iterator
from typing import Final

from afterword.aggregation.estimators import compute_row_moments, estimate_pass_rate
from afterword.alerting.sequential import AlertState
from afterword.alerting.transitions import AlertTransition
from afterword.model.stored import StoredRecord

_MAX_ERROR_RATE: Final = 0.05
_MIN_ROW_COUNT: Final = 5


class JudgeErrorMonitor(StoredRecord):
    """Emits the `judge_errors` alerts of one rubric."""

    fired_ms: int = 0
    """The start of the window for which it is firing, or 0."""
    resolved_ms: int = 0
    """The start of the window in which it last resolved."""

    def process_window(
        self, scorer_name: str, start_ms: int, error_count: int, verdict_count: int
    ) -> Iterator[AlertTransition]:
        """Yield the transition, if any, that the error rate in the window at `start_ms` causes.

        It accepts any revision of any window, and ignores windows that precede the last transition.
        """
        row_count = error_count + verdict_count
        if row_count < _MIN_ROW_COUNT or start_ms < self.fired_ms or start_ms <= self.resolved_ms:
            return
        estimate = estimate_pass_rate(compute_row_moments(1, row_count, error_count))
        state: AlertState
        if not self.fired_ms and error_count >= _MIN_ROW_COUNT and estimate.low > _MAX_ERROR_RATE:
            state, self.fired_ms = "firing", start_ms
        elif self.fired_ms and estimate.rate <= _MAX_ERROR_RATE:
            state, self.resolved_ms = "resolved", start_ms
        else:
            return
        yield AlertTransition(
            alert="judge_errors",
            state=state,
            message=(
                f"The judge gave no score for {error_count:,} of {row_count:,} rows of {scorer_name}, "
                f"which is {estimate.rate:.1%}."
            ),
            fired_ms=self.fired_ms,
            scorer=scorer_name,
            since_ms=start_ms,
        )
        if state == "resolved":
            self.fired_ms = 0
