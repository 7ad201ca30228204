"""One run of the agent, whichever input it came from, and the context in which it is evaluated."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Final, Literal

from msgspec import Struct

from afterword.model.events import Event, EventKind
from afterword.model.outcome import Outcome
from afterword.model.stored import StoredRecord, StoredValue
from afterword.model.transcript import Transcript, build_transcript

Status = Literal["completed", "suspended", "error", "incomplete", "unknown"]

_TOOL_KINDS: Final = frozenset((EventKind.TOOL_CALL, EventKind.INTENT))
_ERROR_KINDS: Final = frozenset((EventKind.ERROR, EventKind.HITL_TIMEOUT))


class Versions(StoredValue, array_like=False, frozen=True):
    """The versions of a release's components. A part that the agent did not name is empty."""

    code: Annotated[str, "A commit, or a build"] = ""
    instruction: Annotated[str, "Of the system prompt"] = ""
    model: Annotated[str, "The agent's model"] = ""
    tools: Annotated[str, "Of the tools' definitions"] = ""


class Activation(StoredRecord, kw_only=True, omit_defaults=True):
    """One run of the agent, without its transcript. `(trace_id, started_ms)` identifies it.

    Every input is decoded or assembled into this type. Only its decoder or assembler modifies it.
    """

    record_type: str
    """The `RecordType.name` of what it was built from, such as `turn` or `span`."""
    agent_id: str
    trace_id: str
    """The normalized id under which the join matches it with outcomes."""
    started_ms: int
    release: str
    slice: str
    status: Status = "unknown"
    ended_ms: int | None = None
    """When it first completed, failed or timed out."""
    transcript_id: int | None = None
    """A digest of its content, under which its transcript is stored. beam-agents has no transcripts."""
    session_id: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    billed_llm_calls: int = 0
    versions: Versions | None = None
    turn_id: str | None = None
    """The id as the agent wrote it, if that differs from `trace_id`."""
    span_id: str | None = None
    """From OpenTelemetry: the outermost agent or model span."""
    entity_key: str = ""
    seq: int = 0
    events: list[Event] = []
    """From beam-agents: the events that it was assembled from, in order."""
    last_active_ms: int | None = None
    """From beam-agents: the time of its latest event, or its suspension's deadline if that is later."""
    truncated: bool = False
    """Whether it has more events than its token sums cover."""
    is_retry: bool = False
    """Whether it began before the deadline of the previous activation with its `trace_id`."""

    @property
    def published_trace_id(self) -> str:
        """The `trace_id` of its output rows."""
        return self.turn_id or self.trace_id

    @property
    def published_session_id(self) -> str:
        """The `session_id` of its output rows, by which it is sampled and grouped."""
        return self.session_id or self.turn_id or self.trace_id

    @property
    def is_single_turn_session(self) -> bool:
        """Whether it is a session by itself, whose scores need no session state."""
        return not (self.session_id or self.is_retry)

    def get_deadline_ms(self, outcome_timeout_ms: int) -> int:
        """Return the first event time at which it accepts no outcome."""
        return (self.last_active_ms or self.ended_ms or self.started_ms) + outcome_timeout_ms


class EvaluationContext(Struct, kw_only=True, gc=False):
    """The argument of checks, prompts and row builders: an activation, its transcript and any outcome."""

    activation: Activation
    event_time_ms: int
    """The time of its rows: the outcome's, or else the end of the activation or of its session."""
    transcript: Transcript | None = None
    outcome: Outcome | None = None
    history: Sequence[Transcript | int] | None = None
    """If a whole session is evaluated, its earlier turns. An integer counts the turns omitted there."""

    @property
    def scenario(self) -> str:
        """The outcome's scenario, which the rows leave empty if there is no outcome."""
        return self.outcome.scenario if self.outcome else ""

    def get_transcript(self) -> Transcript:
        """Return the recorded transcript, or else one without text that lists the events' tools and error."""
        if self.transcript:
            return self.transcript
        tool_calls, error = [], ""
        for event in self.activation.events:
            if (kind := event.kind) in _TOOL_KINDS:
                tool_calls.append(event.name)
            elif kind in _ERROR_KINDS:
                error = event.name or "error"
        return _build_textless_transcript(tuple(tool_calls), error)


@lru_cache(maxsize=256)
def _build_textless_transcript(tool_calls: tuple[str, ...], error: str) -> Transcript:
    """Return a transcript without text. It is cached, since most activations call the same tools."""
    return build_transcript(tool_calls=tool_calls, error=error)
