"""Runs the regression, drift, silent-slice and judge-error detectors over each window."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter

from msgspec import field

from afterword.aggregation.cardinality import OVERFLOW_VALUE, has_capacity
from afterword.aggregation.window import WindowSummary
from afterword.alerting.canary import ReleaseComparison
from afterword.alerting.drift import DRIFT_HISTORY_MS, DriftDetector
from afterword.alerting.e_values import ALPHA
from afterword.alerting.judge_errors import JudgeErrorMonitor
from afterword.alerting.release_status import ReleaseStatus, compute_release_status
from afterword.alerting.releases import MIN_BASELINE_SHARE, ReleaseTracker
from afterword.alerting.sequential import FALSE_ALARM_PERIOD_MS, ComparisonKey
from afterword.alerting.silent_slices import TRAFFIC_HISTORY_MS, SliceTrafficMonitor
from afterword.alerting.transitions import AlertTransition
from afterword.model.series import ALL_SLICES, SeriesKey
from afterword.model.stored import StoredRecord
from afterword.scoring.statistics import ZERO_MOMENTS, SeriesStatistics

type _StatisticsByRelease = dict[str, dict[ComparisonKey, SeriesStatistics]]


class AlertEvaluator(StoredRecord):
    """The state of all detectors, which `AlertOperator` updates window by window.

    Each window goes once, in order, to `process_traffic`, and then once for each scorer group to
    `process_statistics`. The `process_*` methods are generators, which the caller must exhaust.
    """

    releases: ReleaseTracker = field(default_factory=ReleaseTracker)
    comparisons: dict[tuple[str, str], ReleaseComparison] = {}
    """By candidate release and baseline."""
    drift_detectors: dict[ComparisonKey, DriftDetector] = {}
    slice_monitors: dict[str, SliceTrafficMonitor] = {}
    judge_error_monitors: dict[str, JudgeErrorMonitor] = {}
    """By rubric name."""

    def process_judge_errors(self, start_ms: int, summary: WindowSummary) -> Iterator[AlertTransition]:
        """Check each rubric's error rate in the window at `start_ms`, and yield the transitions.

        It also accepts revisions, since verdicts arrive after their window is first published.
        """
        error_counts, verdict_counts = Counter[str](), Counter[str]()
        for series, counts in summary.series.items():
            if series.slice == ALL_SLICES and series.scorer.model:
                error_counts[series.scorer.name] += counts.judge_errors
                verdict_counts[series.scorer.name] += counts.judged
        for name in sorted(error_counts):
            monitor = self.judge_error_monitors.setdefault(name, JudgeErrorMonitor())
            yield from monitor.process_window(name, start_ms, error_counts[name], verdict_counts[name])

    def process_traffic(
        self, start_ms: int, end_ms: int, summary: WindowSummary
    ) -> Iterator[AlertTransition]:
        """Record which releases, slices and series were active in a window, and yield the transitions."""
        activations_by_release, activations_by_slice = Counter[str](), Counter[str]()
        for (release, slice), activation_count in sorted(summary.traffic.items()):
            if release != OVERFLOW_VALUE:
                activations_by_release[release] += activation_count
                activations_by_slice[slice] += activation_count
        self.releases.record_traffic(start_ms, activations_by_release)
        self._record_active_series(start_ms, summary)

        for (release, _), comparison in sorted(self.comparisons.items()):
            is_series_active = self.releases.by_name[release].is_series_active
            yield from comparison.update_withdrawn_alerts(start_ms, is_series_active)
        for slice in activations_by_slice:
            if has_capacity(self.slice_monitors, slice):
                self.slice_monitors.setdefault(slice, SliceTrafficMonitor(first_seen_ms=start_ms))
        for slice, monitor in sorted(self.slice_monitors.items()):
            yield from monitor.process_window(slice, start_ms, end_ms, activations_by_slice[slice])

        yield from self._evict_retired_slices(start_ms)
        yield from self._evict_idle_drift_detectors(start_ms)
        yield from self._evict_retired_releases(start_ms)

    def process_statistics(
        self,
        start_ms: int,
        window_ms: int,
        statistics: Mapping[SeriesKey, SeriesStatistics],
        configured_baseline: str,
    ) -> Iterator[AlertTransition]:
        """Update the regression and drift tests with a window's `statistics`, and yield the transitions.

        Every other release is compared with `configured_baseline`. If that is empty, the baseline is the
        oldest serving release, and only newer releases are compared with it.
        """
        by_release: _StatisticsByRelease = defaultdict(dict)
        for series in sorted(statistics):
            if series.release in self.releases.by_name:
                by_release[series.release][ComparisonKey.from_series(series)] = statistics[series]
        if (baseline := configured_baseline or self.releases.get_baseline(start_ms)) in by_release:
            baseline_sort_key = self.releases.get_sort_key(baseline)
            for release, candidate in by_release.items():
                if release != baseline and (
                    configured_baseline or self.releases.get_sort_key(release) > baseline_sort_key
                ):
                    comparison = self._get_or_create_comparison(release, baseline, by_release[baseline])
                    yield from comparison.process_window(start_ms, window_ms, candidate, by_release[baseline])
        self._record_drift_history(start_ms, by_release)
        yield from self._detect_drift(start_ms, window_ms, by_release)

    def is_expecting_traffic(self) -> bool:
        """Return True if a window without activations could fire a `silent_slice` alert."""
        return any(monitor.can_fire for monitor in self.slice_monitors.values())

    def compute_release_statuses(self) -> dict[str, ReleaseStatus]:
        """Return the status of each release that has been compared with a baseline, sorted by name."""
        comparisons_by_release: dict[str, list[ReleaseComparison]] = defaultdict(list)
        for comparison in sorted(self.comparisons.values(), key=attrgetter("last_window_ms")):
            comparisons_by_release[comparison.release].append(comparison)
        return {
            release: compute_release_status(
                comparisons, self.releases.by_name[comparisons[-1].baseline].scorer_last_sampled_ms
            )
            for release, comparisons in sorted(comparisons_by_release.items())
        }

    def _record_active_series(self, start_ms: int, summary: WindowSummary) -> None:
        """Record, for each known release, the series and scorers that have rows in `summary`."""
        for series, counts in summary.series.items():
            activity = self.releases.by_name.get(series.release)
            if activity and counts.joined and series.slice != ALL_SLICES:
                if has_capacity(activity.series_last_seen_ms, key := ComparisonKey.from_series(series)):
                    activity.series_last_seen_ms[key] = start_ms
                if counts.joined > counts.unsampled:
                    activity.scorer_last_sampled_ms[series.scorer.name] = start_ms

    def _get_or_create_comparison(
        self, release: str, baseline: str, baseline_keys: Iterable[ComparisonKey]
    ) -> ReleaseComparison:
        """Return the comparison of `release` with `baseline`.

        The planned keys of a new comparison are the baseline's recent series and `baseline_keys`.
        """
        if (release, baseline) not in self.comparisons:
            planned_keys = frozenset([*self.releases.by_name[baseline].series_last_seen_ms, *baseline_keys])
            self.comparisons[release, baseline] = ReleaseComparison(release, baseline, planned_keys)
        return self.comparisons[release, baseline]

    def _record_drift_history(self, start_ms: int, by_release: _StatisticsByRelease) -> None:
        """Add each comparison key's total over all releases to its drift detector's history."""
        for key in sorted({key for by_key in by_release.values() for key in by_key}):
            if has_capacity(self.drift_detectors, key):
                totals = (by_key[key].sum_strata() for by_key in by_release.values() if key in by_key)
                detector = self.drift_detectors.setdefault(key, DriftDetector())
                detector.record_history(start_ms, sum(totals, ZERO_MOMENTS))

    def _detect_drift(
        self, start_ms: int, window_ms: int, by_release: _StatisticsByRelease
    ) -> Iterator[AlertTransition]:
        """Update the drift tests of a release that has nearly all sessions, and yield the transitions."""
        session_counts = {
            release: sum(statistics.sum_strata().session_count for statistics in by_key.values())
            for release, by_key in by_release.items()
        }
        threshold = len(self.drift_detectors) / ALPHA
        for release, by_key in by_release.items():
            is_dominant = session_counts[release] >= (1 - MIN_BASELINE_SHARE) * sum(session_counts.values())
            for key, statistics in by_key.items():
                if (detector := self.drift_detectors.get(key)) is None:
                    continue
                # With a concurrent baseline the regression test is better, but a firing alert must resolve.
                if is_dominant or (detector.sequential_test.fired_ms and detector.release == release):
                    yield from detector.process_window(
                        start_ms, window_ms, release, key, statistics, threshold
                    )

    def _evict_retired_slices(self, start_ms: int) -> Iterator[AlertTransition]:
        """Remove the slices that had no activation in the week before `start_ms`, resolving their alerts."""
        cutoff_ms, monitors = start_ms - TRAFFIC_HISTORY_MS, self.slice_monitors
        for slice in sorted(slice for slice in monitors if monitors[slice].last_active_ms < cutoff_ms):
            if (monitor := monitors.pop(slice)).is_firing:
                message = f"The slice {slice} has been silent for a week, and counts as retired."
                yield monitor.resolve_alert(slice, message)

    def _evict_idle_drift_detectors(self, start_ms: int) -> Iterator[AlertTransition]:
        """Remove the drift detectors without recent statistics, resolving their alerts."""
        # Statistics on outcomes arrive one horizon late, which can be longer than a detector's history.
        cutoff_ms, detectors = start_ms - max(DRIFT_HISTORY_MS, FALSE_ALARM_PERIOD_MS), self.drift_detectors
        for key in sorted(key for key in detectors if detectors[key].last_hour_ms < cutoff_ms):
            threshold = len(detectors) / ALPHA
            if (detector := detectors.pop(key)).sequential_test.fired_ms:
                yield detector.build_transition(key, "withdrawn", threshold)

    def _evict_retired_releases(self, start_ms: int) -> Iterator[AlertTransition]:
        """Remove expired series, and the releases without recent traffic, resolving their alerts."""
        for release, activity in sorted(self.releases.by_name.items()):
            activity.evict_expired_series()
            if activity.last_seen_ms + FALSE_ALARM_PERIOD_MS < start_ms:
                del self.releases.by_name[release]
                for pair in sorted(pair for pair in self.comparisons if release in pair):
                    yield from self.comparisons.pop(pair).update_withdrawn_alerts(start_ms, lambda _: False)
