"""One operator's state, which never runs ahead of the dataflow's commit."""

from typing import Any

import msgspec

from afterword.errors import AfterwordError
from afterword.model.output import OutputBatch
from afterword.model.stored import StoredValue
from afterword.state.database import Database, Writes
from afterword.state.descriptors import SpillBufferKey, StateKey, TableKey, TimersKey, ValueKey
from afterword.state.keys import GENERATIONS, OUTBOXES
from afterword.state.spill_buffer import SpillBuffer
from afterword.state.table import PersistentCounter, Table, ValueState
from afterword.state.timers import Timers


class WriteSet(StoredValue, frozen=True):
    """One epoch's writes, which take an operator's state from the previous generation to `generation`."""

    generation: int = 0
    writes: Writes = {}


class StateStore:
    """Opens one operator's collections, and moves their changes to the database in two phases.

    `prepare_commit` collects the changes, and `commit` applies them once the engine has stored them.
    No collection may be read between the two.
    """

    def __init__(self, database: Database, operator: str, committed: WriteSet) -> None:
        """Recover to `committed`, the last snapshot's write set.

        Raises if the database is not at or before it.
        """
        self._database = database
        self._operator = operator
        self._collections: list[Table[Any] | Timers | SpillBuffer[Any]] = []
        [stored_generation] = database.get_many([GENERATIONS[operator].prefix])
        self._generation = msgspec.msgpack.decode(stored_generation, type=int) if stored_generation else 0
        self.commit(committed)
        if self._generation != committed.generation:
            raise AfterwordError(
                f"the database and the snapshots don't match, as {operator} is at generation "
                f"{self._generation} and {committed.generation}: empty the state directory, and "
                "`restore --rewound` a savepoint"
            )

    def open_table[V](self, key: TableKey[V] | ValueKey[V]) -> Table[V]:
        """Return the table that `key` declares."""
        table = Table(self._database, self._get_prefix(key), key.record_type)
        self._collections.append(table)
        return table

    def open_value[V](self, key: ValueKey[V], default: V) -> ValueState[V]:
        """Return the value that `key` declares, which is `default` until it has been saved."""
        return ValueState(self.open_table(key), default)

    def open_counter(self, key: ValueKey[int]) -> PersistentCounter:
        """Return the integer that `key` declares, which starts at 0."""
        return PersistentCounter(self.open_table(key), 0)

    def open_timers(self, key: TimersKey) -> Timers:
        """Return the timers that `key` declares."""
        timers = Timers(self._database, self._get_prefix(key))
        self._collections.append(timers)
        return timers

    def open_spill_buffer[V](self, key: SpillBufferKey[V], sequence_key: ValueKey[int]) -> SpillBuffer[V]:
        """Return the buffer that `key` declares, whose blocks are numbered by the counter `sequence_key`."""
        block_sequence = self.open_counter(sequence_key)
        buffer = SpillBuffer(self._database, self._get_prefix(key), key.record_type, block_sequence)
        self._collections.insert(0, buffer)  # Taking its writes changes the counter, so it goes first.
        return buffer

    def prepare_commit(self) -> WriteSet:
        """End the epoch, and return its changes for the snapshot. Blocks until earlier epochs are on disk."""
        # Once this write set is committed, the previous one exists only in the database.
        self._database.sync()
        writes: Writes = {}
        for collection in self._collections:
            writes.update(collection.take_pending_writes())
        return WriteSet(self._generation + bool(writes), writes)

    def commit(self, write_set: WriteSet) -> None:
        """Apply `write_set` to the database if it is the next generation, and otherwise do nothing."""
        if write_set.writes and write_set.generation == self._generation + 1:
            generation = msgspec.msgpack.encode(write_set.generation)
            self._database.write(write_set.writes | {GENERATIONS[self._operator].prefix: generation})
            self._generation = write_set.generation

    def save_outbox(self, outbox: OutputBatch) -> None:
        """Write committed but unsent rows to the database, so that a savepoint includes them."""
        self._database.write({OUTBOXES[self._operator].prefix: msgspec.msgpack.encode(outbox)})

    def load_outbox(self) -> OutputBatch:
        """Return what `save_outbox` or a restore wrote, or an empty batch."""
        [data] = self._database.get_many([OUTBOXES[self._operator].prefix])
        return msgspec.msgpack.decode(data, type=OutputBatch) if data else OutputBatch()

    def _get_prefix(self, key: StateKey) -> bytes:
        """Return the prefix of `key`. Raises `ValueError` if it belongs to another operator."""
        if key.operator != self._operator:
            raise ValueError(f"{self._operator} can't open {key.name}, which belongs to {key.operator}")
        return key.prefix
