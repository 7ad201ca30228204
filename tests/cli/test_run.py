"""`afterword run` in real processes, on Pub/Sub's emulator or the fake.

Its behaviour over time is tested in `tests/simulation`, and the first test here ties the two together.
"""

import hashlib
import json
import re
import subprocess
import threading
import time

import pytest
from grpc import StatusCode

from afterword.cli.topics import publish_files
from afterword.clock import now_ms
from afterword.config.settings import Settings
from afterword.model.rows import STREAMS
from tests.simulation.service import SimulatedService
from tests.simulation.traffic import assert_equivalent_rows, generate_traffic
from tests.support.anthropic_server import build_verdict_response
from tests.support.command import COMMAND, build_environment, get_error_line, run_replay
from tests.support.inputs import build_end, build_outcome, build_start, get_now_s, write_files
from tests.support.rows import JOIN_STREAMS, assert_expected_rows, get_final_aggregates, to_multiset
from tests.support.waiting import wait_until


def wait_until_idle(service):
    """Wait until `service` reads, as a dead letter shows, and then until its watermarks reach the clock."""
    service.publish([b"\xff"])
    service.wait_until(lambda rows: rows["dead_letters"])
    time.sleep(6 + 2 * service.settings["settle_s"])


def test_bytewax_and_the_simulation_give_the_same_rows(fake, service, tmp_path, request):
    seed, format_names = request.config.getoption("--seed"), ("traces", "turns", "otlp", "outcomes")
    inputs = [timed_input.record for timed_input in generate_traffic(seed, 500, duration_s=6 * 3600)]
    settings = {f"{name}_subscription": name for name in format_names} | {"settle_s": 3}
    with SimulatedService(tmp_path, seed=seed, start_ms=now_ms(), process_count=2, **settings) as simulation:
        simulation.publish(inputs)
        expected_rows = simulation.start().advance(60)
    assert len(expected_rows["joined"]) > 500

    fake.max_messages_per_pull = 50
    service.set_process_count(2).set_up(format_names, **settings).publish(inputs)
    service.start()
    expected_windows = get_final_aggregates(expected_rows["aggregates"])
    service.wait_until(lambda rows: get_final_aggregates(rows["aggregates"]) == expected_windows)
    service.stop()
    assert_equivalent_rows(service.read_rows(), expected_rows)
    assert len(re.findall(r"stopped: read [1-9]", service.read_log())) == 2, "each process decodes a share"


@pytest.mark.parametrize(
    ("pubsub", "order"),
    [
        ("emulator", "backlog"),
        pytest.param("emulator", "outcomes first", marks=pytest.mark.long),
        pytest.param("emulator", "after an idle period", marks=pytest.mark.long),
        pytest.param("fake", "backlog", marks=pytest.mark.long),
    ],
    indirect=["pubsub"],
)
def test_recorded_traffic_gives_the_rows_of_a_replay(
    pubsub, anthropic_server, service, recorded, tmp_path, order
):
    files = {name: recorded / f"{name}.jsonl" for name in ("traces", "outcomes")}
    expected_rows, _ = run_replay(files, tmp_path / "out", deadline_s=3600, judge_provider="anthropic")
    # A lease that expires on a busy machine would add a `duplicate` orphan.
    service.set_up(
        ack_deadline_s=6, judge_provider="anthropic", settle_s=5 if order == "outcomes first" else 2
    )
    if order == "backlog":
        service.publish_files(files)
    service.start()
    if order != "backlog":
        wait_until_idle(service)
        # Published from this process, because starting another can take longer than `settle_s`.
        for names in [["outcomes"], ["traces"]] if order == "outcomes first" else [files]:
            publish_files(Settings(**service.settings), {name: [files[name]] for name in names}, None)

    expected_windows = get_final_aggregates(expected_rows["aggregates"])
    service.wait_until(lambda rows: get_final_aggregates(rows["aggregates"]) == expected_windows, 120)
    service.stop()
    rows = service.read_rows()
    assert_expected_rows(rows, recorded / "expected.jsonl")
    for stream in (*JOIN_STREAMS, "verdicts", "judge_errors", "failures"):
        assert to_multiset(rows[stream]) == to_multiset(expected_rows[stream])


