"""A temporary directory that is deleted even if its process is killed."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

# Its stdin reaches EOF once this process and all of its forks have exited.
_CLEANUP_SCRIPT: Final = (
    "import sys; sys.stdin.read(); import shutil; shutil.rmtree(sys.argv[1], ignore_errors=True)"
)


@contextmanager
def create_temporary_directory(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """Yield a new directory whose name starts with `prefix`, in `parent` or else the system's default.

    It is deleted when the block exits. If this process is killed first, a detached subprocess deletes it.
    """
    with ExitStack() as stack, TemporaryDirectory(prefix=prefix, dir=parent) as path:
        command = [sys.executable, "-I", "-S", "-c", _CLEANUP_SCRIPT, path]
        cleanup_process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        )
        stack.callback(cleanup_process.kill)
        yield Path(path)
