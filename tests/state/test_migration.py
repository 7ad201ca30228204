"""Data in format 1 is migrated, and then gives the rows that the release which wrote it gave."""

import itertools
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import msgspec
import pytest

from afterword.errors import AfterwordError
from afterword.model.cluster import SINGLE_PROCESS, Cluster
from afterword.state import directory, repartition
from afterword.state.database import RocksDatabase
from afterword.state.directory import inspect_state
from afterword.state.redrive_message import RedriveMessage
from tests.simulation.process import REDRIVE_SUBSCRIPTION
from tests.simulation.service import SimulatedService
from tests.state.directories import ClusterDirectories
from tests.state.format_1 import FIXTURES_DIRECTORY, Format1Fixture, extract_archive
from tests.support import spans
from tests.support.command import get_error_line
from tests.support.inputs import OtlpRequest, build_outcome, build_turn_outcome
from tests.support.rows import filter_outcome_aggregates, get_final_aggregates

STOPPED_FIXTURES = ("single-stopped", "cluster-stopped", "open-batch")
BATCH_REQUEST_COST_USD = 0.00005


def read_files(path):
    """Return the contents of the files under `path`, without SQLite's index, which a reader rebuilds."""
    return {
        file.relative_to(path): file.read_bytes()
        for file in path.rglob("*")
        if file.is_file() and not file.name.endswith("-shm")
    }


def get_format_version(path):
    return json.loads((path / "format.json").read_text())["version"]


def read_spend_usd(directories):
    return sum(json.loads((path / "spend.json").read_text())["usd"] for path in directories.paths)


def inspect_directory(fixture, path, cluster=SINGLE_PROCESS):
    return list(inspect_state(path, cluster, fixture.settings["agent_id"], fixture.settings["window_s"]))


@contextmanager
def intercept_disk_writes(callback):
    """Call `callback` before each operation of a migration or restore that changes the disk."""

    def wrap(function):
        def call_after_callback(*args, **kwargs):
            callback()
            return function(*args, **kwargs)

        return call_after_callback

    with ExitStack() as stack:
        stack.enter_context(patch.object(repartition, "_MAX_BUFFERED_BYTES", 40_000))
        for owner, name in (
            (RocksDatabase, "write"),
            (directory, "write_json_file"),
            (Path, "replace"),
            (directory, "sync_path"),
            (shutil, "rmtree"),
        ):
            stack.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
        yield


@pytest.mark.parametrize("name", [*STOPPED_FIXTURES, "single-killed"])
def test_migrated_directory_gives_the_released_rows(tmp_path, name):
    fixture = Format1Fixture(name)
    directories = fixture.extract_directories(tmp_path)
    counters = fixture.assert_oracle_holds(directories)
    assert counters.disposition_counts["turn_repeated"] > 0
    for path in directories.paths:
        assert get_format_version(path) == 2
        assert not {"db", "recovery"} & {entry.name for entry in path.iterdir()}


@pytest.mark.parametrize("process_count", [1, 2, 3])
@pytest.mark.parametrize("name", STOPPED_FIXTURES)
def test_restored_savepoint_gives_the_released_rows(tmp_path, name, process_count):
    fixture = Format1Fixture(name)
    fixture.assert_oracle_holds(fixture.restore_savepoint(tmp_path, process_count))


@pytest.mark.parametrize("process_count", [None, 3], ids=["migrated", "restored"])
def test_open_batches_are_neither_submitted_nor_charged_twice(tmp_path, process_count):
    fixture = Format1Fixture("open-batch")
    original = fixture.extract_directories(tmp_path / "original")
    spent_usd = read_spend_usd(original)
    journal = json.loads((original.paths[0] / "batches.json").read_text())["batches"]
    paid_count = sum(len(batch["requests"]) for batch in journal if not batch["unpaid"])
    assert 0 < paid_count < sum(len(batch["requests"]) for batch in journal)

    directories = fixture.restore_savepoint(tmp_path, process_count) if process_count else original
    fixture.assert_oracle_holds(directories, phases=["resumed"])
    submitted_ids = [custom_id for prompts in fixture.judge.batches.values() for custom_id in prompts]
    assert len(submitted_ids) == len(set(submitted_ids))
    expected_usd = spent_usd + (len(submitted_ids) - paid_count) * BATCH_REQUEST_COST_USD
    assert read_spend_usd(directories) == pytest.approx(expected_usd)


