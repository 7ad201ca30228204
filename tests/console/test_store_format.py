"""The store's schema, and the migration of a released format 1 store. The fixture's labels are scripted."""

import gzip
import json
import re
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Barrier

import pytest

from afterword.console import store as store_module
from afterword.console.cases import export_cases, list_confirmed_cases
from afterword.console.ingest import insert_rows
from afterword.console.review import cluster_failures, compute_case_id, get_review_queue
from afterword.console.store import DATABASE_FILE_NAME, FORMAT_VERSION, open_database
from afterword.errors import AfterwordError
from tests.support.console import build_verdict

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format-1" / "console"
MANIFEST = json.loads((FIXTURE_DIRECTORY / "manifest.json").read_text())
PINNED_SCHEMA = Path(__file__).with_name("format-2-schema.txt").read_text().splitlines()
RENAMED_TABLES = {
    "tallies": "hourly_counts",
    "clusters": "review_queue",
    "erased": "erased_sessions",
    "loaded": "loaded_replay",
}
# Opens the store in argv[1], and sends itself SIGKILL before the first statement that contains argv[2].
KILLED_MIGRATION_SCRIPT = """
import os, pathlib, signal, sqlite3, sys
from afterword.console.store import open_database

def connect(*args, connect=sqlite3.connect, **options):
    connection = connect(*args, **options)
    connection.execute("PRAGMA cache_size = 1")  # Makes uncommitted pages spill to the disk.
    connection.set_trace_callback(lambda sql: sys.argv[2] in sql and os.kill(os.getpid(), signal.SIGKILL))
    return connection

sqlite3.connect = connect
with open_database(pathlib.Path(sys.argv[1])):
    pass
"""


@pytest.fixture
def released_path(tmp_path):
    """Return the path of a copy, in `tmp_path`, of the format 1 database."""
    path = tmp_path / DATABASE_FILE_NAME
    path.write_bytes(gzip.decompress((FIXTURE_DIRECTORY / "console.db.gz").read_bytes()))
    return path


def dump_database(path):
    """Return the format version, schema and rows by table of the database at `path`, without migrating it.

    The schema is the sorted SQL statements, without comments, identifier quotes and extra whitespace.
    """
    with closing(sqlite3.connect(path)) as connection:
        [[version]] = connection.execute("PRAGMA user_version")
        objects = connection.execute(
            "SELECT type, name, sql FROM sqlite_master WHERE sql NOT NULL"
        ).fetchall()
        schema = sorted(" ".join(re.sub(r'--.*|"', "", sql).split()) for _, _, sql in objects)
        tables = {
            name: connection.execute(f"SELECT * FROM {name} NOT INDEXED").fetchall()
            for object_type, name, _ in objects
            if object_type == "table"
        }
    return version, schema, tables


def assert_migrated(path, released_tables):
    """Assert that the database at `path` has the format 2 schema, and exactly the rows `released_tables`."""
    expected_tables = {RENAMED_TABLES.get(name, name): rows for name, rows in released_tables.items()}
    assert dump_database(path) == (2, PINNED_SCHEMA, expected_tables)


def test_new_store_has_the_pinned_format_2_schema(store, tmp_path):
    """A failure means that the format has changed: increment `FORMAT_VERSION` and add a migration."""
    version, schema, _ = dump_database(tmp_path / DATABASE_FILE_NAME)
    assert (version, schema) == (2, PINNED_SCHEMA)
    assert store.execute("PRAGMA journal_mode").fetchone() == ("wal",)


def test_migration_preserves_every_row_of_every_table(released_path):
    version, _, tables = dump_database(released_path)
    assert (version, {name: len(rows) for name, rows in tables.items()}) == (1, MANIFEST["row_counts"])
    with open_database(released_path.parent) as store:
        assert store.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert_migrated(released_path, tables)


