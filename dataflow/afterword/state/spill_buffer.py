"""A durable, append-only buffer for records that can't be processed yet."""

from collections import Counter, defaultdict
from itertools import chain
from typing import Final
from zlib import crc32

import msgspec

from afterword.state.database import Database, Writes, find_first_key, get_prefix_end
from afterword.state.table import PersistentCounter

_BUCKET_COUNT: Final = 2048
_encode_into: Final = msgspec.msgpack.Encoder().encode_into


class SpillBuffer[V]:
    """Buffers named records in hash buckets, and returns them one bucket at a time.

    Appending reads nothing, and an epoch writes one block to a bucket, however many records it has. Records
    with one name share a bucket, so they are returned together, in the order of their arrival.
    """

    def __init__(
        self, database: Database, prefix: bytes, record_type: type[V], block_sequence: PersistentCounter
    ) -> None:
        """`block_sequence` numbers the epochs that have written blocks since the buffer was last empty."""
        self._database = database
        self._prefix = prefix
        self._end_key = get_prefix_end(prefix)
        self._block_sequence = block_sequence
        self._decode = msgspec.msgpack.Decoder(list[tuple[str, record_type]]).decode  # type: ignore[valid-type]
        self._appended: dict[int, bytearray] = defaultdict(bytearray)
        self._appended_counts: Counter[int] = Counter()
        self._writes: Writes = {}
        # No stored block precedes this key. Scanning from it skips the tombstones of earlier blocks.
        self._first_key = find_first_key(database, prefix) or self._end_key

    def __bool__(self) -> bool:
        return bool(self._appended) or self._first_key < self._end_key

    def append(self, records: list[tuple[str, V]]) -> None:
        """Add `records`, each with its name."""
        appended = self._appended
        # The hash's low bits chose the process.
        buckets = [(crc32(name.encode()) >> 16) % _BUCKET_COUNT for name, _ in records]
        for bucket, named_record in zip(buckets, records, strict=True):
            _encode_into(named_record, appended[bucket], -1)
        self._appended_counts.update(buckets)

    def pop_bucket(self, max_bytes: int) -> tuple[list[tuple[str, V]], bool]:
        """Remove and return about `max_bytes` of the first bucket's records, and whether that emptied it."""
        first_stored_bucket = int.from_bytes(self._first_key.removeprefix(self._prefix)[:2].ljust(2, b"\xff"))
        bucket = min([first_stored_bucket, *self._appended])
        blocks, is_exhausted = self._pop_stored_blocks(bucket, max_bytes)
        if is_exhausted and bucket in self._appended:
            blocks.append(self._pop_appended_block(bucket))
        return list(chain.from_iterable(map(self._decode, blocks))), is_exhausted

    def take_pending_writes(self) -> Writes:
        """Encode this epoch's appends as blocks, and clear them. It may change `block_sequence`."""
        writes, self._writes = self._writes, {}
        sequence_number = self._block_sequence.value
        self._block_sequence.add(bool(self._appended) if self else -sequence_number)
        for bucket in list(self._appended):
            key = self._prefix + bucket.to_bytes(2) + sequence_number.to_bytes(8)
            writes[key] = self._pop_appended_block(bucket)
            self._first_key = min(self._first_key, key)
        return writes

    def _pop_appended_block(self, bucket: int) -> bytes:
        """Remove this epoch's appends to `bucket`, and return them as a MessagePack array."""
        return b"\xdd" + self._appended_counts.pop(bucket).to_bytes(4) + self._appended.pop(bucket)

    def _pop_stored_blocks(self, bucket: int, max_bytes: int) -> tuple[list[bytes], bool]:
        """Remove and return about `max_bytes` of the stored blocks of `bucket`, and whether that was all."""
        blocks: list[bytes] = []
        bucket_prefix = self._prefix + bucket.to_bytes(2)
        for key, block in self._database.scan(self._first_key, self._end_key):
            is_exhausted = not key.startswith(bucket_prefix)
            if is_exhausted or max_bytes <= 0:
                self._first_key = key
                return blocks, is_exhausted
            self._writes[key] = None
            blocks.append(block)
            max_bytes -= len(block)
        self._first_key = self._end_key
        return blocks, True
