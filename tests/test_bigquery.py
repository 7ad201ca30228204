"""Tests the BigQuery schemas against real rows, and the views on DuckDB after transpiling their SQL."""

import json
import math
import re
from pathlib import Path
from string import Template

import duckdb
import pytest
import sqlglot

from afterword.model.rows import STREAMS
from infra.bigquery.schemas import generate_schemas
from tests.support.command import run_afterword, run_replay
from tests.support.inputs import build_outcome, build_start, write_files
from tests.support.rows import read_rows

BIGQUERY_DIRECTORY = Path(__file__).parents[1] / "infra" / "bigquery"
TYPE_VALIDATORS = {
    "STRING": lambda value: isinstance(value, str),
    "INTEGER": lambda value: type(value) is int and -(2**63) <= value < 2**63,
    "FLOAT": lambda value: type(value) in (int, float) and math.isfinite(value),
    "BOOLEAN": lambda value: isinstance(value, bool),
}
DUCKDB_TYPES = {"INTEGER": "BIGINT", "FLOAT": "DOUBLE"}


class FailingProvider:
    """A judge provider whose every call raises."""

    model, batch_size = "failing", 100

    async def judge(self, requests):
        raise ValueError


def load_schema(stream):
    """Return the committed BigQuery columns of `stream`."""
    return json.loads((BIGQUERY_DIRECTORY / "tables" / f"{stream}.json").read_text())


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Return the demo's rows by stream, plus judge errors from a replay, since the demo has none."""
    directory = tmp_path_factory.mktemp("demo")
    assert run_afterword("demo", "--out", directory).returncode == 0
    files = write_files(directory, [build_start(0), build_outcome(1)])
    failed_rows, _ = run_replay(files, directory / "failing", judge_provider=f"{__name__}:FailingProvider")
    return read_rows(directory) | {"judge_errors": failed_rows["judge_errors"]}


def assert_row_matches_schema(row, schema):
    """Assert that a BigQuery subscription with `use_table_schema` would accept every field of `row`."""
    columns_by_name = {column["name"]: column for column in schema}
    assert all(re.fullmatch(r"[a-z_][a-z0-9_]*", name) for name in columns_by_name)
    assert row.keys() <= columns_by_name.keys()
    for name, column in columns_by_name.items():
        if row.get(name) is None:
            assert column["mode"] == "NULLABLE" or (column["mode"] == "REPEATED" and name not in row), name
            continue
        assert isinstance(row[name], list) == (column["mode"] == "REPEATED"), name
        for value in row[name] if column["mode"] == "REPEATED" else [row[name]]:
            if column["type"] == "RECORD":
                assert_row_matches_schema(value, column["fields"])
            else:
                assert TYPE_VALIDATORS[column["type"]](value), name


def query_view(tables, view, tmp_path):
    """Load `tables`, a mapping of stream to rows, into DuckDB, and return the rows of `view`."""

    def get_duckdb_type(column):
        """Return the DuckDB type of the BigQuery `column`."""
        fields = ", ".join(
            f'"{field["name"]}" {get_duckdb_type(field)}' for field in column.get("fields", ())
        )
        element_type = f"STRUCT({fields})" if fields else DUCKDB_TYPES.get(column["type"], column["type"])
        return element_type + "[]" * (column["mode"] == "REPEATED")

    def transpile_view(name):
        """Return the query of the view `name` in DuckDB's dialect."""
        file = next(
            path
            for stem in (name, "distinct")
            if (path := BIGQUERY_DIRECTORY / "views" / f"{stem}.sql").exists()
        )
        sql = Template(file.read_text()).substitute(dataset="main", stream=name, trace_url="https://traces/")
        return sqlglot.transpile(sql, "bigquery", "duckdb")[0]

    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    for stream in STREAMS:
        (file := tmp_path / stream).write_text("".join(json.dumps(row) + "\n" for row in tables[stream]))
        types = {column["name"]: get_duckdb_type(column) for column in load_schema(stream)}
        database.execute(
            f"CREATE TABLE {stream}_raw AS FROM read_json(?, columns=?, format='nd')", [str(file), types]
        )
    for stream in STREAMS:
        database.execute(f"CREATE VIEW {stream} AS {transpile_view(stream)}")
    result = database.execute(transpile_view(view))
    column_names = [name for name, *_ in result.description]
    return [dict(zip(column_names, row, strict=True)) for row in result.fetchall()]


def test_committed_schemas_match_the_row_types():
    committed = {path: path.read_text() for path in (BIGQUERY_DIRECTORY / "tables").iterdir()}
    assert committed == dict(generate_schemas()), "run `make generate`"


@pytest.mark.integration
@pytest.mark.parametrize("stream", STREAMS)
def test_rows_match_the_table_schema_and_the_view_deduplicates_them(rows, stream, tmp_path):
    assert rows[stream]
    for row in rows[stream]:
        assert_row_matches_schema(row, load_schema(stream))
    rows = {name: stream_rows[:300] for name, stream_rows in rows.items()}
    view_rows = query_view({name: 2 * stream_rows for name, stream_rows in rows.items()}, stream, tmp_path)
    assert sorted(row["row_id"] for row in view_rows) == sorted({row["row_id"] for row in rows[stream]})


@pytest.mark.integration
def test_aggregates_view_selects_the_latest_revision(rows, tmp_path):
    first = rows["aggregates"][0]
    revisions = [first | {"revision": revision, "row_id": str(revision)} for revision in (1, 12, 3)]
    view_rows = query_view(rows | {"aggregates": revisions}, "aggregates", tmp_path)
    assert [row["row_id"] for row in view_rows] == ["12"]


@pytest.mark.integration
def test_no_outcome_view_excludes_activations_that_joined_later(rows, tmp_path):
    expired = rows["no_outcome"][:2]
    view_rows = query_view(rows | {"no_outcome": expired, "joined": expired[:1]}, "no_outcome", tmp_path)
    assert [row["row_id"] for row in view_rows] == [expired[1]["row_id"]]


@pytest.mark.integration
def test_bad_scores_view_links_each_failed_verdict_to_its_trace(rows, tmp_path):
    failed_verdicts = [row for row in rows["verdicts"] if not row["passed"]]
    view_rows = query_view(rows, "bad_scores", tmp_path)
    assert sorted(row["trace_url"] for row in view_rows) == sorted(
        f"https://traces/{row['trace_id']}" for row in failed_verdicts
    )
