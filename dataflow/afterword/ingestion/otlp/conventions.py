"""Classifies spans and detects their errors under the GenAI, ADK and OpenInference semantic conventions."""

from enum import IntEnum
from typing import Final

from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from afterword.ingestion.otlp.attributes import (
    Attributes,
    get_field,
    get_text,
    get_value,
    index_attributes,
    parse_embedded_json,
)
from afterword.ingestion.tool_result import is_error_result

# Each tuple of attribute keys is in order of precedence.


class SpanKind(IntEnum):
    """The role of a span in an activation, unrelated to OTLP's own `kind` field. The values are stored."""

    OTHER = 0
    """Any other span. It is retained because it may connect the others to their root."""
    AGENT = 1
    CHAIN = 2
    """A step of a pipeline. One that contains a model call or an agent is treated as an agent."""
    MODEL = 3
    TOOL = 4
    AUXILIARY = 5
    """A retriever, a guardrail or similar. The output of a model call under it is not user-facing."""


INPUT_TOKEN_KEYS: Final = (
    "gen_ai.usage.input_tokens",
    "gen_ai.usage.prompt_tokens",
    "llm.token_count.prompt",
)
OUTPUT_TOKEN_KEYS: Final = (
    "gen_ai.usage.output_tokens",
    "gen_ai.usage.completion_tokens",
    "llm.token_count.completion",
)
MODEL_NAME_KEYS: Final = ("gen_ai.request.model", "llm.model_name", "gen_ai.response.model")
SESSION_KEYS: Final = ("gen_ai.conversation.id", "session.id", "gcp.vertex.agent.session_id")
CONTENT_EVENT_NAMES: Final = frozenset(
    ("gen_ai.client.inference.operation.details", "gen_ai.content.prompt", "gen_ai.content.completion")
)
"""The events whose attributes are read as if they were the span's."""

_OPERATION_KEYS: Final = ("openinference.span.kind", "gen_ai.operation.name", "llm.request.type")
_KIND_BY_OPERATION: Final = {
    operation: kind
    for kind, operations in (
        (SpanKind.AGENT, ("agent", "invoke_agent", "invoke_workflow")),
        (SpanKind.CHAIN, ("chain",)),
        (SpanKind.MODEL, ("llm", "chat", "generate_content", "text_completion", "completion", "call_llm")),
        (SpanKind.TOOL, ("tool", "execute_tool")),
        (SpanKind.AUXILIARY, ("retriever", "retrieval", "reranker", "rerank", "guardrail", "evaluator")),
        (SpanKind.OTHER, ("embedding", "embeddings", "create_agent", "prompt")),
    )
    for operation in operations
}
# Older instrumentation names no operation, so the presence of these keys decides the kind.
_TOOL_MARKER_KEYS: Final = frozenset(("gen_ai.tool.name", "gcp.vertex.agent.tool_response"))
_MODEL_MARKER_KEYS: Final = frozenset(
    (
        "gcp.vertex.agent.llm_request",
        "gen_ai.prompt.0.content",
        "gen_ai.completion.0.content",
        *MODEL_NAME_KEYS,
    )
)
_CLASSIFYING_KEYS: Final = _TOOL_MARKER_KEYS | _MODEL_MARKER_KEYS | set(_OPERATION_KEYS)
# ADK summarises parallel tool calls in an extra span, which must not count as a call.
_MERGED_TOOL_NAMES: Final = ("(merged)", "(merged tools)")


def classify_span(span: Span, attributes: Attributes) -> SpanKind:
    """Return the kind of `span`, from the operation that its `attributes` name or else from their keys."""
    if _CLASSIFYING_KEYS.isdisjoint(attributes):
        return SpanKind.OTHER
    if (
        span.name.endswith(_MERGED_TOOL_NAMES)
        or get_text(attributes, "gen_ai.tool.name") in _MERGED_TOOL_NAMES
    ):
        return SpanKind.OTHER
    for key in _OPERATION_KEYS:
        if (
            key in attributes
            and (kind := _KIND_BY_OPERATION.get(get_text(attributes, key).lower())) is not None
        ):
            return kind
    if not _TOOL_MARKER_KEYS.isdisjoint(attributes):
        return SpanKind.TOOL
    return SpanKind.OTHER if _MODEL_MARKER_KEYS.isdisjoint(attributes) else SpanKind.MODEL


def extract_tool_name(span: Span, attributes: Attributes) -> str:
    """Return the name of the tool that `span` called, from its `attributes` or else from the span's name."""
    name = get_text(attributes, "gen_ai.tool.name", "tool.name") or span.name.removeprefix("execute_tool ")
    return name or "(unnamed)"


def extract_error(span: Span, attributes: Attributes) -> str:
    """Return the error type and message of `span`, or "" if it didn't fail.

    An `exception` event alone is not a failure, since the exception may have been handled.
    """
    error_type, status = get_text(attributes, "error.type"), span.status
    if not error_type and status.code != Status.STATUS_CODE_ERROR:
        return ""
    message = status.message
    for event in span.events:
        if not message and event.name == "exception":
            exception = index_attributes(event.attributes)
            error_type = error_type or get_text(exception, "exception.type")
            message = get_text(exception, "exception.message")
    if message.startswith(error_type):
        return message or "error"
    return ": ".join(filter(None, (error_type, message)))


def has_error_result(attributes: Attributes) -> bool:
    """Return True if the tool result in `attributes` reports a failure, which the span's status omits."""
    value = get_value(attributes, "gcp.vertex.agent.tool_response", "gen_ai.tool.call.result", "output.value")
    if isinstance(value, str) and "error" not in value and "isError" not in value:
        return False
    result = parse_embedded_json(value)
    return is_error_result(result) or is_error_result(get_field(result, "response"))
