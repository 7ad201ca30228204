"""The start-up handshake, in which the processes of a cluster check that they belong together.

Bytewax would accept any state directories as a cluster's, and write to them. One that is lost or mixed up
would then corrupt the others. So process 0 first hears from all, on the port that Bytewax then takes over.
"""

import logging
import socket
import tomllib
from contextlib import ExitStack, suppress
from hashlib import sha256
from importlib.metadata import version
from select import select
from typing import Final
from uuid import uuid4

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from afterword.backoff import generate_backoff_delays
from afterword.clock import now_ms
from afterword.config.file import Config
from afterword.config.settings import ENV_PREFIX, Settings
from afterword.errors import AfterwordError
from afterword.logs import RateLimitedLogger
from afterword.model.cluster import split_address
from afterword.runtime.job import JobOptions

# Every other setting must be equal in all processes, so a new one is compared unless it is listed here.
_PER_PROCESS_SETTINGS: Final = frozenset(
    (
        *("process_index", "state_dir", "http_address", "evaluation_events", "config"),
        *("judge_key_file", "judge_project", "judge_region", "console_token", "console_retention_days"),
    )
)
_POLL_INTERVAL_S: Final = 0.2
_MISMATCH_RETRY_S: Final = 1
_SOCKET_TIMEOUT_S: Final = 5
_MAX_MESSAGE_BYTES: Final = 1 << 20

_progress_log = RateLimitedLogger(logging.getLogger(__name__))
_mismatch_log = RateLimitedLogger(logging.getLogger(__name__))


# The wire names are those of every release, so that two releases can report that their versions differ.
class HandshakeRequest(Struct, frozen=True, kw_only=True):
    """A process's state and settings, which it sends to process 0."""

    index: int
    run_ids: tuple[str, ...] = field(name="runs")
    """The latest starts that its state directory took part in."""
    has_state: bool
    needs_migration: bool = False
    settings: dict[str, str] = {}
    """The settings that must match in all processes, by display name. `run_handshake` sets them."""
    startup_error: str | None = None
    """Why this process can't start. No process starts then."""


class HandshakeResponse(Struct, frozen=True, kw_only=True):
    """Process 0's answer."""

    run_ids: tuple[str, ...] = field(default=(), name="runs")
    """The last start that all took part in, and this one."""
    has_pending_migration: bool = False
    """If so, no run starts: the processes migrate their directories, and repeat the handshake."""
    refusal: str = ""
    mismatch: str = field(default="", name="difference")
    """Names a setting that differs from process 0's. The peer retries, since a rollout may be under way."""


type _Peers = dict[int, tuple[socket.socket, HandshakeRequest]]
"""The connection and the request of each peer that has arrived, by its index."""


def run_handshake(options: JobOptions, request: HandshakeRequest) -> tuple[JobOptions, HandshakeResponse]:
    """Block until every process has arrived with equal settings and a state directory of the same cluster.

    Returns `options` with the config that was agreed on, and the response. Raises `AfterwordError`
    if the cluster can't start, and exits if the process is asked to shut down first.
    """
    handshake = _Handshake(options, request)
    if options.cluster.size == 1:
        response = _build_response([request])
    elif options.cluster.index == 0:
        response = handshake.accept_peers()
    else:
        response = handshake.connect_to_coordinator()
    if response.refusal:
        raise AfterwordError(response.refusal)
    return handshake.options, response


def describe_shared_settings(options: JobOptions) -> dict[str, str]:
    """Return all that would make two processes disagree about a row, or wait for each other for ever."""
    values = {name: getattr(options.settings, name) for name in Settings.model_fields}
    return {
        "version of Afterword": version("afterword"),
        **{
            f"{ENV_PREFIX}{name.upper()}": str(sorted(value.items()) if isinstance(value, dict) else value)
            for name, value in values.items()
            if name not in _PER_PROCESS_SETTINGS
        },
        "the list of visible subscriptions": str(sorted(options.source.formats_by_input)),
        "the content of AFTERWORD_CONFIG, or of a file that it names,": _hash_config(options.config),
    }


