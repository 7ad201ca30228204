"""The commands that use the console's store: `console`, `harvest`, `export`, `expire` and `erase`."""

import logging
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Final

from afterword.config.settings import Settings, is_valid_address
from afterword.console.cases import expire_cases, export_cases, get_utc_date
from afterword.console.ingest import is_replay_directory, open_existing_database
from afterword.console.retention import erase_session
from afterword.console.review import cluster_failures
from afterword.console.store import open_database
from afterword.errors import AfterwordError
from afterword.model.cluster import split_address

_MIN_TOKEN_LENGTH: Final = 16


def run_console(settings: Settings, directory: Path, subscribe: bool, address: str) -> None:
    """Serve the store in `directory` at `address`, and block until SIGINT or SIGTERM.

    If `subscribe` is set, also consume the output topics into the store, which is created if it is missing.
    """
    # Imported here, so that the other commands start without loading the web server and the Pub/Sub client.
    from waitress.server import create_server

    from afterword.console.app import create_app
    from afterword.console.consumer import consume_rows, open_subscribers

    _validate_access_settings(address, settings.console_token)
    if subscribe and is_replay_directory(directory):
        raise AfterwordError(f"{directory} holds a replay: give --subscribe a separate directory")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Waitress warns whenever a request waits for a thread, which is normal for a page's static files.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if subscribe:
            subscribers = stack.enter_context(open_subscribers(settings))
            directory.mkdir(parents=True, exist_ok=True)
        store = stack.enter_context(
            open_database(directory) if subscribe else open_existing_database(directory)
        )
        try:
            server = create_server(create_app(directory, settings), listen=address)
        except (OSError, ValueError) as error:
            raise AfterwordError(f"can't listen on {address}: {error}") from None
        print(f"The console is at http://{address}/", flush=True)
        if subscribe:
            # The consumer runs on the main thread, so its failure ends the process and no page is left stale.
            threading.Thread(target=server.run, name="http", daemon=True).start()
            consume_rows(store, subscribers, settings.console_retention_days)
        server.run()


def run_harvest(directory: Path) -> None:
    """Rebuild the review queue of the store in `directory`, and print the counts."""
    with open_existing_database(directory) as store:
        summary = cluster_failures(store)
    print(
        f"{summary.activation_count:,} failed activations have text. Those not yet reviewed are in "
        f"{summary.cluster_count:,} clusters, and {summary.queued_count:,} wait for review in the console."
    )


def run_export(directory: Path, evalset_name: str | None) -> None:
    """Print the confirmed cases in `directory` as JSON Lines, or as an ADK eval set named `evalset_name`."""
    with open_existing_database(directory) as store:
        sys.stdout.buffer.write(export_cases(store, evalset_name))


def run_expire(directory: Path, case_ids: list[str]) -> None:
    """Expire the cases `case_ids` in `directory`, with effect from today."""
    with open_existing_database(directory) as store:
        expire_cases(store, case_ids, get_utc_date())
    print("Expired. Export the cases again to apply this to `gate`.")


def run_erase(directory: Path, session_id: str) -> None:
    """Erase `session_id` from the store in `directory`, and print what was deleted and what remains."""
    with open_existing_database(directory) as store:
        counts = erase_session(store, session_id)
    if counts.row_count or counts.case_count:
        print(f"Erased. Rows: {counts.row_count:,}. Cases: {counts.case_count:,}.")
    else:
        print("The store has no data for that session. A trace's page in the console shows its session id.")
    print("Later rows of the session will be dropped.")
    if counts.case_count:
        print("Export the cases again, since earlier exports still contain the text.")
    if is_replay_directory(directory):
        print(f"The replay's files in {directory} are unchanged.")


def _validate_access_settings(address: str, token: str) -> None:
    """Raise `AfterwordError` if `address` or `token` is invalid, or a non-loopback address has no token."""
    from afterword.console.security import is_loopback  # Imports Flask.

    if not is_valid_address(address):
        raise AfterwordError("--address should be host:port, like 127.0.0.1:8470")
    if token and len(token) < _MIN_TOKEN_LENGTH:
        raise AfterwordError(f"AFTERWORD_CONSOLE_TOKEN should have {_MIN_TOKEN_LENGTH} characters or more")
    if not token and not is_loopback(split_address(address)[0]):
        raise AfterwordError(
            f"{address} is not a loopback address: set AFTERWORD_CONSOLE_TOKEN to a long secret"
        )
