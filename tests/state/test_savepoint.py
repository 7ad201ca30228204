"""Savepoints move the state to any process count, and an incomplete directory or savepoint is refused."""

import itertools
from collections import Counter
from contextlib import ExitStack

import msgspec
import pytest
from gcp_storage_emulator.server import create_server

from afterword.errors import AfterwordError
from afterword.join.state import RescanState
from afterword.model.cluster import Cluster
from afterword.model.output import OutputBatch
from afterword.state import keys
from afterword.state.repartition import StateImporter
from afterword.state.savepoint import Savepoint
from tests.simulation.database import InMemoryDatabase
from tests.simulation.service import SimulatedService
from tests.simulation.traffic import UnreliableProvider, assert_equivalent_rows, generate_traffic
from tests.state.directories import ClusterDirectories
from tests.state.format_1 import Format1Fixture
from tests.support.command import get_error_line
from tests.support.emulator import find_free_port
from tests.support.inputs import build_outcome, build_start

HOUR_S = 3600
ENTITY_KEYS = [f"{index:04x}" for index in range(64)]
TRAFFIC_DURATION_S = 6 * HOUR_S
TRAFFIC_OPTIONS = {
    "epoch_s": 300,
    "deadline_s": 2 * HOUR_S,
    "settle_s": 600,
    "judge_one_turn": True,
    "judge_retry_s": 24 * HOUR_S,
    "config": """
        outcomes = { bad = ["reopened"], horizon_s = 3600 }
        rubrics.conversation = { judges = "session", criteria = "The user's problem is solved." }
    """,
}


def create_waiting_state(root, process_count=1):
    """Return a stopped service and its directories, with an activation waiting for each of `ENTITY_KEYS`."""
    directories = ClusterDirectories(root, process_count)
    with SimulatedService(root) as service, directories.attach(service):
        service.start().publish([build_start(0, key=key) for key in ENTITY_KEYS])
        service.advance(30)
    return service, directories


def assert_all_join(service, directories):
    """Assert that `service`, resumed from `directories`, joins an outcome to every waiting activation."""
    with service, directories.attach(service):
        service.start().publish([build_outcome(service.now_s, key=key) for key in ENTITY_KEYS])
        assert sorted(row["entity_key"] for row in service.advance(30)["joined"]) == ENTITY_KEYS


def rescale(directories, root, process_count, location=None):
    """Save `directories`, and return those of `process_count` processes that are restored from them."""
    directories.run_on_all("savepoint", location or root / "savepoint")
    restored = ClusterDirectories(root, process_count, **directories.settings)
    restored.run_on_all("restore", location or root / "savepoint")
    return restored


def summarize_state(directories):
    """Return the totals of the derived counters and of the unsent rows, over all processes."""
    totals = Counter()
    for entries in map(directories.read_entries, range(len(directories.paths))):
        for key in (keys.WAITING_COUNT, keys.SAMPLED_SESSION_COUNT):
            totals[key.name] += msgspec.msgpack.decode(entries.get(key.prefix, b"\0"))
        if data := entries.get(keys.QUEUE_METADATA.prefix):
            totals.update(
                msgspec.msgpack.decode(data, type=keys.QUEUE_METADATA.record_type).pending_by_window
            )
        for key in keys.OUTBOXES.values():
            outbox = msgspec.msgpack.decode(entries.get(key.prefix, b"\x90"), type=OutputBatch)
            totals.update(
                line for blocks in outbox.encoded_rows.values() for line in b"".join(blocks).splitlines()
            )
            totals.update(outbox.row_counts)
            totals.update(outbox.counters.dispositions)
            totals.update(outbox.counters.results)
    return totals


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 30))]
)
def test_savepoints_through_any_process_counts_change_no_row(tmp_path, request, seed):
    seed += request.config.getoption("--seed")

    def create_service(name):
        service = SimulatedService(
            tmp_path / name, seed=seed, provider=UnreliableProvider(seed), **TRAFFIC_OPTIONS
        )
        for timed_input in generate_traffic(seed, activation_count=100, duration_s=TRAFFIC_DURATION_S):
            service.publish([timed_input.record], at_s=timed_input.time_s)
        return service

    end_s = TRAFFIC_DURATION_S + 8 * HOUR_S
    with create_service("uninterrupted") as service:
        expected_rows = service.start().advance(end_s)

    with create_service("rescaled") as service:
        random = service.random
        directories = ClusterDirectories(tmp_path / "first", random.randint(1, 3))
        # The shortest run stops before it has a watermark, with spilled updates.
        for run_index, duration_s in enumerate(random.sample([300, HOUR_S, 2 * HOUR_S, 3 * HOUR_S], 4)):
            service.provider.is_available = run_index % 2 == 1
            with directories.attach(service):
                service.start().advance(duration_s)
            expected_totals = summarize_state(directories)
            directories = rescale(directories, tmp_path / str(run_index), random.choice([1, 2, 3, 5]))
            assert summarize_state(directories) == expected_totals
        with directories.attach(service):
            service.start().advance(end_s - service.now_s)
    assert expected_rows["verdicts"]
    assert_equivalent_rows(service.rows, expected_rows)


