"""Groups scores by session, and reduces them to what windows and alerts need."""

from collections.abc import Sequence
from typing import Final

from afterword.model.envelopes import MsgpackPickleMixin, Watermarks
from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.model.output import OutputBatch
from afterword.operators.base import OperatorResult
from afterword.scoring.counts import CountDelta, SessionPairCounts, TrafficCount
from afterword.scoring.scores import ScoreBatch, get_scorer_group
from afterword.scoring.sessions import MAX_SESSION_ROWS, SessionAggregator
from afterword.scoring.state import SessionScore, SessionScoreState
from afterword.scoring.statistics import StatisticsByWindow, WindowSchedule
from afterword.state import keys
from afterword.state.store import StateStore

_MAX_TIMERS_PER_CALL: Final = 2000


class WindowInput(MsgpackPickleMixin, kw_only=True):
    """One process's pre-aggregated scores, for the window operator."""

    count_deltas: list[CountDelta] = []
    traffic_counts: list[TrafficCount] = []
    pair_counts: list[SessionPairCounts] = []
    statistics: StatisticsByWindow = {}
    """The statistics of the sessions that have closed, which alerts test with their window's traffic."""


class SessionOperator:
    """Buffers each session's scores until it has closed and all of them have arrived.

    Keyed by `session_id`.
    """

    def __init__(self, store: StateStore, schedule: WindowSchedule) -> None:
        self._schedule = schedule
        self._sessions = store.open_table(keys.SESSION_SCORES)
        self._event_time_timers = store.open_timers(keys.SESSION_TIMERS)
        self._judged_time_timers = store.open_timers(keys.JUDGED_SESSION_TIMERS)

    def process(
        self, payloads: Sequence[ScoreBatch], watermarks: Watermarks, output: OutputBatch
    ) -> OperatorResult[WindowInput]:
        """Add the scores to their sessions, and emit the counts and the statistics of closed sessions."""
        aggregator, result = SessionAggregator(self._schedule), WindowInput()
        for batch in payloads:
            result.count_deltas += batch.count_deltas
            result.traffic_counts += batch.traffic_counts
            aggregator.add_single_turn_sessions(batch.single_turn_scores)
            self._add_scores(batch.scores_by_session, aggregator)
        has_more_work = self._close_due_sessions(watermarks, aggregator)
        result.pair_counts, result.statistics = aggregator.get_pair_counts(), aggregator.get_statistics()
        is_empty = not (
            result.count_deltas or result.traffic_counts or result.pair_counts or result.statistics
        )
        return OperatorResult(None if is_empty else result, watermarks, has_more_work)

    def _add_scores(
        self, scores_by_session: dict[str, list[SessionScore]], aggregator: SessionAggregator
    ) -> None:
        """Append scores to their sessions, closing a session early whenever it reaches the size limit."""
        stored = self._sessions.get_many(scores_by_session)
        for name, scores in scores_by_session.items():
            session, group = stored.get(name) or SessionScoreState(), get_scorer_group(name)
            while len(scores) > (capacity := MAX_SESSION_ROWS - len(session.scores)):
                aggregator.extend_session(session.scores, scores[:capacity])
                aggregator.close_session(group, session.scores, MAX_TIMESTAMP_MS)
                session.scores, scores = [], scores[capacity:]
            aggregator.extend_session(session.scores, scores)
            self._save_or_delete_session(
                name, session, min(session.due_ms, aggregator.get_earliest_due_ms(group, scores))
            )

    def _close_due_sessions(self, watermarks: Watermarks, aggregator: SessionAggregator) -> bool:
        """Aggregate the sessions whose timers have fired. Return whether more timers are due."""
        has_more_work = False
        for timers, until_ms in (
            (self._event_time_timers, watermarks.event_time_ms),
            (self._judged_time_timers, watermarks.judged_ms),
        ):
            names = timers.pop_due(until_ms, _MAX_TIMERS_PER_CALL)
            has_more_work |= len(names) == _MAX_TIMERS_PER_CALL
            for name, session in self._sessions.get_many(dict.fromkeys(names)).items():
                if session.due_ms <= until_ms:
                    group = get_scorer_group(name)
                    session.scores, due_ms = aggregator.close_session(group, session.scores, until_ms)
                    self._save_or_delete_session(name, session, due_ms)
        return has_more_work

    def _save_or_delete_session(self, name: str, session: SessionScoreState, due_ms: int) -> None:
        """Store `session` with a timer at `due_ms`, or delete it if it has no scores left."""
        if not session.scores:
            self._sessions.delete(name)
            return
        if due_ms != session.due_ms:
            session.due_ms = due_ms
            timers = self._judged_time_timers if get_scorer_group(name).is_judged else self._event_time_timers
            timers.schedule(due_ms, name)
        self._sessions.put(name, session)
