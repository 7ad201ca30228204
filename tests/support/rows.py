"""Functions that read and compare output rows."""

import json
from collections import Counter

from afterword.model.rows import STREAMS

JOIN_STREAMS = ("joined", "no_outcome", "orphaned_outcomes")
_WINDOW_KEY = (
    "window_start_ms",
    "release",
    "slice",
    "scenario",
    "scorer",
    "judge_prompt_version",
    "judge_model",
)


def read_rows(output_directory):
    """Return the rows that a replay wrote to `output_directory`, by stream."""
    return {
        stream: [
            json.loads(line) for line in (output_directory / f"{stream}.jsonl").read_bytes().splitlines()
        ]
        for stream in STREAMS
    }


def to_multiset(rows):
    """Return `rows` in a form whose equality ignores their order but not their multiplicity."""
    return Counter(json.dumps(row, sort_keys=True) for row in rows)


def index_by_row_id(rows):
    """Return `rows` by `row_id`, asserting that rows with one id are equal."""
    by_id = {}
    for row in rows:
        assert by_id.setdefault(row["row_id"], row) == row
    return by_id


def get_final_aggregates(rows):
    """Return the highest revision of each window and series, without `row_id` and `revision`."""
    index_by_row_id(rows)
    return {
        tuple(row[name] for name in _WINDOW_KEY): {
            name: value for name, value in row.items() if name not in ("row_id", "revision")
        }
        for row in sorted(rows, key=lambda row: row["revision"])
    }


def filter_outcome_aggregates(rows):
    """Return the aggregates of the scorer `outcome`, except the totals over all slices."""
    return [row for row in rows if row["scorer"] == "outcome" and row["slice"] != "*"]


def sum_aggregate_fields(aggregates, scorer, *fields):
    """Return the sum of each of `fields` over the final `aggregates` of `scorer`, in single slices."""
    rows = [
        row
        for row in get_final_aggregates(aggregates).values()
        if row["scorer"] == scorer and row["slice"] != "*"
    ]
    return tuple(sum(row[field] for row in rows) for field in fields)


def assert_expected_rows(rows, expected_file):
    """Assert that the join's `rows` equal those in `expected_file`, on the fields that the file has."""
    expected = [json.loads(line) for line in expected_file.read_text().splitlines()]
    fields = {row["kind"]: row.keys() for row in expected}
    actual = [row for stream in JOIN_STREAMS for row in rows[stream]]
    assert to_multiset({name: row[name] for name in fields[row["kind"]]} for row in actual) == to_multiset(
        expected
    )
