"""The key-value store that holds a process's state."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final, Protocol, cast

from rocksdict import (
    AccessType,
    BlockBasedOptions,
    Cache,
    DBCompressionType,
    Options,
    Rdict,
    ReadOptions,
    WriteBatch,
)

from afterword.errors import AfterwordError

Writes = dict[bytes, bytes | None]
"""New values by key. None deletes the key."""

_MIB: Final = 1 << 20


class Database(Protocol):
    """An ordered map from bytes to bytes. All operators of a process share one, and so one memory budget."""

    def get_many(self, keys: list[bytes]) -> list[bytes | None]:
        """Return the value of each of `keys`, or None where there is none."""

    def scan(self, start: bytes, stop: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield the entries from `start` up to but excluding `stop`, in key order."""

    def write(self, writes: Writes) -> None:
        """Apply `writes` atomically. They survive a power loss after the next `sync`."""

    def sync(self) -> None:
        """Block until all earlier writes are on disk."""


def get_prefix_end(prefix: bytes) -> bytes:
    """Return a `stop` for `Database.scan` that is above every key with `prefix`."""
    return prefix + b"\xff"  # Neither UTF-8 nor a stored number begins with this byte.


def find_first_key(database: Database, prefix: bytes = b"") -> bytes | None:
    """Return the lowest key that begins with `prefix`, or None if there is none."""
    return next((key for key, _ in database.scan(prefix, get_prefix_end(prefix))), None)


class RocksDatabase:
    """A `Database` in a RocksDB directory, which it locks against other processes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_unsynced_writes = False
        with self._translate_errors():
            self._db = Rdict(str(path), _build_options(), access_type=AccessType.read_write())

    def get_many(self, keys: list[bytes]) -> list[bytes | None]:
        """Return the value of each of `keys`, or None where there is none."""
        return cast(list[bytes | None], self._db.get(keys))  # type: ignore[arg-type]

    def scan(self, start: bytes, stop: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield the entries from `start` up to but excluding `stop`, in key order."""
        # A generator keeps `options` alive. Once it is freed, rocksdict ignores the upper bound.
        options = ReadOptions()
        options.set_iterate_upper_bound(stop)
        yield from cast(Iterator[tuple[bytes, bytes]], self._db.items(from_key=start, read_opt=options))

    def write(self, writes: Writes) -> None:
        """Apply `writes` as one batch, without syncing the write-ahead log."""
        batch = WriteBatch(raw_mode=True)
        put, delete = batch.put, batch.delete
        for key, value in writes.items():
            if value is None:
                delete(key)
            else:
                put(key, value)
        with self._translate_errors():
            self._db.write(batch)
        self._has_unsynced_writes = True

    def sync(self) -> None:
        """Sync the write-ahead log, if anything has been written since the last call."""
        if self._has_unsynced_writes:
            with self._translate_errors():
                self._db.flush_wal(sync=True)
            self._has_unsynced_writes = False

    def close(self) -> None:
        """Release the directory. A failed flush is ignored, since the write-ahead log has everything."""
        with suppress(Exception):
            self._db.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Re-raise RocksDB's errors, which have no type of their own, as `AfterwordError`."""
        try:
            yield
        except Exception as error:
            if str(error).startswith(("IO error: lock", "IO error: While lock")):
                raise AfterwordError(f"another process is using {self._path.parent}: stop it first") from None
            raise AfterwordError(f"cannot use {self._path}: {error}") from None


def _build_options() -> Options:
    """Return RocksDB's options, which bound its memory and favour point lookups."""
    table_options = BlockBasedOptions()
    # Most reads look for a trace that is new, and a Bloom filter answers those without the disk.
    table_options.set_bloom_filter(10, False)
    table_options.set_block_cache(Cache(64 * _MIB))
    options = Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(table_options)
    options.set_compression_type(DBCompressionType.lz4())
    options.set_write_buffer_size(64 * _MIB)
    options.set_memtable_prefix_bloom_ratio(0.05)
    options.set_memtable_whole_key_filtering(True)
    options.set_keep_log_file_num(2)
    return options
