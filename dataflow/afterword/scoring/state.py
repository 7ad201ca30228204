"""The records that scoring, the judge's queue and the session windows store."""

from collections.abc import Sequence
from typing import Literal

from afterword.model.activation import Activation, EvaluationContext
from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.model.outcome import Outcome
from afterword.model.series import Scorer, SeriesKey
from afterword.model.stored import StoredRecord, StoredValue
from afterword.model.transcript import Transcript
from afterword.scoring.statistics import ScorerGroup

Subject = Literal["turn", "outcome", "session"]
"""The unit that a rubric judges."""


class JudgeTask(StoredRecord, omit_defaults=True, kw_only=True):
    """One turn, outcome or session that one rubric applies to, with all that the judge needs."""

    subject: Subject
    subject_id: str
    """Identifies what is judged. For an outcome it is the `row_id` of the joined row."""
    content_digest: int
    """A hash of the transcripts, so that a verdict's id changes with them."""
    rubric_key: str
    scorer: Scorer
    weight: float
    """One over the sampling rate, or 0 if it was not sampled."""
    session_time_ms: int | None
    """Its time within its session. None for an outcome beyond the horizon, which no alert counts."""
    activation: Activation
    event_time_ms: int
    transcript: Transcript | None = None
    outcome: Outcome | None = None
    history: Sequence[Transcript | int] | None = None
    """With the four fields before it, the stored form of an `EvaluationContext`."""
    is_ambiguous: bool = False
    session_started_ms: int | None = None
    """The time of the session's first turn, if the task represents a whole session."""
    represented_turn_count: int = 1
    sibling_versions: tuple[str, ...] = ()
    """The other versions of its scorer that were given the same subject."""
    retries: int = 0

    @property
    def context(self) -> EvaluationContext:
        """The task's activation, transcript and outcome, as prompts and row builders take them."""
        return EvaluationContext(
            activation=self.activation,
            event_time_ms=self.event_time_ms,
            transcript=self.transcript,
            outcome=self.outcome,
            history=self.history,
        )

    @property
    def is_sampled(self) -> bool:
        """Whether it was sampled. If not, its verdict counts in no rate."""
        return self.weight > 0

    @property
    def row_weight(self) -> float:
        """The number of rows that its verdict represents."""
        return self.weight * self.represented_turn_count

    @property
    def covers_session(self) -> bool:
        """Whether no other task of its rubric shares its session."""
        return self.session_started_ms is not None or self.activation.is_single_turn_session


class QueueMetadata(StoredRecord):
    """The extent of the judge's queue. The index of every page is in `range(head, tail)`."""

    head: int = 0
    tail: int = 0
    pending_by_window: dict[int, int] = {}
    """The number of queued tasks, by the start of their window."""


class OpenSession(StoredRecord):
    """A session whose turns are buffered for one rubric until it is idle."""

    turns: list[tuple[int, str]] = []
    """The time of each, and the name that it is stored under.

    They are apart, as this record changes often.
    """
    due_ms: int = MAX_TIMESTAMP_MS
    is_sampled: bool = False
    """Whether it is certain to need a judge call."""


class ScorerResults(StoredValue, frozen=True):
    """Whether one row passed, in each series of one scorer group."""

    group: ScorerGroup
    weight: float
    """Its session's sampling weight."""
    passed_by_series: tuple[tuple[SeriesKey, bool], ...]


class SessionScore(StoredValue, frozen=True, omit_defaults=True, kw_only=True):
    """One scored row of a session."""

    session_time_ms: int | None
    """None for a row that counts in its window and in no alert."""
    window_start_ms: int
    encoded_results: bytes
    """A `ScorerResults`.

    Most rows score alike, so each distinct value is encoded once and then only counted.
    """
    failed_trace_id: str | None = None
    """The row's `trace_id`, if it failed, as an example for an alert."""
    session_started_ms: int | None = None
    """For a row that represents a session and is timed at its close."""


class SessionScoreState(StoredRecord):
    """The scores of one session in one scorer group, until the session has closed."""

    scores: list[SessionScore] = []
    due_ms: int = MAX_TIMESTAMP_MS


class PendingLabelScore(StoredRecord, kw_only=True):
    """One activation's `no_bad_outcome` score. It keeps the definition that was active when it completed."""

    series: SeriesKey
    bad_labels: frozenset[str]
    started_ms: int
    horizon_end_ms: int
    trace_id: str
    """The `trace_id` of the activation's rows."""
    session_id: str | None
    """None for a single-turn session."""
    completed_within_horizon: bool
    passed: bool | None = None
    """None until the horizon has passed."""


class LabelScoreState(StoredRecord, omit_defaults=True, kw_only=True):
    """The `no_bad_outcome` state of one activation, kept until it is scored and the join has evicted it."""

    scores: list[PendingLabelScore] = []
    """Empty before it has completed, and several if a late event has merged activations."""
    due_ms: int = MAX_TIMESTAMP_MS
    label_times_ms: dict[str, int] = {}
    """The earliest event time of each outcome label."""
    backfill_published_ms: int = 0
    is_evicted: bool = False
    defer_until_ms: int = 0
    """The watermark at which the join decides a late outcome that it has already received."""
