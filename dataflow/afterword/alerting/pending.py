"""The records in which the alert operator buffers windows until they are complete."""

from msgspec import field

from afterword.aggregation.cardinality import CardinalityLimiter
from afterword.model.series import SeriesKey
from afterword.model.stored import StoredRecord
from afterword.scoring.statistics import SeriesStatistics


class PendingStatistics(StoredRecord):
    """The statistics that have arrived for one window from one scorer group."""

    by_series: dict[SeriesKey, SeriesStatistics] = {}
    limiter: CardinalityLimiter = field(default_factory=CardinalityLimiter)

    def add_statistics(self, series: SeriesKey, statistics: SeriesStatistics) -> None:
        """Merge `statistics` into those of `series`, within the cardinality limits."""
        self.by_series.setdefault(self.limiter.resolve_series(series), SeriesStatistics()).merge(statistics)


class PendingWindowIndex(StoredRecord):
    """The windows that one queue has buffered, and how far it has been processed."""

    starts_ms: list[int] = []
    """The starts of the buffered windows, in ascending order."""
    last_processed_ms: int = -1
    """The start of the latest window that has been processed, or -1."""
