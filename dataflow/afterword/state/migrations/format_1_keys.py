"""Maps the database keys of state format 1 to those of format 2.

A format 1 key is `<shard>/<operator>/<collection>/<name>`, or `<shard>/<operator>/` for an outbox.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Final, Protocol

import msgspec

from afterword.errors import AfterwordError
from afterword.join.state import RescanState
from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.scoring.state import OpenSession
from afterword.state import keys
from afterword.state.descriptors import StateKey
from afterword.state.migrations import format_1_conversion as conversion
from afterword.state.migrations import format_1_records as v1
from afterword.state.repartition import Entry
from afterword.state.timers import decode_timer_run

SHARD_COUNT: Final = 16
OPERATORS: Final = {"join": keys.JOIN, "judge": keys.JUDGE, "window": keys.WINDOW, "alert": keys.ALERT}
"""The format 2 operator that sends the outbox of each format 1 operator."""

_SUMMARY_QUEUE: Final = "-1"
_TRACE_TIMERS_PATTERN: Final = re.compile(r"join/due-\d+")
# `join/transcripts` is read through the traces. The importer recomputes the others.
_SKIPPED_COLLECTIONS: Final = frozenset(
    ("join/transcripts", "join/backlog", "join/pile_epochs", "judge/backlog", "judge/ends")
)
_UNCHANGED_COLLECTIONS: Final[dict[str, StateKey]] = {
    "window/watermark": keys.WINDOW_TIMERS,
    "window/clock": keys.WINDOW_REVISION_TIMERS,
    "alert/watch": keys.ALERT_EVALUATOR,
    "alert/troubles": keys.ACTIVE_OPERATIONAL_ALERTS,
}
_encode: Final = msgspec.msgpack.Encoder().encode


class DatabaseReader(Protocol):
    """The read methods of `Database`."""

    def get_many(self, keys: list[bytes]) -> list[bytes | None]: ...

    def scan(self, start: bytes, stop: bytes) -> Iterator[Entry]: ...


def get_shard_prefix(shard_index: int) -> bytes:
    """Return the prefix of all keys of a shard, except its generations."""
    return b"%02d/" % shard_index


class ShardConverter:
    """Converts one shard of a format 1 database to format 2 entries, for a `StateImporter`.

    The importer rebuilds timer runs, spilled blocks and queue pages, so those entries have no name.
    `bad_labels` is None if no config file was given, and then a `no_bad_outcome` score is refused.
    """

    def __init__(
        self, database: DatabaseReader, shard_index: int, *, agent_id: str, bad_labels: frozenset[str] | None
    ) -> None:
        self._database = database
        self._prefix = get_shard_prefix(shard_index)
        self._agent_id = agent_id
        self._bad_labels = bad_labels
        self._converters: dict[str, Callable[[bytes, bytes], Iterator[Entry]]] = {
            "join/traces": self._convert_trace,
            "join/pile": self._convert_spilled_block,
            "join/indexes": _convert_timer_indexes,
            "judge/queue": _convert_queue_page,
            "judge/gathering": _convert_open_session,
            "judge/gathered": _convert_open_session_turn,
            "judge/gathering_due": _convert_open_session_timers,
            "judge/failed": _convert_failed_task,
            "judge/failed_until": self._convert_failed_task_timers,
            "judge/sessions": self._convert_session_scores,
            "judge/sessions_due": lambda _, run: _convert_session_timers(keys.SESSION_TIMERS, run),
            "judge/sessions_judged": lambda _, run: _convert_session_timers(keys.JUDGED_SESSION_TIMERS, run),
            "window/windows": self._convert_window,
            "alert/rounds": self._convert_pending_window,
            "alert/agendas": _convert_pending_window_index,
        }

    def convert_entries(self) -> Iterator[Entry]:
        """Yield the shard's format 2 entries. Raises `AfterwordError` for an unknown or invalid record."""
        for key, value in self._database.scan(self._prefix, self._prefix + b"\xff"):
            operator, _, remainder = key.removeprefix(self._prefix).partition(b"/")
            collection_name, _, name = remainder.partition(b"/")
            collection = (operator + b"/" + collection_name).decode(errors="replace")
            try:
                yield from self._convert_entry(collection, name, value)
            except (msgspec.DecodeError, ValueError) as error:
                raise AfterwordError(
                    f"a format 1 record under {collection!r} is damaged ({error}): "
                    "empty the state directory, and `restore --rewound` an earlier savepoint"
                ) from None

    def _convert_entry(self, collection: str, name: bytes, value: bytes) -> Iterator[Entry]:
        """Yield the format 2 entries for one key of `collection`. Raises for an unknown collection."""
        if convert := self._converters.get(collection):
            yield from convert(name, value)
        elif collection in _SKIPPED_COLLECTIONS:
            return
        elif state_key := _UNCHANGED_COLLECTIONS.get(collection):
            yield state_key.prefix + name, value
        elif _TRACE_TIMERS_PATTERN.fullmatch(collection):
            yield keys.TRACE_TIMERS.prefix, value
        elif operator := OPERATORS.get(collection.removesuffix("/")):
            outbox = conversion.convert_outbox(_decode(value, v1.OutputBatch))
            yield _build_entry(keys.OUTBOXES[operator], "", outbox)
        else:
            raise keys.build_unknown_key_error(collection.encode())

    def _convert_trace(self, name: bytes, value: bytes) -> Iterator[Entry]:
        """Yield a trace's join state, its transcripts, and its label scores with their timers."""
        trace_id, state = name.decode(), _decode(value, v1.JoinState)
        yield _build_entry(
            keys.TRACES, trace_id, conversion.convert_join_state(state, trace_id, self._agent_id)
        )
        if digests := [event.digest for event in state.events if event.kind >= v1.TURN_KIND]:
            transcript_keys = [self._prefix + b"join/transcripts/%016x" % digest for digest in digests]
            for digest, transcript in zip(digests, self._database.get_many(transcript_keys), strict=True):
                if transcript:  # Without an outcomes input, it was deleted once it had been scored.
                    transcript_name = keys.format_transcript_name(trace_id, digest)
                    yield keys.TRANSCRIPTS.prefix + transcript_name.encode(), transcript
        if self._bad_labels is None and state.label_scores:
            raise AfterwordError(
                "the state has `no_bad_outcome` scores, whose labels format 1 doesn't store: "
                "set AFTERWORD_CONFIG to the service's config file, and run the command again"
            )
        label_states = conversion.convert_label_scores(state, self._agent_id, self._bad_labels or frozenset())
        for started_ms, label_state in label_states.items():
            activation_name = keys.format_activation_name(trace_id, started_ms)
            yield _build_entry(keys.LABEL_SCORES, activation_name, label_state)
            if label_state.due_ms < MAX_TIMESTAMP_MS:
                yield _build_entry(keys.LABEL_SCORE_TIMERS, "", [(label_state.due_ms, activation_name)])

    def _convert_spilled_block(self, _name: bytes, value: bytes) -> Iterator[Entry]:
        updates = [
            (trace_id, conversion.convert_trace_update(update, trace_id, self._agent_id))
            for trace_id, update in _decode(value, list[tuple[str, v1.TraceUpdate]])
        ]
        yield _build_entry(keys.SPILLED_UPDATES, "", updates)

    def _convert_failed_task_timers(self, _name: bytes, value: bytes) -> Iterator[Entry]:
        """Yield the timers of the failed tasks that still exist, each renamed with its task's session."""
        timers = []
        for due_ms, error_row_id in decode_timer_run(value):
            [task] = self._database.get_many([self._prefix + b"judge/failed/" + error_row_id.encode()])
            if task:
                session_id = _decode(task, v1.JudgeTask).row.session_id
                timers.append((due_ms, keys.format_failed_task_name(session_id, error_row_id)))
        yield _build_entry(keys.FAILED_TASK_TIMERS, "", timers)

    def _convert_session_scores(self, name: bytes, value: bytes) -> Iterator[Entry]:
        state = conversion.convert_session_scores(_decode(value, v1.SessionScoreState), self._agent_id)
        yield _build_entry(keys.SESSION_SCORES, _convert_session_name(name.decode()), state)

    def _convert_window(self, name: bytes, value: bytes) -> Iterator[Entry]:
        window = conversion.convert_window(_decode(value, v1.WindowState), self._agent_id)
        yield _build_entry(keys.WINDOWS, name.decode(), window)

    def _convert_pending_window(self, name: bytes, value: bytes) -> Iterator[Entry]:
        """Yield the summary or the statistics of a record that is named `<queue>/<window start>`."""
        window = _decode(value, v1.PendingWindow)
        queue_name, _, start_ms = name.decode().partition("/")
        if queue_name == _SUMMARY_QUEUE:
            summary = conversion.convert_pending_summary(window, self._agent_id)
            yield _build_entry(keys.PENDING_SUMMARIES, f"summaries/{start_ms}", summary)
        else:
            statistics = conversion.convert_pending_statistics(window, self._agent_id)
            yield _build_entry(keys.PENDING_STATISTICS, name.decode(), statistics)


