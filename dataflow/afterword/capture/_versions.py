"""Version hashes of a prompt and of a set of tools. Equal inputs have equal hashes in every process."""

import hashlib
import inspect
import json
import re
from collections.abc import Iterable, Mapping, Set


def hash_text(text: str) -> str:
    """Return the first 12 hex digits of the SHA-256 of `text`, or "" if `text` is empty."""
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:12] if text else ""


def hash_tools(tools: Iterable[object]) -> str:
    """Return a hash of the definitions of `tools` that is independent of their order."""
    definitions = tools.items() if isinstance(tools, Mapping) else tools
    return hash_text("\n".join(sorted(map(_serialize_definition, definitions))))


def _serialize_definition(definition: object) -> str:
    """Return `definition` as canonical JSON, without the memory addresses that `repr` includes."""
    serialized = json.dumps(definition, sort_keys=True, default=_convert_to_serializable)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", serialized)


def _convert_to_serializable(value: object) -> object:
    """Return a JSON-serializable description of `value`, such as a function's signature and docstring."""
    if inspect.isroutine(value):
        return [value.__name__, str(inspect.signature(value)), inspect.getdoc(value)]
    if isinstance(value, Set):
        return sorted(map(_serialize_definition, value))
    if isinstance(value, type):
        return value.model_json_schema() if hasattr(value, "model_json_schema") else repr(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    return repr(value)
