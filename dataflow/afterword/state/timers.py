"""A durable index of names by the time at which they are due."""

from heapq import heappop, heappush
from itertools import batched, islice
from typing import Final

import msgspec
from xxhash import xxh3_128_digest

from afterword.state.database import Database, Writes, get_prefix_end

Timer = tuple[int, str]
"""A due time and a name."""

decode_timer_run: Final = msgspec.msgpack.Decoder(list[Timer]).decode
_RUN_LENGTH: Final = 256


class Timers:
    """A durable priority queue of timers. None can be cancelled, so the caller checks what is still due.

    Timers are stored in sorted runs, each under its earliest time, which is far cheaper than a key for each.
    A run is loaded when that time is reached, and its remainder is stored in a new run.
    """

    def __init__(self, database: Database, prefix: bytes) -> None:
        self._database = database
        self._prefix = prefix
        self._heap: list[Timer] = []
        self._writes: Writes = {}
        # No stored run precedes this key. Scanning from it skips the tombstones of earlier runs.
        self._first_key = prefix

    def schedule(self, due_ms: int, name: str) -> None:
        """Add a timer for `name` at `due_ms`."""
        heappush(self._heap, (due_ms, name))

    def pop_due(self, until_ms: int, limit: int) -> list[str]:
        """Remove and return the names of up to `limit` timers that are due by `until_ms`.

        The order is approximately by time, and a name may repeat. Fewer than `limit` means that none is left.
        """
        names: list[str] = []
        heap = self._heap
        while len(names) < limit:
            if heap and heap[0][0] <= until_ms:
                names.append(heappop(heap)[1])
            elif not self._load_due_runs(until_ms, 1 + limit // _RUN_LENGTH):
                break
        return names

    def take_pending_writes(self) -> Writes:
        """Encode the timers that are in memory as runs, and clear them."""
        timers, writes = sorted(self._heap), self._writes
        self._heap, self._writes = [], {}
        for run in batched(timers, _RUN_LENGTH):
            data = msgspec.msgpack.encode(run)
            key = self._build_key(run[0][0]) + xxh3_128_digest(data)
            writes[key] = data
            self._first_key = min(self._first_key, key)
        return writes

    def _load_due_runs(self, until_ms: int, max_run_count: int) -> bool:
        """Move runs that begin by `until_ms` into memory. Return False if there can be none."""
        stop_key, end_key = self._build_key(until_ms + 1), get_prefix_end(self._prefix)
        if self._first_key >= stop_key:
            return False
        entries = self._database.scan(self._first_key, end_key)
        self._first_key = end_key
        for run_count, (key, data) in enumerate(islice(entries, max_run_count + 1)):
            if key >= stop_key or run_count == max_run_count:
                self._first_key = key
                break
            self._writes[key] = None
            for timer in decode_timer_run(data):
                heappush(self._heap, timer)
        return True

    def _build_key(self, due_ms: int) -> bytes:
        """Return the prefix of the keys of the runs that begin at `due_ms`, which sorts by time."""
        return self._prefix + due_ms.to_bytes(8)
