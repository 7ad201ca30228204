"""Opens, creates and migrates the console's SQLite database, and converts ids to their stored forms."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Final

from afterword.errors import AfterwordError
from afterword.model.limits import MAX_NAME_LENGTH
from afterword.redaction import Redactor

DATABASE_FILE_NAME: Final = "console.db"
FORMAT_VERSION: Final = 2
"""The version of schema.sql, which the database records as its `user_version`."""

type Store = sqlite3.Connection
"""A connection to the database. Each thread and each command opens a separate one."""

_BUSY_TIMEOUT_S: Final = 30
_SCHEMA_SCRIPT: Final = "schema.sql"
_UPGRADE_SCRIPTS: Final = {0: _SCHEMA_SCRIPT, 1: "migrate_from_1.sql"}
"""The script that converts each earlier version to `FORMAT_VERSION`. An empty database has version 0."""
# The console does not know the redaction patterns of capture or the service, so it assumes that one matched.
_MATCH_ALL_REDACTOR: Final = Redactor({"id": "(?s).+"})


@contextmanager
def open_database(directory: Path) -> Iterator[Store]:
    """Yield a connection to the database in `directory`, after creating or migrating it if necessary.

    `with store:` commits a transaction, and returns once it is durable. Raises `AfterwordError` if the format
    version is unknown, and for any SQLite error, including one from the caller's block.
    """
    path = directory / DATABASE_FILE_NAME
    if not path.exists():
        path.touch(mode=0o600)
    try:
        with closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S, isolation_level="IMMEDIATE")) as store:
            # Without `secure_delete`, deleted text would remain in free pages beyond its retention period.
            store.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
            if _read_format_version(store, path) != FORMAT_VERSION:
                _upgrade_schema(store, path)
            yield store
    except sqlite3.DatabaseError as error:
        raise AfterwordError(f"{path}: {error}") from error


def create_in_memory_database() -> Store:
    """Return a connection to a new, empty in-memory database. The caller closes it."""
    store = sqlite3.connect(":memory:")
    store.executescript(_read_script(_SCHEMA_SCRIPT))
    return store


def hash_session_id(session_id: str) -> bytes:
    """Return the value that the `session_hash` columns store for `session_id`."""
    return sha256(session_id.encode(errors="replace")).digest()[:16]


def get_id_variants(raw_id: str) -> tuple[str, str]:
    """Return the two forms in which `raw_id`, a trace or session id that a user entered, may be stored.

    They are the id truncated to the length limit, and the pseudonym that replaces an id with personal data.
    """
    return raw_id[:MAX_NAME_LENGTH], _MATCH_ALL_REDACTOR.pseudonymize(raw_id)


def _read_format_version(store: Store, path: Path) -> int:
    """Return the format version of the database at `path`. Raises `AfterwordError` if it is unknown."""
    [[version]] = store.execute("PRAGMA user_version")
    if version != FORMAT_VERSION and version not in _UPGRADE_SCRIPTS:
        raise AfterwordError(
            f"{path} is in format {version}, and this version of Afterword reads formats up to "
            f"{FORMAT_VERSION}: upgrade Afterword to open it"
        )
    return int(version)


def _upgrade_schema(store: Store, path: Path) -> None:
    """Create or migrate the schema of the database at `path` in one transaction.

    A kill before the commit leaves the original database. So does an exception, after which the caller must
    close `store` to roll back. Blocks while another connection holds the write lock.
    """
    # Under legacy transaction control, `executescript` would first commit the open transaction.
    store.autocommit = True
    store.executescript("PRAGMA journal_mode = WAL; BEGIN IMMEDIATE")
    # Another process may have upgraded the database while this one waited for the lock.
    if script_name := _UPGRADE_SCRIPTS.get(_read_format_version(store, path)):
        store.executescript(_read_script(script_name))
        store.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    store.execute("COMMIT")
    store.autocommit = sqlite3.LEGACY_TRANSACTION_CONTROL


def _read_script(file_name: str) -> str:
    """Return the text of the SQL script `file_name` in this package."""
    return Path(__file__).with_name(file_name).read_text(encoding="utf-8")
