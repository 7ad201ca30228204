"""Reduces scores to the increments that their windows count, so that little is sent to process 0."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from afterword.model.activation import Activation
from afterword.model.output import CounterDeltas, ScoreResult
from afterword.model.rows import NoOutcomeRow
from afterword.model.series import Scorer, SeriesKey
from afterword.scoring.rubric import JudgeFailure, JudgeScore
from afterword.scoring.state import JudgeTask


class CountDelta(Struct, frozen=True, kw_only=True, gc=False):
    """A change to one series' counts in one window, for `row_count` rows with the same result."""

    row_count: int
    """If negative, an earlier count is retracted."""
    window_start_ms: int
    series: SeriesKey
    result: ScoreResult | Literal["no_outcome"]
    outcome_label: str | None = None
    is_ambiguous: bool = False
    is_reclassification: bool = False
    """Whether the rows were counted before. If they now have a score or an error, that was as `drawn`."""
    weight: float = 0.0
    score: int = 0


class TrafficCount(Struct, frozen=True, kw_only=True, gc=False):
    """How many activations of one release and slice ended in one window, whichever scorers are enabled."""

    activation_count: int
    window_start_ms: int
    release: str
    slice: str


PairCounts = dict[tuple[str, float], list[int]]
"""By the other row's slice and the product of the two weights: how many pairs have 0, 1 and 2 passes."""


class SessionPairCounts(Struct, frozen=True, gc=False):
    """Counts of the pairs of scored rows that share a session and a window, for the interval's variance."""

    window_start_ms: int
    series: SeriesKey
    counts: PairCounts


def get_series_key(activation: Activation, scorer: Scorer, scenario: str = "") -> SeriesKey:
    """Return the key of the series in which `scorer` counts `activation`."""
    return _intern_series_key(activation.agent_id, activation.release, activation.slice, scenario, scorer)


@lru_cache(maxsize=4096)
def _intern_series_key(agent_id: str, release: str, slice: str, scenario: str, scorer: Scorer) -> SeriesKey:
    """Return a shared instance of the key, whose hash is then computed once."""
    return SeriesKey(agent_id=agent_id, release=release, slice=slice, scenario=scenario, scorer=scorer)


def count_score_results(deltas: Iterable[CountDelta], counters: CounterDeltas) -> None:
    """Add the results in `deltas` to the run's counters, which never decrease."""
    for delta in deltas:
        if delta.result != "no_outcome" and delta.row_count > 0:
            counters.add_result(delta.series.scorer.name, delta.result, delta.row_count)


class CountDeltaBuilder(Struct, frozen=True):
    """Groups tasks, verdicts and rows into count deltas. A `sign` of -1 retracts them."""

    window_ms: int

    def count_tasks(
        self, tasks: Iterable[JudgeTask], *, sign: int = 1, is_reclassification: bool = False
    ) -> list[CountDelta]:
        """Return deltas that count each of `tasks` as drawn or unsampled.

        `is_reclassification` marks tasks that their windows have counted before.
        """
        groups = Counter(
            (
                self._get_window_and_series(task),
                task.is_sampled,
                task.outcome.label if task.outcome else None,
                task.is_ambiguous,
            )
            for task in tasks
        )
        return [
            CountDelta(
                row_count=sign * row_count,
                window_start_ms=window_start_ms,
                series=series,
                result="drawn" if is_sampled else "unsampled",
                outcome_label=label,
                is_ambiguous=is_ambiguous,
                is_reclassification=is_reclassification,
            )
            for ((window_start_ms, series), is_sampled, label, is_ambiguous), row_count in groups.items()
        ]

    def count_judged(
        self, judged: Iterable[tuple[JudgeTask, JudgeScore | JudgeFailure]], *, sign: int = 1
    ) -> list[CountDelta]:
        """Return deltas that move each sampled task from drawn to its result.

        A task that a signal triggered stays counted as unsampled, so that it can't bias a rate.
        """
        groups = Counter(
            (self._get_window_and_series(task), task.row_weight, _classify_result(result))
            for task, result in judged
            if task.is_sampled
        )
        return [
            CountDelta(
                row_count=sign * row_count,
                window_start_ms=window_start_ms,
                series=series,
                result=result,
                is_reclassification=True,
                weight=weight,
                score=score,
            )
            for ((window_start_ms, series), weight, (result, score)), row_count in groups.items()
        ]

    def count_no_outcome(
        self, rows: Iterable[NoOutcomeRow], scorer: Scorer, *, sign: int = 1
    ) -> list[CountDelta]:
        """Return deltas that count `rows` under `scorer`, in the windows of their deadlines."""
        groups = Counter(
            (row.event_time_ms // self.window_ms, row.agent_id, row.release, row.slice) for row in rows
        )
        return [
            CountDelta(
                row_count=sign * row_count,
                window_start_ms=window_index * self.window_ms,
                series=_intern_series_key(agent_id, release, slice, "", scorer),
                result="no_outcome",
                is_reclassification=sign < 0,
            )
            for (window_index, agent_id, release, slice), row_count in groups.items()
        ]

    def _get_window_and_series(self, task: JudgeTask) -> tuple[int, SeriesKey]:
        """Return the start of the window and the series that count `task`."""
        return (
            task.event_time_ms - task.event_time_ms % self.window_ms,
            get_series_key(task.activation, task.scorer, task.outcome.scenario if task.outcome else ""),
        )


def _classify_result(result: JudgeScore | JudgeFailure) -> tuple[ScoreResult, int]:
    """Return how a window counts the judge's `result`, and its score."""
    if isinstance(result, JudgeFailure):
        return "error", 0
    return "passed" if result.passed else "failed", result.score
