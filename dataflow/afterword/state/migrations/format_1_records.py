"""The records of state format 1 whose encoding differs in format 2. These layouts never change.

A field that has a namesake in the corresponding current type means the same, but 0 or "" stands for None.
Types whose encoding is the same in both formats are imported.
"""

from typing import Annotated, Final, Literal

from msgspec import Meta, Raw, Struct, field

from afterword.aggregation.cardinality import CardinalityLimiter
from afterword.aggregation.counts import SeriesCounts
from afterword.ingestion.otlp.spans import Span
from afterword.model.activation import Status, Versions
from afterword.model.outcome import Outcome
from afterword.model.output import ScoreResult
from afterword.model.series import Scorer
from afterword.model.transcript import Transcript
from afterword.scoring.statistics import ScorerGroup, SeriesStatistics

# The kinds of `Event` that are a whole activation. The lower values are those of `EventKind`.
TURN_KIND: Final = 13
ASSEMBLED_KIND: Final = 14


class _Positional(Struct, array_like=True, gc=False):
    """A record whose fields are encoded by position."""


class ActivationMetadata(_Positional):
    """The identity and dimensions of the activation that an event begins."""

    entity_key: str
    seq: int
    session_id: str
    release: str
    slice: str
    versions: Versions | None = None
    turn_id: str = ""
    span_id: str = ""


class Event(_Positional):
    """A beam-agents event or, from `TURN_KIND` on, a whole activation."""

    time_ms: int
    kind: Annotated[int, Meta(ge=0, le=ASSEMBLED_KIND)]
    digest: int = 0
    name: str = ""
    """For a whole activation, its status."""
    input_tokens: int = 0
    output_tokens: int = 0
    until_ms: int = 0
    """A suspension's deadline, or the end of an assembled activation."""
    metadata: ActivationMetadata | None = None
    billed_llm_calls: int = 0


class TraceUpdate(Struct):
    """An element of a block in `join/pile`, and of a re-drive message."""

    events: list[Event] = []
    outcomes: list[Outcome] = []
    spans: list[Span] = []
    transcripts: dict[int, Transcript] = {}
    """By the `digest` of their events."""
    is_redriven: bool = False
    retain_until_ms: int = field(default=0, name="keep_ms")
    defer_until_ms: int = field(default=0, name="hold_ms")
    backfill_published_ms: int = field(default=0, name="back_dated_at_ms")


class RedriveMessage(Struct):
    """The message of `afterword redrive`."""

    version: Literal[1]
    updates: list[tuple[str, TraceUpdate]] = field(default_factory=list, name="traces")
    session_ids_by_error_id: dict[str, str] = field(default_factory=dict, name="retries")


class PendingLabelScore(_Positional):
    """One activation's `no_bad_outcome` score, which records its scorer's version but not its labels."""

    version: str
    started_ms: int
    horizon_end_ms: int
    release: str
    slice: str
    session_id: str
    trace_id: str
    completed_within_horizon: bool
    failed: bool | None = None


class JoinState(_Positional):
    """A record of `join/traces`. Its transcripts are in `join/transcripts`, by digest."""

    events: list[Event]
    outcomes: list[Outcome]
    due_ms: int
    retain_until_ms: int
    defer_until_ms: int
    backfill_published_ms: int
    joined_scenarios: dict[int, list[str]]
    expirations: dict[int, tuple[int, int]]
    """By `started_ms`: the `evict_ms` and the `deadline_ms`."""
    redriven_outcomes: list[Outcome]
    waiting_count: int
    emitted_start_times: set[int] = set()
    label_scores: list[PendingLabelScore] = []
    failed_start_times: set[int] = set()
    """The activations that had a bad outcome within the horizon."""
    spans: list[Span] = []


class TimerIndexes(_Positional):
    """The value of `join/indexes`. The timers in `join/due-<n>` are late for every n below `current`."""

    outcome_timeout_ms: int
    oldest: int
    current: int


