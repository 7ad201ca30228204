"""The processes of a cluster, and the routing of keys to them."""

from collections import defaultdict
from collections.abc import Callable
from typing import Final
from zlib import crc32

from msgspec import Struct

SHARD_COUNT: Final = 16
"""The number of hash ranges that keys are routed by, and so the largest number of processes."""


class Cluster(Struct, frozen=True):
    """This process's view of the cluster.

    Each process has one state partition, for the shards that it owns.
    """

    peers: tuple[str, ...] = ()
    """Every process's `host:port`. Empty for a single process."""
    index: int = 0
    shard_count: int = SHARD_COUNT

    @property
    def size(self) -> int:
        """The number of processes."""
        return len(self.peers) or 1

    @property
    def local_shard_fraction(self) -> float:
        """The fraction of all keys that this process owns."""
        return self.get_local_share(self.shard_count) / self.shard_count

    @property
    def other_hosts(self) -> list[str]:
        """The host of every process but this one."""
        return [split_address(peer)[0] for index, peer in enumerate(self.peers) if index != self.index]

    def get_local_share(self, total: int) -> int:
        """Return this process's part of `total` units that are distributed round-robin."""
        return len(range(self.index, total, self.size))

    def get_owner(self, routing_key: str) -> int:
        """Return the index of the process that holds the state of `routing_key`."""
        return crc32(routing_key.encode()) % self.shard_count % self.size

    def partition_by_owner[T](
        self, items: list[T], get_routing_key: Callable[[T], str]
    ) -> dict[int, list[T]]:
        """Return `items` grouped by the index of the process that owns them, without empty groups."""
        if self.size == 1:
            return {0: items} if items else {}
        groups = defaultdict(list)
        for item in items:
            groups[self.get_owner(get_routing_key(item))].append(item)
        return groups


SINGLE_PROCESS: Final = Cluster()


def split_address(address: str) -> tuple[str, int]:
    """Return the host and the port of `host:port`."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)
