"""The bounded queue between the agent's threads and the sender thread, which encodes and sends turns."""

import atexit
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple, Protocol
from weakref import WeakSet

from afterword.backoff import generate_backoff_delays
from afterword.capture._message import TurnSnapshot
from afterword.errors import AfterwordError
from afterword.logs import RateLimitedLogger

MAX_PENDING_TURNS: Final = 10_000
MAX_PENDING_BYTES: Final = 32 << 20
FLUSH_TIMEOUT_S: Final = 5.0

_MAX_BATCH_TURNS: Final = 500
_MAX_BATCH_BYTES: Final = 4_000_000
# The sender polls, because notifying it of each turn would cost the agent a context switch.
_POLL_INTERVAL_S: Final = 0.1

_logger = logging.getLogger("afterword.capture")


class RetryableSendError(AfterwordError):
    """A transient failure of a destination, after which the outbox sends the same batch again."""


class Destination(Protocol):
    """A sink for encoded turns. Only the sender thread calls its methods, so they may block."""

    def send(self, messages: Sequence[bytes]) -> None:
        """Deliver `messages`. Raise `RetryableSendError` to have them retried; any other error fails them."""

    def close(self) -> None:
        """Release the destination's connection, if it has one."""


class FileDestination:
    """A destination that appends messages to the JSON Lines file at `path`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()

    def send(self, messages: Sequence[bytes]) -> None:
        """Append `messages`, one a line. Raise `AfterwordError` if the file cannot be written."""
        try:
            # A single append of complete lines lets several processes share the file.
            with self._path.open("ab") as file:
                file.write(b"\n".join([*messages, b""]))
        except OSError as error:
            raise AfterwordError(f"cannot write {self._path}: {error.strerror}") from error

    def close(self) -> None:
        """Do nothing: the file is open only during `send`."""


class Counts(NamedTuple):
    """The number of turns in each delivery state. Each turn that ended in this process is in exactly one."""

    sent: int
    pending: int
    dropped: int
    """Turns that ended while the queue was full or closed."""
    failed: int
    """Turns that could not be recorded, or that the destination rejected."""


class Outbox:
    """A bounded, thread-safe queue of turns, which a daemon thread encodes and sends in batches.

    The first turn starts that thread, which calls `encode_turn` and `open_destination`.
    """

    def __init__(
        self, encode_turn: Callable[[TurnSnapshot], bytes], open_destination: Callable[[], Destination]
    ) -> None:
        self._encode_turn = encode_turn
        self._open_destination = open_destination
        self._inherited_destinations: list[Destination | None] = []
        self._is_closed = False
        self._reset_state()
        _outboxes.add(self)

    def _reset_state(self) -> None:
        """Initialize the per-process state: an empty queue, zero counts, no sender and no destination."""
        # Re-entrant, because a signal handler or a finalizer can end a turn on a thread that holds it.
        self._lock = threading.RLock()
        self._queue: deque[tuple[TurnSnapshot, int]] = deque()
        self._sent_count = self._pending_count = self._dropped_count = self._failed_count = 0
        self._pending_bytes = 0
        self._flush_requested = threading.Event()
        self._has_sender = False
        self._destination: Destination | None = None
        self._send_logger, self._drop_logger = RateLimitedLogger(_logger), RateLimitedLogger(_logger)

    def enqueue_turn(self, turn: TurnSnapshot) -> None:
        """Queue `turn` without blocking, or count it as dropped if the queue is full or closed."""
        size_bytes = turn.estimate_size_bytes()
        with self._lock:
            if not self._has_sender and not self._is_closed:
                threading.Thread(target=self._run_sender, name="afterword-capture", daemon=True).start()
                self._has_sender = True
            if (
                self._is_closed
                or self._pending_count >= MAX_PENDING_TURNS
                or self._pending_bytes + size_bytes > MAX_PENDING_BYTES
            ):
                self._dropped_count += 1
                return
            self._pending_count += 1
            self._pending_bytes += size_bytes
            self._queue.append((turn, size_bytes))

    def record_failure(self) -> None:
        """Count as failed a turn that raised an exception before it could be queued."""
        with self._lock:
            self._failed_count += 1

    def get_counts(self) -> Counts:
        """Return a consistent snapshot of the number of turns in each delivery state."""
        with self._lock:
            return Counts(
                sent=self._sent_count,
                pending=self._pending_count,
                dropped=self._dropped_count,
                failed=self._failed_count,
            )

    def flush(self, timeout_s: float) -> bool:
        """Block until no turn is pending, and return True. Return False if `timeout_s` elapses first."""
        deadline_s = time.monotonic() + timeout_s
        while self._pending_count and time.monotonic() < deadline_s:
            self._flush_requested.set()
            time.sleep(0.002)
        return not self._pending_count

    def close(self, timeout_s: float) -> None:
        """Flush for up to `timeout_s`, warn if turns remain, and stop accepting and sending turns."""
        if not self._is_closed and not self.flush(timeout_s):
            _logger.warning(f"the flush timed out: discarding {self._pending_count} pending turns")
        with self._lock:
            self._is_closed = True

    def reset_after_fork(self) -> None:
        """Discard, in a forked child, the parent's queue and destination. The parent sends those turns."""
        # This reference keeps the child from finalizing the parent's gRPC channel.
        self._inherited_destinations.append(self._destination)
        self._reset_state()

    def _run_sender(self) -> None:
        """Send batches and log dropped turns until the outbox is closed and empty."""
        logged_drop_count = 0
        while not self._is_closed or self._queue:
            if not self._queue:
                self._flush_requested.wait(_POLL_INTERVAL_S)
                self._flush_requested.clear()
            self._send_next_batch()
            if self._dropped_count > logged_drop_count:
                logged_drop_count = self._dropped_count
                self._drop_logger.warning(f"the queue was full: {logged_drop_count} turns dropped so far")
        if self._destination:
            self._destination.close()

    def _send_next_batch(self) -> None:
        """Dequeue, encode and send one batch of turns, and count each as sent or failed."""
        messages: list[bytes] = []
        dequeued_count = dequeued_bytes = encoded_bytes = 0
        while self._queue and dequeued_count < _MAX_BATCH_TURNS and encoded_bytes < _MAX_BATCH_BYTES:
            turn, size_bytes = self._queue.popleft()
            dequeued_count += 1
            dequeued_bytes += size_bytes
            try:
                messages.append(self._encode_turn(turn))
                encoded_bytes += len(messages[-1])
            except Exception as error:
                self._log_failure(error)
        sent_count = len(messages) if messages and self._send_with_retries(messages) else 0
        with self._lock:
            self._sent_count += sent_count
            self._failed_count += dequeued_count - sent_count
            self._pending_bytes -= dequeued_bytes
            self._pending_count -= dequeued_count

    def _send_with_retries(self, messages: list[bytes]) -> bool:
        """Send `messages`, retrying transient errors until the outbox closes. Return True on success."""
        for delay_s in generate_backoff_delays(0.1, 2):
            if self._is_closed:
                break
            try:
                self._destination = self._destination or self._open_destination()
                self._destination.send(messages)
                return True
            except RetryableSendError as error:
                self._send_logger.warning(f"{error}; retrying")
                time.sleep(delay_s)
            except Exception as error:
                self._log_failure(error)
                break
        return False

    def _log_failure(self, error: Exception) -> None:
        """Log that `error` failed some turns. A library's message is omitted, since it might quote a turn."""
        reason = error if isinstance(error, AfterwordError) else type(error).__name__
        self._send_logger.warning(f"turns were lost: {reason}")