def test_restore_of_label_scores_requires_the_config_file(tmp_path):
    fixture = Format1Fixture("single-stopped")
    savepoint = extract_archive(fixture.path / "savepoint.tar.gz", tmp_path / "savepoint")
    settings = {name: value for name, value in fixture.settings.items() if name != "config"}
    result = ClusterDirectories(tmp_path, **settings).run_command("restore", savepoint)
    assert "set AFTERWORD_CONFIG" in get_error_line(result)
    ClusterDirectories(tmp_path, **fixture.settings).run_on_all("restore", savepoint)


def test_savepoint_of_a_format_1_directory_stays_in_format_1(tmp_path):
    fixture = Format1Fixture("cluster-stopped")
    directories = fixture.extract_directories(tmp_path)
    originals = [read_files(path) for path in directories.paths]
    directories.run_on_all("savepoint", tmp_path / "saved")

    for path, original in zip(directories.paths, originals, strict=True):
        assert read_files(path).items() >= original.items()
    released = extract_archive(fixture.path / "savepoint.tar.gz", tmp_path / "released")
    assert read_files(tmp_path / "saved").keys() == read_files(released).keys()
    for file_name in ("process-0.json", "process-1.json"):
        assert (tmp_path / "saved" / file_name).read_bytes() == (released / file_name).read_bytes()
    actual = fixture.restore_savepoint(tmp_path / "actual", 1, tmp_path / "saved")
    assert actual.read_entries() == fixture.restore_savepoint(tmp_path / "expected", 1).read_entries()


def test_savepoint_of_a_partly_migrated_cluster_gives_the_released_rows(tmp_path):
    fixture = Format1Fixture("cluster-stopped")
    directories = fixture.extract_directories(tmp_path)
    with directories.open(1):
        pass
    directories.run_on_all("savepoint", tmp_path / "saved")
    fixture.assert_oracle_holds(fixture.restore_savepoint(tmp_path / "new", 3, tmp_path / "saved"))


def test_migration_survives_a_kill_before_every_disk_write(tmp_path):
    """A copy of the directory at some moment is what a SIGKILL at that moment would leave."""
    fixture, killed_copies = Format1Fixture("single-killed"), []
    directories = fixture.extract_directories(tmp_path)
    original = read_files(directories.paths[0])

    def copy_directory():
        killed_copies.append(ClusterDirectories(tmp_path / f"kill-{len(killed_copies)}", **fixture.settings))
        shutil.copytree(directories.paths[0], killed_copies[-1].paths[0])

    with intercept_disk_writes(copy_directory):
        expected_entries = directories.read_entries()
    versions = [get_format_version(killed.paths[0]) for killed in killed_copies]
    assert versions == sorted(versions)
    assert versions.count(1) > 5
    assert versions.count(2) > 2
    for killed, version in zip(killed_copies, versions, strict=True):
        if version == 1:
            assert read_files(killed.paths[0]).items() >= original.items()
        with intercept_disk_writes(lambda: None):
            assert killed.read_entries() == expected_entries
        assert not (killed.paths[0] / "db").exists()


