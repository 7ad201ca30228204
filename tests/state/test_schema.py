"""Holds the stored keys and types to the committed description of format 2.

After a deliberate change, which needs a migration once the format is released, rewrite that description with
`python -m tests.state.test_schema`.
"""

import json
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from afterword.errors import AfterwordError
from afterword.model.activation import Activation
from afterword.model.stored import StoredRecord, StoredValue
from afterword.runtime.checkpoint import OperatorSnapshot
from afterword.state import keys
from afterword.state.descriptors import StateKey
from afterword.state.files import BatchJournalFile, DailySpend, StateManifest
from afterword.state.redrive_message import RedriveMessage

SCHEMA_PATH = Path(__file__).parents[1] / "fixtures" / "format-2" / "schema.json"
MESSAGEPACK_TYPES = [
    *(key.record_type for key in keys.ALL_KEYS if hasattr(key, "record_type")),
    OperatorSnapshot,
    RedriveMessage,
]
JSON_TYPES = [StateManifest, DailySpend, BatchJournalFile]


def describe_type(info, structs):
    """Return the type as text, and add the layout of each struct in it to `structs`, by class."""
    match info:
        case inspect.StructType(cls=cls):
            if cls not in structs:
                structs[cls] = {}
                structs[cls]["array" if info.array_like else "map"] = [
                    f"{field.encode_name}: {describe_type(field.type, structs)}{describe_default(field)}"
                    for field in info.fields
                ]
            return cls.__name__
        case inspect.UnionType():
            return " | ".join(describe_type(member, structs) for member in info.types)
        case inspect.DictType():
            return f"map[{describe_type(info.key_type, structs)}, {describe_type(info.value_type, structs)}]"
        case inspect.TupleType():
            return f"tuple[{', '.join(describe_type(item, structs) for item in info.item_types)}]"
        case inspect.CollectionType():
            return f"array[{describe_type(info.item_type, structs)}]"
        case inspect.LiteralType():
            return f"literal{list(info.values)}"
        case inspect.EnumType():
            return f"enum[{', '.join(f'{member.name}={member.value}' for member in info.cls)}]"
        case inspect.Metadata():
            return describe_type(info.type, structs)
    return type(info).__name__.removesuffix("Type").lower()


def describe_default(field):
    """Return the default as text. It is part of the format, since a field at its default may be omitted."""
    if field.required:
        return ""
    default = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    return f" = {msgspec.json.encode(default).decode()}"


def describe_format():
    """Return every stored name, and the layout of every stored type."""
    structs = {}
    collections = {
        key.prefix.decode(): type(key).__name__
        + (
            f"[{describe_type(inspect.type_info(key.record_type), structs)}]"
            if hasattr(key, "record_type")
            else ""
        )
        for key in keys.ALL_KEYS
    }
    for record_type in (*MESSAGEPACK_TYPES, *JSON_TYPES, *keys.EMBEDDED_TYPES):
        describe_type(inspect.type_info(record_type), structs)
    assert len({cls.__name__ for cls in structs}) == len(structs)
    return {
        "engine": [
            keys.DATAFLOW_NAME,
            keys.SOURCE_NAME,
            keys.SINK_NAME,
            *keys.OPERATORS,
            *keys.PARTITION_KEYS,
        ],
        "collections": dict(sorted(collections.items())),
        "types": dict(sorted((cls.__name__, layout) for cls, layout in structs.items())),
    }


def test_the_stored_format_equals_the_committed_schema():
    assert describe_format() == json.loads(SCHEMA_PATH.read_text())


def test_no_working_type_is_stored():
    structs = {}
    for record_type in (*MESSAGEPACK_TYPES, *keys.EMBEDDED_TYPES):
        describe_type(inspect.type_info(record_type), structs)
    assert Activation in structs
    assert [cls for cls in structs if not issubclass(cls, StoredRecord | StoredValue)] == []


def test_every_key_is_declared_once_and_only_in_the_keys_module():
    prefixes = [key.prefix for key in keys.ALL_KEYS]
    assert len(set(prefixes)) == len(prefixes)
    constructors = [f"{subclass.__name__}(" for subclass in StateKey.__subclasses__()]
    declaring_files = [
        path.name
        for path in Path(keys.__file__).parents[1].rglob("*.py")
        if any(f"= {constructor}" in path.read_text() for constructor in constructors)
    ]
    assert declaring_files == ["keys.py"]


def test_a_field_with_a_default_can_be_appended_to_a_stored_type():
    class ExtendedActivation(Activation, kw_only=True):
        attributes: dict[str, str] = {}
        user_id: str | None = None

    fields = {
        "record_type": "turn",
        "agent_id": "a",
        "trace_id": "t",
        "started_ms": 1,
        "release": "r",
        "slice": "s",
    }
    stored = msgspec.msgpack.encode(Activation(**fields, is_retry=True))
    assert msgspec.msgpack.decode(stored, type=ExtendedActivation) == ExtendedActivation(
        **fields, is_retry=True
    )


@pytest.mark.parametrize(
    "unknown_key", [b"00/join/traces/t", b"join/trace/t", b"join/traces_v2/t", b"zebra/x/"]
)
def test_a_key_prefix_that_no_operator_claims_is_refused(database, unknown_key):
    database.write({key.prefix + name: b"\0" for key in keys.ALL_KEYS for name in (b"", "é".encode())})
    keys.verify_key_prefixes(database)
    database.write({unknown_key: b"\0"})
    with pytest.raises(AfterwordError, match=f"keys under '{unknown_key.decode()[:7]}"):
        keys.verify_key_prefixes(database)


if __name__ == "__main__":
    SCHEMA_PATH.write_text(json.dumps(describe_format(), indent=2) + "\n")
