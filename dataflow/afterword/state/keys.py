"""Every stored key. A database key is `<operator>/<collection>/<name>`, and its value is MessagePack.

These strings and the record types are the state format. Changing one needs a migration.
"""

from typing import Final

from afterword.aggregation.window import WindowState, WindowSummary
from afterword.alerting.evaluator import AlertEvaluator
from afterword.alerting.operational import ActiveOperationalAlerts
from afterword.alerting.pending import PendingStatistics, PendingWindowIndex
from afterword.errors import AfterwordError
from afterword.ingestion.base import TraceUpdate
from afterword.join.state import JoinState, RescanState
from afterword.model.output import OutputBatch
from afterword.model.transcript import Transcript
from afterword.scoring.state import (
    JudgeTask,
    LabelScoreState,
    OpenSession,
    QueueMetadata,
    ScorerResults,
    SessionScoreState,
)
from afterword.state.database import Database, get_prefix_end
from afterword.state.descriptors import SpillBufferKey, StateKey, TableKey, TimersKey, ValueKey

# Bytewax stores its snapshots under these names, and the operators' names below.
DATAFLOW_NAME: Final = "afterword"
SOURCE_NAME: Final = "read"
SINK_NAME: Final = "write"
# It assigns a key to the worker (SipHash-1-3 of the key) mod (workers). Key i hashes to i mod 720720, which
# every count up to 16 divides. So key i is always on process i.
PARTITION_KEYS: Final = (
    *("0-133668", "1-357632", "2-1748681", "3-1554152", "4-1616437", "5-1539654", "6-1576208", "7-1295344"),
    *("8-125432", "9-362051", "10-1548363", "11-1720430", "12-342403", "13-821036", "14-27051", "15-2200635"),
)

# The stateful operators.
JOIN: Final = "join"
SCORE: Final = "score"
JUDGE: Final = "judge"
SESSIONS: Final = "sessions"
WINDOW: Final = "window"
ALERT: Final = "alert"
OPERATIONAL_ALERT: Final = "operational_alert"
OPERATORS: Final = (JOIN, SCORE, JUDGE, SESSIONS, WINDOW, ALERT, OPERATIONAL_ALERT)


def _get_identity_routing_key(name: str) -> str:
    """Return the routing key of a name that is itself the routing key."""
    return name


def _strip_first_segment(name: str) -> str:
    """Return the routing key of a name of the form `<segment>/<routing key>`."""
    return name.partition("/")[2]


GENERATIONS: Final = {operator: ValueKey(operator, "generation", int) for operator in OPERATORS}
OUTBOXES: Final = {operator: ValueKey(operator, "outbox", OutputBatch) for operator in OPERATORS}

# Routed by `trace_id`.
TRACES: Final = TableKey(JOIN, "traces", JoinState, _get_identity_routing_key)
TRACE_TIMERS: Final = TimersKey(JOIN, "trace_timers", _get_identity_routing_key)
TRANSCRIPTS: Final = TableKey(JOIN, "transcripts", Transcript, _strip_first_segment)
SPILLED_UPDATES: Final = SpillBufferKey(JOIN, "spilled_updates", TraceUpdate)
SPILL_SEQUENCE: Final = ValueKey(JOIN, "spill_sequence", int)
WAITING_COUNT: Final = ValueKey(JOIN, "waiting_count", int)
RESCAN: Final = ValueKey(JOIN, "rescan", RescanState)
LABEL_SCORES: Final = TableKey(SCORE, "label_scores", LabelScoreState, _strip_first_segment)
LABEL_SCORE_TIMERS: Final = TimersKey(SCORE, "label_score_timers", _strip_first_segment)

# Routed by `session_id`. The queue's pages mix sessions, so a restore routes their tasks one by one.
QUEUE_PAGES: Final = TableKey(JUDGE, "queue_pages", dict[int, JudgeTask])
QUEUE_METADATA: Final = ValueKey(JUDGE, "queue_metadata", QueueMetadata)
OPEN_SESSIONS: Final = TableKey(JUDGE, "open_sessions", OpenSession, _strip_first_segment)
OPEN_SESSION_TIMERS: Final = TimersKey(JUDGE, "open_session_timers", _strip_first_segment)
OPEN_SESSION_TURNS: Final = TableKey(JUDGE, "open_session_turns", JudgeTask, _strip_first_segment)
SAMPLED_SESSION_COUNT: Final = ValueKey(JUDGE, "sampled_session_count", int)
FAILED_TASKS: Final = TableKey(JUDGE, "failed_tasks", JudgeTask, _strip_first_segment)
FAILED_TASK_TIMERS: Final = TimersKey(JUDGE, "failed_task_timers", _strip_first_segment)
SESSION_SCORES: Final = TableKey(SESSIONS, "scores", SessionScoreState, _strip_first_segment)
SESSION_TIMERS: Final = TimersKey(SESSIONS, "event_time_timers", _strip_first_segment)
JUDGED_SESSION_TIMERS: Final = TimersKey(SESSIONS, "judged_time_timers", _strip_first_segment)

# On process 0.
WINDOWS: Final = TableKey(WINDOW, "windows", WindowState)
WINDOW_TIMERS: Final = TimersKey(WINDOW, "event_time_timers")
WINDOW_REVISION_TIMERS: Final = TimersKey(WINDOW, "processing_time_timers")
PENDING_SUMMARIES: Final = TableKey(ALERT, "pending_summaries", WindowSummary)
PENDING_STATISTICS: Final = TableKey(ALERT, "pending_statistics", PendingStatistics)
PENDING_WINDOW_INDEXES: Final = TableKey(ALERT, "pending_indexes", PendingWindowIndex)
ALERT_EVALUATOR: Final = ValueKey(ALERT, "evaluator", AlertEvaluator)
ACTIVE_OPERATIONAL_ALERTS: Final = ValueKey(OPERATIONAL_ALERT, "active", ActiveOperationalAlerts)

EMBEDDED_TYPES: Final = (ScorerResults,)
"""The types that are stored inside a `bytes` field of another type."""

ALL_KEYS: Final[tuple[StateKey, ...]] = (
    *GENERATIONS.values(),
    *OUTBOXES.values(),
    *[value for value in globals().values() if isinstance(value, StateKey)],
)


def format_transcript_name(trace_id: str, transcript_id: int) -> str:
    """Return a transcript's name in `TRANSCRIPTS`."""
    return f"{transcript_id:016x}/{trace_id}"


def format_activation_name(trace_id: str, started_ms: int) -> str:
    """Return an activation's name in `LABEL_SCORES`."""
    return f"{started_ms}/{trace_id}"


def format_failed_task_name(session_id: str, error_row_id: str) -> str:
    """Return the name in `FAILED_TASKS` of the task that a judge error is about."""
    return f"{error_row_id}/{session_id}"


def verify_key_prefixes(database: Database) -> None:
    """Raise `AfterwordError` if `database` has a key that no operator claims, and so none would read."""
    start = b""
    while entry := next(database.scan(start, b"\xff"), None):
        prefix = next((key.prefix for key in ALL_KEYS if entry[0].startswith(key.prefix)), None)
        if prefix is None:
            raise build_unknown_key_error(entry[0])
        start = get_prefix_end(prefix)


def build_unknown_key_error(key: bytes) -> AfterwordError:
    """Return the error for a database `key` that no operator claims, which names its collection."""
    collection = b"/".join(key.split(b"/")[:2]).decode(errors="replace")
    return AfterwordError(
        f"the state has keys under {collection!r}, which no operator of this release reads: "
        "run the release that wrote it"
    )
