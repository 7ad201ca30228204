"""The liveness probe, which fails only if restarting the process could help."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import Final

from msgspec import Struct

from afterword.telemetry.status import RuntimeStatus

STALL_TIMEOUT_S: Final = 10
"""The time without a commit after which the probe fails: 20 epochs. Its failure threshold adds to this."""

_PEER_TIMEOUT_S: Final = 2


class LivenessProbe(Struct, frozen=True):
    """Requires commits to advance, unless they are blocked by a publish, which a restart would not fix.

    A cluster commits together, so a blocked publish in one process keeps every process live. A frozen or
    unreachable peer does not, because Bytewax would wait for it indefinitely.
    """

    status: RuntimeStatus
    is_publishing: Callable[[], bool]
    """Returns True while this process has a publish request pending."""
    peer_addresses: Sequence[tuple[str, int]]
    """The HTTP host and port of every other process."""

    def check_liveness(self) -> tuple[bool, str]:
        """Return whether the process is live, and the reason. Blocks to query the peers if commits stall."""
        commit_age_s = self.status.get_commit_age_s()
        if not self.status.is_running:
            return True, "starting, or waiting for its peers"
        if commit_age_s < STALL_TIMEOUT_S:
            return True, "committing"
        if self.is_publishing():
            return True, "waiting for Pub/Sub"
        with ThreadPoolExecutor(len(self.peer_addresses) or 1) as executor:
            if any(executor.map(_is_peer_publishing, self.peer_addresses)):
                return True, "a peer is waiting for Pub/Sub"
        return False, f"no commit for {commit_age_s:.0f} s"


def _is_peer_publishing(address: tuple[str, int]) -> bool:
    """Return True if the peer at `address` reports a pending publish, and False if it does not respond."""
    host, port = address
    try:
        with closing(HTTPConnection(host, port, timeout=_PEER_TIMEOUT_S)) as connection:
            connection.request("GET", "/publishing")
            return connection.getresponse().status == HTTPStatus.OK
    except (OSError, HTTPException):
        return False
