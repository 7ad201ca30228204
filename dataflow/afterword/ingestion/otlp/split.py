"""Splits export requests that are too large for one message into smaller requests."""

from collections.abc import Iterator
from typing import IO, Final

from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span, TracesData

from afterword.ingestion.otlp.request import parse_request
from afterword.ingestion.otlp.wire_format import find_last_resource_boundary
from afterword.ingestion.sanitizer import InvalidMessageError

# Small enough that a chunk of the smallest valid spans also stays within `MAX_REQUEST_SPANS`.
_MAX_CHUNK_BYTES: Final = 4 << 20
_READ_SIZE_BYTES: Final = 512 << 10


def split_protobuf_stream(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the protobuf in `file` as export requests, split at resource boundaries without parsing.

    Everything from the first malformed or truncated field on is yielded as one last chunk.
    """
    buffer = bytearray()
    while block := file.read(_READ_SIZE_BYTES):
        buffer += block
        if boundary := find_last_resource_boundary(buffer):
            yield bytes(buffer[:boundary])
            del buffer[:boundary]
    if buffer:
        yield bytes(buffer)


def split_request(data: bytes) -> Iterator[bytes]:
    """Yield the export request `data` as smaller protobuf requests, or unchanged if small or invalid."""
    try:
        request = parse_request(data) if len(data) > _MAX_CHUNK_BYTES else None
    except InvalidMessageError:
        request = None
    if request is None:
        yield data
        return
    for resource_spans in request.resource_spans:
        for scope_spans in resource_spans.scope_spans:
            for spans in _batch_spans_by_size(scope_spans):
                chunk = ResourceSpans(
                    resource=resource_spans.resource,
                    scope_spans=[ScopeSpans(scope=scope_spans.scope, spans=spans)],
                )
                yield TracesData(resource_spans=[chunk]).SerializeToString()


def _batch_spans_by_size(scope_spans: ScopeSpans) -> Iterator[list[Span]]:
    """Yield the spans of `scope_spans` in batches of up to `_MAX_CHUNK_BYTES`, or alone if larger."""
    batch: list[Span] = []
    batch_bytes = 0
    for span in scope_spans.spans:
        batch_bytes += (span_bytes := span.ByteSize())
        if batch and batch_bytes > _MAX_CHUNK_BYTES:
            yield batch
            batch, batch_bytes = [], span_bytes
        batch.append(span)
    if batch:
        yield batch
