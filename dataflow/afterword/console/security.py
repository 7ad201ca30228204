"""Authentication, protection against CSRF and DNS rebinding, and security headers."""

from hmac import compare_digest
from ipaddress import ip_address
from typing import Final
from urllib.parse import urlsplit

from flask import Flask, Response, abort, request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Unauthorized

_SECURITY_HEADERS: Final = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str) -> bool:
    """Return True if `host` is a loopback IP address or `localhost`."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def register_security_hooks(app: Flask, token: str) -> None:
    """Make `app` authorize every request and add security headers to every response.

    `token` is the password for HTTP Basic authentication. If it is empty, the `Host` must be loopback.
    """

    @app.before_request
    def authorize_request() -> None:
        """Abort with 401 if the token is wrong, or 403 for a disallowed host or a cross-site write."""
        if token and not _request_has_token(token):
            challenge = WWWAuthenticate("basic", {"realm": "Afterword"})
            raise Unauthorized(
                "Sign in with any user name, and the console's token as the password.", None, challenge
            )
        # With DNS rebinding, another site resolves its name to this machine. That does not reveal the token.
        if not token and not is_loopback(urlsplit(f"//{request.host}").hostname or ""):
            abort(403, "Without a token, the console accepts only requests to localhost.")
        if request.method not in ("GET", "HEAD") and _is_cross_site_request():
            abort(403, "Cross-site requests can't change data: use the console's pages.")

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        """Return `response` with the security headers, and with caching disabled by default."""
        response.headers.update(_SECURITY_HEADERS)
        # Erased text must not remain in a browser's cache.
        response.headers.setdefault("Cache-Control", "no-store")
        return response


def _request_has_token(token: str) -> bool:
    """Return True if the current request's password equals `token`, compared in constant time."""
    password = request.authorization.password if request.authorization else None
    return compare_digest((password or "").encode(), token.encode())


def _is_cross_site_request() -> bool:
    """Return True if a browser sent the current request from another origin.

    A browser sends `Sec-Fetch-Site` or `Origin` with every write, so a request with neither is not from one.
    """
    if fetch_site := request.headers.get("Sec-Fetch-Site"):
        return fetch_site != "same-origin"
    return request.origin is not None and request.origin.partition("://")[2] != request.host
