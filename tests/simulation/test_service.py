"""The live service's behaviour over time: watermarks, outages, stops and backlogs."""

import asyncio
import hashlib
from contextlib import ExitStack

import pytest

from afterword.demo.traffic import SyntheticTraffic
from afterword.judge.providers.offline import OfflineProvider
from afterword.transports.lines import read_file_batches
from tests.simulation.engine import Phase
from tests.simulation.service import SimulatedService
from tests.simulation.traffic import UnreliableProvider, assert_equivalent_rows
from tests.support.command import run_replay
from tests.support.inputs import T0, build_end, build_outcome, build_start, write_files
from tests.support.rows import (
    JOIN_STREAMS,
    assert_expected_rows,
    filter_outcome_aggregates,
    get_final_aggregates,
    index_by_row_id,
    to_multiset,
)

YEAR_MS = 365 * 86_400_000


class HangingProvider(OfflineProvider):
    """Counts its calls, and never answers one."""

    batch_size = 1
    call_count = 0

    async def judge(self, requests):
        self.call_count += 1
        await asyncio.Event().wait()


@pytest.fixture
def create_service(request, tmp_path):
    """Yield a function that passes its options to `SimulatedService`, and returns it unstarted."""
    seed = request.config.getoption("--seed")
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(SimulatedService(tmp_path, seed=seed, **options))


def build_joined_inputs(key, at=0):
    """Return the events of the completed activation `key`, and its outcome."""
    return [build_start(at, key=key), build_end(at, key=key), build_outcome(at, key=key)]


def list_outcome_windows(rows):
    """Return the last revision of each window of the scorer `outcome`."""
    return list(get_final_aggregates(filter_outcome_aggregates(rows["aggregates"])).values())


def publish_file(service, format_name, path):
    """Publish the messages in `path` to the topic `format_name`."""
    for batch in read_file_batches(format_name, [path], service.clock.now_ms()):
        for message in batch.messages:
            service.publish([message.data], message.attributes, topic=format_name)


@pytest.mark.parametrize("order", ["backlog", "outcomes first", "after an idle period"])
def test_recorded_traffic_gives_the_rows_of_a_replay(create_service, recorded, tmp_path, order):
    files = {name: recorded / f"{name}.jsonl" for name in ("outcomes", "traces")}
    expected_rows, _ = run_replay(files, tmp_path / "out", deadline_s=3600)
    service = create_service(start_ms=T0 + 2 * YEAR_MS, settle_s=30).start()
    service.advance(0 if order == "backlog" else 120)
    for format_name, path in files.items():
        publish_file(service, format_name, path)
        service.advance(20 if order == "outcomes first" else 0)

    expected_windows = get_final_aggregates(expected_rows["aggregates"])
    rows = service.run_until(lambda rows: get_final_aggregates(rows["aggregates"]) == expected_windows, 600)
    service.stop()
    assert_expected_rows(rows, recorded / "expected.jsonl")
    for stream in (*JOIN_STREAMS, "verdicts", "judge_errors", "failures"):
        assert to_multiset(rows[stream]) == to_multiset(expected_rows[stream])


@pytest.mark.parametrize("slow_input", ["traces", "outcomes"])
def test_backlog_with_one_input_hours_behind_gives_the_rows_of_a_replay(create_service, tmp_path, slow_input):
    service = create_service(start_ms=T0 + YEAR_MS, process_count=2)
    files = {name: tmp_path / f"{name}.jsonl" for name in ("traces", "outcomes")}
    traffic = SyntheticTraffic(
        1500, T0, 6 * 3_600_000, anomaly_rate=0.05, seed=service.random.getrandbits(32)
    )
    traffic.write_files(*files.values())
    expected_rows, _ = run_replay(files, tmp_path / "out", deadline_s=3600)
    for format_name, path in files.items():
        publish_file(service, format_name, path)
        service.get_subscription(format_name).ack_deadline_s = 1
    service.get_subscription(slow_input).max_messages_per_pull = 15 if slow_input == "outcomes" else 100
    service.start()

    expected_windows = get_final_aggregates(expected_rows["aggregates"])
    rows = service.run_until(lambda rows: get_final_aggregates(rows["aggregates"]) == expected_windows, 120)
    service.stop()
    assert_equivalent_rows(rows, expected_rows)
    assert rows["dead_letters"] == []


def test_slow_backfill_that_spans_a_crash_is_joined(create_service):
    keys = [f"{index:02x}" for index in range(20)]
    service = create_service(start_ms=T0 + YEAR_MS, settle_s=2)
    service.get_subscription("traces").ack_deadline_s = 2
    service.start()
    for key in keys:
        service.publish([build_start(0, key=key)])
        service.advance(0.5)
        if key == "08":
            service.crash()
            service.start()
    service.publish([build_outcome(1, key=key) for key in keys])
    rows = service.run_until(lambda rows: len(rows["joined"] + rows["no_outcome"]) >= len(keys))
    assert rows["no_outcome"] == []


