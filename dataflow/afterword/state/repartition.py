"""Builds one process's database from the entries of any number of partitions."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Final

import msgspec

from afterword.join.state import JoinState, RescanState
from afterword.model.cluster import Cluster
from afterword.model.output import OutputBatch
from afterword.scoring.state import JudgeTask, OpenSession
from afterword.state import keys
from afterword.state.database import Database, Writes, get_prefix_end
from afterword.state.descriptors import SpillBufferKey, StateKey, TableKey, TimersKey, ValueKey
from afterword.state.judge_queue import JudgeQueue
from afterword.state.store import StateStore, WriteSet
from afterword.state.timers import decode_timer_run

type Entry = tuple[bytes, bytes]
"""A database key and its value."""

type _EntryHandler = Callable[[bytes, bytes], None]
"""Imports one entry of a collection, given its name and its value."""

_MAX_BUFFERED_BYTES: Final = 4 << 20
_STAGED_TASKS_PREFIX: Final = b"import/tasks/"
_SPILL_SEQUENCES: Final[dict[StateKey, ValueKey[int]]] = {keys.SPILLED_UPDATES: keys.SPILL_SEQUENCE}

_encode: Final = msgspec.msgpack.Encoder().encode
_decode_page: Final = msgspec.msgpack.Decoder(dict[int, JudgeTask]).decode
_decode_tasks: Final = msgspec.msgpack.Decoder(list[JudgeTask]).decode
_decode_join_state: Final = msgspec.msgpack.Decoder(JoinState).decode
_decode_open_session: Final = msgspec.msgpack.Decoder(OpenSession).decode

# For the tables that a counter sums over: the counter, and what an encoded record adds to it.
_DERIVED_COUNTERS: Final[dict[StateKey, tuple[ValueKey[int], Callable[[bytes], int]]]] = {
    keys.TRACES: (keys.WAITING_COUNT, lambda data: _decode_join_state(data).waiting_count),
    keys.OPEN_SESSIONS: (keys.SAMPLED_SESSION_COUNT, lambda data: _decode_open_session(data).is_sampled),
}
# These describe one partition, so they are rebuilt. An imported state is at generation 0, with no snapshots.
_REBUILT_KEYS: Final[frozenset[StateKey]] = frozenset(
    (
        *keys.GENERATIONS.values(),
        *_SPILL_SEQUENCES.values(),
        *(counter for counter, _ in _DERIVED_COUNTERS.values()),
        keys.QUEUE_METADATA,
    )
)


class StateImporter:
    """Writes the entries that one process of `cluster` owns to its empty `database`, in bounded memory.

    Call `import_entries` with every source partition's entries, and then `finish`. Until then the database is
    invalid. Entries are routed by their descriptors, and those without a routing key go to process 0.
    """

    def __init__(self, database: Database, cluster: Cluster, window_ms: int) -> None:
        self._database = database
        self._cluster = cluster
        self._stores = {operator: StateStore(database, operator, WriteSet()) for operator in keys.OPERATORS}
        self._queue = JudgeQueue(self._stores[keys.JUDGE], window_ms)
        self._handlers = {key.prefix: self._create_handler(key) for key in keys.ALL_KEYS}
        self._writes: Writes = {}
        self._buffered_bytes = 0
        self._staged_page_count = 0
        self._owns_outboxes = False
        self._outboxes: dict[str, OutputBatch] = {}
        self._rescan: RescanState | None = None

    def import_entries(self, entries: Iterable[Entry], source_index: int) -> None:
        """Import this process's share of `entries`, which come from the partition `source_index`.

        Raises `AfterwordError` for a key that no operator claims.
        """
        self._owns_outboxes = source_index % self._cluster.size == self._cluster.index
        for key, value in entries:
            prefix_length = key.find(b"/", key.find(b"/") + 1) + 1
            if not (handler := self._handlers.get(key[:prefix_length])):
                raise keys.build_unknown_key_error(key)
            handler(key[prefix_length:], value)
            self._flush_if_full(len(key) + len(value))

    def finish(self) -> None:
        """Build the judge's queue, write the merged values, and block until the database is on disk."""
        self._flush()
        for key, tasks in self._database.scan(_STAGED_TASKS_PREFIX, get_prefix_end(_STAGED_TASKS_PREFIX)):
            self._queue.append(_decode_tasks(tasks))
            self._writes[key] = None
            self._flush_if_full(len(tasks))
        for operator, outbox in self._outboxes.items():
            self._stores[operator].save_outbox(outbox)
        if self._rescan:
            self._writes[keys.RESCAN.prefix] = _encode(self._rescan)
        self._flush()
        self._database.sync()

    def _create_handler(self, key: StateKey) -> _EntryHandler:
        """Return the function that imports the entries of the collection `key`."""
        if key in _REBUILT_KEYS:
            return lambda _name, _value: None
        if key == keys.OUTBOXES[key.operator]:
            return lambda _, value: self._merge_outbox(key.operator, value)
        if key == keys.RESCAN:
            return lambda _, value: self._merge_rescan(value)
        if key == keys.QUEUE_PAGES:
            return lambda _, value: self._stage_tasks(value)
        if isinstance(key, TimersKey):
            return self._create_timers_handler(key)
        if isinstance(key, SpillBufferKey):
            return self._create_spill_buffer_handler(key)
        return self._create_record_handler(key)

    def _create_record_handler(self, key: StateKey) -> _EntryHandler:
        """Return a handler that copies the owned records of a table or value, and sums their counter."""
        prefix, counter = key.prefix, None
        get_routing_key = key.get_routing_key if isinstance(key, TableKey) else None
        if key in _DERIVED_COUNTERS:
            counter_key, get_increment = _DERIVED_COUNTERS[key]
            counter = self._stores[counter_key.operator].open_counter(counter_key)

        def import_record(name: bytes, value: bytes) -> None:
            if self._is_owned(name.decode(), get_routing_key):
                self._writes[prefix + name] = value
                if counter:
                    counter.add(get_increment(value))

        return import_record

    def _create_timers_handler(self, key: TimersKey) -> _EntryHandler:
        """Return a handler that schedules the owned timers of a run."""
        timers = self._stores[key.operator].open_timers(key)

        def import_run(_name: bytes, run: bytes) -> None:
            for due_ms, name in decode_timer_run(run):
                if self._is_owned(name, key.get_routing_key):
                    timers.schedule(due_ms, name)

        return import_run

    def _create_spill_buffer_handler(self, key: SpillBufferKey[Any]) -> _EntryHandler:
        """Return a handler that appends the owned records of a block, without decoding them."""
        buffer = self._stores[key.operator].open_spill_buffer(key, _SPILL_SEQUENCES[key])
        decode_block = msgspec.msgpack.Decoder(list[tuple[str, msgspec.Raw]]).decode
        return lambda _, block: buffer.append(
            [(name, record) for name, record in decode_block(block) if self._is_owned(name, str)]
        )

    def _stage_tasks(self, page: bytes) -> None:
        """Store the owned tasks of a queue page under their event time, for `finish` to queue in that order.

        Concatenated queues would put one partition's oldest tasks, which hold back alerts and may be in an
        open batch, behind the whole backlog of another.
        """
        tasks = [
            task
            for task in _decode_page(page).values()
            if self._is_owned(task.activation.published_session_id, str)
        ]
        if tasks:
            sort_key = min(task.event_time_ms for task in tasks).to_bytes(8)
            self._writes[_STAGED_TASKS_PREFIX + sort_key + self._staged_page_count.to_bytes(8)] = _encode(
                tasks
            )
            self._staged_page_count += 1

    def _merge_outbox(self, operator: str, value: bytes) -> None:
        """Add an outbox to that of `operator`, if this is the one process that sends the source's rows."""
        if not (self._owns_outboxes and (outbox := msgspec.msgpack.decode(value, type=OutputBatch))):
            return
        merged = self._outboxes.setdefault(operator, OutputBatch())
        for stream, blocks in outbox.encoded_rows.items():
            merged.encoded_rows.setdefault(stream, []).extend(blocks)
        merged.row_counts = dict(Counter(merged.row_counts) + Counter(outbox.row_counts))
        for disposition, count in outbox.counters.dispositions.items():
            merged.counters.add_disposition(disposition, count)
        for (scorer_name, result), count in outbox.counters.results.items():
            merged.counters.add_result(scorer_name, result, count)
        merged.counters.verdict_cost_usd += outbox.counters.verdict_cost_usd

    def _merge_rescan(self, value: bytes) -> None:
        """Keep the longest outcome timeout of any source, and restart the rescan if any had not finished."""
        rescan = msgspec.msgpack.decode(value, type=RescanState)
        merged = self._rescan = self._rescan or RescanState(rescan.outcome_timeout_ms)
        merged.outcome_timeout_ms = max(merged.outcome_timeout_ms, rescan.outcome_timeout_ms)
        if rescan.next_trace_id is not None:
            merged.next_trace_id = ""

    def _is_owned(self, name: str, get_routing_key: Callable[[str], str] | None) -> bool:
        """Return whether this process owns `name`. Without `get_routing_key`, process 0 does."""
        owner_index = self._cluster.get_owner(get_routing_key(name)) if get_routing_key else 0
        return owner_index == self._cluster.index

    def _flush_if_full(self, added_bytes: int) -> None:
        self._buffered_bytes += added_bytes
        if self._buffered_bytes >= _MAX_BUFFERED_BYTES:
            self._flush()

    def _flush(self) -> None:
        """Write all buffered changes to the database, without advancing any generation."""
        for store in self._stores.values():
            self._writes |= store.prepare_commit().writes
        self._database.write(self._writes)
        self._writes, self._buffered_bytes = {}, 0
