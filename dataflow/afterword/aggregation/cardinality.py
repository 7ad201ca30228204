"""Limits the number of distinct dimension values, so that an id sent as one cannot exhaust memory."""

from collections.abc import Collection
from typing import Final

from msgspec.structs import replace

from afterword.model.series import ALL_SLICES, SeriesKey
from afterword.model.stored import StoredRecord

OVERFLOW_VALUE: Final = "(other)"
"""Replaces every value that exceeds a limit."""

# The limits for each window.
MAX_RELEASES: Final = 50
MAX_SLICES: Final = 200
MAX_SCENARIOS: Final = 50
MAX_COMBINATIONS: Final = 2000
MAX_LABELS: Final = 50

MAX_TRACKED_KEYS: Final = 5000
"""The limit on the releases, the slices and the series that alerts track across windows."""

_ESCAPED_ALL_SLICES: Final = "(*)"

DimensionValues = tuple[str, str, str]
"""A release, a slice and a scenario."""


class CardinalityLimiter(StoredRecord):
    """Admits one window's dimension values in arrival order, and maps the excess to `OVERFLOW_VALUE`.

    The result for an input never changes, so a verdict is counted in the same series as its pending row.
    """

    releases: set[str] = set()
    slices: set[str] = set()
    scenarios: set[str] = set()
    combinations: set[DimensionValues] = set()

    def resolve_dimensions(self, release: str, slice: str, scenario: str) -> DimensionValues:
        """Return the values under which `release`, `slice` and `scenario` are counted, admitting new ones."""
        if slice != ALL_SLICES and (dimensions := (release, slice, scenario)) in self.combinations:
            return dimensions
        dimensions = (
            _resolve_value(self.releases, release, MAX_RELEASES),
            _resolve_value(self.slices, _ESCAPED_ALL_SLICES if slice == ALL_SLICES else slice, MAX_SLICES),
            scenario and _resolve_value(self.scenarios, scenario, MAX_SCENARIOS),
        )
        if len(self.combinations) < MAX_COMBINATIONS:
            self.combinations.add(dimensions)
        if dimensions in self.combinations:
            return dimensions
        # The empty scenario marks scores without an outcome, and is never merged with another scenario.
        return OVERFLOW_VALUE, OVERFLOW_VALUE, scenario and OVERFLOW_VALUE

    def resolve_series(self, series: SeriesKey) -> SeriesKey:
        """Return the key under which `series` is counted, admitting its new dimension values."""
        release, slice, scenario = self.resolve_dimensions(series.release, series.slice, series.scenario)
        return replace(series, release=release, slice=slice, scenario=scenario)


def has_capacity(keys: Collection[object], key: object, limit: int = MAX_TRACKED_KEYS) -> bool:
    """Return True if `key` is in `keys`, or can be added without exceeding `limit`."""
    return len(keys) < limit or key in keys


def _resolve_value(admitted: set[str], value: str, limit: int) -> str:
    """Add `value` to `admitted` and return it, or return `OVERFLOW_VALUE` if that would exceed `limit`."""
    if not has_capacity(admitted, value, limit):
        return OVERFLOW_VALUE
    admitted.add(value)
    return value
