import json
from contextlib import closing

import pytest

from afterword.capture import Capture


@pytest.fixture
def turns_path(tmp_path):
    """The file to which `capture` appends."""
    return tmp_path / "turns.jsonl"


@pytest.fixture
def capture(turns_path):
    """A `Capture` that writes to `turns_path`."""
    with closing(Capture(file=turns_path, release="r1", slice="billing", code="abc123")) as capture:
        yield capture


@pytest.fixture
def read_turns(capture, turns_path):
    """A function that flushes `capture` and returns the turn records in `turns_path`."""

    def flush_and_read():
        assert capture.flush(60)
        lines = turns_path.read_bytes().splitlines() if turns_path.exists() else []
        return [json.loads(line) for line in lines]

    return flush_and_read
