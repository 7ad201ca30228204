"""The state of one window, and the aggregate rows and the summary that it publishes."""

from collections import defaultdict
from collections.abc import Iterable
from operator import add

from msgspec import field
from msgspec.structs import replace

from afterword.aggregation.cardinality import CardinalityLimiter
from afterword.aggregation.counts import SeriesCounts
from afterword.aggregation.rows import WindowMetadata, build_aggregate_row
from afterword.model.rows import AggregateRow
from afterword.model.series import ALL_SLICES, SeriesKey
from afterword.model.stored import StoredRecord, StoredValue
from afterword.scoring.counts import CountDelta, SessionPairCounts, TrafficCount

ActivationCounts = dict[tuple[str, str], int]
"""The number of completed activations, by release and slice."""


class SeriesSummary(StoredValue, frozen=True, kw_only=True):
    """The counts that alerts need from one series in one window. The fields are those of `AggregateRow`."""

    joined: int
    unsampled: int
    judged: int
    judge_errors: int


class WindowSummary(StoredRecord):
    """The counts that one or more publications of a window pass to the alert operator."""

    series: dict[SeriesKey, SeriesSummary] = {}
    """The series that were published, including those over `ALL_SLICES`."""
    traffic: ActivationCounts = {}
    """The window's totals, which do not depend on which scorers are enabled."""

    def merge(self, revision: "WindowSummary") -> None:
        """Overwrite this summary's counts with those in `revision`, a later publication of its window."""
        self.series |= revision.series
        self.traffic |= revision.traffic


class WindowState(StoredRecord):
    """The counts of every series in one window, and the window's publication state."""

    series: dict[SeriesKey, SeriesCounts] = {}
    limiter: CardinalityLimiter = field(default_factory=CardinalityLimiter)
    changed_series: set[SeriesKey] = set()
    """The series that changed since the last publication."""
    next_revisions: dict[SeriesKey, int] = {}
    is_scheduled: bool = False
    """Whether it has unpublished changes, and a timer that will publish them."""
    published_ms: int = 0
    """The processing time of the last publication, or 0."""
    is_closed: bool = False
    """Whether its counts were evicted. This tombstone distinguishes it from a new window of a backfill."""
    traffic: ActivationCounts = {}

    def apply_delta(self, delta: CountDelta) -> None:
        """Apply `delta` to the counts of its series."""
        if delta.result == "no_outcome" and delta.row_count < 0:
            self._retract_no_outcome(delta)
        else:
            self._get_counts_for_update(delta.series).apply_delta(delta)

    def add_late_rows(self, delta: CountDelta) -> None:
        """Count the rows of `delta`, whose own window is closed, as `late` in this window."""
        self._get_counts_for_update(delta.series).late += delta.row_count

    def add_traffic(self, count: TrafficCount) -> None:
        """Add the activations of `count` to `traffic`, within the cardinality limits."""
        release, slice, _ = self.limiter.resolve_dimensions(count.release, count.slice, "")
        self.traffic[release, slice] = self.traffic.get((release, slice), 0) + count.activation_count

    def add_pair_counts(self, pairs: SessionPairCounts) -> None:
        """Add `pairs` to the pair counts of its series."""
        series, totals = pairs.series, self._get_counts_for_update(pairs.series).pairs
        for (other_slice, weight_product), counts in pairs.counts.items():
            _, resolved_slice, _ = self.limiter.resolve_dimensions(
                series.release, other_slice, series.scenario
            )
            key = resolved_slice, weight_product
            totals[key] = list(map(add, totals[key], counts)) if key in totals else counts

    def has_pending_rows(self) -> bool:
        """Return True if any sampled row still awaits its score."""
        return any(counts.pending for counts in self.series.values())

    def publish_changes(self, metadata: WindowMetadata, first_revision: int) -> list[AggregateRow]:
        """Return the next revision of each changed series and of its total over slices. Clears the changes.

        No row has a revision below `first_revision`.
        """
        counts_by_series: dict[SeriesKey, dict[str, SeriesCounts]] = defaultdict(dict)
        for series, counts in self.series.items():
            counts_by_series[series][series.slice] = counts
            counts_by_series[replace(series, slice=ALL_SLICES)][series.slice] = counts
        changed_totals = {replace(series, slice=ALL_SLICES) for series in self.changed_series}
        rows = []
        for series in sorted(self.changed_series | changed_totals):
            revision = max(self.next_revisions.get(series, 0), first_revision)
            rows.append(build_aggregate_row(metadata, series, revision, counts_by_series[series]))
            self.next_revisions[series] = revision + 1
        self.changed_series = set()
        return rows

    def build_summary(self, rows: Iterable[AggregateRow]) -> WindowSummary:
        """Return the summary of the publication that produced `rows`, with the window's current traffic."""
        series = {
            SeriesKey.from_row(row): SeriesSummary(
                joined=row.joined, unsampled=row.unsampled, judged=row.judged, judge_errors=row.judge_errors
            )
            for row in rows
        }
        return WindowSummary(series, dict(self.traffic))

    def _retract_no_outcome(self, delta: CountDelta) -> None:
        """Subtract the rows of `delta` from the `no_outcome` counts of series with the same dimensions.

        Any scorer's series qualifies, since the judge model may have changed after the rows were counted.
        """
        target, remaining = self.limiter.resolve_series(delta.series), -delta.row_count
        for series, counts in self.series.items():
            row_count = min(remaining, counts.no_outcome)
            if row_count and replace(series, scorer=target.scorer) == target:
                counts.no_outcome -= row_count
                remaining -= row_count
                self.changed_series.add(series)

    def _get_counts_for_update(self, series: SeriesKey) -> SeriesCounts:
        """Return the counts of `series` within the cardinality limits, and mark them as changed."""
        if (counts := self.series.get(series)) is None:
            series = self.limiter.resolve_series(series)
            if (counts := self.series.get(series)) is None:
                counts = self.series[series] = SeriesCounts()
        self.changed_series.add(series)
        return counts
