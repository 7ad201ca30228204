"""`afterword console`: start-up, loading a replay, and consuming from Pub/Sub."""

import sqlite3
from contextlib import closing
from urllib.request import urlopen

import msgspec
import pytest

from afterword.cli.console import run_console
from afterword.clock import now_ms
from afterword.config.settings import Settings
from afterword.console import consumer, ingest
from afterword.errors import AfterwordError
from afterword.model.rows import STREAMS
from afterword.transports.pubsub.publisher import Publisher
from afterword.transports.pubsub.subscriber import PubSubSubscriber
from tests.support.console import build_verdict, serve_console
from tests.support.waiting import wait_until


def write_replay(directory, *verdicts):
    """Write a replay's files to `directory`, with `verdicts` as the only rows."""
    for stream in STREAMS:
        (directory / f"{stream}.jsonl").touch()
    (directory / "verdicts.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(verdicts))


@pytest.fixture
def publish_verdicts(fake, client, service):
    """Create the console's subscriptions, and return a function that publishes to the verdicts topic."""
    service.run_successfully("setup", "--console")

    def publish_verdicts(*messages):
        with closing(Publisher(client)) as publisher:
            publisher.publish(
                service.get_resource_name("topics", "afterword-verdicts"), [(data, {}) for data in messages]
            )
            publisher.flush()

    return publish_verdicts


def test_console_consumes_from_separate_subscriptions(publish_verdicts, service, tmp_path):
    publish_verdicts(b"not a row", *2 * [msgspec.json.encode(build_verdict(1, time_ms=now_ms()))])
    with serve_console(tmp_path / "new", "--subscribe", **service.settings) as address:
        wait_until(lambda: b"Because." in urlopen(f"{address}/trace?id=t1").read(), pause_s=0.1)
        assert urlopen(f"{address}/rows?scorer=response").read().count(b"Because.") == 1
    default_subscription = service.get_resource_name("subscriptions", "afterword-verdicts")
    assert (
        len(
            service._client.pull(
                default_subscription, max_messages=9, return_immediately=True
            ).received_messages
        )
        == 3
    )


def test_message_is_not_acked_if_the_insert_fails(publish_verdicts, service, store, monkeypatch):
    acked_leases = []
    monkeypatch.setattr(PubSubSubscriber, "ack", lambda _, leases: acked_leases.append(leases))
    [[page_count]] = store.execute("PRAGMA page_count")
    store.execute(f"PRAGMA max_page_count = {page_count}")
    publish_verdicts(msgspec.json.encode(build_verdict(1, user_text="long " * 9000, time_ms=now_ms())))
    with (
        consumer.open_subscribers(Settings(project=service.settings["project"])) as subscribers,
        pytest.raises(sqlite3.OperationalError, match="full"),
    ):
        consumer.consume_rows(store, subscribers, 30)
    assert not acked_leases


def test_new_replay_replaces_rows_and_retains_labels(tmp_path, http_client, get_page_text):
    write_replay(tmp_path, row := build_verdict(1), build_verdict(2))
    with ingest.open_existing_database(tmp_path):
        http_client.post("/trace", data={"verdict": row.row_id, "label": "fail"})
    write_replay(tmp_path, build_verdict(1, rationale="Changed."))
    with ingest.open_existing_database(tmp_path):
        assert "Changed." in get_page_text("/trace", id="t1")
        assert "Not blind" in get_page_text("/trace", id="t1")
        assert "No row has this id" in get_page_text("/trace", id="t2")


@pytest.mark.parametrize(
    ("address", "token", "expected_message"),
    [
        ("0.0.0.0:8470", "", "set AFTERWORD_CONSOLE_TOKEN"),
        ("0.0.0.0:8470", "short", "16 characters"),
        ("8470", "", "host:port"),
        ("127.0.0.1:8470", "", "holds neither"),
    ],
)
def test_invalid_startup_options_are_rejected(tmp_path, monkeypatch, address, token, expected_message):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(AfterwordError, match=expected_message):
        run_console(Settings(console_token=token), tmp_path, False, address)


def test_corrupt_replay_file_is_rejected_with_its_line_number(tmp_path):
    write_replay(tmp_path, build_verdict(1), {"kind": "verdict"})
    with (
        pytest.raises(AfterwordError, match=r"verdicts\.jsonl line 2"),
        ingest.open_existing_database(tmp_path),
    ):
        pass