def _convert_timer_indexes(_name: bytes, value: bytes) -> Iterator[Entry]:
    """Yield the rescan state, which starts a rescan if any timer index is outdated."""
    indexes = _decode(value, v1.TimerIndexes)
    rescan = RescanState(indexes.outcome_timeout_ms, "" if indexes.oldest < indexes.current else None)
    yield _build_entry(keys.RESCAN, "", rescan)


def _convert_queue_page(_name: bytes, value: bytes) -> Iterator[Entry]:
    page = _decode(value, dict[int, v1.JudgeTask])
    yield _build_entry(
        keys.QUEUE_PAGES, "", {index: conversion.convert_judge_task(task) for index, task in page.items()}
    )


def _convert_open_session(name: bytes, value: bytes) -> Iterator[Entry]:
    session, session_name = _decode(value, v1.OpenSession), _convert_open_session_name(name.decode())
    session_id = session_name.partition("/")[2]
    turns = [(time_ms, _convert_turn_name(turn_name, session_id)) for time_ms, turn_name in session.turns]
    yield _build_entry(
        keys.OPEN_SESSIONS, session_name, OpenSession(turns, session.due_ms, session.is_sampled)
    )


def _convert_open_session_turn(name: bytes, value: bytes) -> Iterator[Entry]:
    task = _decode(value, v1.JudgeTask)
    turn_name = _convert_turn_name(name.decode(), task.row.session_id)
    yield _build_entry(keys.OPEN_SESSION_TURNS, turn_name, conversion.convert_judge_task(task))


