"""The fragments from which a beam-agents activation is assembled."""

from enum import IntEnum

from afterword.model.stored import StoredValue


class EventKind(IntEnum):
    """The type of an event. The values are stored, and order the events of one millisecond.

    A runtime stamps a whole attempt with one time. An error sorts after an end, so that a tie never makes
    the status look better.
    """

    START = 0
    RESUME = 1
    BILLED_LLM_CALL = 2
    UNBILLED_LLM_CALL = 3
    TOOL_CALL = 4
    INTENT = 5
    OTHER = 6
    SUSPENSION = 7
    END_SUSPENDED = 8
    END_COMPLETED = 9
    ERROR = 10
    HITL_TIMEOUT = 11
    ORPHANED_RESULT = 12


class ActivationMetadata(StoredValue, frozen=True, order=True, kw_only=True):
    """The identity and dimensions that an event gives to the activation that it begins."""

    entity_key: str
    seq: int
    session_id: str
    """The attribute's value, which may be empty."""
    release: str
    slice: str
    agent_id: str


class Event(StoredValue, frozen=True, order=True, omit_defaults=True):
    """A decoded beam-agents trace event. Equal events are duplicates, and events sort by event time."""

    time_ms: int
    kind: EventKind
    digest: int = 0
    """A hash of the whole message, for the kinds of which two different events in one millisecond count."""
    name: str = ""
    """The model, the tool, or the error's reason and type."""
    input_tokens: int = 0
    output_tokens: int = 0
    metadata: ActivationMetadata | None = None
    """Set on the kinds that can begin an activation."""
    # msgspec orders equal structs by their last field, which therefore must not be None.
    until_ms: int = 0
    """A suspension's own deadline."""
