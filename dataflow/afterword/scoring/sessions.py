"""Reduces the scores of sessions: to pair counts for a window's interval, and to statistics for alerts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Final

import msgspec
from msgspec.structs import replace

from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.model.series import SeriesKey
from afterword.scoring.counts import PairCounts, SessionPairCounts
from afterword.scoring.state import ScorerResults, SessionScore
from afterword.scoring.statistics import (
    EARLIEST_SLOT,
    SLOTS_PER_WINDOW,
    ScorerGroup,
    SeriesStatistics,
    SessionMoments,
    StatisticsByWindow,
    WindowSchedule,
)

MAX_SESSION_ROWS: Final = 500
"""A session is split at this size. Otherwise a constant that is sent as its id would never close."""

_decode_results: Final = lru_cache(maxsize=4096)(msgspec.msgpack.Decoder(ScorerResults).decode)


def split_by_idle_gap[T](timed_items: Iterable[tuple[int, T]], gap_ms: int) -> Iterator[tuple[int, list[T]]]:
    """Group items into session windows with `gap_ms`.

    Yields each window's close time and its items in order.
    """
    items: list[T] = []
    close_ms = 0
    for time_ms, item in sorted(timed_items, key=itemgetter(0)):
        if items and time_ms > close_ms:
            yield close_ms, items
            items = []
        items.append(item)
        close_ms = time_ms + gap_ms
    if items:
        yield close_ms, items


class SessionAggregator:
    """Accumulates the pair counts and the closed sessions of one call of the session operator."""

    def __init__(self, schedule: WindowSchedule) -> None:
        self._schedule = schedule
        self._pair_counts: dict[tuple[int, bytes], dict[bytes, int]] = defaultdict(lambda: defaultdict(int))
        """By the window and one row's results, then by the results of an earlier row of its session."""
        self._closed_counts: Counter[tuple[int, int, tuple[bytes, ...]]] = Counter()
        """By the index of the closing window and of the starting slot, and the results of all rows."""
        self._failed_trace_ids: dict[tuple[int, bytes], list[str]] = defaultdict(list)

    def add_single_turn_sessions(self, scores: Sequence[SessionScore]) -> None:
        """Count each of `scores` as a closed session."""
        window_ms, sessions = self._schedule.window_ms, []
        for score in scores:
            if (time_ms := score.session_time_ms) is None:
                continue
            slot_index = (score.session_started_ms or time_ms) * SLOTS_PER_WINDOW // window_ms
            sessions.append((time_ms // window_ms, slot_index, (score.encoded_results,)))
            if score.failed_trace_id:
                key = time_ms - time_ms % window_ms, score.encoded_results
                self._failed_trace_ids[key].append(score.failed_trace_id)
        self._closed_counts.update(sessions)

    def extend_session(self, session: list[SessionScore], new_scores: Sequence[SessionScore]) -> None:
        """Append `new_scores` to `session`, and count each pair of a new and an earlier score of one window.

        Pairs are counted by the encoded results of the two scores.
        """
        counts_by_window: dict[int, dict[bytes, int]] = defaultdict(dict)
        for index, score in enumerate([*session, *new_scores], -len(session)):
            earlier_counts, results = counts_by_window[score.window_start_ms], score.encoded_results
            if earlier_counts and index >= 0:
                pair_counts = self._pair_counts[score.window_start_ms, results]
                for earlier_results, count in earlier_counts.items():
                    pair_counts[earlier_results] += count
            earlier_counts[results] = earlier_counts.get(results, 0) + 1
        session += new_scores

    def get_earliest_due_ms(self, group: ScorerGroup, scores: Sequence[SessionScore]) -> int:
        """Return a lower bound on the watermark at which `close_session` can release any of `scores`."""
        schedule = self._schedule
        if untimed := [score.window_start_ms for score in scores if score.session_time_ms is None]:
            return min(untimed) + schedule.window_ms
        first_ms = min([score.session_time_ms or 0 for score in scores])
        return schedule.get_completion_ms(
            group, schedule.get_window_start_ms(first_ms + schedule.get_session_gap_ms(group))
        )

    def close_session(
        self, group: ScorerGroup, session: list[SessionScore], until_ms: int
    ) -> tuple[list[SessionScore], int]:
        """Split `session` into session windows by idle gap, and count those that are complete by `until_ms`.

        Return the remaining scores and their earliest due time, or `MAX_TIMESTAMP_MS` if none remain. A score
        without `session_time_ms` is not counted here, and remains until its fixed window ends.
        """
        schedule, window_ms = self._schedule, self._schedule.window_ms
        # A score that is in no alert is kept only to pair with others of its window.
        remaining = [
            score
            for score in session
            if score.session_time_ms is None and score.window_start_ms + window_ms > until_ms
        ]
        due_times_ms = [score.window_start_ms + window_ms for score in remaining]
        timed = [(score.session_time_ms, score) for score in session if score.session_time_ms is not None]
        for close_ms, scores in split_by_idle_gap(timed, schedule.get_session_gap_ms(group)):
            window_start_ms = schedule.get_window_start_ms(close_ms)
            if (due_ms := schedule.get_completion_ms(group, window_start_ms)) > until_ms:
                remaining += scores
                due_times_ms.append(due_ms)
                continue
            slot_index = (scores[0].session_time_ms or 0) * SLOTS_PER_WINDOW // window_ms
            all_results = tuple(sorted(score.encoded_results for score in scores))
            self._closed_counts[close_ms // window_ms, slot_index, all_results] += 1
            for score in scores:
                if score.failed_trace_id:
                    self._failed_trace_ids[window_start_ms, score.encoded_results].append(
                        score.failed_trace_id
                    )
        return remaining, min(due_times_ms, default=MAX_TIMESTAMP_MS)

    def get_pair_counts(self) -> list[SessionPairCounts]:
        """Return the pairs that were counted, by window and series."""
        counts: dict[tuple[int, SeriesKey], PairCounts] = defaultdict(dict)
        for (window_start_ms, results), earlier_counts in self._pair_counts.items():
            for earlier_results, count in earlier_counts.items():
                for series, key, pass_count in _list_shared_series(results, earlier_results):
                    counts[window_start_ms, series].setdefault(key, [0, 0, 0])[pass_count] += count
        return [
            SessionPairCounts(window_start_ms, series, pair_counts)
            for (window_start_ms, series), pair_counts in counts.items()
        ]

    def get_statistics(self) -> StatisticsByWindow:
        """Return the statistics of the sessions that closed, in the windows in which they closed."""
        statistics: StatisticsByWindow = defaultdict(SeriesStatistics)
        for (window_index, slot_index, all_results), count in self._closed_counts.items():
            window_start_ms = window_index * self._schedule.window_ms
            slot = max(slot_index - window_index * SLOTS_PER_WINDOW, EARLIEST_SLOT)
            for group, series, weight, moments in _compute_session_moments(all_results):
                statistics[group, window_start_ms, series].add_moments(
                    weight, slot, moments if count == 1 else moments * count
                )
        for (window_start_ms, encoded_results), trace_ids in self._failed_trace_ids.items():
            results = _decode_results(encoded_results)
            for series, passed in results.passed_by_series:
                if not passed:
                    statistics[results.group, window_start_ms, series].add_examples(trace_ids)
        return dict(statistics)


@lru_cache(maxsize=4096)
def _list_shared_series(left: bytes, right: bytes) -> list[tuple[SeriesKey, tuple[str, float], int]]:
    """Return the series, the `PairCounts` key and the pass count for each scorer that two rows share.

    The rows may be in different slices. The pair is then counted under the lower one.
    """
    left_results, right_results = _decode_results(left), _decode_results(right)
    weight_product = left_results.weight * right_results.weight
    return [
        (min(series, other), (max(series.slice, other.slice), weight_product), passed + other_passed)
        for series, passed in left_results.passed_by_series
        for other, other_passed in right_results.passed_by_series
        if replace(other, slice=series.slice) == series
    ]


@lru_cache(maxsize=4096)
def _compute_session_moments(
    all_results: tuple[bytes, ...],
) -> list[tuple[ScorerGroup, SeriesKey, float, SessionMoments]]:
    """Return, for each series in a session's results, its group, the session's weight and its moments."""
    rows = [_decode_results(encoded_results) for encoded_results in all_results]
    passes_by_series: dict[SeriesKey, list[bool]] = defaultdict(list)
    for row in rows:
        for series, passed in row.passed_by_series:
            passes_by_series[series].append(passed)
    # If the rate changed during the session, the highest rate decided whether it was sampled at all.
    weight = min(row.weight for row in rows)
    return [
        (rows[0].group, series, weight, SessionMoments.from_session(len(passes), passes.count(False)))
        for series, passes in passes_by_series.items()
    ]