def test_hanging_judge_blocks_no_join_ack_or_window_and_its_queue_survives_a_restart(create_service):
    service = create_service(start_ms=T0 + YEAR_MS, provider=HangingProvider(), judge_concurrency=8).start()
    for index in range(300):
        service.publish(build_joined_inputs(f"{index:04x}"))
    rows = service.run_until(lambda rows: [row["pending"] for row in list_outcome_windows(rows)] == [300], 60)
    assert (len(rows["joined"]), service.provider.call_count, rows["verdicts"]) == (300, 8, [])
    assert service.get_subscription("traces").count_unacked() == 0
    service.stop()

    service.provider = OfflineProvider()
    service.start()
    service.run_until(lambda rows: [row["judged"] for row in list_outcome_windows(rows)] == [300], 60)
    assert len(rows["verdicts"]) == 300


def test_ten_minute_judge_outage_delays_only_verdicts(create_service, tmp_path):
    settings = {"deadline_s": 30, "window_s": 60, "settle_s": 10}
    service = create_service(provider=UnreliableProvider(), epoch_s=2, **settings).start()
    inputs = []
    for at in range(800):
        inputs += (activation_inputs := build_joined_inputs(f"{at:04x}", at))
        service.publish(activation_inputs, at_s=at)
    rows = service.advance(100)
    service.provider.is_available = False
    verdict_count, joined_count = len(service.advance(10)["verdicts"]), len(rows["joined"])
    service.advance(590)
    assert len(rows["verdicts"]) == verdict_count > 0
    assert len(rows["joined"]) >= joined_count + 580

    service.provider.is_available = True
    service.advance(400)
    assert_equivalent_rows(rows, run_replay(write_files(tmp_path, inputs), tmp_path / "out", **settings)[0])


def test_idle_inputs_still_expire_activations_and_publish_windows(create_service):
    service = create_service(deadline_s=600, window_s=600, settle_s=30, epoch_s=5).start()
    service.publish([build_start(0)], {"release": "r7", "slice": "billing"})
    assert service.advance(625)["no_outcome"] == []
    assert len(service.advance(20)["no_outcome"]) == 1
    [window] = list_outcome_windows(service.advance(600))
    assert (window["no_outcome"], window["scenario"], window["release"]) == (1, "", "r7")


def test_unreachable_input_delays_no_outcome_rows_and_never_causes_one(create_service):
    service = create_service(deadline_s=2).start()
    service.advance(30)
    service.get_subscription("outcomes").is_reachable = False
    service.publish([build_start(30), build_outcome(30.1), build_start(30, key="bb")])
    assert service.advance(120)["no_outcome"] == []

    service.get_subscription("outcomes").is_reachable = True
    rows = service.run_until(lambda rows: rows["no_outcome"] and rows["joined"], 30)
    assert [row["entity_key"] for row in rows["joined"] + rows["no_outcome"]] == ["aa", "bb"]


def test_message_is_not_acked_while_its_dead_letter_cannot_be_published(create_service):
    service = create_service().start()
    service.broker.accepts_rows = False
    service.publish([b"\xff"])
    service.advance(60)
    assert service.get_subscription("traces").count_unacked() == 1

    service.broker.accepts_rows = True
    [dead_letter] = service.advance(1)["dead_letters"]
    assert dead_letter["payload_sha256"] == hashlib.sha256(b"\xff").hexdigest()
    assert service.get_subscription("traces").count_unacked() == 0


@pytest.mark.parametrize("process_count", [1, 3])
def test_stop_expires_nothing_and_a_waiting_activation_joins_after_it(create_service, process_count):
    service = create_service(process_count=process_count).start()
    service.publish([build_start(0)])
    service.stop()
    assert service.get_subscription("traces").count_unacked() == 0
    assert not any(service.rows.values())

    service.publish([build_outcome(1)], at_s=1)
    service.advance(2 * service.settings["deadline_s"])
    rows = service.start().run_until(lambda rows: rows["joined"], 60)
    assert rows["orphaned_outcomes"] == rows["no_outcome"] == []


@pytest.mark.parametrize("phase", Phase)
def test_power_loss_in_any_epoch_neither_loses_nor_recounts_an_activation(create_service, phase):
    for epoch_count in range(8):
        service = create_service(window_s=2, process_count=2)
        for name in ("traces", "turns", "otlp", "outcomes"):
            service.get_subscription(name).ack_deadline_s = 0.5
        service.publish(build_joined_inputs("aa"))
        service.start().advance(epoch_count * service.epoch_s)
        service.crash(phase, power_loss=True)
        rows = service.start().advance(8)
        assert [len(index_by_row_id(rows[stream])) for stream in ("joined", "verdicts")] == [1, 1]
        assert [window["judged"] for window in list_outcome_windows(rows)] == [1]