class _Handshake:
    """One process's side of the handshake: process 0 accepts connections, and the others connect to it."""

    def __init__(self, options: JobOptions, request: HandshakeRequest) -> None:
        self.options = options
        self._request = replace(request, settings=describe_shared_settings(options))

    def accept_peers(self) -> HandshakeResponse:
        """Wait for a matching request from every peer, and send all of them the response that is returned."""
        peers: _Peers = {}
        with ExitStack() as stack:
            stack.callback(_close_connections, peers)
            with _create_server_socket(split_address(self.options.cluster.peers[0])) as listener:
                while missing := [
                    str(index) for index in range(1, self.options.cluster.size) if index not in peers
                ]:
                    self._log_and_sleep(0, f"waiting for process {', '.join(missing)}")
                    if peer := _accept_request(listener):
                        self._admit_peer(peer, peers)
            response = _build_response([self._request, *(peers[index][1] for index in sorted(peers))])
            for connection, _ in peers.values():
                with suppress(OSError):
                    _send_message(connection, response)
        return response

    def connect_to_coordinator(self) -> HandshakeResponse:
        """Send the request to process 0 until it answers without a mismatch, and return that response."""
        host, port = split_address(self.options.cluster.peers[0])
        delays = generate_backoff_delays(0.005, _POLL_INTERVAL_S)
        while True:
            delay_s = next(delays)
            with (
                suppress(OSError, msgspec.DecodeError),
                socket.create_connection((host, port), _SOCKET_TIMEOUT_S) as connection,
            ):
                _send_message(connection, self._request)
                while not select([connection], [], [], _POLL_INTERVAL_S)[0]:
                    self._log_and_sleep(0, "waiting for the other processes")
                if not (response := _receive_message(connection, HandshakeResponse)).mismatch:
                    return response
                _mismatch_log.warning(response.mismatch)
                self._reload_config()
                delay_s = _MISMATCH_RETRY_S
            self._log_and_sleep(delay_s, f"waiting for process 0 at {host}:{port}")

    def _admit_peer(
        self,
        peer: tuple[socket.socket, HandshakeRequest],
        peers: _Peers,
    ) -> None:
        """Add `peer` to `peers`, and reject all of them whose settings differ from this process's."""
        if earlier := peers.get(peer[1].index):
            earlier[0].close()
        peers[peer[1].index] = peer
        if _find_mismatch(self._request, peer[1]):
            self._reload_config()
        for index, (connection, request) in list(peers.items()):
            if mismatch := _find_mismatch(self._request, request):
                _mismatch_log.warning(mismatch)
                del peers[index]
                with connection, suppress(OSError):
                    _send_message(connection, HandshakeResponse(mismatch=mismatch))

    def _reload_config(self) -> None:
        """Read the config file again, since an edit may have reached another process first."""
        if self.options.reload_config:
            with suppress(AfterwordError):
                self.options = replace(self.options, config=self.options.reload_config())
                self._request = replace(self._request, settings=describe_shared_settings(self.options))

    def _log_and_sleep(self, delay_s: float, reason: str) -> None:
        """Log `reason` and sleep. Exits if the process is asked to shut down."""
        _progress_log.warning(reason)
        if self.options.control.shutdown_event.wait(delay_s):
            raise SystemExit(0)


def _close_connections(peers: _Peers) -> None:
    """Close the connection of each of `peers`."""
    for connection, _ in peers.values():
        connection.close()


def _hash_config(config: Config) -> str:
    """Return a hash of the config's values and of its checks' code and schemas, but not of its formatting."""
    values = tomllib.loads(config.source.decode("utf-8-sig"))
    scorers = [check.scorer for check in config.checks] + [
        rubric.scorer for rubric in config.rubrics.values()
    ]
    return sha256(msgspec.json.encode([values, sorted(scorers)], order="sorted")).hexdigest()


def _find_mismatch(expected: HandshakeRequest, actual: HandshakeRequest) -> str | None:
    """Return a message that names the first setting in which `actual` differs, or None."""
    for name, value in expected.settings.items():
        if actual.settings.get(name) != value:
            return f"{name} differs between process 0 and process {actual.index}: give all the same"
    return None


def _build_response(requests: list[HandshakeRequest]) -> HandshakeResponse:
    """Return a new run id, or a refusal if a process can't start or the directories share no earlier run."""
    if error := next((request.startup_error for request in requests if request.startup_error), None):
        return HandshakeResponse(refusal=error)
    # A process can die before it records a start. Then the dataflow never ran, and the one before counts.
    shared_ids = [
        run_id for run_id in requests[0].run_ids if all(run_id in request.run_ids for request in requests)
    ]
    if len(requests) > 1 and not shared_ids and any(request.has_state for request in requests):
        newest_ids = max(request.run_ids[-1:] for request in requests)
        outlier = next(request for request in requests if request.run_ids[-1:] != newest_ids)
        return HandshakeResponse(
            refusal=f"the state directory of process {outlier.index} is empty, older or another cluster's: "
            "put its own back, or `restore --rewound` a savepoint on every process"
        )
    if any(request.needs_migration for request in requests):
        return HandshakeResponse(has_pending_migration=True)
    return HandshakeResponse(run_ids=(*shared_ids[-1:], f"{now_ms()}-{uuid4().hex}"))


def _create_server_socket(address: tuple[str, int]) -> socket.socket:
    """Return a server socket on `address`. Raises `AfterwordError` if it can't be bound."""
    try:
        listener = socket.create_server(address, family=socket.getaddrinfo(*address)[0][0])
    except OSError as error:
        raise AfterwordError(
            f"AFTERWORD_PEERS: cannot listen on {address[0]}:{address[1]}: {error}"
        ) from None
    listener.settimeout(_POLL_INTERVAL_S)
    return listener


def _accept_request(listener: socket.socket) -> tuple[socket.socket, HandshakeRequest] | None:
    """Return the next connection and its request, or None after a timeout or an invalid request."""
    with suppress(OSError, msgspec.DecodeError), ExitStack() as stack:
        connection = stack.enter_context(listener.accept()[0])
        connection.settimeout(_SOCKET_TIMEOUT_S)
        request = _receive_message(connection, HandshakeRequest)
        stack.pop_all()
        return connection, request
    return None


def _send_message(connection: socket.socket, message: Struct) -> None:
    """Write `message` as one line of JSON."""
    connection.sendall(msgspec.json.encode(message) + b"\n")


def _receive_message[T](connection: socket.socket, message_type: type[T]) -> T:
    """Read one line of JSON as a `message_type`."""
    with connection.makefile("rb") as lines:
        return msgspec.json.decode(lines.readline(_MAX_MESSAGE_BYTES), type=message_type)
