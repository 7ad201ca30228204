"""Builds an aggregate row from the counts of one slice, or of all slices."""

from collections import Counter
from collections.abc import Iterable, Mapping
from math import fsum
from typing import Final

from msgspec import Struct

from afterword.aggregation.counts import SeriesCounts
from afterword.aggregation.estimators import (
    Moments,
    compute_pair_moments,
    compute_row_moments,
    estimate_pass_rate,
    sum_moments,
)
from afterword.model.rows import AggregateRow, LabelCount, compute_row_id
from afterword.model.series import ALL_SLICES, SeriesKey
from afterword.scoring.outcome_labels import OUTCOME_LABEL_SCORER_NAME

MIN_EFFECTIVE_N: Final = 30
"""The effective sample size from which a row's `status` is `ok`."""

# A slice with fewer verdicts often has none in a window, and scaling its other windows would bias their sum.
_MIN_VERDICTS_TO_SCALE: Final = 10


class WindowMetadata(Struct, frozen=True):
    """The fields that all aggregate rows of one publication of a window share."""

    start_ms: int
    end_ms: int
    partial: bool
    """Whether the input ended before the window did."""


def build_aggregate_row(
    window: WindowMetadata, series: SeriesKey, revision: int, counts_by_slice: Mapping[str, SeriesCounts]
) -> AggregateRow:
    """Return revision `revision` of the aggregate row of `series` in `window`.

    `counts_by_slice` holds the series' own slice, or every slice if `series.slice` is `ALL_SLICES`.
    """
    slice_counts = counts_by_slice.values()
    scales = {
        slice: _compute_slice_scale(counts) if series.slice == ALL_SLICES else 1.0
        for slice, counts in counts_by_slice.items()
    }
    weighted_scores = [
        (scales[slice] * weight, scores)
        for slice, counts in counts_by_slice.items()
        for weight, scores in counts.scores_by_weight.items()
    ]
    moments = sum_moments(
        [compute_row_moments(weight, scores.judged, scores.passed) for weight, scores in weighted_scores]
        + _compute_scaled_pair_moments(counts_by_slice, scales)
    )
    weighted_score = fsum(weight * scores.score_sum for weight, scores in weighted_scores)
    joined = sum(counts.joined for counts in slice_counts)
    joined_in_judged_slices = sum(counts.joined for counts in slice_counts if counts.judged)
    judged = sum(scores.judged for _, scores in weighted_scores)
    judge_errors = sum(counts.judge_errors for counts in slice_counts)
    attempted = judge_errors + judged
    estimate = estimate_pass_rate(moments) if judged else None
    row = AggregateRow(
        row_id="",
        agent_id=series.agent_id,
        event_time_ms=window.end_ms,
        window_start_ms=window.start_ms,
        window_end_ms=window.end_ms,
        release=series.release,
        slice=series.slice,
        scenario=series.scenario,
        scorer=series.scorer.name,
        judge_prompt_version=series.scorer.prompt_version,
        judge_model=series.scorer.model,
        revision=revision,
        partial=window.partial,
        joined=joined,
        judged=judged,
        passed=sum(scores.passed for _, scores in weighted_scores),
        judge_errors=judge_errors,
        unsampled=sum(counts.unsampled for counts in slice_counts),
        pending=sum(counts.pending for counts in slice_counts),
        not_applicable=sum(counts.not_applicable for counts in slice_counts),
        check_errors=sum(counts.check_errors for counts in slice_counts),
        ambiguous=sum(counts.ambiguous for counts in slice_counts),
        no_outcome=sum(counts.no_outcome for counts in slice_counts),
        late=sum(counts.late for counts in slice_counts),
        outcome_labels=_sum_label_counts(slice_counts),
        status="ok" if estimate and round(estimate.effective_n) >= MIN_EFFECTIVE_N else "not_enough_data",
        mean_score=weighted_score / moments.weighted_judged if estimate else None,
        pass_rate=estimate.rate if estimate else None,
        pass_rate_low=estimate.low if estimate else None,
        pass_rate_high=estimate.high if estimate else None,
        effective_n=estimate.effective_n if estimate else None,
        judge_error_rate=judge_errors / attempted if series.scorer.model and attempted else None,
        coverage=joined_in_judged_slices / joined if joined else None,
        maturity=judged / joined if series.scorer.name == OUTCOME_LABEL_SCORER_NAME and joined else None,
        weighted_judged=moments.weighted_judged,
        weighted_passed=moments.weighted_passed,
        weighted_score=weighted_score,
        sum_mm=moments.sum_mm,
        sum_my=moments.sum_my,
        sum_yy=moments.sum_yy,
    )
    # The id hashes the content, since lost or rewound state can reach the same revision with other counts.
    row.row_id = compute_row_id(row)
    return row


def _sum_label_counts(slice_counts: Iterable[SeriesCounts]) -> list[LabelCount]:
    """Return the positive totals of the outcome labels in `slice_counts`, sorted by label."""
    totals: Counter[str] = Counter()
    for counts in slice_counts:
        totals.update(counts.labels)
    return [LabelCount(label, row_count) for label, row_count in sorted(totals.items()) if row_count > 0]


def _compute_slice_scale(counts: SeriesCounts) -> float:
    """Return the post-stratification factor that makes a slice's total weight equal its traffic.

    It corrects the slice's weight for sampling noise and for rows lost to judge errors.
    """
    if counts.judged < _MIN_VERDICTS_TO_SCALE:
        return 1.0
    return counts.joined / fsum(weight * scores.judged for weight, scores in counts.scores_by_weight.items())


def _compute_scaled_pair_moments(
    counts_by_slice: Mapping[str, SeriesCounts], scales: Mapping[str, float]
) -> list[Moments]:
    """Return the moments of the pairs with both rows in `counts_by_slice`, weighted by their `scales`."""
    return [
        compute_pair_moments(weight_product * scales[slice] * scales[other_slice], pair_counts)
        for slice, counts in counts_by_slice.items()
        for (other_slice, weight_product), pair_counts in counts.pairs.items()
        if other_slice in counts_by_slice
    ]
