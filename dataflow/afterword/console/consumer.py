"""Consumes the output topics into the store."""

import logging
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Final, NoReturn

import msgspec

from afterword.clock import DAY_MS, now_ms
from afterword.config.settings import Settings
from afterword.console.ingest import decode_row, insert_rows
from afterword.console.retention import delete_expired_rows
from afterword.console.store import Store
from afterword.logs import RateLimitedLogger
from afterword.model.rows import STREAMS, AnyRow
from afterword.transports.pubsub.client import PubSubClient
from afterword.transports.pubsub.names import get_console_subscription_name
from afterword.transports.pubsub.subscriber import PubSubSubscriber

_POLL_INTERVAL_S: Final = 0.2
_CLEANUP_INTERVAL_S: Final = 600

_log = RateLimitedLogger(logging.getLogger(__name__))


@contextmanager
def open_subscribers(settings: Settings) -> Iterator[list[PubSubSubscriber]]:
    """Yield a subscriber, not yet started, for the console's subscription to each output stream."""
    with ExitStack() as stack:
        client = stack.enter_context(closing(PubSubClient()))
        names = [get_console_subscription_name(settings, stream) for stream in STREAMS]
        yield [
            stack.enter_context(closing(PubSubSubscriber(client, name, settings.settle_s))) for name in names
        ]


def consume_rows(store: Store, subscribers: Sequence[PubSubSubscriber], retention_days: int) -> NoReturn:
    """Insert the rows from `subscribers` into `store`, and delete those older than `retention_days`.

    Runs until a subscriber or the store raises. A message is acked only after its row is committed, so a
    crash causes redeliveries and no loss.
    """
    for subscriber in subscribers:
        subscriber.start()
    next_cleanup_s = 0.0
    while True:
        for subscriber in subscribers:
            result = subscriber.poll()
            if result.messages:
                _begin_write_transaction(store)
                with store:
                    insert_rows(store, _decode_messages(result.messages))
                result.acknowledge()
        if time.monotonic() >= next_cleanup_s:
            _begin_write_transaction(store)
            if not delete_expired_rows(store, now_ms() - retention_days * DAY_MS):
                next_cleanup_s = time.monotonic() + _CLEANUP_INTERVAL_S
        time.sleep(_POLL_INTERVAL_S)


def _begin_write_transaction(store: Store) -> None:
    """Begin a transaction on `store`, blocking without a timeout until it has the write lock.

    `afterword erase` holds the lock while it rewrites the file, which can exceed the busy timeout.
    """
    while not store.in_transaction:
        try:
            store.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise


def _decode_messages(messages: Sequence[Any]) -> Iterator[AnyRow]:
    """Yield the output row in each of the Pub/Sub `messages`. An invalid message is logged and skipped."""
    for message in messages:
        try:
            yield decode_row(message.data)
        except (msgspec.DecodeError, UnicodeError):
            _log.warning(f"skipped message {message.message_id}: this version can't decode it as a row")
