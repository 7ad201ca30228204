"""Durable maps and single values, whose changes stay in memory until their epoch is committed."""

from collections.abc import Collection, Iterable
from itertools import islice
from typing import Final

import msgspec

from afterword.state.database import Database, Writes, find_first_key, get_prefix_end

_encode: Final = msgspec.msgpack.Encoder().encode


class Table[V]:
    """A durable map from names to records.

    An epoch's changes are held as objects, so a record is encoded once however often it changes. A record
    that is modified in place must be `put` again.
    """

    def __init__(self, database: Database, prefix: bytes, record_type: type[V]) -> None:
        self._database = database
        self._prefix = prefix
        self._decode = msgspec.msgpack.Decoder(record_type).decode
        self._changes: dict[str, V | None] = {}
        self._has_stored_records = find_first_key(database, prefix) is not None

    @property
    def is_unused(self) -> bool:
        """Whether it was empty when it was opened and has not been written since."""
        return not (self._has_stored_records or self._changes)

    def get(self, name: str) -> V | None:
        """Return the record under `name`, or None."""
        return self.get_many((name,)).get(name)

    def get_many(self, names: Collection[str]) -> dict[str, V]:
        """Return the records that exist among `names`, with one read of the database."""
        changes, prefix, decode = self._changes, self._prefix, self._decode
        records = {name: record for name in names if (record := changes.get(name)) is not None}
        if self._has_stored_records and (unchanged := [name for name in names if name not in changes]):
            values = self._database.get_many([prefix + name.encode() for name in unchanged])
            records.update({name: decode(data) for name, data in zip(unchanged, values, strict=True) if data})
        return records

    def list_committed_names(self, start_name: str, limit: int) -> list[str]:
        """Return up to `limit` names from `start_name` on, in order, ignoring this epoch's changes."""
        entries = self._database.scan(self._prefix + start_name.encode(), get_prefix_end(self._prefix))
        return [key.removeprefix(self._prefix).decode() for key, _ in islice(entries, limit)]

    def put(self, name: str, record: V) -> None:
        """Store `record` under `name`."""
        self._changes[name] = record

    def delete(self, name: str) -> None:
        """Remove the record under `name`, if there is one."""
        self._changes[name] = None

    def delete_many(self, names: Iterable[str]) -> None:
        """Remove the records under `names`. An unused table writes no tombstones."""
        if not self.is_unused:
            self._changes.update(dict.fromkeys(names))

    def take_pending_writes(self) -> Writes:
        """Encode this epoch's changes, and clear them."""
        changes, prefix, self._changes = self._changes, self._prefix, {}
        self._has_stored_records |= bool(changes)
        return {
            prefix + name.encode(): None if record is None else _encode(record)
            for name, record in changes.items()
        }


class ValueState[V]:
    """One durable value, which is kept in memory. Call `save` after modifying or replacing `value`."""

    def __init__(self, table: Table[V], default: V) -> None:
        self._table = table
        stored = table.get("")
        self.value = default if stored is None else stored

    def save(self) -> None:
        """Include `value` in this epoch's writes."""
        self._table.put("", self.value)


class PersistentCounter(ValueState[int]):
    """A durable integer."""

    def add(self, increment: int) -> None:
        """Add `increment`, which may be negative, and save the result."""
        if increment:
            self.value += increment
            self.save()
