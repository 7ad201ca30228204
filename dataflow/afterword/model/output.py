"""The rows and counter increments that an operator produces for the sink and for telemetry."""

from collections.abc import Sequence
from typing import Final, Literal

import msgspec
from msgspec import field

from afterword.model.rows import STREAMS, AnyRow
from afterword.model.stored import StoredRecord

ScoreResult = Literal["passed", "failed", "error", "not_applicable", "unsampled", "drawn"]
"""A scorer's result for one row.

`drawn` means sampled for the judge, and later becomes one of the first three.
"""

_encode_lines: Final = msgspec.json.Encoder().encode_lines


class CounterDeltas(StoredRecord):
    """Increments of the run's counters."""

    dispositions: dict[str, int] = {}
    """By what happened to a record, such as `turn_read` or `outcome_joined`."""
    results: dict[tuple[str, ScoreResult], int] = {}
    """By the scorer's name and its result."""
    verdict_cost_usd: float = 0.0

    def add_disposition(self, disposition: str, count: int = 1) -> None:
        """Count `count` records under `disposition`."""
        if count:
            self.dispositions[disposition] = self.dispositions.get(disposition, 0) + count

    def add_result(self, scorer_name: str, result: ScoreResult, count: int) -> None:
        """Count `count` rows that got `result` from a scorer."""
        self.results[scorer_name, result] = self.results.get((scorer_name, result), 0) + count


class OutputBatch(StoredRecord):
    """The rows and counter increments that one operator produced in one epoch, which commit together.

    Rows are encoded when they are added: as objects they would cause CPU cache misses until the commit.
    """

    encoded_rows: dict[str, list[bytes]] = {}
    """By stream, in blocks of JSON Lines."""
    row_counts: dict[str, int] = {}
    counters: CounterDeltas = field(default_factory=CounterDeltas)

    def add_rows(self, stream: str, rows: Sequence[AnyRow]) -> None:
        """Append `rows` to the output stream named `stream`."""
        if rows:
            self.encoded_rows.setdefault(stream, []).append(_encode_lines(rows))
            self.row_counts[stream] = self.row_counts.get(stream, 0) + len(rows)

    def decode_rows(self, stream: str) -> list[AnyRow]:
        """Return the rows that were added to `stream`."""
        blocks = self.encoded_rows.get(stream)
        return msgspec.json.Decoder(STREAMS[stream]).decode_lines(b"".join(blocks)) if blocks else []

    def __bool__(self) -> bool:
        return bool(self.row_counts or self.counters.dispositions or self.counters.results)
