"""The records that the join stores."""

from afterword.ingestion.otlp.spans import Span
from afterword.model.activation import Activation
from afterword.model.events import Event
from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.model.outcome import Outcome
from afterword.model.stored import StoredRecord, StoredValue


class Expiration(StoredValue, frozen=True):
    """The deadline at which an activation expired, and the watermark at which its state may be evicted."""

    deadline_ms: int
    evict_ms: int


class JoinState(StoredRecord, omit_defaults=True, kw_only=True):
    """The join's state for one `trace_id`, excluding its transcripts.

    Its sets and maps identify an activation by its `started_ms`.
    """

    due_ms: int = MAX_TIMESTAMP_MS
    """No decision is due before this watermark."""
    activations: list[Activation] = []
    """The activations that were decoded directly, or assembled from spans."""
    events: list[Event] = []
    """The beam-agents events. Each evaluation assembles them again, since a late one can regroup them."""
    outcomes: list[Outcome] = []
    """The outcomes that are not decided yet."""
    retain_until_ms: int = 0
    """Expired activations are kept until this watermark, so that a redelivery is recognized."""
    waiting_count: int = 0
    """How many of its activations have neither an outcome nor expired."""
    emitted_start_times: set[int] = set()
    """The activations that have been emitted as completed."""
    joined_scenarios: dict[int, list[str]] = {}
    """For each activation, the scenarios that have an outcome."""
    expirations: dict[int, Expiration] = {}
    spans: list[Span] = []
    """The spans that are not assembled into an activation yet."""
    defer_until_ms: int = 0
    """The watermark before which nothing is decided. A late or re-driven record sets it."""
    backfill_published_ms: int = 0
    """The publish time of its latest backfilled record, if it has any."""
    redriven_outcomes: list[Outcome] = []
    """The elements of `outcomes` that came from `afterword redrive`."""


class RescanState(StoredRecord):
    """The progress of re-evaluating all traces, whose timers a shorter `DEADLINE_S` has made late."""

    outcome_timeout_ms: int
    """The value that the last run used."""
    next_trace_id: str | None = None
    """Where the scan continues, or None if no scan is needed."""
