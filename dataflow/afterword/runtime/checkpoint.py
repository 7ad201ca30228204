"""The commit protocol of a stateful operator.

It relies on one property of the engine: a source reads for a new epoch only once the previous one is
committed. So the first input after a snapshot proves that the snapshot is durable.
"""

from collections.abc import Callable
from typing import Any, Final

import msgspec
import zstandard
from msgspec import field

from afterword.model.envelopes import NO_WATERMARK, Envelope, Watermarks
from afterword.model.output import OutputBatch
from afterword.model.stored import StoredRecord
from afterword.operators.base import StatefulOperator
from afterword.operators.graph import Emission, StatefulNode
from afterword.state.database import Database
from afterword.state.store import StateStore, WriteSet
from afterword.transports.base import FlowControl

# Bytewax copies a snapshot several times and writes it twice, and rows shrink tenfold.
_compress: Final = zstandard.ZstdCompressor(level=1).compress


class OperatorSnapshot(StoredRecord):
    """One operator's state changes and output of one epoch, which the engine stores at its end."""

    write_set: WriteSet = WriteSet()
    outbox: OutputBatch = field(default_factory=OutputBatch)


class OperatorRunner:
    """Runs one process's instance of an operator, and withholds its writes and rows until they are committed.

    An epoch has three phases:

    1. `process` changes state in memory, and collects rows in the outbox.
    2. `snapshot` hands both to the engine, which stores the snapshots of all operators atomically.
    3. The next `process` applies the writes to the database, and releases the rows to the sink.

    Recovery is phase 3 with the last stored snapshot. Rows are thus sent again and never recomputed, so two
    rows with one `row_id` are equal even if a judge or a clock had a part in them.
    """

    def __init__(
        self,
        node: StatefulNode,
        database: Database,
        control: FlowControl,
        on_commit: Callable[[], None],
        resume_snapshot: bytes | None,
    ) -> None:
        self._node = node
        self._database = database
        self._control = control
        self._on_commit = on_commit
        self._has_snapshot = resume_snapshot is not None
        self._prepared: OperatorSnapshot | None = (
            msgspec.msgpack.decode(zstandard.decompress(resume_snapshot), type=OperatorSnapshot)
            if resume_snapshot
            else OperatorSnapshot()
        )
        """The last snapshot, until input proves that it is committed."""
        self._instance: tuple[StateStore, StatefulOperator[Any, Any]] | None = None
        self._outbox = OutputBatch()
        self._sender_count = sum(edge.sender_count for edge in node.inputs)
        self._watermarks_by_sender: dict[str, Watermarks] = {}

    def process(self, envelopes: list[Envelope[Any]]) -> Emission[Any]:
        """Call the operator on `envelopes`, and return what it emits.

        The first call of an epoch also commits the previous epoch's writes, and emits its output.
        """
        committed, self._prepared = self._prepared, None
        store, operator = self._instance or self._recover(committed or OperatorSnapshot())
        if committed is not None:
            store.commit(committed.write_set)
            self._on_commit()

        for envelope in envelopes:
            if envelope.watermarks:
                self._watermarks_by_sender[envelope.sender] = envelope.watermarks
        payloads = [envelope.payload for envelope in envelopes if envelope.payload is not None]
        result = operator.process(payloads, self.get_input_watermarks(), self._outbox)
        if result.has_more_work:
            self._control.report_backlog()
        watermarks = NO_WATERMARK if result.has_more_work else result.watermarks
        return Emission(
            payload=result.payload,
            watermarks=watermarks,
            output=OutputBatch() if committed is None else committed.outbox,
            requests_shutdown=self._node.ends_flow and watermarks.is_final,
        )

    def snapshot(self) -> bytes:
        """End the epoch, and return what the engine must store for it."""
        # At the end of the input, Bytewax asks again with no input in between, and must get the same.
        if self._prepared is None and self._instance:
            self._prepared = OperatorSnapshot(self._instance[0].prepare_commit(), self._outbox)
            self._outbox = OutputBatch()
        return _compress(msgspec.msgpack.encode(self._prepared))

    def get_input_watermarks(self) -> Watermarks:
        """Return the minimum of the senders' watermarks, or `NO_WATERMARK` until each has sent one."""
        received = self._watermarks_by_sender.values()
        if not received or len(received) < self._sender_count:
            return NO_WATERMARK
        return Watermarks(
            event_time_ms=min([watermarks.event_time_ms for watermarks in received]),
            is_final=all(watermarks.is_final for watermarks in received),
            backfill_published_ms=max([watermarks.backfill_published_ms for watermarks in received]),
            judged_ms=min([watermarks.judged_ms for watermarks in received]),
        )

    def get_unsent_output(self) -> OutputBatch:
        """Return the output of the last epoch, which no input followed to release it."""
        return self._outbox if self._prepared is None else self._prepared.outbox

    def persist_final_state(self) -> None:
        """After the engine has committed the last epoch, write it to the database, unsent rows included."""
        if self._instance and self._prepared is not None:
            store = self._instance[0]
            store.commit(self._prepared.write_set)
            store.save_outbox(self._prepared.outbox)

    def _recover(self, committed: OperatorSnapshot) -> tuple[StateStore, StatefulOperator[Any, Any]]:
        """Bring the database up to `committed`, and create the operator."""
        store = StateStore(self._database, self._node.name, committed.write_set)
        if not self._has_snapshot:  # After a restore or a migration, the unsent rows are in the database.
            committed.outbox = store.load_outbox()
        self._instance = store, self._node.create_operator(store)
        return self._instance
