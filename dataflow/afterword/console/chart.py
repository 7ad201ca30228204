"""Lays out the SVG charts. Coordinates are percentages, so a chart resizes without scaling its text."""

from datetime import UTC, datetime
from math import ceil, floor
from typing import Final

from msgspec import Struct

from afterword.clock import DAY_MS
from afterword.console.timeline import Panel, RatePoint, RateSeries, ScorerTimeline

_GRIDLINE_SPACINGS_PERCENT: Final = (1, 2, 5, 10, 20, 25)
_MAX_INNER_GRIDLINES: Final = 4
_MAX_TIME_TICKS: Final = 4

type _AxisLabel = tuple[float, str]
"""A coordinate on one axis, and the text to show at it."""


class Marker(Struct, frozen=True):
    """One point of a series, with its coordinates in the chart."""

    x: float
    y: float
    point: RatePoint


class Curve(Struct, frozen=True, kw_only=True):
    """The SVG geometry of one series: path data for its line and its confidence band, and its markers."""

    series: RateSeries
    line_path: str
    band_path: str
    markers: list[Marker]


class Chart(Struct, frozen=True, kw_only=True):
    """The SVG geometry of one panel."""

    curves: list[Curve]
    gridlines: list[_AxisLabel]
    time_ticks: list[_AxisLabel]
    version_changes: list[_AxisLabel]
    """The x coordinate at which each scorer version after the first begins, and that version."""


class _Scale(Struct, frozen=True):
    """Maps times in `timeline`, and pass rates from `min_percent` to 100%, to chart coordinates."""

    timeline: ScorerTimeline
    min_percent: int

    def map_time(self, time_ms: float) -> float:
        """Return the x coordinate of `time_ms`."""
        start_ms, end_ms = self.timeline.start_ms, self.timeline.end_ms
        return round(100 * (time_ms - start_ms) / (end_ms - start_ms), 2)

    def map_rate(self, rate: float) -> float:
        """Return the y coordinate of the pass rate `rate`, clamped to the chart."""
        return round(min(100, max(0, 100 * (100 - 100 * rate) / (100 - self.min_percent))), 2)


def build_charts(timeline: ScorerTimeline) -> list[tuple[Panel, Chart]]:
    """Return each panel of `timeline` with its chart. All share one scale, so that slices are comparable."""
    points = [point for panel in timeline.panels for series in panel.series for point in series.points]
    min_rate = min(point.estimate.low if point.has_enough_data else point.estimate.rate for point in points)
    if lower_bounds := [point.estimate.low for point in points if point.has_enough_data]:
        # An outlier with few rows is clamped to the edge, so that it does not compress the other points.
        min_rate = max(min_rate, min(lower_bounds) - 0.1)
    range_percent = max(2, 100 - floor(100 * min_rate))
    spacing = next(
        step for step in _GRIDLINE_SPACINGS_PERCENT if range_percent <= step * (_MAX_INNER_GRIDLINES + 1)
    )
    scale = _Scale(timeline, 100 - ceil(range_percent / spacing) * spacing)
    gridlines = [
        (scale.map_rate(percent / 100), f"{percent}%") for percent in range(scale.min_percent, 101, spacing)
    ]
    time_ticks = _build_time_ticks(scale)
    return [
        (
            panel,
            Chart(
                curves=[_build_curve(scale, series) for series in panel.series],
                gridlines=gridlines,
                time_ticks=time_ticks,
                version_changes=_find_version_changes(scale, panel),
            ),
        )
        for panel in timeline.panels
    ]


def _build_curve(scale: _Scale, series: RateSeries) -> Curve:
    """Return the geometry of `series`. Its line and band connect only adjacent points with enough data."""
    step_ms = scale.timeline.step_ms
    markers = [
        Marker(scale.map_time(point.start_ms + step_ms / 2), scale.map_rate(point.estimate.rate), point)
        for point in series.points
    ]
    segments: list[list[Marker]] = []
    for marker in (marker for marker in markers if marker.point.has_enough_data):
        if not segments or segments[-1][-1].point.start_ms + step_ms != marker.point.start_ms:
            segments.append([])
        segments[-1].append(marker)
    return Curve(
        series=series,
        line_path="".join(
            "M" + "L".join(f"{marker.x},{marker.y}" for marker in segment) for segment in segments
        ),
        band_path="".join(_build_band_path(scale, segment) for segment in segments),
        markers=markers,
    )


def _build_band_path(scale: _Scale, segment: list[Marker]) -> str:
    """Return the SVG path data of the confidence band around the adjacent markers in `segment`."""
    estimates = [(marker.x, marker.point.estimate) for marker in segment]
    if len(estimates) == 1:
        # The band of a single point would have no width.
        [(x, estimate)] = estimates
        estimates = [(round(x + offset, 2), estimate) for offset in (-1, 1)]
    upper = [f"{x},{scale.map_rate(estimate.high)}" for x, estimate in estimates]
    lower = [f"{x},{scale.map_rate(estimate.low)}" for x, estimate in reversed(estimates)]
    return f"M{'L'.join(upper + lower)}Z"


def _build_time_ticks(scale: _Scale) -> list[_AxisLabel]:
    """Return the ticks of the time axis, labelled with the date at midnight UTC and otherwise the time."""
    start_ms, end_ms, step_ms = scale.timeline.start_ms, scale.timeline.end_ms, scale.timeline.step_ms
    spacing_ms = ceil((end_ms - start_ms) / step_ms / _MAX_TIME_TICKS) * step_ms
    if spacing_ms > DAY_MS / 2:
        spacing_ms = ceil(spacing_ms / DAY_MS) * DAY_MS
    return [
        (
            scale.map_time(time_ms),
            datetime.fromtimestamp(time_ms / 1000, UTC).strftime("%H:%M" if time_ms % DAY_MS else "%b %d"),
        )
        for time_ms in range(ceil(start_ms / spacing_ms) * spacing_ms, end_ms, spacing_ms)
    ]


def _find_version_changes(scale: _Scale, panel: Panel) -> list[_AxisLabel]:
    """Return the x coordinate and the name of each scorer version in `panel` after the first."""
    start_ms_by_version: dict[str, int] = {}
    for series in panel.series:
        start_ms_by_version.setdefault(series.key.scorer.prompt_version, series.points[0].start_ms)
    return [(scale.map_time(start_ms), version) for version, start_ms in start_ms_by_version.items()][1:]
