"""The interfaces of a source and a sink, and the signals that they share with the runtime."""

import threading
from collections.abc import Mapping
from typing import Final, Protocol

from afterword.clock import SYSTEM_CLOCK, Clock
from afterword.model.envelopes import SourceBatch
from afterword.model.output import OutputBatch

# Shorter than an epoch, so that every epoch is certain to have a tick.
_MAX_TICK_DELAY_S: Final = 0.1


class Source(Protocol):
    """One process's reader of all inputs. The engine calls it on the dataflow's thread."""

    @property
    def formats_by_input(self) -> Mapping[str, str]:
        """The name of each input's format, by `SourceBatch.input_name`. It is the same in every process."""

    def start(self) -> None:
        """Begin to receive messages."""

    def poll(self) -> list[SourceBatch] | None:
        """Return the new batches without blocking, or None once the source has ended.

        The first call of an epoch returns a batch for every input, even an empty one. That call also proves
        that the previous epoch is committed.
        """

    def get_poll_delay_s(self) -> float:
        """Return how long the engine may wait before the next `poll`."""

    def prepare_commit(self) -> None:
        """End the epoch. What has been polled so far is committed when `poll` is next called."""


class Sink(Protocol):
    """One process's writer of all output streams, with at-least-once delivery."""

    def write(self, batch: OutputBatch) -> None:
        """Begin to send the rows of `batch`. It may block for backpressure."""

    def flush(self) -> None:
        """Block until every written row has been delivered. The engine calls it before each commit."""

    def is_blocked(self) -> bool:
        """Return whether a write is waiting for the destination. Any thread may call it."""


class FlowControl:
    """The runtime's signals to a source: when to shut down, and how soon to tick."""

    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self.clock = clock
        self.shutdown_event = threading.Event()
        """Set when the files have been processed, or when any process of the cluster is asked to stop."""
        self._last_backlog_s = clock.monotonic_s()

    def report_backlog(self) -> None:
        """Record that an operator has more work due than it could do in one call."""
        self._last_backlog_s = self.clock.monotonic_s()

    def get_caught_up_s(self) -> float:
        """Return the time since an operator last reported a backlog."""
        return self.clock.monotonic_s() - self._last_backlog_s

    def get_tick_delay_s(self) -> float:
        """Return a delay that is 0 while an operator is catching up, and grows while all are idle."""
        return min(self.get_caught_up_s() / 4, _MAX_TICK_DELAY_S)
