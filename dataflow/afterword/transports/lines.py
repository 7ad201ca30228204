"""Reads the messages in an input's files."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from io import BufferedReader, TextIOWrapper
from itertools import cycle
from pathlib import Path
from typing import Final, cast

from msgspec import Struct

from afterword.errors import AfterwordError
from afterword.ingestion.lenient_json import decode_file_message, try_decode_file_messages
from afterword.ingestion.registry import INPUT_FORMATS
from afterword.ingestion.sanitizer import InvalidMessageError
from afterword.model.cluster import SINGLE_PROCESS, Cluster
from afterword.model.envelopes import (
    NO_WATERMARK,
    FileMessage,
    InvalidMessage,
    SourceBatch,
    SourcePosition,
    SourceProgress,
)
from afterword.transports.otlp_files import read_requests

CHUNK_BYTES: Final = 1 << 20
_BUFFER_BYTES: Final = 1 << 18
# On macOS, all processes that open a file by such a name share one position in it.
_DESCRIPTOR_DIRECTORIES: Final = (Path("/dev"), Path("/dev/fd"))
_NO_PROGRESS: Final = SourceProgress(watermarks=NO_WATERMARK)

type InputFiles = Mapping[str, Sequence[Path]]
"""By the name of their format."""


class _Chunk(Struct):
    """Consecutive lines of a file, or some of its OTLP requests."""

    file: str
    items: list[bytes]
    line_numbers: Sequence[int | None]


def read_file_batches(
    format_name: str,
    paths: Sequence[Path],
    clock_ms: int,
    chunk_bytes: int = CHUNK_BYTES,
    cluster: Cluster = SINGLE_PROCESS,
) -> Iterator[SourceBatch]:
    """Yield this process's share of the messages in `paths`, without a watermark, as lines have no order.

    The processes take the chunks round-robin. Each also reads past the others' chunks, which is cheap and
    numbers the lines. A pipe can be read only once, so process 0 takes all of it.
    """
    read_chunks = (
        _read_request_chunks if INPUT_FORMATS[format_name].file_framing == "otlp" else _read_line_chunks
    )
    owners = cycle(range(cluster.size))
    for path in paths:
        is_shared = path.is_file() and path.parent not in _DESCRIPTOR_DIRECTORIES
        for chunk in read_chunks(path, chunk_bytes) if is_shared or not cluster.index else ():
            if not is_shared or next(owners) == cluster.index:
                yield _build_batch(format_name, chunk, clock_ms)


def _read_request_chunks(path: Path, chunk_bytes: int) -> Iterator[_Chunk]:
    """Yield the OTLP export requests in `path`, in chunks of about `chunk_bytes`."""
    requests = read_requests(path)
    while True:
        items, line_numbers, size = [], [], 0
        while size < chunk_bytes and (request := next(requests, None)):
            line_number, data = request
            line_numbers.append(line_number)
            items.append(data)
            size += len(data)
        if not items:
            return
        yield _Chunk(str(path), items, line_numbers)


def _read_line_chunks(path: Path, chunk_bytes: int) -> Iterator[_Chunk]:
    """Yield the lines of `path`, in chunks of about `chunk_bytes`. Raises if the file is gzip."""
    with cast(BufferedReader, path.open("rb", buffering=_BUFFER_BYTES)) as file:
        if file.peek().startswith(b"\x1f\x8b"):
            raise AfterwordError(f"{path} is compressed: decompress it, or give <(zcat {path.name})")
        first_line_number = 1
        for lines in _read_utf8_lines(file, chunk_bytes):
            yield _Chunk(str(path), lines, range(first_line_number, first_line_number + len(lines)))
            first_line_number += len(lines)


def _read_utf8_lines(file: BufferedReader, chunk_bytes: int) -> Iterator[list[bytes]]:
    """Yield the lines of `file` in chunks, transcoded to UTF-8 from any encoding that JSON allows."""
    head = file.peek()
    if (encoding := json.detect_encoding(head[:4])) == "utf-8" and b"\n" in head and b"\r" not in head:
        yield from iter(partial(file.readlines, chunk_bytes), [])
        return
    # An invalid byte invalidates only its own line, as it would its own message.
    with TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        while lines := text.readlines(chunk_bytes):
            yield [line.encode(errors="surrogateescape") for line in lines]


def _build_batch(format_name: str, chunk: _Chunk, clock_ms: int) -> SourceBatch:
    """Return `chunk` as a batch, using the framing of `format_name`.

    Blank lines are skipped, and lines that hold no message go to `invalid_lines`.
    """
    messages, line_numbers, invalid_lines = _extract_messages(INPUT_FORMATS[format_name].file_framing, chunk)
    return SourceBatch(
        input_name=format_name,
        format_name=format_name,
        messages=messages,
        get_position=lambda index: SourcePosition(file=chunk.file, line=line_numbers[index]),
        estimate_progress=lambda _: _NO_PROGRESS,
        clock_ms=clock_ms,
        invalid_lines=invalid_lines,
    )


def _extract_messages(
    framing: str, chunk: _Chunk
) -> tuple[list[FileMessage], Sequence[int | None], list[InvalidMessage]]:
    """Return the messages in `chunk`, their line numbers, and the lines that hold no message."""
    if framing == "otlp":
        return list(map(FileMessage, chunk.items)), chunk.line_numbers, []
    if framing == "base64_lines" and (all_messages := try_decode_file_messages(chunk.items)):
        return all_messages, chunk.line_numbers, []
    extract_message = decode_file_message if framing == "base64_lines" else _strip_line_ending
    messages, line_numbers, invalid_lines = [], [], []
    for line_number, line in zip(chunk.line_numbers, chunk.items, strict=True):
        try:
            if not line.decode(errors="replace").isspace():
                messages.append(extract_message(line))
                line_numbers.append(line_number)
        except InvalidMessageError as error:
            invalid_lines.append(
                InvalidMessage(
                    data=_strip_line_ending(line).data,
                    position=SourcePosition(file=chunk.file, line=line_number),
                    reason=error.reason,
                    detail=error.detail,
                )
            )
    return messages, line_numbers, invalid_lines


def _strip_line_ending(line: bytes) -> FileMessage:
    """Return the message whose data is `line` without its line ending."""
    return FileMessage(line.rstrip(b"\r\n"))
