"""Durable session windows of turns, for the rubrics that judge a session once it has closed."""

from typing import Final

from msgspec import Struct

from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.scoring.sessions import MAX_SESSION_ROWS, split_by_idle_gap
from afterword.scoring.state import JudgeTask, OpenSession
from afterword.state import keys
from afterword.state.store import StateStore

_MAX_TIMERS_PER_CALL: Final = 500


class ClosedSession(Struct, frozen=True):
    """A session's turns in time order, and the event time at which it became idle."""

    closed_ms: int
    turns: list[JudgeTask]


class SessionTurnBuffer:
    """Buffers each session's turns, separately for each rubric, until it has been idle for `idle_gap_ms`."""

    def __init__(self, store: StateStore, idle_gap_ms: int) -> None:
        self._idle_gap_ms = idle_gap_ms
        self._sessions = store.open_table(keys.OPEN_SESSIONS)
        self._turns = store.open_table(keys.OPEN_SESSION_TURNS)
        self._timers = store.open_timers(keys.OPEN_SESSION_TIMERS)
        self._sampled_session_count = store.open_counter(keys.SAMPLED_SESSION_COUNT)

    @property
    def sampled_session_count(self) -> int:
        """The number of open sessions that are certain to need a judge call."""
        return self._sampled_session_count.value

    def add_turns(self, turns: list[JudgeTask]) -> list[ClosedSession]:
        """Add `turns` to their sessions. Return the sessions that closed early by reaching the size limit."""
        closed_sessions = []
        for turn in turns:
            session_id = turn.activation.published_session_id
            name = f"{turn.rubric_key}:{turn.subject}/{session_id}"
            session = self._sessions.get(name) or OpenSession()
            if turn.is_sampled and not session.is_sampled:
                session.is_sampled = True
                self._sampled_session_count.add(1)
            # The index tells apart a turn that is sent again after the join has evicted it.
            turn_name = f"{turn.rubric_key}:{turn.subject_id}:{len(session.turns)}/{session_id}"
            session.turns.append((turn.event_time_ms, turn_name))
            self._turns.put(turn_name, turn)
            if len(session.turns) >= MAX_SESSION_ROWS:
                closed_sessions += self._close_session(name, session, MAX_TIMESTAMP_MS)
            else:
                self._save_or_delete_session(
                    name, session, min(session.due_ms, turn.event_time_ms + self._idle_gap_ms)
                )
        return closed_sessions

    def pop_idle_sessions(self, watermark_ms: int) -> tuple[list[ClosedSession], bool]:
        """Remove and return sessions that closed by `watermark_ms`, and whether there may be more."""
        names = self._timers.pop_due(watermark_ms, _MAX_TIMERS_PER_CALL)
        closed_sessions = []
        for name, session in self._sessions.get_many(dict.fromkeys(names)).items():
            if session.due_ms <= watermark_ms:
                closed_sessions += self._close_session(name, session, watermark_ms)
        return closed_sessions, len(names) == _MAX_TIMERS_PER_CALL

    def _close_session(self, name: str, session: OpenSession, until_ms: int) -> list[ClosedSession]:
        """Remove and return the session windows of `session` that closed by `until_ms`."""
        timed_turns = [(turn[0], turn) for turn in sorted(session.turns)]
        closed_sessions, session.turns, due_ms = [], [], MAX_TIMESTAMP_MS
        for close_ms, turns in split_by_idle_gap(timed_turns, self._idle_gap_ms):
            if close_ms > until_ms:
                session.turns += turns
                due_ms = min(due_ms, close_ms)
                continue
            turn_names = [turn_name for _, turn_name in turns]
            tasks = self._turns.get_many(turn_names)
            closed_sessions.append(ClosedSession(close_ms, [tasks[turn_name] for turn_name in turn_names]))
            self._turns.delete_many(turn_names)
        if session.is_sampled and not session.turns:
            self._sampled_session_count.add(-1)
        self._save_or_delete_session(name, session, due_ms)
        return closed_sessions

    def _save_or_delete_session(self, name: str, session: OpenSession, due_ms: int) -> None:
        """Store `session` with a timer at `due_ms`, or delete it if it has no turns left."""
        if not session.turns:
            self._sessions.delete(name)
            return
        if due_ms != session.due_ms:
            session.due_ms = due_ms
            self._timers.schedule(due_ms, name)
        self._sessions.put(name, session)
