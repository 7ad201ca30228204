"""Migrates a state directory from format 1, whose files it only reads until the migration is committed."""

import logging
import pickle
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from heapq import merge
from itertools import takewhile
from pathlib import Path
from typing import Final, cast

import msgspec
import zstandard
from rocksdict import AccessType, Options, Rdict

from afterword.errors import AfterwordError
from afterword.model.cluster import Cluster
from afterword.state.database import Writes
from afterword.state.directory import FORMAT_1_DATABASE, FORMAT_1_SNAPSHOTS, FORMAT_VERSION, StateDirectory
from afterword.state.migrations import format_1_records as v1
from afterword.state.migrations.format_1_keys import (
    OPERATORS,
    SHARD_COUNT,
    DatabaseReader,
    ShardConverter,
    get_shard_prefix,
)
from afterword.state.repartition import Entry, StateImporter

# Bytewax resumes at the frontier of its last execution or, if that recorded none, where that one resumed.
_RESUME_EPOCH_QUERY: Final = """
    SELECT max(resume_epoch, coalesce((SELECT min(worker_frontier) FROM fronts WHERE ex_num = exs.ex_num), 0))
    FROM exs ORDER BY ex_num DESC LIMIT 1
"""
# With `max`, SQLite takes the other columns from the row that has the maximum.
_SNAPSHOTS_QUERY: Final = f"""
    SELECT state_key, ser_change, max(snap_epoch) FROM snaps
    WHERE step_id = ? AND snap_epoch < ({_RESUME_EPOCH_QUERY}) GROUP BY state_key
"""

_log = logging.getLogger(__name__)


def migrate_directory(state: StateDirectory, cluster: Cluster, bad_labels: frozenset[str] | None) -> None:
    """Convert `state` from format 1, and then delete the format 1 files. Blocks for the whole conversion.

    The manifest's replacement is the commit point: after a crash before it, the directory is still in
    format 1. Call it only if no process of `cluster` has a `find_migration_error`. `bad_labels` are the
    config's, for the pending `no_bad_outcome` scores, or None if there is no config file.
    """
    _log.info("migrating %s from format 1 to format %d", state.path, FORMAT_VERSION)
    started_s = time.monotonic()
    state.clear_database()
    importer = StateImporter(state.database, cluster, state.manifest.window_s * 1000)
    with closing(Format1Database(state.path)) as database:
        if not state.manifest.is_stopped:
            database.recover_last_commit()
        import_shards(database, list_shards(cluster.index, cluster.size), importer, state, bad_labels)
    importer.finish()
    state.update_manifest(version=FORMAT_VERSION, is_stopped=True)
    state.remove_format_1_files()
    _log.info("migrated %s in %.1f s", state.path, time.monotonic() - started_s)


def list_shards(process_index: int, process_count: int) -> range:
    """Return the indexes of a process's shards. Both formats route a key to the same process."""
    return range(process_index, SHARD_COUNT, process_count)


def import_shards(
    database: DatabaseReader,
    shard_indexes: Iterable[int],
    importer: StateImporter,
    state: StateDirectory,
    bad_labels: frozenset[str] | None,
) -> None:
    """Convert the shards `shard_indexes` of the format 1 `database`, and pass them to `importer`."""
    for shard_index in shard_indexes:
        converter = ShardConverter(
            database, shard_index, agent_id=state.manifest.agent_id, bad_labels=bad_labels
        )
        importer.import_entries(converter.convert_entries(), source_index=shard_index)


class Format1Database:
    """A read-only view of the database in a format 1 state directory."""

    def __init__(self, state_path: Path) -> None:
        self._state_path = state_path
        self._unapplied_writes: Writes = {}
        path = state_path / FORMAT_1_DATABASE
        try:
            self._db = Rdict(str(path), Options(raw_mode=True), access_type=AccessType.read_only())
        except Exception as error:  # RocksDB's errors have no type of their own.
            raise AfterwordError(f"cannot use {path}: {error}") from None

    def recover_last_commit(self) -> None:
        """Include the writes and outboxes of the last committed snapshots, as a format 1 restart would.

        It is for a single process only, since a cluster's snapshots are spread over all of its directories.
        """
        snapshots = _read_snapshots(self._state_path / FORMAT_1_SNAPSHOTS / "part-0.sqlite3")
        for shard_index in range(SHARD_COUNT):
            for operator in OPERATORS:
                prefix = get_shard_prefix(shard_index) + f"{operator}/".encode()
                generation, committed_generation = int(self.get_many([b"generation/" + prefix])[0] or 0), 0
                if snapshot := snapshots.get((shard_index, operator)):
                    # The database's outbox, if it has one, is from an earlier stop and has been sent.
                    self._unapplied_writes[prefix] = bytes(snapshot.outbox)
                    committed_generation = snapshot.write_set.generation
                    if snapshot.write_set.writes and committed_generation == generation + 1:
                        self._unapplied_writes |= snapshot.write_set.writes
                        generation += 1
                if generation != committed_generation:
                    raise AfterwordError(
                        f"the database and the snapshots in {self._state_path} don't match, as {operator} "
                        f"{shard_index} is at generation {generation} and {committed_generation}: "
                        "empty the state directory, and `restore --rewound` a savepoint"
                    )

    def get_many(self, keys: list[bytes]) -> list[bytes | None]:
        """Return the value of each of `keys`, or None where there is none."""
        stored = cast(list[bytes | None], self._db.get(keys))  # type: ignore[arg-type]
        return [self._unapplied_writes.get(key, value) for key, value in zip(keys, stored, strict=True)]

    def scan(self, start: bytes, stop: bytes) -> Iterator[Entry]:
        """Return the entries from `start` up to but excluding `stop`, in key order."""
        writes = self._unapplied_writes
        stored = takewhile(
            lambda entry: entry[0] < stop, cast(Iterator[Entry], self._db.items(from_key=start))
        )
        return merge(
            (entry for entry in stored if entry[0] not in writes),
            sorted((key, value) for key, value in writes.items() if value and start <= key < stop),
        )

    def close(self) -> None:
        """Release the database's files."""
        del self._db  # `Rdict.close` flushes, which fails on a read-only database.


def _read_snapshots(path: Path) -> dict[tuple[int, str], v1.OperatorSnapshot]:
    """Return the snapshots in `path` that Bytewax would resume from, by shard and operator."""
    snapshots = {}
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            for operator in OPERATORS:
                for state_key, pickled, _ in connection.execute(_SNAPSHOTS_QUERY, [f"afterword.{operator}"]):
                    data, shard_index = (
                        zstandard.decompress(pickle.loads(pickled)),
                        int(state_key.split("-")[0]),
                    )
                    snapshots[shard_index, operator] = msgspec.msgpack.decode(data, type=v1.OperatorSnapshot)
    except (sqlite3.Error, pickle.UnpicklingError, zstandard.ZstdError, msgspec.DecodeError) as error:
        raise AfterwordError(f"cannot use {path}: {error}") from None
    return snapshots
