"""The content of an activation, and its size limits."""

from collections.abc import Sequence
from typing import Annotated

from afterword.model.limits import MAX_TEXT_LENGTH, MAX_TOOL_CALLS
from afterword.model.stored import StoredValue


# Encoded by field name, in rows and in state alike. A new field needs a default.
class Transcript(StoredValue, array_like=False, frozen=True, omit_defaults=True, kw_only=True):
    """The redacted text and tool calls of an activation."""

    user_text: Annotated[str, "What the agent was asked"]
    final_text: Annotated[str, "Its answer"]
    tool_calls: Annotated[tuple[str, ...], "Names, in order"]
    latency_ms: Annotated[int | None, "Null if the input doesn't say"]
    error: Annotated[str, "Empty if there was none"]
    truncated: Annotated[bool, "A text or a list was [truncated](inputs.md#limits)"]
    # Omitted when None, since BigQuery has no null array.
    tool_errors: Annotated[tuple[str, ...] | None, "Those that failed. Absent if the input doesn't say"] = (
        None
    )


def truncate_text(text: str) -> str:
    """Return `text` within the length limit, keeping both ends, where the question and conclusion are.

    Redact first: truncation can split a secret so that no pattern matches it.
    """
    if len(text) <= MAX_TEXT_LENGTH:
        return text
    half_length = MAX_TEXT_LENGTH // 2 - 3
    return f"{text[:half_length]} […] {text[-half_length:]}"


def build_transcript(
    *,
    user_text: str = "",
    final_text: str = "",
    tool_calls: Sequence[str] = (),
    tool_errors: Sequence[str] | None = None,
    latency_ms: int | None = None,
    error: str = "",
    truncated: bool = False,
) -> Transcript:
    """Return a transcript of redacted values, truncated to the limits and marked if anything was."""
    return Transcript(
        user_text=truncate_text(user_text),
        final_text=truncate_text(final_text),
        tool_calls=tuple(tool_calls[:MAX_TOOL_CALLS]),
        tool_errors=None if tool_errors is None else tuple(tool_errors[:MAX_TOOL_CALLS]),
        latency_ms=latency_ms,
        error=truncate_text(error),
        truncated=truncated
        or max(len(user_text), len(final_text), len(error)) > MAX_TEXT_LENGTH
        or max(len(tool_calls), len(tool_errors or ())) > MAX_TOOL_CALLS,
    )
