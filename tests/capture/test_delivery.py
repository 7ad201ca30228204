import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from textwrap import dedent
from uuid import uuid4

import pytest
from grpc import StatusCode

from afterword.capture import Capture, Counts
from afterword.capture._outbox import MAX_PENDING_BYTES, MAX_PENDING_TURNS
from afterword.errors import AfterwordError


@pytest.fixture
def topic(client):
    """The name of a new topic, which has a subscription with the same id."""
    name = f"projects/p-{uuid4().hex[:8]}/topics/turns"
    client.create_topic(name)
    client.create_subscription(name.replace("topics", "subscriptions"), topic=name)
    return name


def pull_turns(client, topic, min_count):
    """Pull from the subscription of `topic` until `min_count` turn records arrive, and return them."""
    turns = []
    while len(turns) < min_count:
        response = client.pull(topic.replace("topics", "subscriptions"), max_messages=1000)
        turns += [json.loads(delivery.message.data) for delivery in response.received_messages]
    return turns


def run_script(script, *args):
    """Run `script` with `args` in a new interpreter, assert that it succeeds, and return the process."""
    command = [
        sys.executable,
        "-c",
        "import os, sys\nfrom afterword.capture import Capture\n" + dedent(script),
    ]
    process = subprocess.run([*command, *args], capture_output=True, text=True, timeout=90)
    assert process.returncode == 0, process.stderr
    return process


def test_turns_from_concurrent_threads_are_all_published(pubsub, client, topic):
    with closing(Capture(topic=topic)) as capture, ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda index: capture.turn(str(index)).end(), range(1200)))
        assert capture.flush(60)
    assert capture.counts == Counts(sent=1200, pending=0, dropped=0, failed=0)
    assert {record["user_text"] for record in pull_turns(client, topic, 1200)} == set(map(str, range(1200)))


@pytest.mark.parametrize(
    ("text", "capacity"),
    [("", MAX_PENDING_TURNS), ("x" * (MAX_PENDING_BYTES // 8), 7)],
    ids=["by count", "by bytes"],
)
def test_queue_is_bounded_during_an_outage_and_drains_afterwards(fake, topic, text, capacity):
    fake.faults["Publish", "*"] = StatusCode.UNAVAILABLE
    with closing(Capture(topic=topic)) as capture:
        for _ in range(capacity + 3):
            capture.turn(text).end()
        assert not capture.flush(0.3)
        assert capture.counts == Counts(sent=0, pending=capacity, dropped=3, failed=0)
        fake.faults.clear()
        assert capture.flush(60)
        capture.turn(text).end()
    assert capture.counts == Counts(sent=capacity + 1, pending=0, dropped=3, failed=0)


def test_missing_topic_fails_turns_and_logs_its_name(fake, caplog):
    with closing(Capture(topic="projects/p/topics/missing")) as capture:
        capture.turn("private").end()
    assert capture.counts.failed == 1
    assert "projects/p/topics/missing does not exist" in caplog.text
    assert "private" not in caplog.text


def test_turns_fail_until_credentials_are_available(fake, topic, monkeypatch, caplog):
    def raise_missing_credentials():
        raise AfterwordError("found no Google credentials")

    with closing(Capture(topic=topic)) as capture:
        with monkeypatch.context() as patch:
            patch.setattr("afterword.transports.pubsub.client._open_channel", raise_missing_credentials)
            capture.turn().end()
            assert capture.flush(60)
        capture.turn().end()
    assert capture.counts == Counts(sent=1, pending=0, dropped=0, failed=1)
    assert "credentials" in caplog.text


def test_unwritable_file_fails_turns_and_closed_capture_drops_them(tmp_path):
    with closing(Capture(file=tmp_path)) as capture:
        capture.turn().end()
    capture.turn().end()
    assert capture.counts == Counts(sent=0, pending=0, dropped=1, failed=1)


def test_exit_flushes_turns_of_a_thread_that_outlives_the_main_thread(fake, client, topic):
    script = """
        import threading
        capture = Capture(topic=sys.argv[1])
        capture.turn("main").end()
        threading.Thread(target=lambda: (threading.main_thread().join(), capture.turn("late").end())).start()
    """
    run_script(script, topic)
    assert {record["user_text"] for record in pull_turns(client, topic, 2)} == {"main", "late"}


@pytest.mark.integration
def test_exit_flush_times_out_during_an_outage(fake, topic):
    fake.faults["Publish", "*"] = StatusCode.UNAVAILABLE
    assert "discarding 1 pending turns" in run_script("Capture(topic=sys.argv[1]).turn().end()", topic).stderr


@pytest.mark.parametrize("is_connected", [False, True])
def test_forked_child_does_not_resend_the_parents_turns(fake, client, topic, is_connected):
    script = f"""
        import multiprocessing
        capture = Capture(topic=sys.argv[1])
        capture.turn("before").end()
        if {is_connected}:
            capture.flush(60)
        child = multiprocessing.get_context("fork").Process(target=lambda: capture.turn("child").end())
        child.start()
        child.join()
        capture.turn("after").end()
        sys.exit(child.exitcode)
    """
    run_script(script, topic)
    turns = pull_turns(client, topic, 3)
    assert sorted(record["user_text"] for record in turns) == ["after", "before", "child"]
    assert len({record["turn_id"] for record in turns}) == 3


def test_fork_is_safe_while_another_thread_reads_ids(turns_path):
    script = """
        import threading
        capture = Capture(file=sys.argv[1], patterns={"employee": "EMP-[0-9]+"})
        expected_id = capture.turn(turn_id="EMP-1").id

        def read_ids():
            while True:
                capture.turn(turn_id="EMP-" + os.urandom(50).hex()).id

        threading.Thread(target=read_ids, daemon=True).start()
        for _ in range(20):
            if not (pid := os.fork()):
                os._exit(capture.turn(turn_id="EMP-1").id != expected_id)
            assert os.waitpid(pid, 0)[1] == 0
        os._exit(0)
    """
    run_script(script, turns_path)


def test_capture_imports_no_service_dependencies():
    script = """
        assert not {"grpc", "pydantic", "google.adk"} & set(sys.modules)
        Capture(topic="projects/p/topics/t")
        assert not {"bytewax", "rocksdict", "orjson", "anthropic"} & set(sys.modules)
    """
    run_script(script)


def test_missing_adk_error_names_the_extra():
    script = """
        sys.modules["google.adk"] = None
        try:
            import afterword.capture.adk
        except ImportError as error:
            print(error)
    """
    assert "afterword[adk]" in run_script(script).stdout
