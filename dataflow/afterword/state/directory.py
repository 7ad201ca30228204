"""The state directory: its layout, its format version, and the settings that it was created for."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import batched
from pathlib import Path
from tempfile import TemporaryFile
from typing import Final

from msgspec.structs import replace

from afterword.errors import AfterwordError
from afterword.model.cluster import Cluster
from afterword.state.database import Database, RocksDatabase, find_first_key, get_prefix_end
from afterword.state.files import StateManifest, read_json_file, write_json_file
from afterword.state.keys import verify_key_prefixes

FORMAT_VERSION: Final = 2
MANIFEST_FILE: Final = "format.json"
JOURNAL_FILE: Final = "batches.json"
# The two formats use different subdirectories, so that a migration never overwrites its source.
FORMAT_1_DATABASE: Final = "db"
FORMAT_1_SNAPSHOTS: Final = "recovery"
_DATABASE: Final = "rocksdb"
_SNAPSHOTS: Final = "snapshots"
_SPEND_FILE: Final = "spend.json"
_RESTORE_MARKER: Final = "restore-in-progress"

# What a first start that crashed can leave, and what a new ext4 volume has.
_ENTRIES_ALLOWED_WHEN_EMPTY: Final = frozenset((_DATABASE, _SNAPSHOTS, "format.tmp", "lost+found"))
_LOW_DISK_BYTES: Final = 1 << 30
_DELETES_PER_BATCH: Final = 10_000


class StateDirectory:
    """An open state directory. If it `needs_migration`, `database` is not its state until it is migrated."""

    def __init__(self, path: Path, database: Database, manifest: StateManifest) -> None:
        self.path = path
        self.database = database
        self.manifest = manifest
        self.snapshot_directory = path / _SNAPSHOTS
        """This process's partition of the engine's snapshots."""
        self.spend_file = path / _SPEND_FILE
        self.journal_file = path / JOURNAL_FILE

    @property
    def needs_migration(self) -> bool:
        """Whether it is in format 1."""
        return self.manifest.version < FORMAT_VERSION

    def has_state(self) -> bool:
        """Return whether it holds anything that a restore, or a start with an empty peer, would lose."""
        return self.needs_migration or find_first_key(self.database) is not None

    def update_manifest(self, **changes: object) -> None:
        """Durably replace the manifest's fields in `changes`, once the database is on disk."""
        self.database.sync()
        manifest = replace(self.manifest, **changes)
        write_json_file(self.path / MANIFEST_FILE, manifest)
        sync_path(self.path)
        self.manifest = manifest

    def clear_database(self) -> None:
        """Delete every key, which an interrupted migration or restore may have left."""
        for entries in batched(self.database.scan(b"", get_prefix_end(b"")), _DELETES_PER_BATCH):
            self.database.write({key: None for key, _ in entries})

    def remove_format_1_files(self) -> None:
        """Delete the format 1 database and snapshots, if there are any. The manifest must be in format 2."""
        for name in (FORMAT_1_DATABASE, FORMAT_1_SNAPSHOTS):
            shutil.rmtree(self.path / name, ignore_errors=True)

    @contextmanager
    def guard_restore(self) -> Iterator[None]:
        """Mark the directory as incomplete until the block has succeeded, so that only a restore opens it."""
        (self.path / _RESTORE_MARKER).touch()
        sync_path(self.path)
        yield
        (self.path / _RESTORE_MARKER).unlink()
        sync_path(self.path)


@contextmanager
def open_state(
    path: Path,
    cluster: Cluster,
    agent_id: str,
    window_s: int,
    initialize_snapshots: Callable[[Path, Cluster], None],
    *,
    for_restore: bool = False,
) -> Iterator[StateDirectory]:
    """Open the state directory `path`, creating it if necessary, and lock it against other processes.

    `initialize_snapshots` creates the engine's empty snapshot directory. `for_restore` discards what an
    interrupted restore left. Raises `AfterwordError` if it is in use, damaged or for other settings.
    """
    path.mkdir(parents=True, exist_ok=True)
    expected = _build_manifest(cluster, agent_id, window_s)
    retries_restore = for_restore and (path / _RESTORE_MARKER).exists()
    manifest = None if retries_restore else _read_verified_manifest(path, expected)
    with ExitStack() as stack:
        if manifest and manifest.version < FORMAT_VERSION:
            stack.enter_context(_lock_format_1_database(path))
        database = stack.enter_context(closing(RocksDatabase(path / _DATABASE)))
        state = StateDirectory(path, database, manifest or expected)
        if retries_restore:
            state.clear_database()
            for name in (MANIFEST_FILE, _SPEND_FILE, JOURNAL_FILE):
                (path / name).unlink(missing_ok=True)
        elif not manifest and state.has_state():
            raise _build_missing_file_error(path, MANIFEST_FILE)
        if not manifest or state.needs_migration:
            initialize_snapshots(state.snapshot_directory, cluster)
        if not state.needs_migration:
            verify_key_prefixes(database)
            state.remove_format_1_files()
        yield state


