"""Imports a custom check together with the source text of the code that runs.

A module is never executed twice, since it may register something globally. So an edited file takes effect at
the next start, and until then its checks keep the version of the code that is loaded.
"""

import importlib
import inspect
import logging
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from types import CodeType
from typing import Any, Final

_PROCESS_START_NS: Final = time.time_ns()
_sources_by_function: dict[object, str] = {}

_log = logging.getLogger(__name__)


def import_function(name: str) -> tuple[Callable[..., Any], str | None]:
    """Return the callable `module:name` and its source text as loaded, or None if it has no source.

    Raises whatever the import raises, and `ValueError` if the file was edited before its text was first read.
    """
    importlib.invalidate_caches()  # The module may have been added since the last import.
    function: Callable[..., Any] = resolve_name(name)
    if not issubclass(type(function), Hashable):
        return function, None
    is_outdated = _is_edited_since_import(function)
    if function not in _sources_by_function:
        if is_outdated:
            raise ValueError("its file was edited after it was imported: restart to load the new code")
        with suppress(OSError, TypeError):
            _sources_by_function[function] = inspect.getsource(function)
    elif is_outdated:
        _log.warning("the file of %s was edited, and its new code is loaded at the next start", name)
    return function, _sources_by_function.get(function)


def _is_edited_since_import(function: Callable[..., Any]) -> bool:
    """Return whether the file of `function` has changed during this process, and no longer compiles to it."""
    if (code := getattr(inspect.unwrap(function), "__code__", None)) is None:
        return False
    path = Path(code.co_filename)
    if not path.is_file() or path.stat().st_ctime_ns < _PROCESS_START_NS:
        return False
    try:
        return code not in _iterate_code_objects(compile(path.read_bytes(), path, "exec", dont_inherit=True))
    except SyntaxError:
        return True


def _iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and, recursively, the code of the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_objects(constant)