def test_sigterm_stops_the_service_while_a_judge_call_hangs(fake, anthropic_server, service):
    may_respond = threading.Event()
    anthropic_server.respond = lambda _: may_respond.wait(100) and build_verdict_response(5)
    service.set_up(judge_provider="anthropic").publish([build_start(0), build_end(0), build_outcome(0)])
    service.start()
    service.wait_until(lambda rows: rows["joined"] and anthropic_server.requests)
    service.stop()
    assert service.read_rows()["verdicts"] == []
    may_respond.set()


def test_idle_subscriptions_expire_an_activation_and_its_row_has_attributes(emulator, service):
    service.set_up(deadline_s=2, window_s=2).start()
    service.publish([build_start(get_now_s())], {"release": "r7", "slice": "billing"})
    [row] = service.wait_until(lambda rows: rows["no_outcome"])["no_outcome"]
    assert (row["release"], row["slice"]) == ("r7", "billing")
    assert service.attributes["no_outcome"] == [
        {name: row[name] for name in ("kind", "row_id", "release", "slice")}
    ]


def test_message_is_not_acked_while_its_dead_letter_cannot_be_published(fake, service):
    subscription = service.get_resource_name("subscriptions", "traces")
    fake.faults["Publish", "afterword-dead_letters"] = StatusCode.UNAVAILABLE
    service.set_up().start()
    service.publish([b"\xff"])
    wait_until(lambda: fake.call_counts["Publish", "afterword-dead_letters"] > 4)
    assert fake.count_unacked(subscription) == 1

    fake.faults.clear()
    [dead_letter] = service.wait_until(lambda rows: rows["dead_letters"])["dead_letters"]
    assert dead_letter["payload_sha256"] == hashlib.sha256(b"\xff").hexdigest()
    assert dead_letter["message_id"] == "1"
    wait_until(lambda: fake.count_unacked(subscription) == 0)


def test_each_subscription_has_its_own_default_release(fake, service, tmp_path):
    service.set_up(("old", "new", "outcomes"), traces_subscription="r1=old,r2=new")
    service.publish([build_start(0), build_outcome(1)], traces="old")
    service.publish_files(
        write_files(tmp_path, [build_start(0, key="bb"), build_outcome(1, key="bb")]), "--release", "r2"
    )
    service.start()
    rows = service.wait_until(lambda rows: len(rows["joined"]) == 2)
    assert {row["entity_key"]: row["release"] for row in rows["joined"]} == {"aa": "r1", "bb": "r2"}


def test_setup_creates_the_resources_of_run_and_tail_prints_its_rows(emulator, service):
    assert "subscriptions/traces does not exist" in get_error_line(service.run_command("run"))
    assert [service.run_command("setup").stdout.count("created") for _ in range(2)] == [3 + len(STREAMS), 0]
    service.start()
    service.publish([b"\xff"])
    command = [*COMMAND, "tail", "dead_letters"]
    with subprocess.Popen(command, env=build_environment(**service.settings), stdout=subprocess.PIPE) as tail:
        line = tail.stdout.readline()
        tail.terminate()
    assert json.loads(line)["reason"] == "invalid_protobuf"


@pytest.mark.parametrize("setting", ["project", "traces_subscription", "state_dir"])
def test_error_names_a_missing_setting(fake, service, setting):
    service.settings[setting] = ""
    assert f"AFTERWORD_{setting.upper()}" in get_error_line(service.run_command("run"))


def test_subscription_whose_topic_was_deleted_is_an_error(fake, service):
    fake.mark_topic_deleted(service.set_up().get_resource_name("subscriptions", "outcomes"))
    assert "subscriptions/outcomes was deleted" in get_error_line(service.run_command("run"))
