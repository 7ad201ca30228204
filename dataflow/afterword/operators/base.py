"""The interface of a stateful operator."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from afterword.model.envelopes import Watermarks
from afterword.model.output import OutputBatch


class OperatorResult[T](Struct, frozen=True):
    """The payload and the watermarks that one call of an operator sends downstream."""

    payload: T | None
    watermarks: Watermarks
    has_more_work: bool = False
    """Whether more was due than one call may do.

    The runtime then withholds `watermarks`, and ticks at once.
    """


class StatefulOperator[I, O](Protocol):
    """One process's instance of an operator.

    It keeps durable state in the `StateStore` that it is built with.
    """

    def process(
        self, payloads: Sequence[I], watermarks: Watermarks, output: OutputBatch
    ) -> OperatorResult[O]:
        """Handle `payloads`, which is empty on a tick, and fire the timers that are due.

        The runtime calls it at least once an epoch, on the dataflow's thread, with the minimum upstream
        watermarks. It must not block, and does a bounded amount of timer work. What it adds to `output` is
        committed with its state changes, and sent after the commit.
        """