_outboxes: Final[WeakSet[Outbox]] = WeakSet()
_remaining_exit_timeout_s = FLUSH_TIMEOUT_S


def _flush_at_exit() -> None:
    """Flush every outbox. All calls of this function share one timeout of `FLUSH_TIMEOUT_S`."""
    global _remaining_exit_timeout_s
    deadline_s = time.monotonic() + _remaining_exit_timeout_s
    for outbox in list(_outboxes):
        outbox.flush(deadline_s - time.monotonic())
    _remaining_exit_timeout_s = deadline_s - time.monotonic()


def _close_at_exit() -> None:
    """Flush every outbox for the rest of the exit timeout, and close it."""
    _flush_at_exit()
    for outbox in list(_outboxes):
        outbox.close(0)


def _reset_outboxes_after_fork() -> None:
    """Give every outbox of a forked child an empty queue."""
    for outbox in list(_outboxes):
        outbox.reset_after_fork()


# The first hook runs while gRPC may still start threads, and also in a child of `multiprocessing`, which
# skips `atexit`. The second flushes the turns of threads that outlive the main thread.
with suppress(RuntimeError):  # Raised if such a thread is the first to import this module.
    threading._register_atexit(_flush_at_exit)  # type: ignore[attr-defined]
atexit.register(_close_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_outboxes_after_fork)
