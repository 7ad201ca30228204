"""Reads export requests from an OTLP file. The format is detected from the content: a pipe has no suffix."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from io import BufferedReader, RawIOBase, TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import Any, Final, override

import msgspec

from afterword.errors import AfterwordError
from afterword.ingestion.otlp.request import GZIP_MAGIC
from afterword.ingestion.otlp.split import split_protobuf_stream, split_request

_FORMAT_DETECTION_BYTES: Final = 4096
_FORMAT_DETECTION_LINES: Final = 3
_MAX_BUFFERED_MIB: Final = 256
_DOCUMENT_START_PATTERN: Final = re.compile(rb"\{|\[\s*(?:[{\]]|$)")
_JSON_ERRORS: Final = (ValueError, RecursionError)


def read_requests(path: Path) -> Iterator[tuple[int | None, bytes]]:
    """Yield `(line number, data)` for each export request in `path`, splitting oversized requests.

    The line number is None unless the file is JSON Lines. Invalid data is yielded too, for the decoder to
    reject. Blocks on reads. Raises `AfterwordError` if gzip data is corrupt or exceeds the buffer limit.
    """
    with path.open("rb") as file:
        gzip_reader = _BoundedGzipReader(path, file)
        stream = BufferedReader(gzip_reader) if file.peek(2).startswith(GZIP_MAGIC) else file
        for line_number, data in _read_uncompressed_requests(stream):
            gzip_reader.buffered_bytes = 0
            for chunk in split_request(data):
                yield line_number, chunk


class _BoundedGzipReader(RawIOBase):
    """A decompressing stream that limits the bytes read for one request, so a small file can't fill memory.

    The caller resets `buffered_bytes` after each request.
    """

    def __init__(self, path: Path, compressed_file: BufferedReader) -> None:
        self._path = path
        self._gzip_file = gzip.GzipFile(fileobj=compressed_file, mode="rb")
        self.buffered_bytes = 0

    @override
    def readable(self) -> bool:
        """Return True, as `BufferedReader` requires."""
        return True

    @override
    def readinto(self, buffer: Any) -> int:
        """Decompress into `buffer` and return the byte count.

        Raises `AfterwordError` if the data is corrupt or `buffered_bytes` exceeds the limit.
        """
        try:
            self.buffered_bytes += (byte_count := self._gzip_file.readinto(buffer))
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise AfterwordError(
                f"{self._path} is a corrupt or truncated gzip file: copy or export it again"
            ) from None
        if self.buffered_bytes > _MAX_BUFFERED_MIB << 20:
            raise AfterwordError(
                f"{self._path} has a request of over {_MAX_BUFFERED_MIB} MiB when decompressed: "
                "decompress the file first"
            )
        return byte_count


def _read_uncompressed_requests(file: "BufferedReader[Any]") -> Iterator[tuple[int | None, bytes]]:
    """Yield `(line number, data)` for each request in `file`: protobuf, one JSON document or JSON Lines."""
    prefix = file.peek(_FORMAT_DETECTION_BYTES)[:_FORMAT_DETECTION_BYTES]
    # A protobuf request starts with tag 0x0A, a newline. Tag 0x12 soon follows, and is invalid in JSON.
    if prefix.startswith(b"\n") and b"\x12" in prefix:
        yield from ((None, data) for data in split_protobuf_stream(file))
        return
    # With `surrogateescape`, an undecodable byte invalidates only its own line, as it would its own message.
    text_file = TextIOWrapper(file, json.detect_encoding(prefix[:4]), errors="surrogateescape")
    lines = (
        (line_number, line.strip().encode(errors="surrogateescape"))
        for line_number, line in enumerate(text_file, 1)
        if not line.isspace()
    )
    first_lines = list(islice(lines, _FORMAT_DETECTION_LINES))
    if _is_single_document([line for _, line in first_lines]):
        for data in _split_json_array(b"\n".join(line for _, line in chain(first_lines, lines))):
            yield None, data
    else:
        yield from chain(first_lines, lines)


def _is_single_document(first_lines: list[bytes]) -> bool:
    """Return True if `first_lines` begin one JSON document, and False if they are JSON Lines.

    JSON Lines may begin with a malformed line, but no pretty-printed object has a whole request on one line.
    """
    if not first_lines or not _DOCUMENT_START_PATTERN.match(first_lines[0]):
        return False
    if first_lines[0].startswith(b"["):
        return len(first_lines) == 1 or not _is_valid_json(first_lines[0])
    return not any(line.startswith(b"{") and _is_valid_json(line) for line in first_lines)


def _is_valid_json(line: bytes) -> bool:
    """Return True if `line` is a complete JSON value."""
    try:
        json.loads(line)
    except _JSON_ERRORS:
        return False
    return True


def _split_json_array(document: bytes) -> list[bytes]:
    """Return the encoded elements of the JSON array `document`, or `[document]` if it is not an array.

    Each element becomes a message, so that an invalid request doesn't affect the others.
    """
    try:
        return [bytes(element) for element in msgspec.json.decode(document, type=list[msgspec.Raw])]
    except _JSON_ERRORS:
        return [document]
