"""Detects regressions by comparing a candidate release with its baseline, series by series."""

from collections.abc import Callable, Iterator, Mapping
from typing import Final

from msgspec import field

from afterword.aggregation.cardinality import has_capacity
from afterword.alerting.e_values import (
    ALPHA,
    LAMBDAS,
    compute_two_sample_log_growth,
    split_stationary_segments,
    sum_arms,
)
from afterword.alerting.sequential import FALSE_ALARM_PERIOD_MS, ComparisonKey, SequentialTest
from afterword.alerting.transitions import AlertTransition, TransitionKind, build_test_transition
from afterword.model.stored import StoredRecord
from afterword.scoring.statistics import ZERO_MOMENTS, SeriesStatistics, SessionMoments

INITIAL_E_VALUE: Final = 0.8
"""The rest, up to 1, is added over `FALSE_ALARM_PERIOD_MS`, so the test keeps its power for a late drop."""


class TwoSampleTest(StoredRecord):
    """Tests whether a candidate release fails more often than its baseline in one series."""

    sequential_test: SequentialTest = field(
        default_factory=lambda: SequentialTest.from_e_value(INITIAL_E_VALUE)
    )
    candidate: SessionMoments = ZERO_MOMENTS
    """The total of the candidate's sessions that have been compared."""
    baseline: SessionMoments = ZERO_MOMENTS
    """The total of the baseline's sessions that have been compared."""

    def add_window(
        self, start_ms: int, window_ms: int, candidate: SeriesStatistics, baseline: SeriesStatistics
    ) -> None:
        """Update the test with those segments of the window at `start_ms` that have sessions in both arms."""
        segments = [
            arms
            for arms in split_stationary_segments(candidate.strata, baseline.strata)
            if arms.candidate.session_count and arms.baseline.session_count
        ]
        if not segments:
            return
        log_growths = [0.0] * len(LAMBDAS)
        for arms in segments:
            center = self._estimate_failure_rate()
            increments = compute_two_sample_log_growth(arms.candidate, arms.baseline, center)
            log_growths = [sum(terms) for terms in zip(log_growths, increments, strict=True)]
            self.candidate += arms.candidate
            self.baseline += arms.baseline
        restart_increment = (1 - INITIAL_E_VALUE) * window_ms / FALSE_ALARM_PERIOD_MS
        self.sequential_test.add_window(
            start_ms, log_growths, restart_increment, sum_arms(segments), candidate.examples
        )

    def _estimate_failure_rate(self) -> float:
        """Return the pooled failure rate so far, with a prior of one failure in ten sessions."""
        failures = 1 + self.candidate.rate_sum + self.baseline.rate_sum
        return failures / (10 + self.candidate.session_count + self.baseline.session_count)


class ReleaseComparison(StoredRecord):
    """The two-sample tests between one candidate release and one baseline, which emit `regression` alerts."""

    release: str
    baseline: str
    planned_keys: frozenset[ComparisonKey]
    """The baseline's series at the first comparison. False alarms are bounded over these only."""
    last_window_ms: int = 0
    tests: dict[ComparisonKey, TwoSampleTest] = {}
    withdrawn_keys: set[ComparisonKey] = set()
    """The series whose alert resolved because the release stopped serving them. They still set its status."""

    @property
    def threshold(self) -> float:
        """The e-value at which a test fires, with a Bonferroni correction over `planned_keys`."""
        return len(self.planned_keys) / ALPHA

    def process_window(
        self,
        start_ms: int,
        window_ms: int,
        candidate: Mapping[ComparisonKey, SeriesStatistics],
        baseline: Mapping[ComparisonKey, SeriesStatistics],
    ) -> Iterator[AlertTransition]:
        """Test each series that both `candidate` and `baseline` have in a window, and yield transitions."""
        self.last_window_ms = max(self.last_window_ms, start_ms)
        for key in sorted(candidate.keys() & baseline.keys()):
            if not has_capacity(self.tests, key):
                continue
            test = self.tests.get(key) or self.tests.setdefault(key, TwoSampleTest())
            test.add_window(start_ms, window_ms, candidate[key], baseline[key])
            if key in self.withdrawn_keys:
                continue
            match test.sequential_test.get_next_state(self.threshold):
                case "firing":
                    test.sequential_test.fired_ms = start_ms
                    yield self._build_transition(key, "dropped")
                case "resolved":
                    yield self._build_transition(key, "recovered")
                    # The initial e-value may be used only once, so only the restart increments remain.
                    test.sequential_test = SequentialTest.from_e_value(0)

    def get_fired_keys(self) -> list[ComparisonKey]:
        """Return the sorted keys of the tests that have fired and not recovered, including withdrawn ones."""
        return sorted(key for key, test in self.tests.items() if test.sequential_test.fired_ms)

    def update_withdrawn_alerts(
        self, start_ms: int, is_series_active: Callable[[ComparisonKey], bool]
    ) -> Iterator[AlertTransition]:
        """Resolve the alerts on series that have ended, and fire again those on series that have resumed."""
        for key in self.get_fired_keys():
            if key in self.withdrawn_keys and is_series_active(key):
                self.withdrawn_keys.remove(key)
                self.tests[key].sequential_test.fired_ms = start_ms
                yield self._build_transition(key, "dropped")
            elif key not in self.withdrawn_keys and not is_series_active(key):
                self.withdrawn_keys.add(key)
                yield self._build_transition(key, "withdrawn")

    def _build_transition(self, key: ComparisonKey, kind: TransitionKind) -> AlertTransition:
        """Return the transition of the `regression` alert on `key`, which is advisory unless planned."""
        return build_test_transition(
            alert="regression",
            kind=kind,
            test=self.tests[key].sequential_test,
            threshold=self.threshold,
            key=key,
            release=self.release,
            baseline=self.baseline,
            advisory=key not in self.planned_keys,
        )
