"""The public argument type of a custom check, which needs it only for annotations: see docs/scoring.md."""

from typing import Self

from msgspec.structs import asdict

from afterword.model.activation import EvaluationContext, Status
from afterword.model.transcript import Transcript

__all__ = ["Finished"]


class Finished(Transcript, frozen=True, kw_only=True):
    """A completed activation with the fields of its transcript.

    Texts are redacted, and empty if there are none.
    """

    trace_id: str
    session_id: str
    release: str
    slice: str
    status: Status
    input_tokens: int
    output_tokens: int

    @classmethod
    def from_context(cls, context: EvaluationContext) -> Self:
        """Return the public view of `context`."""
        activation = context.activation
        return cls(
            trace_id=activation.published_trace_id,
            session_id=activation.published_session_id,
            release=activation.release,
            slice=activation.slice,
            status=activation.status,
            input_tokens=activation.input_tokens,
            output_tokens=activation.output_tokens,
            **asdict(context.get_transcript()),
        )
