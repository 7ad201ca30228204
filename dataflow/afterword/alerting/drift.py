"""Detects drift by comparing the only serving release with the previous week.

The traffic itself changes over time, so a drift alert is always advisory.
"""

from collections.abc import Iterator
from typing import Final

from msgspec import field

from afterword.alerting.e_values import Arms, compute_one_sample_log_growth
from afterword.alerting.sequential import FALSE_ALARM_PERIOD_MS, ComparisonKey, SequentialTest
from afterword.alerting.silent_slices import evict_hours_before
from afterword.alerting.transitions import AlertTransition, TransitionKind, build_test_transition
from afterword.clock import DAY_MS, HOUR_MS
from afterword.model.stored import StoredRecord
from afterword.scoring.statistics import ZERO_MOMENTS, SeriesStatistics, SessionMoments

DRIFT_HISTORY_MS: Final = 8 * DAY_MS
"""The reference week, and the day that separates it from the tested window."""

_FAILURE_RATE_MARGIN: Final = 0.02
_MIN_REFERENCE_SESSIONS: Final = 500
# Larger samples are scaled down to this size, or ordinary day-to-day variation would be significant.
_MAX_SESSIONS_PER_HOUR: Final = 20


class DriftDetector(StoredRecord):
    """Emits the `drift` alerts of one comparison key.

    Its history spans releases, so it also detects a drop after a cutover of all traffic to a new release.
    """

    moments_by_hour: dict[int, SessionMoments] = {}
    """By the start of the hour, in ascending order."""
    sequential_test: SequentialTest = field(default_factory=lambda: SequentialTest.from_e_value(0))
    release: str = ""
    """The release for which the alert last fired."""

    @property
    def last_hour_ms(self) -> int:
        """The start of the latest hour in the history."""
        return next(reversed(self.moments_by_hour))

    def record_history(self, start_ms: int, moments: SessionMoments) -> None:
        """Add the `moments` of the window at `start_ms` to the history, and evict expired hours."""
        hour_ms = start_ms - start_ms % HOUR_MS
        self.moments_by_hour[hour_ms] = self.moments_by_hour.get(hour_ms, ZERO_MOMENTS) + moments
        evict_hours_before(self.moments_by_hour, hour_ms - DRIFT_HISTORY_MS)

    def process_window(
        self,
        start_ms: int,
        window_ms: int,
        release: str,
        key: ComparisonKey,
        statistics: SeriesStatistics,
        threshold: float,
    ) -> Iterator[AlertTransition]:
        """Test the `statistics` of `release` in a window against the reference week, and yield transitions.

        The window is skipped if it has no session, or if the reference week has too few.
        """
        sample, reference = statistics.sum_strata(), self._sum_reference_week(start_ms)
        if not sample.session_count or reference.session_count < _MIN_REFERENCE_SESSIONS:
            return
        scale = min(1, _MAX_SESSIONS_PER_HOUR * window_ms / HOUR_MS / sample.session_count)
        null_failure_rate = min(1, reference.mean_failure_rate + _FAILURE_RATE_MARGIN)
        self.sequential_test.add_window(
            start_ms,
            log_growths=compute_one_sample_log_growth(sample * scale, null_failure_rate),
            restart_increment=window_ms / FALSE_ALARM_PERIOD_MS,
            arms=Arms(sample, reference * (sample.session_count / reference.session_count)),
            examples=statistics.examples,
        )
        match self.sequential_test.get_next_state(threshold):
            case "firing":
                self.sequential_test.fired_ms, self.release = start_ms, release
                yield self.build_transition(key, "dropped", threshold)
            case "resolved":
                yield self.build_transition(key, "recovered", threshold)
                self.sequential_test = SequentialTest.from_e_value(0)

    def build_transition(self, key: ComparisonKey, kind: TransitionKind, threshold: float) -> AlertTransition:
        """Return the transition of the `drift` alert on `key`."""
        return build_test_transition(
            alert="drift",
            kind=kind,
            test=self.sequential_test,
            threshold=threshold,
            key=key,
            release=self.release,
            baseline=None,
            advisory=True,
        )

    def _sum_reference_week(self, start_ms: int) -> SessionMoments:
        """Return the total of the seven days that end one day before `start_ms`."""
        since_ms, until_ms = start_ms - DRIFT_HISTORY_MS, start_ms - DAY_MS
        hours = [
            moments for hour_ms, moments in self.moments_by_hour.items() if since_ms <= hour_ms < until_ms
        ]
        return SessionMoments(
            session_count=sum([hour.session_count for hour in hours]),
            rate_sum=sum([hour.rate_sum for hour in hours]),
            rate_square_sum=sum([hour.rate_square_sum for hour in hours]),
            judged=sum([hour.judged for hour in hours]),
            failed=sum([hour.failed for hour in hours]),
        )
