"""Queries one scorer's pass rates over time, by slice, scenario and release."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import ceil
from typing import Final

from msgspec import Struct

from afterword.aggregation.estimators import Estimate, Moments, estimate_pass_rate, sum_moments
from afterword.aggregation.rows import MIN_EFFECTIVE_N
from afterword.alerting.releases import get_release_sort_key
from afterword.clock import DAY_MS
from afterword.console.store import Store
from afterword.model.series import ALL_SLICES, Scorer, SeriesKey

IMPLICIT_AGENT_ID: Final = ""
"""The `agent_id` of every `SeriesKey` in the console. A store has one agent, so its windows record no id."""

_STEP_SIZES_MS: Final = (60_000, 300_000, 900_000, 7_200_000, 21_600_000, DAY_MS, 7 * DAY_MS, 30 * DAY_MS)
_MAX_POINTS: Final = 32
_MAX_RELEASES: Final = 6
_WINDOW_FILTER: Final = "scorer = :scorer AND window_start_ms >= :since_ms AND judged > 0"


class RatePoint(Struct, frozen=True):
    """The scores of one series, summed over an interval that begins at `start_ms`."""

    start_ms: int
    judged_count: int
    moments: Moments

    @property
    def estimate(self) -> Estimate:
        """The pass rate and its 95% confidence interval."""
        return estimate_pass_rate(self.moments)

    @property
    def has_enough_data(self) -> bool:
        """True if the effective sample size is large enough to report the pass rate."""
        return round(self.estimate.effective_n) >= MIN_EFFECTIVE_N


class RateSeries(Struct, frozen=True):
    """The pass rates of one series in time order. Scorer versions have different keys, and are not summed."""

    key: SeriesKey
    points: list[RatePoint]

    @property
    def total(self) -> RatePoint:
        """The sum of all points."""
        return _sum_points(self.points)

    def compute_difference(self, baseline: "RateSeries") -> float | None:
        """Return this series' pass rate minus that of `baseline`, over the steps in which both have scores.

        Other steps are excluded because traffic changes over time. Returns None if the scorer versions
        differ, or if either series has too little data in the shared steps.
        """
        shared_starts = {point.start_ms for point in self.points}
        shared_starts &= {point.start_ms for point in baseline.points}
        if not shared_starts or self.key.scorer != baseline.key.scorer:
            return None
        candidate_total, baseline_total = (
            _sum_points([point for point in series.points if point.start_ms in shared_starts])
            for series in (self, baseline)
        )
        if not (candidate_total.has_enough_data and baseline_total.has_enough_data):
            return None
        return candidate_total.estimate.rate - baseline_total.estimate.rate


class Panel(Struct, frozen=True):
    """The series of one slice and scenario, which are plotted in one chart."""

    slice: str
    scenario: str
    series: list[RateSeries]
    """Oldest first."""

    def compare_with_baseline(self, candidate: RateSeries, baseline_release: str) -> float | None:
        """Return the pass rate of `candidate` minus that of `baseline_release`, or None if not comparable."""
        differences = (
            candidate.compute_difference(series)
            for series in self.series
            if series.key.release == baseline_release != candidate.key.release
        )
        return next((difference for difference in differences if difference is not None), None)


class ScorerTimeline(Struct, frozen=True, kw_only=True):
    """The panels of one scorer, with the time axis and the releases that they share."""

    scorer: str
    start_ms: int
    end_ms: int
    step_ms: int
    """The length of the interval that each point sums."""
    baseline: str
    releases: list[str]
    """The baseline, followed by the newest other releases, oldest first."""
    panels: list[Panel]
    omitted_slices: list[str]
    """The slices that have no panel because of the limit on slices."""


def build_timeline(
    store: Store, scorer: str, *, since_ms: int, baseline: str, pinned_slices: Iterable[str], max_slices: int
) -> ScorerTimeline | None:
    """Return the pass rates of `scorer` from `since_ms`, or None if it has no scores in that period.

    At most `max_slices` slices get panels: `pinned_slices` first, then the total, then the largest. If the
    release `baseline` has no scores, a baseline is inferred.
    """
    parameters: dict[str, object] = {"scorer": scorer, "since_ms": since_ms}
    slice_ranges = store.execute(
        f"""SELECT slice, min(window_start_ms), max(window_end_ms), max(window_end_ms - window_start_ms)
            FROM windows WHERE {_WINDOW_FILTER} GROUP BY slice ORDER BY sum(joined) DESC, slice""",
        parameters,
    ).fetchall()
    if not slice_ranges:
        return None
    slice_names, starts_ms, ends_ms, window_lengths_ms = zip(*slice_ranges, strict=True)
    step_ms = _choose_step_ms(max(ends_ms) - min(starts_ms), max(window_lengths_ms))
    pinned = set(pinned_slices)
    slices = sorted(slice_names, key=lambda name: (name not in pinned, name != ALL_SLICES))

    series_by_panel: dict[tuple[str, str], list[RateSeries]] = defaultdict(list)
    for slice in slices[:max_slices]:
        for series in _query_slice_series(store, scorer, slice, since_ms, step_ms):
            series_by_panel[slice, series.key.scenario].append(series)

    if len(slices) <= max_slices:
        # The total of a scenario that has one slice would duplicate that slice's panel.
        slice_counts = Counter(scenario for slice, scenario in series_by_panel if slice != ALL_SLICES)
        for scenario, slice_count in slice_counts.items():
            if slice_count == 1:
                series_by_panel.pop((ALL_SLICES, scenario), None)

    releases = _select_releases([series for group in series_by_panel.values() for series in group], baseline)
    panels = [
        Panel(slice, scenario, sorted(selected, key=_get_age_sort_key))
        for (slice, scenario), group in series_by_panel.items()
        if (selected := [series for series in group if series.key.release in releases])
    ]
    return ScorerTimeline(
        scorer=scorer,
        start_ms=min(starts_ms) // step_ms * step_ms,
        end_ms=ceil(max(ends_ms) / step_ms) * step_ms,
        step_ms=step_ms,
        baseline=releases[0],
        releases=releases,
        panels=panels,
        omitted_slices=slices[max_slices:],
    )


def _query_slice_series(
    store: Store, scorer: str, slice: str, since_ms: int, step_ms: int
) -> list[RateSeries]:
    """Return the series of `scorer` in `slice` from `since_ms`, with windows summed in steps of `step_ms`."""
    points_by_key: dict[SeriesKey, list[RatePoint]] = defaultdict(list)
    for scenario, release, version, model, start_ms, judged_count, m, y, mm, my, yy in store.execute(
        f"""SELECT scenario, release, judge_prompt_version, judge_model,
                   window_start_ms / :step_ms * :step_ms, sum(judged),
                   sum(weighted_judged), sum(weighted_passed), sum(sum_mm), sum(sum_my), sum(sum_yy)
            FROM windows WHERE {_WINDOW_FILTER} AND slice = :slice GROUP BY 1, 5, 2, 3, 4 ORDER BY 1, 5""",
        {"scorer": scorer, "since_ms": since_ms, "step_ms": step_ms, "slice": slice},
    ):
        key = SeriesKey(
            agent_id=IMPLICIT_AGENT_ID,
            release=release,
            slice=slice,
            scenario=scenario,
            scorer=Scorer(scorer, version, model),
        )
        points_by_key[key].append(
            RatePoint(
                start_ms,
                judged_count,
                Moments(weighted_judged=m, weighted_passed=y, sum_mm=mm, sum_my=my, sum_yy=yy),
            )
        )
    return [RateSeries(key, points) for key, points in points_by_key.items()]


def _select_releases(all_series: list[RateSeries], baseline: str) -> list[str]:
    """Return the releases to plot: the baseline, followed by the newest others, oldest first.

    If `baseline` is not in `all_series`, it is the oldest release that served concurrently with the newest.
    """
    releases = list(dict.fromkeys(series.key.release for series in sorted(all_series, key=_get_age_sort_key)))
    if baseline not in releases:
        newest_start_ms = min(
            series.points[0].start_ms for series in all_series if series.key.release == releases[-1]
        )
        concurrent = {
            series.key.release for series in all_series if series.points[-1].start_ms >= newest_start_ms
        }
        baseline = next(release for release in releases if release in concurrent)
    return [baseline, *[release for release in releases if release != baseline][1 - _MAX_RELEASES :]]


def _get_age_sort_key(series: RateSeries) -> tuple[int, list[str]]:
    """Return the key that sorts `series` by the age of its release, oldest first."""
    return get_release_sort_key(series.key.release, series.points[0].start_ms)


def _choose_step_ms(duration_ms: int, window_ms: int) -> int:
    """Return the interval between the timeline's points, rounded up to a multiple of `window_ms`.

    Before rounding, it is the smallest of `_STEP_SIZES_MS` that covers `duration_ms` in at most `_MAX_POINTS`
    points, or the largest if none does.
    """
    step_ms = next((step for step in _STEP_SIZES_MS if duration_ms <= step * _MAX_POINTS), _STEP_SIZES_MS[-1])
    return ceil(step_ms / window_ms) * window_ms


def _sum_points(points: Sequence[RatePoint]) -> RatePoint:
    """Return one point that sums the non-empty `points`, and starts with the first."""
    judged_count = sum(point.judged_count for point in points)
    return RatePoint(points[0].start_ms, judged_count, sum_moments(point.moments for point in points))