def _convert_open_session_timers(_name: bytes, value: bytes) -> Iterator[Entry]:
    timers = [(due_ms, _convert_open_session_name(name)) for due_ms, name in decode_timer_run(value)]
    yield _build_entry(keys.OPEN_SESSION_TIMERS, "", timers)


def _convert_failed_task(name: bytes, value: bytes) -> Iterator[Entry]:
    task = _decode(value, v1.JudgeTask)
    task_name = keys.format_failed_task_name(task.row.session_id, name.decode())
    yield _build_entry(keys.FAILED_TASKS, task_name, conversion.convert_judge_task(task))


def _convert_session_timers(state_key: StateKey, value: bytes) -> Iterator[Entry]:
    timers = [(due_ms, _convert_session_name(name)) for due_ms, name in decode_timer_run(value)]
    yield _build_entry(state_key, "", timers)


def _convert_pending_window_index(name: bytes, value: bytes) -> Iterator[Entry]:
    queue_name = b"summaries" if name.decode() == _SUMMARY_QUEUE else name
    yield keys.PENDING_WINDOW_INDEXES.prefix + queue_name, value


def _convert_open_session_name(name: str) -> str:
    """Convert `<rubric>/<1 for turns, 0 for a session>/<session>` to `<rubric>:<subject>/<session>`."""
    rubric_key, judges_turns, session_id = name.split("/", 2)
    return f"{rubric_key}:{'turn' if judges_turns == '1' else 'session'}/{session_id}"


def _convert_turn_name(name: str, session_id: str) -> str:
    """Convert `<rubric>/<subject id>/<index>` to `<rubric>:<subject id>:<index>/<session>`."""
    return f"{name.replace('/', ':')}/{session_id}"


def _convert_session_name(name: str) -> str:
    """Convert `<scorer group><session>` to `<scorer group>/<session>`."""
    return f"{name[0]}/{name[1:]}"


def _build_entry(state_key: StateKey, name: str, record: object) -> Entry:
    return state_key.prefix + name.encode(), _encode(record)


def _decode[T](data: bytes, record_type: type[T]) -> T:
    record: T = _get_decoder(record_type).decode(data)  # type: ignore[arg-type]
    return record


@cache
def _get_decoder(record_type: type[Any]) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(record_type)
