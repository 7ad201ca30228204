"""Parses the export request in a message, which is protobuf or JSON, optionally compressed with gzip."""

import gzip
import re
import zlib
from contextlib import suppress
from io import BytesIO
from typing import Final

from google.protobuf.message import DecodeError
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from afterword.ingestion.otlp.attributes import parse_lenient_json
from afterword.ingestion.otlp.from_json import convert_json_request
from afterword.ingestion.otlp.wire_format import exceeds_json_container_limit, exceeds_protobuf_field_limit
from afterword.ingestion.sanitizer import InvalidMessageError
from afterword.model.envelopes import Message
from afterword.model.limits import MAX_DECOMPRESSED_BYTES, MAX_REQUEST_BYTES

GZIP_MAGIC: Final = b"\x1f\x8b"
_JSON_START_PATTERN: Final = re.compile(rb"(?:\xef\xbb\xbf)?\s*[{\[]")
_NON_TRACE_SIGNAL_PATTERN: Final = re.compile(r"org\.opentelemetry\.otlp\.(logs|metrics|profiles)\b")


def extract_request(message: Message) -> TracesData:
    """Return the export request in `message`, after decompressing it and enforcing the size limits.

    `TracesData` has the wire format of `ExportTraceServiceRequest`, without the service's definitions.
    Raises `InvalidMessageError` if the message is too large, is malformed or holds another signal.
    """
    if signal := _NON_TRACE_SIGNAL_PATTERN.match(message.attributes.get("ce-type", "")):
        raise InvalidMessageError("not_traces", f"OTLP {signal[1]}, which need a topic of their own")
    data = message.data
    if len(data) > MAX_REQUEST_BYTES:
        raise InvalidMessageError("too_large", f"over {MAX_REQUEST_BYTES} bytes")
    if data.startswith(GZIP_MAGIC):
        data = _decompress_gzip(data)
    if (
        exceeds_json_container_limit(data)
        if _JSON_START_PATTERN.match(data)
        else exceeds_protobuf_field_limit(data)
    ):
        raise InvalidMessageError("too_large", "too many spans or other parts to parse")
    return parse_request(data)


def parse_request(data: bytes) -> TracesData:
    """Parse uncompressed `data` as protobuf or else as JSON, without size limits.

    Raises `InvalidMessageError` if it is an export request in neither encoding.
    """
    # Protobuf is tried first, because a request whose first resource is 123 bytes long begins with "\n{".
    with suppress(DecodeError):
        request = TracesData.FromString(data)
        # Arbitrary bytes often parse as a request that has only unknown fields.
        if request.resource_spans or not data:
            return request
    if not _JSON_START_PATTERN.match(data):
        raise InvalidMessageError("invalid_protobuf", "not an ExportTraceServiceRequest with spans")
    try:
        document = parse_lenient_json(data)
    except RecursionError:
        raise InvalidMessageError("invalid_json", "nested too deeply") from None
    except ValueError as error:
        detail = "not UTF-8" if isinstance(error, UnicodeError) else "malformed JSON"
        raise InvalidMessageError("invalid_json", detail) from None
    return convert_json_request(document)


def _decompress_gzip(data: bytes) -> bytes:
    """Return `data` decompressed. Raises `InvalidMessageError` if it is corrupt or exceeds the size limit."""
    try:
        with gzip.open(BytesIO(data)) as gzip_file:
            data = gzip_file.read(MAX_DECOMPRESSED_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise InvalidMessageError("invalid_gzip", "damaged or cut short") from None
    if len(data) > MAX_DECOMPRESSED_BYTES:
        raise InvalidMessageError("too_large", f"over {MAX_DECOMPRESSED_BYTES} bytes when unpacked")
    return data