def test_migration_survives_an_error_at_every_disk_write(tmp_path):
    fixture = Format1Fixture("single-killed")
    with intercept_disk_writes(lambda: None):
        expected_entries = fixture.extract_directories(tmp_path).read_entries()
    for failing_index in itertools.count():
        directories = fixture.extract_directories(tmp_path / str(failing_index))
        original, write_indexes = read_files(directories.paths[0]), itertools.count()

        def fail_once(failing_index=failing_index, write_indexes=write_indexes):
            if next(write_indexes) == failing_index:
                raise OSError("No space left on device")

        with intercept_disk_writes(fail_once):
            try:
                directories.read_entries()
                break
            except OSError:
                if get_format_version(directories.paths[0]) == 1:
                    assert read_files(directories.paths[0]).items() >= original.items()
            assert directories.read_entries() == expected_entries
    assert failing_index > 8


def test_interrupted_restore_is_refused_until_it_is_repeated(tmp_path):
    fixture, killed_copies = Format1Fixture("open-batch"), []
    savepoint = extract_archive(fixture.path / "savepoint.tar.gz", tmp_path / "savepoint")
    directories, write_indexes = ClusterDirectories(tmp_path, **fixture.settings), itertools.count()

    def copy_directory():
        is_started = (directories.paths[0] / "restore-in-progress").exists()
        # Every shard repeats the same writes, so a sample of them is enough until the journal is written.
        if is_started and (next(write_indexes) % 7 == 0 or (directories.paths[0] / "spend.json").exists()):
            killed_copies.append(
                ClusterDirectories(tmp_path / f"kill-{len(killed_copies)}", **fixture.settings)
            )
            shutil.copytree(directories.paths[0], killed_copies[-1].paths[0])

    with intercept_disk_writes(copy_directory):
        directories.run_on_all("restore", savepoint)
    assert len(killed_copies) > 8
    assert (killed_copies[-1].paths[0] / "format.json").exists()
    for killed in killed_copies:
        with pytest.raises(AfterwordError, match="did not finish: run `afterword restore` again"):
            killed.read_entries()
        with intercept_disk_writes(lambda: None):
            killed.run_on_all("restore", savepoint)
        assert killed.read_entries() == directories.read_entries()
        for file_name in ("format.json", "spend.json", "batches.json"):
            assert (killed.paths[0] / file_name).read_bytes() == (
                directories.paths[0] / file_name
            ).read_bytes()


def test_snapshot_of_an_uncommitted_epoch_is_ignored(tmp_path):
    fixture = Format1Fixture("single-killed")
    directories = fixture.extract_directories(tmp_path / "actual")
    with closing(sqlite3.connect(directories.paths[0] / "recovery/part-0.sqlite3")) as connection, connection:
        connection.execute(
            "INSERT INTO snaps (step_id, state_key, snap_epoch, ser_change) "
            "SELECT step_id, state_key, (SELECT max(worker_frontier) FROM fronts), x'00' FROM snaps"
        )
    assert directories.read_entries() == fixture.extract_directories(tmp_path / "expected").read_entries()


@pytest.mark.parametrize(
    ("writes", "message"),
    [
        (
            {b"03/join/unknown/x": b"\x01"},
            "keys under 'join/unknown', which no operator of this release reads",
        ),
        ({b"03/join/traces/x": b"\x01"}, "a format 1 record under 'join/traces' is damaged"),
        ({b"generation/03/join/": b"9999"}, "don't match, as join 3 is at generation 9999"),
    ],
)
def test_invalid_directory_is_refused_and_stays_in_format_1(tmp_path, writes, message):
    directories = Format1Fixture("single-killed").extract_directories(tmp_path)
    with closing(RocksDatabase(directories.paths[0] / "db")) as database:
        database.write(writes)
    original = read_files(directories.paths[0] / "db")
    with pytest.raises(AfterwordError, match=message):
        directories.read_entries()
    assert get_format_version(directories.paths[0]) == 1
    assert read_files(directories.paths[0] / "db") == original


