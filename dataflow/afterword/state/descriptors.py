"""The kinds of state that an operator can declare, like Flink's state descriptors.

keys.py has the instances.
"""

from collections.abc import Callable

from msgspec import Struct


class StateKey(Struct, frozen=True):
    """Names one collection of one operator. Its database keys all begin with `prefix`."""

    operator: str
    name: str

    @property
    def prefix(self) -> bytes:
        """The bytes that all database keys of this collection begin with."""
        return f"{self.operator}/{self.name}/".encode()


class ValueKey[V](StateKey, frozen=True):
    """Declares a single value."""

    record_type: type[V]


class TableKey[V](StateKey, frozen=True):
    """Declares a map from names to records."""

    record_type: type[V]
    get_routing_key: Callable[[str], str] | None = None
    """Gives the key by which a record's name is routed to a process.

    Without it, process 0 has all records.
    """


class TimersKey(StateKey, frozen=True):
    """Declares an index of names by due time."""

    get_routing_key: Callable[[str], str] | None = None
    """Gives the routing key of a timer's name, as in `TableKey`."""


class SpillBufferKey[V](StateKey, frozen=True):
    """Declares an append-only buffer of named records, which are routed by their names."""

    record_type: type[V]
