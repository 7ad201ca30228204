"""Converts SIGTERM and SIGINT into a graceful shutdown of the service."""

import signal
import threading
import time
from typing import Final

from afterword.errors import abort_process

_SHUTDOWN_SIGNALS: Final = {signal.SIGTERM, signal.SIGINT}
_DRAIN_TIMEOUT_S: Final = 18


def block_shutdown_signals() -> None:
    """Keep SIGTERM and SIGINT pending until `handle_shutdown_signals` receives them.

    Call it before any thread starts. A container's PID 1 would otherwise lose a signal during start-up.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _SHUTDOWN_SIGNALS)


def handle_shutdown_signals(shutdown_event: threading.Event) -> None:
    """Start a thread that sets `shutdown_event` on SIGTERM or SIGINT, and aborts `_DRAIN_TIMEOUT_S` later.

    It takes a thread, because a Python signal handler cannot run while Bytewax waits for its peers.
    """

    def wait_for_signal() -> None:
        signal.sigwait(_SHUTDOWN_SIGNALS)
        shutdown_event.set()
        time.sleep(_DRAIN_TIMEOUT_S)
        abort_process(f"could not drain in {_DRAIN_TIMEOUT_S} s; unacknowledged messages will be redelivered")

    block_shutdown_signals()
    threading.Thread(target=wait_for_signal, name="signals", daemon=True).start()
