"""Tests of reading messages from the lines of input files."""

import os
from pathlib import Path

import pytest

from afterword.model.cluster import SINGLE_PROCESS, Cluster
from afterword.transports.lines import read_file_batches

LINE_A = '{"data": "YQ=="}'
LINE_B = '{"data": "Yg==", "attributes": {"release": "très"}}'
# The JSON values are as many as the lines, but four lines do not hold exactly one value.
LINES = [LINE_A, "", LINE_A + LINE_A, '{"data":', '"YQ=="}', "\u00a0 ", LINE_B, LINE_A + " " + LINE_A, LINE_A]


def read_lines(format_name, path, chunk_bytes=1 << 20, cluster=SINGLE_PROCESS):
    """Return each line's number and data, with its message's attributes or the reason why it is invalid."""
    lines = []
    for batch in read_file_batches(format_name, [path], 0, chunk_bytes, cluster):
        lines += [
            (batch.get_position(index).line, message.data, dict(message.attributes))
            for index, message in enumerate(batch.messages)
        ]
        lines += [(invalid.position.line, invalid.data, invalid.reason) for invalid in batch.invalid_lines]
    return sorted(lines)


@pytest.mark.parametrize("chunk_bytes", [1, 40, 1 << 20])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
def test_each_line_is_parsed_separately_and_keeps_its_number(tmp_path, encoding, newline, chunk_bytes):
    (path := tmp_path / "file").write_bytes(newline.join(LINES).encode(encoding))
    assert read_lines("traces", path, chunk_bytes) == [
        (1, b"a", {}),
        (3, LINES[2].encode(), "invalid_json"),
        (4, LINES[3].encode(), "invalid_json"),
        (5, LINES[4].encode(), "invalid_field"),
        (7, b"b", {"release": "très"}),
        (8, LINES[7].encode(), "invalid_json"),
        (9, b"a", {}),
    ]
    assert read_lines("turns", path, chunk_bytes) == [
        (line_number, line.encode(), {}) for line_number, line in enumerate(LINES, 1) if line.strip()
    ]


def test_invalid_utf8_invalidates_only_its_line(tmp_path):
    (path := tmp_path / "file").write_bytes(b'{"data": "YQ=="}\n{"data": \xff}\n')
    [batch] = read_file_batches("traces", [path], 0)
    assert len(batch.messages) == 1
    assert [(invalid.position.line, invalid.detail) for invalid in batch.invalid_lines] == [(2, "not UTF-8")]


@pytest.mark.parametrize("format_name", ["traces", "outcomes", "otlp"])
def test_processes_share_a_file_evenly(tmp_path, format_name):
    (path := tmp_path / "file").write_text(f"{LINE_A}\n" * 90)
    shares = [read_lines(format_name, path, 40, Cluster(("a", "b", "c"), index)) for index in range(3)]
    assert [len(share) for share in shares] == [30] * 3
    assert sorted(line for share in shares for line in share) == read_lines(format_name, path)


def test_process_zero_reads_all_of_a_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, f"{LINE_A}\n".encode() * 9)
    os.close(write_descriptor)
    shares = [
        read_lines("traces", Path(f"/dev/fd/{read_descriptor}"), 1, Cluster(("a", "b"), index))
        for index in (1, 0)
    ]
    os.close(read_descriptor)
    assert [len(share) for share in shares] == [0, 9]
