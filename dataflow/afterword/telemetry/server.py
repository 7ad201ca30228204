"""The service's HTTP server: `/metrics`, `/standing` and the health probes."""

import logging
import socket
import threading
from http import HTTPStatus
from typing import Final

import msgspec
from flask import Flask, Response, request
from prometheus_client import make_wsgi_app
from waitress.server import create_server

from afterword.alerting.release_status import ReleaseStatus
from afterword.errors import AfterwordError
from afterword.telemetry.liveness import LivenessProbe

# A liveness probe can hold a thread while it asks the peers, and must not keep theirs waiting.
_THREAD_COUNT: Final = 20


def start_telemetry_server(address: tuple[str, int], liveness: LivenessProbe) -> None:
    """Serve the endpoints at `address` from background threads, until the process exits.

    Raises `AfterwordError` if `address` cannot be bound.
    """
    host, port = address
    try:
        listener = socket.create_server(address, family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise AfterwordError(f"AFTERWORD_HTTP_ADDRESS: cannot listen on port {port}: {error}") from None
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It warns whenever a request has to wait.
    server = create_server(create_telemetry_app(liveness), sockets=[listener], threads=_THREAD_COUNT)
    threading.Thread(target=server.run, name="http", daemon=True).start()


def create_telemetry_app(liveness: LivenessProbe) -> Flask:
    """Return the WSGI application of the endpoints, which report on `liveness` and its runtime status."""
    app, status, metrics_app = Flask(__name__, static_folder=None), liveness.status, make_wsgi_app()

    @app.get("/metrics")
    def get_metrics() -> Response:
        return Response.force_type(metrics_app, request.environ)  # type: ignore[arg-type, return-value]

    @app.get("/livez")
    def get_liveness() -> Response:
        return _build_probe_response(*liveness.check_liveness())

    @app.get("/readyz")
    def get_readiness() -> Response:
        return _build_probe_response(status.is_ready, "ready" if status.is_ready else "starting")

    @app.get("/publishing")
    def get_publishing() -> Response:
        return _build_probe_response(liveness.is_publishing(), "")

    @app.get("/standing")
    def get_release_status() -> Response:
        if (statuses := status.release_statuses) is None:
            return _build_probe_response(False, "only process 0 serves /standing, once it is running")
        if not (release := request.args.get("release")):
            return _build_text_response(
                HTTPStatus.BAD_REQUEST, "release is required: use /standing?release=<name>"
            )
        body = msgspec.json.encode(statuses.get(release) or ReleaseStatus(release))
        return Response(body + b"\n", mimetype="application/json")

    @app.errorhandler(HTTPStatus.NOT_FOUND)
    def list_endpoints(_error: Exception) -> Response:
        return _build_text_response(HTTPStatus.NOT_FOUND, "try /metrics, /standing, /livez or /readyz")

    return app


def _build_probe_response(has_passed: bool, reason: str) -> Response:
    """Return `reason` with the status 200 if the probe has passed, and otherwise 503."""
    return _build_text_response(HTTPStatus.OK if has_passed else HTTPStatus.SERVICE_UNAVAILABLE, reason)


def _build_text_response(status: HTTPStatus, text: str) -> Response:
    """Return a plain-text response of one line."""
    return Response(f"{text}\n", status, mimetype="text/plain")
