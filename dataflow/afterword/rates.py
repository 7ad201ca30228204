"""The public API for estimating a pass rate over any period from its aggregate rows."""

from collections.abc import Iterable, Mapping
from typing import Any

from afterword.aggregation.estimators import Estimate, Moments, estimate_pass_rate, sum_moments

__all__ = ["Estimate", "combine"]


def combine(rows: Iterable[Mapping[str, Any]]) -> Estimate | None:
    """Return the pass rate and its 95% interval over `rows`, or None if they contain no score.

    `rows` must hold the last revision of each window of one series.
    """
    moments = sum_moments(
        Moments(
            weighted_judged=row["weighted_judged"],
            weighted_passed=row["weighted_passed"],
            sum_mm=row["sum_mm"],
            sum_my=row["sum_my"],
            sum_yy=row["sum_yy"],
        )
        for row in rows
    )
    return estimate_pass_rate(moments) if moments.weighted_judged else None
