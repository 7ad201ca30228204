"""An in-memory `Database` that can lose its unsynced writes."""

from bisect import bisect_left, bisect_right, insort


class InMemoryDatabase:
    """Implements `afterword.state.database.Database`."""

    def __init__(self):
        self._values = {}
        self._sorted_keys = []
        self._undo_log = []
        """For each write since the last `sync`, the write that reverts it."""

    def get_many(self, keys):
        return [self._values.get(key) for key in keys]

    def scan(self, start, stop):
        keys = self._sorted_keys
        index = bisect_left(keys, start)
        while index < len(keys) and (key := keys[index]) < stop:
            yield key, self._values[key]
            index = bisect_right(keys, key)

    def write(self, writes):
        self._undo_log.append({key: self._values.get(key) for key in writes})
        self._apply_writes(writes)

    def sync(self):
        self._undo_log.clear()

    def lose_unsynced_writes(self, random):
        """Revert a random, non-empty suffix of the writes since the last `sync`, as a power loss would."""
        if self._undo_log:
            for writes in reversed(self._undo_log[random.randrange(len(self._undo_log)) :]):
                self._apply_writes(writes)
            self._undo_log.clear()

    def _apply_writes(self, writes):
        """Set each key of `writes` to its value, or delete it if the value is None."""
        for key, value in writes.items():
            if value is not None:
                if key not in self._values:
                    insort(self._sorted_keys, key)
                self._values[key] = value
            elif self._values.pop(key, None) is not None:
                del self._sorted_keys[bisect_left(self._sorted_keys, key)]
