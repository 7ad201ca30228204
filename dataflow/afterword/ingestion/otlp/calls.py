"""Groups spans into model and tool calls, so that a call that several libraries instrument counts once."""

from collections.abc import Sequence

from afterword.ingestion.otlp.conventions import SpanKind
from afterword.ingestion.otlp.spans import Span
from afterword.ingestion.otlp.tree import SpanNode

type Call = list[SpanNode]
"""The nested spans that record one model or tool call, outermost first."""


def group_calls(nodes: Sequence[SpanNode], kind: SpanKind) -> list[Call]:
    """Return the calls that the `nodes` of `kind` record, in order of start time."""
    calls: list[Call] = []
    call_by_node: dict[SpanNode, Call] = {}
    for node in nodes:
        if node.span.kind == kind:
            if node.parent and _is_same_call(node.parent.span, node.span):
                call = call_by_node[node.parent]
            else:
                calls.append(call := [])
            call.append(node)
            call_by_node[node] = call
    return sorted(calls, key=lambda call: call[0].span)


def has_call_failed(call: Call) -> bool:
    """Return True if the outermost or the last span of `call` failed. The others may be retried attempts."""
    return bool(call[0].span.error or call[-1].span.error)


def compute_usage(nodes: Sequence[SpanNode]) -> tuple[int, int, int]:
    """Return the number of input tokens, output tokens and model calls that `nodes` record.

    The token counts of agent and chain spans are used only if no model span has any.
    """
    model_nodes = [node for node in nodes if node.span.kind == SpanKind.MODEL]
    parents = {node.parent for node in model_nodes}
    input_tokens, output_tokens = _sum_innermost_tokens(model_nodes, (SpanKind.MODEL,))
    if not input_tokens and not output_tokens:
        input_tokens, output_tokens = _sum_innermost_tokens(nodes, (SpanKind.AGENT, SpanKind.CHAIN))
    return input_tokens, output_tokens, sum(node not in parents for node in model_nodes)


def _is_same_call(parent: Span, child: Span) -> bool:
    """Return True if `parent` and `child` record one call, judging by kind, call id and tool name."""
    if parent.kind != child.kind:
        return False
    if parent.call_digest and child.call_digest:
        return parent.call_digest == child.call_digest
    return child.kind != SpanKind.TOOL or parent.name == child.name


def _sum_innermost_tokens(nodes: Sequence[SpanNode], kinds: tuple[SpanKind, ...]) -> tuple[int, int]:
    """Return the total input and output tokens of the innermost `nodes` of `kinds` that have any.

    A span's usage includes that of its descendants, so it counts only if they report none.
    """
    input_tokens = output_tokens = 0
    ancestors_of_counted: set[SpanNode | None] = set()
    for node in reversed(nodes):
        span = node.span
        if node in ancestors_of_counted:
            ancestors_of_counted.add(node.parent)
        elif span.kind in kinds and (span.input_tokens or span.output_tokens):
            input_tokens += span.input_tokens
            output_tokens += span.output_tokens
            ancestors_of_counted.add(node.parent)
    return input_tokens, output_tokens
