"""Compares a week's blind labels with the judge's verdicts, for each scorer version and slice."""

from collections import Counter, defaultdict

from msgspec import Struct

from afterword.aggregation.estimators import Moments, estimate_pass_rate, sum_moments
from afterword.analysis.calibration import (
    Calibration,
    ConfusionMatrix,
    compute_calibration,
    has_agreement_dropped,
)
from afterword.console.labels import CALIBRATION_PERIOD_MS
from afterword.console.overview import get_latest_window_end_ms
from afterword.console.store import Store
from afterword.model.series import ALL_SLICES, Scorer

type _GroupKey = tuple[Scorer, str]
"""A scorer and a slice. Calibration pools the series of all releases and scenarios that share them."""
type _PairCounts = Counter[tuple[bool, bool]]
"""The number of labels for each `(judge_passed, human_passed)`."""


class PeriodCalibration(Struct, frozen=True):
    """The labels of one scorer and slice in one week, and the calibration that they give."""

    matrix: ConfusionMatrix
    judge_pass_rate: float
    calibration: Calibration


class SliceAgreement(Struct, frozen=True, kw_only=True):
    """One row of the calibration page: a scorer and slice in the latest week, and in the week before."""

    scorer: Scorer
    slice: str
    current: PeriodCalibration
    previous: Calibration

    @property
    def has_dropped(self) -> bool:
        """True if agreement is significantly lower than in the week before."""
        return has_agreement_dropped(self.previous, self.current.calibration)


def compute_agreements(store: Store) -> list[SliceAgreement]:
    """Return the agreement of each scorer and slice that has blind labels in the latest week.

    A label belongs to the week of its verdict, regardless of when it was given. Each scorer version's total
    over its slices is sorted before those slices.
    """
    start_ms = get_latest_window_end_ms(store) - CALIBRATION_PERIOD_MS
    previous_week = _calibrate_week(store, start_ms - CALIBRATION_PERIOD_MS)
    agreements = []
    for (scorer, slice), current in _calibrate_week(store, start_ms).items():
        previous = previous_week.get((scorer, slice))
        agreements.append(
            SliceAgreement(
                scorer=scorer,
                slice=slice,
                current=current,
                previous=previous.calibration if previous else Calibration(label_count=0),
            )
        )
    return sorted(
        agreements,
        key=lambda row: (row.scorer.name, row.scorer.prompt_version, row.slice != ALL_SLICES, row.slice),
    )


def _calibrate_week(store: Store, start_ms: int) -> dict[_GroupKey, PeriodCalibration]:
    """Return the calibration of each scorer and slice, and each total, for the week from `start_ms`."""
    end_ms = start_ms + CALIBRATION_PERIOD_MS
    counts_by_group: dict[_GroupKey, _PairCounts] = defaultdict(Counter)
    for name, version, model, slice, judge_passed, human_label in store.execute(
        """SELECT scorer, scorer_version, judge_model, slice, judge_passed, human_label FROM labels
           WHERE queue_day IS NOT NULL AND human_label IN ('pass', 'fail')
           AND time_ms >= ? AND time_ms < ?""",
        (start_ms, end_ms),
    ):
        # Aggregates escape a slice that is named `*`, to distinguish it from the total.
        group = Scorer(name, version, model), "(*)" if slice == ALL_SLICES else slice
        counts_by_group[group][bool(judge_passed), human_label == "pass"] += 1

    # The total excludes slices without labels, such as those without text, since their agreement is unknown.
    slices_by_group: dict[_GroupKey, list[tuple[_PairCounts, Moments]]] = defaultdict(list)
    for (scorer, slice), pair_counts in counts_by_group.items():
        [[m, y, mm, my, yy]] = store.execute(
            """SELECT sum(weighted_judged), sum(weighted_passed), sum(sum_mm), sum(sum_my), sum(sum_yy)
               FROM windows WHERE scorer = ? AND judge_prompt_version = ? AND judge_model = ? AND slice = ?
               AND window_end_ms > ? AND window_end_ms <= ?""",
            (scorer.name, scorer.prompt_version, scorer.model, slice, start_ms, end_ms),
        )
        # The queue oversamples failures, so the labels can't be weighted without the judge's pass rate.
        if m:
            for group in ((scorer, slice), (scorer, ALL_SLICES)):
                slices_by_group[group].append(
                    (
                        pair_counts,
                        Moments(weighted_judged=m, weighted_passed=y, sum_mm=mm, sum_my=my, sum_yy=yy),
                    )
                )
    return {group: _calibrate_slices(slices) for group, slices in slices_by_group.items()}


def _calibrate_slices(slices: list[tuple[_PairCounts, Moments]]) -> PeriodCalibration:
    """Sum the label counts and the judge's moments over `slices`, and compute one calibration from the sums.

    The result is not stratified by slice.
    """
    matrix = ConfusionMatrix.from_counts(sum((counts for counts, _ in slices), Counter[tuple[bool, bool]]()))
    estimate = estimate_pass_rate(sum_moments(moments for _, moments in slices))
    calibration = compute_calibration(matrix, estimate.rate, estimate.effective_n)
    return PeriodCalibration(matrix, estimate.rate, calibration)
