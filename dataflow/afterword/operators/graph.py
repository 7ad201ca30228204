"""An engine-neutral description of a dataflow: its operators, and how batches are routed between processes.

Bytewax runs it in production, and the tests' simulation runs the same description.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct, field

from afterword.model.cluster import Cluster
from afterword.model.envelopes import Envelope, SourceBatch, Watermarks
from afterword.model.output import OutputBatch
from afterword.operators.base import StatefulOperator
from afterword.state.store import StateStore

type Partitioner[T, U] = Callable[[T, Cluster], Mapping[int, U]]
"""Splits a payload by the index of the receiving process."""


class Emission[T](Struct, frozen=True, kw_only=True):
    """Everything that leaves one call of an operator."""

    payload: T | None
    watermarks: Watermarks
    input_name: str = ""
    """From a source operator, the input whose watermarks these are."""
    output: OutputBatch = field(default_factory=OutputBatch)
    """For the sink and the counters."""
    requests_shutdown: bool = False
    """Whether every process must now end its source."""


class Edge[T](Struct, frozen=True, kw_only=True):
    """Routes the emissions of the operator `upstream` to the instances of another operator."""

    upstream: str
    route: Callable[[Emission[Any]], Sequence[tuple[int, Envelope[T]]]]
    """Returns each envelope with the index of its process."""
    sender_count: int
    """How many senders' watermarks a receiver waits for. Each sends at least once an epoch."""


class SourceNode(Struct, frozen=True):
    """A stateless operator that every process applies to each batch of its source."""

    name: str
    process: Callable[[SourceBatch], Emission[Any]]


class StatefulNode(Struct, frozen=True, kw_only=True):
    """A stateful operator. It has an instance on each process that its inputs route to."""

    name: str
    create_operator: Callable[[StateStore], StatefulOperator[Any, Any]]
    inputs: Sequence[Edge[Any]]
    ends_flow: bool
    """Whether the dataflow has finished once this operator emits a final watermark."""


class Stream[T](Struct, frozen=True):
    """The output of one operator. Its methods return an edge to the next."""

    name: str
    cluster: Cluster
    senders_per_process: int

    def forward(self) -> Edge[T]:
        """Send each payload to the same process."""
        index = self.cluster.index
        return self._connect(lambda payload, _: {index: payload}, [index], self.senders_per_process)

    def shuffle[U](self, partition: Partitioner[T, U]) -> Edge[U]:
        """Split each payload among the processes, and send the watermarks to all of them."""
        return self._connect(
            partition, range(self.cluster.size), self.senders_per_process * self.cluster.size
        )

    def gather(self) -> Edge[T]:
        """Send every process's payloads to process 0."""
        return self._connect(
            lambda payload, _: {0: payload}, [0], self.senders_per_process * self.cluster.size
        )

    def side_input[U](self, partition: Partitioner[T, U]) -> Edge[U]:
        """Split each payload among the processes, without watermarks or ticks."""

        def route(emission: Emission[T]) -> list[tuple[int, Envelope[U]]]:
            parts = {} if emission.payload is None else partition(emission.payload, self.cluster)
            return [
                (index, Envelope(sender=self.name, watermarks=None, payload=part))
                for index, part in parts.items()
            ]

        return Edge(upstream=self.name, route=route, sender_count=0)

    def _connect[U](
        self, partition: Partitioner[T, U], receivers: Sequence[int], sender_count: int
    ) -> Edge[U]:
        """Return an edge that gives each of `receivers` every watermark, and its part of each payload."""

        def route(emission: Emission[T]) -> list[tuple[int, Envelope[U]]]:
            parts = {} if emission.payload is None else partition(emission.payload, self.cluster)
            sender = f"{self.name}/{emission.input_name}#{self.cluster.index}"
            return [
                (index, Envelope(sender=sender, watermarks=emission.watermarks, payload=parts.get(index)))
                for index in receivers
            ]

        return Edge(upstream=self.name, route=route, sender_count=sender_count)


class Flow(Struct):
    """One process's dataflow graph. Nodes are listed in topological order."""

    cluster: Cluster
    input_count: int
    source_nodes: list[SourceNode] = []
    stateful_nodes: list[StatefulNode] = []

    def map_source[T](self, name: str, process: Callable[[SourceBatch], Emission[T]]) -> Stream[T]:
        """Add a stateless operator on the source's batches."""
        self.source_nodes.append(SourceNode(name, process))
        return Stream(name, self.cluster, self.input_count)

    def add_operator[I, O](
        self,
        name: str,
        create_operator: Callable[[StateStore], StatefulOperator[I, O]],
        main_input: Edge[I],
        *side_inputs: Edge[Any],
        ends_flow: bool = False,
    ) -> Stream[O]:
        """Add a stateful operator that receives the payloads of all its inputs.

        With `ends_flow`, every process shuts down once the operator emits a final watermark.
        """
        self.stateful_nodes.append(
            StatefulNode(
                name=name,
                create_operator=create_operator,
                inputs=(main_input, *side_inputs),
                ends_flow=ends_flow,
            )
        )
        return Stream(name, self.cluster, 1)
