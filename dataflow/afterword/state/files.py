"""The JSON files of the state directory. Their field names are part of the state format."""

import os
from pathlib import Path
from typing import Final

import msgspec
from msgspec import Struct

from afterword.errors import AfterwordError
from afterword.model.prices import Price

_JOURNAL_VERSION: Final = 1


class StateManifest(Struct, frozen=True, kw_only=True):
    """`format.json`: what the directory was created for.

    It is written last, so without it there is no state.
    """

    version: int
    agent_id: str = ""
    window_s: int = 0
    processes: int = 0
    process: int = 0
    runs: tuple[str, ...] = ()
    """The ids of the latest starts of the cluster that this directory took part in."""
    first_revision: int = 0
    """The lowest revision of an aggregate, so that it supersedes those published from state that was lost."""
    is_stopped: bool = False
    """Whether the last run stopped cleanly, so that the database alone holds the whole state."""
    complete_ms: int = 0
    """Everything that was published before this time had been read by the last clean stop."""


class DailySpend(Struct):
    """`spend.json`: what this process's judge has cost on one UTC day."""

    day: int = 0
    usd: float = 0.0
    last_batch: str = ""
    """The key of the last Message Batch that is included in `usd`."""


class OpenBatch(Struct):
    """A Message Batch that has been sent, or may have been."""

    key: str
    sent_ms: int
    requests: list[str]
    """The `custom_id` of each."""
    price: Price | None
    max_cost_usd: float = msgspec.field(name="most_usd")
    id: str = ""
    """The provider's, once it is known."""
    unpaid_fraction: float = msgspec.field(default=1.0, name="unpaid")
    """The fraction of its cost that this process's budget has yet to be charged."""


class BatchJournalFile(Struct):
    """`batches.json`: the Message Batches that are open."""

    version: int = _JOURNAL_VERSION
    batches: list[OpenBatch] = []

    def __post_init__(self) -> None:
        if self.version != _JOURNAL_VERSION:
            raise ValueError(f"its batches are in format {self.version}: run the release that wrote it")


def read_json_file[T](path: Path, record_type: type[T]) -> T | None:
    """Return the record in `path`, or None if there is no such file.

    Raises `AfterwordError` if it is invalid.
    """
    try:
        return msgspec.json.decode(path.read_bytes(), type=record_type) if path.exists() else None
    except msgspec.DecodeError as error:
        raise AfterwordError(f"{path} is damaged: {error}") from None


def read_journal(path: Path) -> BatchJournalFile:
    """Return the batch journal in `path`, which is empty if there is no such file."""
    return read_json_file(path, BatchJournalFile) or BatchJournalFile()


def write_json_file(path: Path, record: Struct) -> None:
    """Replace `path` atomically: after a crash it holds the old record or the new one."""
    temporary_path = path.with_suffix(".tmp")
    with temporary_path.open("wb") as file:
        file.write(msgspec.json.encode(record))
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
