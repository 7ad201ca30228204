"""Recovers the cause of a failure from Bytewax, which in a cluster reports only that a connection broke."""

import shutil
from collections import deque
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Final

from afterword.errors import AfterwordError, LostPeerError

_MIN_FREE_BYTES: Final = 16 << 20
_last_callback_error: Final[deque[Exception]] = deque(maxlen=1)


def record_callback_error[**P, T](callback: Callable[P, T]) -> Callable[P, T]:
    """Wrap a function that Bytewax calls, so that `translate_engine_error` can return what it raised."""

    @wraps(callback)
    def call_and_record(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return callback(*args, **kwargs)
        except StopIteration:
            raise
        except Exception as error:
            _last_callback_error.append(error)
            raise

    return call_and_record


def translate_engine_error(error: BaseException, snapshot_directory: Path) -> BaseException:
    """Return the cause of `error`, which ended the dataflow, with a remedy where one is known."""
    if _last_callback_error:
        error = _last_callback_error.pop()
    if isinstance(error, KeyboardInterrupt):
        return error
    state_directory = snapshot_directory.parent
    if shutil.disk_usage(state_directory).free < _MIN_FREE_BYTES:
        return AfterwordError(f"the disk under {state_directory} is full: free some space, and start again")
    if "SqliteFailure" in str(error):
        return AfterwordError(
            f"cannot use {snapshot_directory}: {str(error).rpartition('Some(')[2].strip(')')}"
        )
    if "thread panic" in str(error) or "timely communication" in str(error):
        return LostPeerError("lost the connection to a peer: start again, and this process will wait for it")
    return error