def test_every_collection_survives_a_savepoint(tmp_path):
    fixture = Format1Fixture("single-stopped")
    directories = fixture.restore_savepoint(tmp_path, 3)
    stored_keys = [key for index in range(3) for key in directories.read_entries(index)]
    empty_collections = {
        key for key in keys.ALL_KEYS if not any(stored.startswith(key.prefix) for stored in stored_keys)
    }
    assert empty_collections <= {*keys.GENERATIONS.values(), *keys.OUTBOXES.values()}
    fixture.assert_oracle_holds(rescale(directories, tmp_path / "rescaled", 2))


@pytest.mark.parametrize(("next_trace_ids", "expected"), [((None, None), None), (("m", None), "")])
def test_unfinished_rescan_restarts_on_every_process(next_trace_ids, expected):
    for process_index in range(3):
        importer = StateImporter(
            database := InMemoryDatabase(), Cluster(("a", "b", "c"), process_index), 1000
        )
        for source_index, next_trace_id in enumerate(next_trace_ids):
            entry = keys.RESCAN.prefix, msgspec.msgpack.encode(RescanState(5000, next_trace_id))
            importer.import_entries([entry], source_index)
        importer.finish()
        assert database.get_many([keys.RESCAN.prefix]) == [
            msgspec.msgpack.encode(RescanState(5000, expected))
        ]


def test_importer_buffers_a_bounded_number_of_bytes():
    importer = StateImporter(database := InMemoryDatabase(), Cluster(), 1000)
    transcript_keys = [keys.TRANSCRIPTS.prefix + b"0/%d" % index for index in range(20)]
    importer.import_entries(zip(transcript_keys, itertools.repeat(bytes(1 << 20))), source_index=0)
    assert database.get_many(transcript_keys).count(None) <= 4


def test_key_that_no_operator_claims_is_refused_at_start_and_by_restore(tmp_path):
    _, directories = create_waiting_state(tmp_path)
    message = "keys under 'join/unknown', which no operator of this release reads"
    with directories.open() as state:
        state.database.write({b"join/unknown/x": b"\x01"})
        Savepoint(str(tmp_path / "saved")).save(state, Cluster())
    with pytest.raises(AfterwordError, match=message):
        directories.read_entries()
    restored = ClusterDirectories(tmp_path / "new")
    assert message in get_error_line(restored.run_command("restore", tmp_path / "saved"))


def test_other_process_count_is_refused_with_the_remedy(tmp_path):
    create_waiting_state(tmp_path)
    with pytest.raises(AfterwordError, match="run `afterword savepoint` at the old count"):
        ClusterDirectories(tmp_path, 2).read_entries()


@pytest.mark.parametrize("file_name", ["rocksdb/CURRENT", "snapshots/part-0.sqlite3", "format.json"])
def test_directory_that_has_lost_a_file_is_refused(tmp_path, file_name):
    _, directories = create_waiting_state(tmp_path)
    (directories.paths[0] / file_name).unlink()
    with pytest.raises(AfterwordError, match=f"lacks {file_name}"):
        directories.read_entries()


def test_savepoint_is_saved_to_and_restored_from_a_bucket(tmp_path, monkeypatch):
    port = find_free_port()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    service, directories = create_waiting_state(tmp_path, 2)
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="backups")
    server.start()
    with ExitStack() as stack:
        stack.callback(server.stop)
        assert "gs://absent/x" in get_error_line(directories.run_command("savepoint", "gs://absent/x"))
        restored = rescale(directories, tmp_path / "new", 3, "gs://backups/monday")
    assert_all_join(service, restored)


def test_incomplete_or_damaged_savepoint_is_refused(tmp_path):
    service, directories = create_waiting_state(tmp_path, 2)
    location, restored = tmp_path / "saved", ClusterDirectories(tmp_path / "new")
    assert directories.run_command("savepoint", location).returncode == 0
    assert "already holds a savepoint" in get_error_line(directories.run_command("savepoint", location))
    assert "already holds state" in get_error_line(directories.run_command("restore", location))
    assert "lacks the part of process 1" in get_error_line(restored.run_command("restore", location))

    assert directories.run_command("savepoint", location, index=1).returncode == 0
    data = (location / "process-1.gz").read_bytes()
    (location / "process-1.gz").write_bytes(data[:-9])
    assert "process-1.gz is damaged" in get_error_line(restored.run_command("restore", location))
    with pytest.raises(AfterwordError, match="did not finish"):
        restored.read_entries()

    (location / "process-1.gz").write_bytes(data)
    restored.run_on_all("restore", location)
    assert_all_join(service, restored)
