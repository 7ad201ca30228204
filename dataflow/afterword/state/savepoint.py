"""Copies a stopped service's state to a directory or a bucket, and restores it at any process count.

Each process saves and restores by itself, so none needs its peers to be running.
"""

import gzip
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Any, Final, Protocol

import msgspec
from google.cloud.storage import Blob, Client
from msgspec import Struct, field
from msgspec.structs import replace

from afterword.clock import now_ms
from afterword.errors import AfterwordError
from afterword.model.cluster import Cluster
from afterword.state.database import RocksDatabase, get_prefix_end
from afterword.state.directory import FORMAT_1_DATABASE, StateDirectory, sync_path, verify_compatibility
from afterword.state.files import (
    BatchJournalFile,
    DailySpend,
    OpenBatch,
    StateManifest,
    read_journal,
    read_json_file,
    write_json_file,
)
from afterword.state.migrations.format_1_directory import Format1Database, import_shards, list_shards
from afterword.state.migrations.format_1_keys import get_shard_prefix
from afterword.state.repartition import Entry, StateImporter

_CHUNK_BYTES: Final = 1 << 20
_END_OF_CHUNKS: Final = bytes(4)


class _PartMetadata(Struct):
    """`process-<n>.json`. It is written last, so it shows that the process's data files are complete."""

    manifest: StateManifest = field(name="format")
    spend: DailySpend = field(default_factory=DailySpend)
    journal: BatchJournalFile = field(default_factory=BatchJournalFile)


class _File(Protocol):
    """The methods that a local path and a Cloud Storage blob share."""

    def exists(self) -> bool: ...

    def open(self, mode: str, /) -> IO[Any]: ...


