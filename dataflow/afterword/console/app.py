"""Assembles the Flask application: routes, security hooks, database connections and error pages."""

import sqlite3
from contextlib import ExitStack
from pathlib import Path
from typing import Final, cast

from flask import Flask, Response, g
from werkzeug.exceptions import HTTPException, ServiceUnavailable

from afterword.config.settings import Settings
from afterword.console.render import render_page
from afterword.console.routes import blueprint
from afterword.console.security import register_security_hooks
from afterword.console.store import open_database

_MAX_FORM_BYTES: Final = 200_000


def create_app(directory: Path, settings: Settings) -> Flask:
    """Return the console's WSGI application, which serves the database in `directory`."""
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = _MAX_FORM_BYTES
    register_security_hooks(app, settings.console_token)
    app.register_blueprint(blueprint)

    @app.before_request
    def open_store() -> None:
        """Set `g.store` to a new database connection, and `g.settings`, for the current request."""
        g.settings, g.exit_stack = settings, ExitStack()
        g.store = g.exit_stack.enter_context(open_database(directory))

    @app.teardown_request
    def close_store(_: BaseException | None) -> None:
        """Close the current request's database connection, if it was opened."""
        if "exit_stack" in g:
            g.exit_stack.close()

    @app.errorhandler(HTTPException)
    def handle_http_error(error: HTTPException) -> Response:
        """Return the error page for `error`, with its status and headers."""
        response = cast(Response, error.get_response())
        response.set_data(render_page("error", error=error))
        return response

    @app.errorhandler(sqlite3.OperationalError)
    def handle_database_error(error: sqlite3.OperationalError) -> Response:
        """Return a 503 page for `error`, such as a lock timeout or a full disk."""
        return handle_http_error(ServiceUnavailable(f"Database error: {error}. Nothing was changed."))

    return app
