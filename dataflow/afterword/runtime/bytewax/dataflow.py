"""Translates a `Job` into a Bytewax dataflow."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from enum import Enum, auto
from functools import partial
from typing import Any, override

import bytewax.operators as op
from bytewax.dataflow import Dataflow, Stream
from bytewax.inputs import FixedPartitionedSource, StatefulSourcePartition
from bytewax.operators import StatefulBatchLogic
from bytewax.outputs import FixedPartitionedSink, StatefulSinkPartition

from afterword.model.envelopes import Envelope, SourceBatch
from afterword.model.output import OutputBatch
from afterword.operators.graph import Edge, Emission, StatefulNode
from afterword.runtime.bytewax.errors import record_callback_error
from afterword.runtime.job import Job
from afterword.state.keys import DATAFLOW_NAME, PARTITION_KEYS, SINK_NAME, SOURCE_NAME


class ControlSignal(Enum):
    """A message between the processes' sinks. One process that stopped alone would hang the others."""

    SHUTDOWN = auto()


type _SinkItem = OutputBatch | ControlSignal


def build_dataflow(job: Job) -> Dataflow:
    """Return the Bytewax dataflow that runs the flow of `job`, from its source to its sink."""
    dataflow = Dataflow(DATAFLOW_NAME)
    batches = op.input(SOURCE_NAME, dataflow, _SourceAdapter(job))
    streams: dict[str, Stream[Emission[Any]]] = {
        node.name: op.map(node.name, batches, record_callback_error(node.process))
        for node in job.flow.source_nodes
    }
    for node in job.flow.stateful_nodes:
        inputs = [
            op.flat_map(
                f"{edge.upstream}_to_{node.name}", streams[edge.upstream], partial(_route_emission, edge)
            )
            for edge in node.inputs
        ]
        envelopes = op.merge(f"{node.name}_inputs", *inputs) if len(inputs) > 1 else inputs[0]
        emissions = op.stateful_batch(node.name, envelopes, partial(_OperatorLogic, job, node))
        streams[node.name] = op.key_rm(f"{node.name}_emissions", emissions)
    all_emissions = op.merge("emissions", *streams.values())
    sink_items = op.flat_map("sink_items", all_emissions, partial(_route_to_sinks, job))
    op.output(SINK_NAME, sink_items, _SinkAdapter(job))
    return dataflow


@record_callback_error
def _route_emission(edge: Edge[Any], emission: Emission[Any]) -> list[tuple[str, Envelope[Any]]]:
    """Return the envelopes of `emission`, each under the key that Bytewax assigns to its process."""
    return [(PARTITION_KEYS[index], envelope) for index, envelope in edge.route(emission)]


def _route_to_sinks(job: Job, emission: Emission[Any]) -> list[tuple[str, _SinkItem]]:
    """Return the output of `emission` for this process's sink, and any shutdown signal for every sink."""
    cluster = job.flow.cluster
    items: list[tuple[str, _SinkItem]] = [(str(cluster.index), emission.output)] if emission.output else []
    if emission.requests_shutdown:
        items += [(str(index), ControlSignal.SHUTDOWN) for index in range(cluster.size)]
    return items


def _get_partition_name(job: Job) -> str:
    """Return the name of this process's one source and sink partition. Names sort by process index."""
    return f"{job.flow.cluster.index:02}"


class _OperatorLogic(StatefulBatchLogic[Envelope[Any], Emission[Any], bytes]):
    """Adapts an `OperatorRunner` to `stateful_batch`, which lets an operator supply its own snapshot."""

    def __init__(self, job: Job, node: StatefulNode, resume_snapshot: bytes | None) -> None:
        self._runner = job.create_runner(node, resume_snapshot)

    @override
    @record_callback_error
    def on_batch(self, values: list[Envelope[Any]]) -> tuple[Iterable[Emission[Any]], bool]:
        """Pass the envelopes to the runner, and keep this logic alive."""
        return [self._runner.process(values)], self.RETAIN

    @override
    @record_callback_error
    def snapshot(self) -> bytes:
        """Return the runner's snapshot at the end of an epoch."""
        return self._runner.snapshot()


class _SourceAdapter(FixedPartitionedSource[SourceBatch, None], StatefulSourcePartition[SourceBatch, None]):
    """Adapts a `Source` to Bytewax.

    All inputs share a partition, since Bytewax can't resume without one that it once had.
    """

    def __init__(self, job: Job) -> None:
        self._job = job

    @override
    def list_parts(self) -> list[str]:
        """Return the one partition that this process reads."""
        return [_get_partition_name(self._job)]

    @override
    def build_part(self, step_id: str, for_part: str, resume_state: None) -> "_SourceAdapter":
        """Start the source, and act as its partition."""
        self._job.source.start()
        return self

    @override
    @record_callback_error
    def next_batch(self) -> list[SourceBatch]:
        """Poll the source. Raises `StopIteration` once it has ended."""
        if (batches := self._job.source.poll()) is None:
            raise StopIteration
        return batches

    @override
    def next_awake(self) -> datetime | None:
        """Return when to poll next, or None for at once."""
        delay_s = self._job.source.get_poll_delay_s()
        return datetime.now(UTC) + timedelta(seconds=delay_s) if delay_s else None

    @override
    def snapshot(self) -> None:
        """Tell the source that the epoch has ended. The broker keeps its position, so none is stored."""
        self._job.source.prepare_commit()


class _SinkAdapter(FixedPartitionedSink[_SinkItem, None], StatefulSinkPartition[_SinkItem, None]):
    """Adapts a `Sink`. Only a partitioned sink has `snapshot`, in which the commit waits for the rows."""

    def __init__(self, job: Job) -> None:
        self._job = job

    @override
    def list_parts(self) -> list[str]:
        """Return the one partition that this process writes."""
        return [_get_partition_name(self._job)]

    @override
    def part_fn(self, item_key: str) -> int:
        """Return the index of the partition for `item_key`, which is a process index."""
        return int(item_key)

    @override
    def build_part(self, step_id: str, for_part: str, resume_state: None) -> "_SinkAdapter":
        """Act as this process's partition."""
        return self

    @override
    @record_callback_error
    def write_batch(self, values: list[_SinkItem]) -> None:
        """Write each output batch, and begin to shut down on a control signal."""
        for item in values:
            if item is ControlSignal.SHUTDOWN:
                self._job.control.shutdown_event.set()
            else:
                self._job.write_output(item)

    @override
    @record_callback_error
    def snapshot(self) -> None:
        """Block until all rows are delivered, so that the commit can't overtake them."""
        self._job.sink.flush()