class Savepoint:
    """The savepoint at `location`, a directory or a `gs://` prefix, with one part for each process.

    A part's entries are in `process-<n>.gz`, or in format 1 in one `shard-<n>.gz` for each of its shards.
    """

    def __init__(self, location: str) -> None:
        if "://" in location and not re.match(r"gs://[^/]", location):
            raise AfterwordError(f"{location} is neither a directory nor a gs:// location")
        self._location = location.rstrip("/")
        self._bucket_client = Client() if location.startswith("gs://") else None

    def save(self, state: StateDirectory, cluster: Cluster) -> None:
        """Write this process's part in the format of `state`, so that its release can restore it too.

        Raises `AfterwordError` if `state` was not stopped cleanly, or if the location is already used.
        """
        if not state.manifest.is_stopped:
            # A start on this release would migrate the directory, and leave nothing to roll back to.
            service = "the previous release" if state.needs_migration else "the service"
            raise AfterwordError(
                f"{state.path} was not stopped cleanly: start {service}, and stop it with SIGTERM"
            )
        metadata_file = self._get_file(f"process-{cluster.index}.json")
        if metadata_file.exists():
            raise AfterwordError(f"{self._location} already holds a savepoint: choose a new location")
        for process_index in range(cluster.size):
            if (part := self._read_part(process_index)) and part.manifest.runs != state.manifest.runs:
                raise AfterwordError(f"{self._location} holds parts of another stop: choose a new location")
        if not self._bucket_client:
            Path(self._location).mkdir(parents=True, exist_ok=True)

        if state.needs_migration:
            with closing(Format1Database(state.path)) as database:
                for shard_index in list_shards(cluster.index, cluster.size):
                    prefix = get_shard_prefix(shard_index)
                    self._write_entries(
                        f"shard-{shard_index}.gz", database.scan(prefix, get_prefix_end(prefix))
                    )
        else:
            self._write_entries(f"process-{cluster.index}.gz", state.database.scan(b"", get_prefix_end(b"")))
        self._sync_files()
        spend = read_json_file(state.spend_file, DailySpend) or DailySpend()
        metadata = _PartMetadata(state.manifest, spend, read_journal(state.journal_file))
        with metadata_file.open("wb") as file:
            file.write(msgspec.json.encode(metadata))
        self._sync_files()

    def restore(
        self,
        state: StateDirectory,
        cluster: Cluster,
        rewound: bool,
        load_bad_labels: Callable[[], frozenset[str] | None] = frozenset,
    ) -> None:
        """Fill the empty `state` with the keys, spend and open batches that its process of `cluster` owns.

        `rewound` means that the service has published rows since the savepoint. `load_bad_labels` returns the
        `bad_labels` of `migrate_directory`, and is called only for format 1. Raises `AfterwordError` if the
        savepoint is incomplete, damaged or incompatible.
        """
        if state.has_state():
            raise AfterwordError(f"{state.path} already holds state: restore into an empty directory")
        parts = self._read_all_parts()
        for part in parts:
            verify_compatibility(part.manifest, state.manifest, self._location)
        bad_labels = load_bad_labels() if any(part.manifest.version == 1 for part in parts) else frozenset()
        with state.guard_restore():
            importer = StateImporter(state.database, cluster, state.manifest.window_s * 1000)
            for process_index, part in enumerate(parts):
                if part.manifest.version == 1:
                    saved_shards = list_shards(process_index, len(parts))
                    shards = [
                        index for index in list_shards(cluster.index, cluster.size) if index in saved_shards
                    ]
                    self._import_format_1_shards(shards, importer, state, bad_labels)
                else:
                    for chunk in self._read_chunks(f"process-{process_index}.gz"):
                        importer.import_entries(chunk.items(), source_index=process_index)
            importer.finish()

            day, fraction = max(part.spend.day for part in parts), cluster.local_shard_fraction
            spent_usd = sum(part.spend.usd for part in parts if part.spend.day == day)
            write_json_file(state.spend_file, DailySpend(day, spent_usd * fraction))
            if batches := _merge_open_batches(parts, fraction):
                write_json_file(state.journal_file, BatchJournalFile(batches=batches))
            state.update_manifest(
                runs=parts[0].manifest.runs,
                # A window gets a few revisions a second at most, so no published one can be this high.
                first_revision=now_ms() if rewound else parts[0].manifest.first_revision,
                is_stopped=True,
                complete_ms=min(part.manifest.complete_ms for part in parts),
            )

    def _import_format_1_shards(
        self,
        shard_indexes: list[int],
        importer: StateImporter,
        state: StateDirectory,
        bad_labels: frozenset[str] | None,
    ) -> None:
        """Convert shards for `importer`, one at a time, through a temporary database for random access."""
        for shard_index in shard_indexes:
            with closing(RocksDatabase(state.path / FORMAT_1_DATABASE)) as database:
                for chunk in self._read_chunks(f"shard-{shard_index}.gz"):
                    database.write({**chunk})
                import_shards(database, [shard_index], importer, state, bad_labels)
            state.remove_format_1_files()

    def _read_all_parts(self) -> list[_PartMetadata]:
        """Return the metadata of every process. Raises if any is missing or is from another stop."""
        if not (first_part := self._read_part(0)):
            raise AfterwordError(f"{self._location} holds no savepoint, or lacks the part of process 0")
        parts = [first_part]
        for process_index in range(1, first_part.manifest.processes):
            part = self._read_part(process_index)
            if not part or part.manifest.runs != first_part.manifest.runs:
                raise AfterwordError(
                    f"{self._location} lacks the part of process {process_index}: save it there too"
                )
            parts.append(part)
        return parts

    def _read_part(self, process_index: int) -> _PartMetadata | None:
        """Return the metadata of a process's part, or None if it has not been saved.

        Raises `AfterwordError` if it is damaged.
        """
        file_name = f"process-{process_index}.json"
        if not (metadata_file := self._get_file(file_name)).exists():
            return None
        try:
            with metadata_file.open("rb") as file:
                return msgspec.json.decode(file.read(), type=_PartMetadata)
        except msgspec.DecodeError as error:
            raise AfterwordError(f"{self._location}/{file_name} is damaged: {error}") from None

    def _write_entries(self, file_name: str, entries: Iterable[Entry]) -> None:
        """Write `entries` as a gzip stream of MessagePack maps, each preceded by its length."""
        with self._get_file(file_name).open("wb") as raw, gzip.open(raw, "wb", compresslevel=1) as file:
            for chunk in _split_into_chunks(entries):
                data = msgspec.msgpack.encode(chunk)
                file.write(len(data).to_bytes(4) + data)
            file.write(_END_OF_CHUNKS)

    def _read_chunks(self, file_name: str) -> Iterator[dict[bytes, bytes]]:
        """Yield the maps that `_write_entries` wrote. Raises `AfterwordError` if the file is damaged."""
        try:
            with self._get_file(file_name).open("rb") as raw, gzip.open(raw, "rb") as file:
                while (length := file.read(4)) != _END_OF_CHUNKS:
                    yield msgspec.msgpack.decode(file.read(int.from_bytes(length)), type=dict[bytes, bytes])
                file.read()  # gzip verifies its checksum at the end of the stream.
        except (FileNotFoundError, gzip.BadGzipFile, zlib.error, EOFError, msgspec.DecodeError) as error:
            raise AfterwordError(f"{self._location}/{file_name} is damaged: {error}") from None

    def _sync_files(self) -> None:
        """Block until a local savepoint's files are on disk. A blob is durable once it is closed."""
        if not self._bucket_client:
            for path in [*Path(self._location).glob("*.*"), Path(self._location)]:
                sync_path(path)

    def _get_file(self, file_name: str) -> _File:
        uri = f"{self._location}/{file_name}"
        file: _File = Blob.from_uri(uri, self._bucket_client) if self._bucket_client else Path(uri)
        return file


def _split_into_chunks(entries: Iterable[Entry]) -> Iterator[dict[bytes, bytes]]:
    """Yield `entries` in maps of about `_CHUNK_BYTES`."""
    chunk, chunk_bytes = {}, 0
    for key, value in entries:
        chunk[key] = value
        chunk_bytes += len(key) + len(value)
        if chunk_bytes >= _CHUNK_BYTES:
            yield chunk
            chunk, chunk_bytes = {}, 0
    if chunk:
        yield chunk


def _merge_open_batches(parts: list[_PartMetadata], local_fraction: float) -> list[OpenBatch]:
    """Return the open batches of all `parts`, each with `local_fraction` of its unpaid cost.

    A batch's tasks can be routed to any process, so every process gets every batch.
    """
    batches_by_key: dict[str, OpenBatch] = {}
    for part in parts:
        for batch in part.journal.batches:
            merged = batches_by_key.setdefault(batch.key, replace(batch, unpaid_fraction=0.0))
            merged.id = merged.id or batch.id
            if batch.key != part.spend.last_batch:
                merged.unpaid_fraction += batch.unpaid_fraction * local_fraction
    return sorted(batches_by_key.values(), key=lambda batch: batch.sent_ms)
