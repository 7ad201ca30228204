"""Injects faults into real processes under live traffic, and compares their rows with those of a replay.

These tests exercise Bytewax, signals, the disk and gRPC. Faults that need none of them are in `simulation`.
`make faults` runs the long form. The seed determines the traffic and the faults, but not the timing.
"""

import json
import resource
import signal
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random

import pytest
from grpc import StatusCode

from tests.support.live import SETTINGS, LiveTraffic, assert_rows_match_replay
from tests.support.rows import to_multiset
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(900)

INPUTS = ("traces", "outcomes")
PULL_CALLS = [("Pull", name) for name in INPUTS]
LEASE_CALLS = [(method, name) for method in ("Acknowledge", "ModifyAckDeadline") for name in INPUTS]
PUBLISH_CALLS = [
    ("Publish", f"afterword-{stream}") for stream in ("joined", "no_outcome", "verdicts", "aggregates")
]
ALL_CALLS = PULL_CALLS + LEASE_CALLS + PUBLISH_CALLS
PROCESS_COUNTS = [pytest.param(1, marks=pytest.mark.long), 2]


@pytest.fixture
def seed(request):
    """Return the value of `--seed`."""
    return request.config.getoption("--seed")


@pytest.fixture
def start_traffic(fake, service, monkeypatch, seed):
    """Yield a function that starts the service and a `LiveTraffic`, and returns it at the first verdict."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    with ExitStack() as stack:

        def start_service_and_traffic(process_count=1, ack_deadline_s=1):
            service.set_process_count(process_count).set_up(ack_deadline_s=ack_deadline_s, **SETTINGS).start()
            traffic = stack.enter_context(closing(LiveTraffic(service, seed)))
            service.wait_until(lambda rows: rows["verdicts"])
            return traffic

        yield start_service_and_traffic


def supervise_processes(service, duration_s):
    """Restart every process of `service` that exits during the next `duration_s`."""
    deadline_s = time.monotonic() + duration_s
    while time.monotonic() < deadline_s:
        service.restart_exited()
        time.sleep(0.05)


def kill_random_processes(service, kill_count, random):
    """Kill a random process `kill_count` times, and wait for the cluster to recover.

    The intervals are such that a kill can occur during start-up, catch-up or steady state.
    """
    for _ in range(kill_count):
        supervise_processes(service, random.uniform(0.1, 6))
        (process := random.choice(service.processes)).kill()
        process.wait()
    joined_count = len(service.read_rows()["joined"])

    def has_recovered():
        service.restart_exited()
        return len(service.read_rows()["joined"]) > joined_count + 40

    wait_until(has_recovered, 120, pause_s=0.2)
    supervise_processes(service, 3)


def filter_duplicate_outcomes(rows):
    return [row for row in rows["orphaned_outcomes"] if row["reason"] == "duplicate"]


@pytest.mark.parametrize("process_count", PROCESS_COUNTS)
def test_rows_match_replay_after_sigkill(start_traffic, service, process_count, seed, request):
    traffic = start_traffic(process_count)
    kill_random_processes(service, 100 if request.config.getoption("--long") else 6, Random(seed))
    assert_rows_match_replay(traffic.finish(), traffic.replay_inputs())
    assert "Traceback" not in service.read_log()


@pytest.mark.long
def test_comparison_detects_acks_before_the_commit(start_traffic, service, seed):
    service.program = [sys.executable, "-m", "tests.support.ack_early"]
    traffic = start_traffic()
    kill_random_processes(service, 6, Random(seed))
    rows, replay_rows = traffic.finish(), traffic.replay_inputs()
    with pytest.raises(AssertionError, match="joined"):
        assert_rows_match_replay(rows, replay_rows)


@pytest.mark.parametrize("process_count", PROCESS_COUNTS)
def test_sigterm_leaves_no_lease_and_duplicates_no_row(start_traffic, service, fake, process_count):
    # A lease of a second can expire on a busy machine, or before the check below, and hide a missing ack.
    traffic = start_traffic(process_count, ack_deadline_s=5)
    subscriptions = [service.get_resource_name("subscriptions", name) for name in INPUTS]
    for _ in range(2):
        service.stop()
        assert list(map(fake.count_leased, subscriptions)) == [0, 0]
        service.start()
        time.sleep(4)
    rows, replay_rows = traffic.finish(), traffic.replay_inputs()
    assert_rows_match_replay(rows, replay_rows)
    assert len(rows["joined"]) == len(replay_rows["joined"])
    assert to_multiset(filter_duplicate_outcomes(rows)) == to_multiset(filter_duplicate_outcomes(replay_rows))


@pytest.mark.parametrize(
    ("calls", "fault"),
    [
        pytest.param(ALL_CALLS, StatusCode.UNAVAILABLE, id="all calls fail"),
        pytest.param(ALL_CALLS, 2, id="all calls are slow", marks=pytest.mark.long),
        pytest.param(PUBLISH_CALLS, StatusCode.PERMISSION_DENIED, id="publishing is denied"),
        pytest.param([("Pull", "outcomes")], StatusCode.UNAVAILABLE, id="outcome pulls fail"),
        pytest.param([("Pull", "outcomes")], 30, id="outcome pulls hang", marks=pytest.mark.long),
        pytest.param(
            [("Pull", "traces")], StatusCode.UNAVAILABLE, id="trace pulls fail", marks=pytest.mark.long
        ),
        pytest.param(LEASE_CALLS, StatusCode.UNAVAILABLE, id="leases expire", marks=pytest.mark.long),
    ],
)
def test_rows_match_replay_after_a_pubsub_fault_longer_than_the_deadline(
    start_traffic, service, fake, calls, fault
):
    traffic = start_traffic()
    fake.faults |= dict.fromkeys(calls, fault)
    supervise_processes(service, 2 * SETTINGS["deadline_s"])
    fake.faults.clear()
    supervise_processes(service, 4)
    assert_rows_match_replay(traffic.finish(), traffic.replay_inputs())


@pytest.mark.long
def test_rows_match_replay_after_sigstop(start_traffic, service):
    traffic = start_traffic(2)
    service.processes[0].send_signal(signal.SIGSTOP)
    time.sleep(2 * SETTINGS["deadline_s"])
    service.processes[0].send_signal(signal.SIGCONT)
    assert_rows_match_replay(traffic.finish(), traffic.replay_inputs())


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux can limit another process's files")
def test_rows_match_replay_after_a_full_disk(start_traffic, service):
    traffic = start_traffic()
    for _ in range(3):
        [process] = service.processes
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        assert process.wait(30) == 1
        assert json.loads(service.read_log().splitlines()[-1])["severity"] == "CRITICAL"
        supervise_processes(service, 4)
    assert_rows_match_replay(traffic.finish(), traffic.replay_inputs())


def test_rows_match_replay_after_rescaling_to_two_processes_and_back(start_traffic, service, tmp_path):
    traffic = start_traffic()
    for process_count, name in ((2, "two"), (1, "one")):
        service.stop()
        service.rescale_through_savepoint(process_count, name, str(tmp_path / f"for-{name}"))
        service.start()
        min_joined_count = len(service.read_rows()["joined"]) + 100
        service.wait_until(lambda rows, minimum=min_joined_count: len(rows["joined"]) > minimum)
    assert_rows_match_replay(traffic.finish(), traffic.replay_inputs())