def test_format_1_database_without_a_manifest_is_refused_and_kept(tmp_path):
    directories = Format1Fixture("single-stopped").extract_directories(tmp_path)
    (directories.paths[0] / "format.json").unlink()
    original = read_files(directories.paths[0])
    with pytest.raises(AfterwordError, match=r"lacks format\.json"):
        directories.read_entries()
    assert read_files(directories.paths[0]) == original


def test_directory_is_not_migrated_while_another_process_has_its_database_open(tmp_path):
    directories = Format1Fixture("single-stopped").extract_directories(tmp_path)
    script = (
        "import sys, rocksdict; database = rocksdict.Rdict(sys.argv[1], rocksdict.Options(raw_mode=True)); "
        "print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, directories.paths[0] / "db"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(AfterwordError, match="another process is using"):
            directories.read_entries()


def test_inspection_announces_the_migration_and_changes_nothing(tmp_path):
    fixture = Format1Fixture("single-killed")
    [path] = fixture.extract_directories(tmp_path).paths
    original = read_files(path)
    assert "is in format 1, and the next start migrates it to format 2" in inspect_directory(fixture, path)[0]
    assert read_files(path) == original


def test_inspection_reports_a_crashed_cluster(tmp_path):
    fixture = Format1Fixture("cluster-killed")
    directories = fixture.extract_directories(tmp_path)
    with pytest.raises(AfterwordError, match="process 1 is in format 1 and was not stopped cleanly"):
        inspect_directory(fixture, directories.paths[1], Cluster(("a:1", "b:1"), 1))
    error_line = get_error_line(directories.run_command("savepoint", tmp_path / "saved"))
    assert "not stopped cleanly: start the previous release" in error_line


def test_inspection_reports_too_little_space_for_the_migration(tmp_path, monkeypatch):
    fixture = Format1Fixture("single-stopped")
    [path] = fixture.extract_directories(tmp_path).paths
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(AfterwordError, match="needs 1 MiB, but only 0 MiB are free"):
        inspect_directory(fixture, path)


def test_minimal_savepoint_continues_under_another_judge(tmp_path):
    """In it, aa and a turn are queued for the judge, bb has failed it, cc is waiting, and a trace is open."""
    fixture_path = FIXTURES_DIRECTORY / "minimal"
    manifest = json.loads((fixture_path / "savepoint/process-0.json").read_text())["format"]
    error_row = json.loads((fixture_path / "judge_errors.jsonl").read_text())
    ten_years = dict.fromkeys(("deadline_s", "trace_timeout_s"), 3650 * 86_400)
    directories = ClusterDirectories(tmp_path, **ten_years)
    directories.run_on_all("restore", fixture_path / "savepoint")

    service = SimulatedService(tmp_path, start_ms=manifest["complete_ms"], **ten_years)
    with service, directories.attach(service):
        service.start().publish(
            [
                build_outcome(1, key="cc"),
                build_turn_outcome(1, "thumbs_down"),
                OtlpRequest(spans.encode_request(spans.build_trace()[-1])),
            ]
        )
        redrive = RedriveMessage(version=2, judge_retries=[(error_row["row_id"], error_row["session_id"])])
        service.get_subscription(REDRIVE_SUBSCRIPTION).publish(msgspec.msgpack.encode(redrive))
        rows = service.advance(60)
    assert (len(rows["verdicts"]), len(rows["failures"])) == (6, 5)
    outcome_verdicts = filter_outcome_aggregates(rows["verdicts"])
    assert sorted(row["entity_key"] for row in outcome_verdicts) == ["", "aa", "bb", "cc"]
    assert max(row["input_tokens"] for row in rows["verdicts"]) == 30
    assert max(row["transcript"]["final_text"] for row in rows["failures"]) == "It comes on Friday."
    windows = get_final_aggregates(filter_outcome_aggregates(rows["aggregates"])).values()
    assert {window["judge_model"]: window["joined"] for window in windows} == {
        "claude-haiku-5-5": 0,
        "offline": 4,
    }