def inspect_state(path: Path, cluster: Cluster, agent_id: str, window_s: int) -> Iterator[str]:
    """Yield warnings about the state directory `path`, without opening its database or changing anything.

    Raises `AfterwordError` if it is not writable, or if its files show that `run` would refuse it.
    """
    existing_path = next(parent for parent in (path.absolute(), *path.absolute().parents) if parent.exists())
    try:
        TemporaryFile(dir=existing_path).close()
    except OSError as error:
        raise AfterwordError(
            f"cannot write in {existing_path} ({error.strerror}): "
            "point AFTERWORD_STATE_DIR at a writable volume"
        ) from None
    manifest = path.exists() and _read_verified_manifest(path, _build_manifest(cluster, agent_id, window_s))
    if manifest and manifest.version < FORMAT_VERSION:
        if migration_error := find_migration_error(path, manifest):
            raise AfterwordError(migration_error)
        yield (
            f"{path} is in format {manifest.version}, and the next start migrates it to format "
            f"{FORMAT_VERSION}: run `afterword savepoint` first to be able to roll back"
        )
    if (free_bytes := shutil.disk_usage(existing_path).free) < _LOW_DISK_BYTES:
        yield f"only {free_bytes >> 20} MiB are free under {path}: enlarge the volume"


def find_migration_error(path: Path, manifest: StateManifest) -> str | None:
    """Return why the directory `path` can't be migrated, or None if it can or needn't be."""
    if manifest.version == FORMAT_VERSION:
        return None
    if manifest.processes > 1 and not manifest.is_stopped:
        # Its last commit is in snapshots that Bytewax has spread over the directories of all processes.
        return (
            f"the state directory of process {manifest.process} is in format 1 and was not stopped cleanly: "
            "start the previous release on every process, stop it with SIGTERM, and then upgrade"
        )
    # The new database is about as large as the old one, and compaction needs space for a second copy.
    # An interrupted migration's files are replaced, so they count as free.
    required_bytes = 2 * _get_directory_size(path / FORMAT_1_DATABASE)
    if (free_bytes := shutil.disk_usage(path).free + _get_directory_size(path / _DATABASE)) < required_bytes:
        return (
            f"migrating the state directory of process {manifest.process} needs {(required_bytes >> 20) + 1} "
            f"MiB, but only {free_bytes >> 20} MiB are free under {path}: enlarge the volume"
        )
    return None


def verify_compatibility(actual: StateManifest, expected: StateManifest, location: str) -> None:
    """Raise `AfterwordError` if the state at `location` has an unknown format, or another agent or window."""
    if not 1 <= actual.version <= FORMAT_VERSION:
        raise AfterwordError(
            f"{location} is in format {actual.version}, and this release reads formats 1 to "
            f"{FORMAT_VERSION}: run the release that wrote it"
        )
    if actual.agent_id != expected.agent_id:
        raise AfterwordError(
            f"AFTERWORD_AGENT_ID is {expected.agent_id}, but {location} belongs to {actual.agent_id}"
        )
    if actual.window_s != expected.window_s:
        raise AfterwordError(
            f"AFTERWORD_WINDOW_S is {expected.window_s}, but {location} holds windows of "
            f"{actual.window_s} s: set it back, or start from an empty state directory"
        )


def sync_path(path: Path) -> None:
    """Block until the file `path`, or the list of entries of the directory `path`, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _build_manifest(cluster: Cluster, agent_id: str, window_s: int) -> StateManifest:
    """Return the manifest of a new directory."""
    return StateManifest(
        version=FORMAT_VERSION,
        agent_id=agent_id,
        window_s=window_s,
        processes=cluster.size,
        process=cluster.index,
    )


def _read_verified_manifest(path: Path, expected: StateManifest) -> StateManifest | None:
    """Return the manifest of `path`, or None if it is unused. Raises unless it is complete and `expected`."""
    if (path / _RESTORE_MARKER).exists():
        raise AfterwordError(f"a restore into {path} did not finish: run `afterword restore` again")
    manifest = read_json_file(path / MANIFEST_FILE, StateManifest)
    if manifest is None:
        if (path / FORMAT_1_DATABASE / "CURRENT").exists():
            raise _build_missing_file_error(path, MANIFEST_FILE)
        if {entry.name for entry in path.iterdir()} - _ENTRIES_ALLOWED_WHEN_EMPTY:
            raise AfterwordError(
                f"{path} holds other files: AFTERWORD_STATE_DIR needs a directory of its own"
            )
        return None
    verify_compatibility(manifest, expected, str(path))
    if manifest.processes != expected.processes:
        raise AfterwordError(
            f"{path} is for a process count of {manifest.processes}, not {expected.processes}: "
            "run `afterword savepoint` at the old count, then `afterword restore` into empty directories"
        )
    if manifest.process != expected.process:
        raise AfterwordError(
            f"AFTERWORD_PROCESS_INDEX is {expected.process}, but {path} is process {manifest.process}'s"
        )
    database, snapshots = (
        (_DATABASE, _SNAPSHOTS)
        if manifest.version == FORMAT_VERSION
        else (FORMAT_1_DATABASE, FORMAT_1_SNAPSHOTS)
    )
    for file_name in (f"{database}/CURRENT", f"{snapshots}/part-{manifest.process}.sqlite3"):
        if not (path / file_name).exists():
            raise _build_missing_file_error(path, file_name)
    return manifest


@contextmanager
def _lock_format_1_database(path: Path) -> Iterator[None]:
    """Take RocksDB's lock on the format 1 database of `path`, which excludes the previous release.

    Raises `AfterwordError` if another process holds it.
    """
    with (path / FORMAT_1_DATABASE / "LOCK").open("ab") as lock_file:
        try:
            fcntl.lockf(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise AfterwordError(f"another process is using {path}: stop it first") from None
        yield


def _get_directory_size(path: Path) -> int:
    """Return the total size in bytes of the files directly in `path`, or 0 if it doesn't exist."""
    return sum(file.stat().st_size for file in path.glob("*"))


def _build_missing_file_error(path: Path, file_name: str) -> AfterwordError:
    return AfterwordError(
        f"{path} lacks {file_name}: empty the directory, and `restore --rewound` a savepoint if you have one"
    )
