"""Tests of reading export requests from OTLP files in each format."""

import gzip
import os
from pathlib import Path

import pytest

from afterword.errors import AfterwordError
from afterword.model.limits import MAX_REQUEST_BYTES
from afterword.transports.otlp_files import read_requests
from tests.support.spans import (
    build_span,
    build_trace,
    convert_to_json,
    decode_message,
    decode_trace,
    encode_request,
)

SPANS = build_trace(question="Où est ma commande ?")
REQUEST = encode_request(*SPANS)
FIRST_JSON, SECOND_JSON = (convert_to_json(encode_request(*half)).decode() for half in (SPANS[:2], SPANS[2:]))
JSON_FILE_CASES = {
    "one line": (convert_to_json(REQUEST).decode(), [1]),
    "pretty": ("\n" + convert_to_json(REQUEST, indent=2).decode(), [None]),
    "an array": (f"[{FIRST_JSON}, {SECOND_JSON}]", [None, None]),
    "an array over lines": (f"[\n{FIRST_JSON},\n{SECOND_JSON}\n]\n", [None, None]),
    "JSON Lines": (f"\n{FIRST_JSON}\n  \n{SECOND_JSON}\n", [2, 4]),
}


@pytest.fixture
def read_file(tmp_path):
    """Return a function that writes `data` to a file and returns the results of `read_requests`."""

    def read_file(data):
        (tmp_path / "file").write_bytes(data)
        return list(read_requests(tmp_path / "file"))

    return read_file


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_small_protobuf_file_is_one_request(read_file, compress):
    assert read_file(compress(REQUEST)) == [(None, REQUEST)]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("text", "line_numbers"), JSON_FILE_CASES.values(), ids=JSON_FILE_CASES)
def test_json_is_read_in_any_layout_and_encoding(read_file, text, line_numbers, encoding, compress):
    for line_ending in ("\n", "\r\n"):
        requests = read_file(compress(text.replace("\n", line_ending).encode(encoding)))
        assert [line_number for line_number, _ in requests] == line_numbers
        assert decode_trace(*(data for _, data in requests)) == decode_trace(REQUEST)


@pytest.mark.parametrize("invalid_line", [b'{"resourceSpans": [', b"\xff", b"hello", b"[INFO] started"])
def test_invalid_first_line_does_not_affect_other_lines(read_file, invalid_line):
    assert read_file(invalid_line + f"\n{FIRST_JSON}\n{SECOND_JSON}".encode()) == [
        (1, invalid_line),
        (2, FIRST_JSON.encode()),
        (3, SECOND_JSON.encode()),
    ]


def test_empty_file_has_no_requests(read_file):
    assert read_file(b"") == read_file(b"\n\n") == []


def test_lines_are_read_from_pipe_before_it_closes():
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb"), os.fdopen(write_descriptor, "wb", buffering=0) as writer:
        writer.write(f"{FIRST_JSON}\n".encode() * 5)
        assert next(read_requests(Path(f"/dev/fd/{read_descriptor}"))) == (1, FIRST_JSON.encode())


@pytest.mark.parametrize("encode", [bytes, convert_to_json])
def test_oversized_request_is_split(read_file, encode):
    padding = [build_span(id, 1, attributes={"pad": "x" * (1 << 20)}) for id in range(10, 22)]
    chunks = [
        data for _, data in read_file(encode(encode_request(*SPANS, *padding, resource={"release": "r"})))
    ]
    assert max(map(len, chunks)) < MAX_REQUEST_BYTES
    assert decode_trace(*chunks) == decode_trace(
        encode_request(*SPANS, *(build_span(id, 1) for id in range(10, 22)), resource={"release": "r"})
    )


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_concatenated_protobuf_is_chunked_and_truncation_affects_only_last_chunk(read_file, compress):
    requests = [encode_request(*build_trace(trace, question="x" * 50_000)) for trace in range(1, 40)]
    *chunks, truncated_chunk = [data for _, data in read_file(compress(b"".join(requests) + REQUEST[:-5]))]
    assert len(chunks) > 1
    assert b"".join(chunks) == b"".join(requests)
    assert [trace for data in chunks for trace in decode_message(data).spans_by_trace] == [
        f"{trace:032x}" for trace in range(1, 40)
    ]
    assert truncated_chunk == REQUEST[:-5]


@pytest.mark.parametrize("prefix", [b"", b"\n\x80\x80\x80\x80\x04\x12"], ids=["a line", "a resource"])
def test_gzip_decompression_is_bounded(read_file, prefix):
    with pytest.raises(AfterwordError, match="file has a request of over 256 MiB when decompressed"):
        read_file(gzip.compress(prefix) + gzip.compress(bytes(1 << 20)) * 1000)


def test_corrupt_gzip_error_names_file(read_file):
    with pytest.raises(AfterwordError, match="file is a corrupt or truncated gzip file"):
        read_file(gzip.compress(REQUEST)[:-9])
