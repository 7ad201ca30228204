"""Builds the span tree of a trace, tolerating missing parents, duplicate ids and cycles."""

from collections.abc import Sequence

from msgspec import Struct

from afterword.ingestion.otlp.conventions import SpanKind
from afterword.ingestion.otlp.spans import Span


class SpanNode(Struct, eq=False, gc=False):
    """A span's position in the tree of its trace. Nodes compare by identity, and `OTHER` spans have none."""

    span: Span
    parent: "SpanNode | None"
    """The node of the nearest ancestor that has one."""
    root: Span | None
    """The topmost ancestor, of any kind, or the span itself. None if an ancestor is missing."""


def build_span_tree(spans: Sequence[Span]) -> list[SpanNode]:
    """Return a node for each of the sorted `spans` that is not `OTHER`, parents first, in linear time.

    Of spans that share an id, the last is used: a redelivered span may have different dimensions.
    """
    span_by_id = {span.span_id: span for span in spans}
    # For each visited span, the `parent` and the `root` of its children.
    ancestry_by_id: dict[bytes, tuple[SpanNode | None, Span | None]] = {}
    nodes = []
    for span in span_by_id.values():
        if span.kind == SpanKind.OTHER or span.span_id in ancestry_by_id:
            continue
        unvisited_path = []
        ancestor: Span | None = span
        while ancestor is not None and ancestor.span_id not in ancestry_by_id:
            # Until it is overwritten, this placeholder ends a cycle as a missing parent would.
            ancestry_by_id[ancestor.span_id] = (None, None)
            unvisited_path.append(ancestor)
            ancestor = span_by_id.get(ancestor.parent_id)
        if ancestor is not None:
            parent, root = ancestry_by_id[ancestor.span_id]
        else:
            topmost = unvisited_path[-1]
            parent, root = None, topmost if topmost.has_remote_parent or not topmost.parent_id else None
        for path_span in reversed(unvisited_path):
            if path_span.kind != SpanKind.OTHER:
                nodes.append(parent := SpanNode(path_span, parent, root))
            ancestry_by_id[path_span.span_id] = (parent, root)
    return nodes