def test_migration_preserves_labels_cases_and_rejections(released_path):
    with open_database(released_path.parent) as store:
        label_counts = Counter(
            f"{'seen' if queue_day is None else 'blind'} {label or 'unlabelled'}"
            for queue_day, label in store.execute("SELECT queue_day, human_label FROM labels")
        )
        assert label_counts == MANIFEST["label_counts"]
        assert export_cases(store, None) == (FIXTURE_DIRECTORY / "cases.jsonl").read_bytes()
        rejected_ids = {case_id for [case_id] in store.execute("SELECT id FROM cases WHERE body IS NULL")}
        assert rejected_ids == set(MANIFEST["rejected_case_ids"])

        assert cluster_failures(store).queued_count == MANIFEST["row_counts"]["clusters"]
        queued_ids = {compute_case_id(failure) for failure, _ in get_review_queue(store)}
        assert queued_ids.isdisjoint(rejected_ids | {case.id for case in list_confirmed_cases(store)})


def test_pages_render_a_migrated_store(released_path, get_page_text):
    assert "Totals by scorer" in get_page_text("/", days=0)
    with open_database(released_path.parent) as store:
        cases, [(queued_failure, _), *_] = list_confirmed_cases(store), get_review_queue(store)
        labels = store.execute(
            """SELECT trace_id, labels.scorer, human_label, queue_day FROM labels JOIN rows USING (row_id)
               WHERE human_label NOT NULL"""
        ).fetchall()
    assert len(labels) == MANIFEST["row_counts"]["labels"] - MANIFEST["label_counts"]["blind unlabelled"]
    for trace_id, scorer, label, queue_day in labels:
        expected_text = "Not blind" if queue_day is None else f"Labelled blind: {label}"
        assert expected_text in get_page_text("/trace", id=trace_id)
        assert "Nothing here" not in get_page_text("/rows", scorer=scorer)
    cases_text = get_page_text("/cases")
    assert [case.id in cases_text for case in cases] == [True] * 3
    assert queued_failure.transcript.user_text in get_page_text("/review")
    assert "Nothing here" not in get_page_text("/rows")
    assert "Kappa" in get_page_text("/calibration")
    assert "Does this pass the rubric" in get_page_text("/label")
    assert "has been erased" in get_page_text("/trace", id=MANIFEST["erased_session"])


def test_migrating_connection_is_transactional_and_counts_new_rows(released_path):
    query = "SELECT sum(row_count) FROM hourly_counts"
    with open_database(released_path.parent) as store:
        [[initial_count]] = store.execute(query)
        insert_rows(store, [build_verdict(1), build_verdict(2, session_id=MANIFEST["erased_session"])])
        assert store.execute(query).fetchone() == (initial_count + 1,)
        store.rollback()
        assert store.execute(query).fetchone() == (initial_count,)


@pytest.mark.parametrize("statement", ["ALTER TABLE cases", "COMMIT"])
def test_kill_during_migration_leaves_the_original(released_path, statement):
    _, _, tables = original = dump_database(released_path)
    command = [sys.executable, "-c", KILLED_MIGRATION_SCRIPT, released_path.parent, statement]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert dump_database(released_path) == original
    with open_database(released_path.parent):
        assert_migrated(released_path, tables)


def test_error_during_migration_leaves_the_original(released_path):
    with closing(sqlite3.connect(released_path)) as connection:
        connection.execute("CREATE TABLE loaded_replay (conflict)")
    original = dump_database(released_path)
    with pytest.raises(AfterwordError, match="loaded_replay"), open_database(released_path.parent):
        pass
    assert dump_database(released_path) == original


def test_concurrent_connections_migrate_once(released_path, monkeypatch):
    _, _, tables = dump_database(released_path)
    barrier, upgrade_schema = Barrier(2, timeout=30), store_module._upgrade_schema

    def upgrade_after_both_read_version(*args):
        barrier.wait()
        upgrade_schema(*args)

    def count_cases(directory):
        with open_database(directory) as store:
            return len(list_confirmed_cases(store))

    monkeypatch.setattr(store_module, "_upgrade_schema", upgrade_after_both_read_version)
    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(count_cases, [released_path.parent] * 2)) == [3, 3]
    assert_migrated(released_path, tables)


@pytest.mark.parametrize("version", [FORMAT_VERSION + 1, 99])
def test_later_format_is_rejected_and_not_modified(store, tmp_path, version):
    store.execute(f"PRAGMA user_version = {version}")
    original = dump_database(tmp_path / DATABASE_FILE_NAME)
    with (
        pytest.raises(AfterwordError, match=f"format {version}, .*upgrade Afterword"),
        open_database(tmp_path),
    ):
        pass
    assert dump_database(tmp_path / DATABASE_FILE_NAME) == original