class ActivationRow(Struct, tag_field="kind", tag="Pair", gc=False):
    """The subject of a `JudgeTask` without an outcome."""

    row_id: str
    agent_id: str
    event_time_ms: int
    trace_id: str
    entity_key: str
    seq: int
    started_ms: int
    session_id: str
    release: str
    slice: str
    activation_status: Status
    input_tokens: int
    output_tokens: int
    billed_llm_calls: int
    truncated: bool
    versions: Versions | None
    span_id: str | None
    scenario: str
    outcome_label: str
    ambiguous: bool = False


class JoinedRow(ActivationRow, tag="joined"):
    """The subject of a `JudgeTask` with an outcome."""


class JudgeTask(_Positional):
    """A record of `judge/gathered` or `judge/failed`, or an element of a page in `judge/queue`."""

    rubric_key: str
    scorer: Scorer
    row: JoinedRow | ActivationRow
    events: list[Event]
    weight: float
    session_time_ms: int
    covers_session: bool
    content_digest: int = 0
    transcript: Transcript | None = None
    represented_turn_count: int = 1
    session_started_ms: int = 0
    history: list[Transcript | int] | None = None
    sibling_versions: tuple[str, ...] = ()
    retries: int = 0


class OpenSession(_Positional):
    """A record of `judge/gathering`."""

    turns: list[tuple[int, str]]
    due_ms: int
    is_sampled: bool


class ScorerResults(_Positional):
    """The content of `SessionScore.encoded_results`."""

    group: ScorerGroup
    release: str
    slice: str
    scenario: str
    weight: float
    passed_by_scorer: list[tuple[Scorer, bool]]


class SessionScore(_Positional):
    """One scored row of a session."""

    session_time_ms: int
    window_start_ms: int
    encoded_results: bytes
    failed_trace_id: str
    session_started_ms: int = 0


class SessionScoreState(_Positional):
    """A record of `judge/sessions`."""

    scores: list[SessionScore]
    due_ms: int


class SeriesKey(Struct, array_like=True, frozen=True, gc=False):
    """Identifies a series within the state's one agent."""

    release: str
    slice: str
    scenario: str
    scorer: Scorer


class WindowState(_Positional):
    """A record of `window/windows`."""

    series: dict[SeriesKey, SeriesCounts]
    limiter: CardinalityLimiter
    changed_series: set[SeriesKey]
    next_revisions: dict[SeriesKey, int]
    is_scheduled: bool
    published_ms: int
    is_closed: bool


class AggregateRow(Struct, gc=False):
    """The fields of a buffered aggregate row that alerts use."""

    release: str
    slice: str
    scenario: str
    scorer: str
    judge_prompt_version: str
    judge_model: str
    joined: int
    unsampled: int
    judged: int
    judge_errors: int
    not_applicable: int
    check_errors: int


class PendingWindow(_Positional):
    """A record of `alert/rounds`. It has either a scorer group's statistics or a window's rows."""

    by_series: dict[SeriesKey, SeriesStatistics]
    limiter: CardinalityLimiter
    rows: dict[tuple[str, ...], AggregateRow]


class OutputBatch(Struct):
    """An operator's outbox."""

    encoded_rows: dict[str, list[bytes]] = field(default_factory=dict, name="lines")
    row_counts: dict[str, int] = field(default_factory=dict, name="rows")
    dispositions: dict[str, int] = field(default_factory=dict, name="fates")
    results: dict[tuple[str, ScoreResult], int] = {}
    verdict_cost_usd: float = field(default=0.0, name="verdicts_usd")


class WriteSet(_Positional):
    """One epoch's writes to one operator's keys in one shard."""

    generation: int
    writes: dict[bytes, bytes | None]


class OperatorSnapshot(_Positional):
    """Bytewax's snapshot of one operator in one shard."""

    write_set: WriteSet
    outbox: Raw
    """An `OutputBatch`."""
