"""The base classes of the types that are written to the state directory.

Their fields are encoded by position, so a rename never changes stored data. A field with a default may be
appended. Any other change needs a migration, and fails the schema test. A type that inherits from neither
class is a working type: it may change freely, and the same test refuses it in a stored key.
"""

from msgspec import Struct


class StoredRecord(Struct, array_like=True, gc=False):
    """A mutable record whose MessagePack encoding is part of the state format."""


class StoredValue(Struct, array_like=True, frozen=True, gc=False):
    """An immutable, hashable value whose MessagePack encoding is part of the state format."""
