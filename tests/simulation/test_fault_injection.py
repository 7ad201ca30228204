"""Simulates days of live traffic with random faults, and compares the rows with those of a replay.

`--long` runs many more seeds, and `--seed` offsets them.
"""

import itertools
from functools import partial

import pytest
from msgspec.structs import replace

from afterword.errors import AfterwordError
from afterword.model.output import OutputBatch
from afterword.runtime.checkpoint import OperatorRunner
from afterword.state.store import StateStore
from tests.simulation.database import InMemoryDatabase
from tests.simulation.engine import Phase
from tests.simulation.service import SimulatedService
from tests.simulation.traffic import UnreliableProvider, assert_equivalent_rows, generate_traffic
from tests.simulation.transport import InMemorySubscriber
from tests.support.ack_early import wrap_with_early_ack
from tests.support.command import run_replay
from tests.support.inputs import to_epoch_ms, write_files

HOUR_S = 3600
DAY_S = 24 * HOUR_S
INPUTS = ("traces", "turns", "otlp", "outcomes")
SETTINGS = {
    "deadline_s": 2 * HOUR_S,
    "settle_s": 600,
    "judge_sample_rate": 0.8,
    "judge_retry_s": DAY_S,  # Longer than any outage, since replay has no judge errors.
}
CONFIG = """
[rubrics.conversation]
judges = "session"
criteria = "The user's problem is solved."
"""
EPOCH_S = 300
# A record is delayed up to this long by its producer and again by the broker, in total less than `settle_s`.
MAX_DELAY_S = 250
MAX_OUTAGE_S = 3 * HOUR_S
# After the last activation: enough for its outcomes, its deadline and its windows.
DRAIN_S = 8 * HOUR_S


class FaultScenario:
    """One seed's traffic for `duration_s`, and a schedule of faults that includes every kind."""

    def __init__(self, directory, seed, duration_s):
        self._directory = directory
        self._seed = seed
        self._duration_s = duration_s
        self._inputs = generate_traffic(seed, activation_count=400, duration_s=duration_s)
        self._run_numbers = itertools.count()

    def simulate(self, process_count):
        """Return the rows of the simulated service, which gets the traffic live and suffers the faults."""
        with SimulatedService(
            self._directory / f"run-{next(self._run_numbers)}",
            seed=self._seed,
            epoch_s=EPOCH_S,
            process_count=process_count,
            provider=UnreliableProvider(self._seed),
            config=CONFIG,
            **SETTINGS,
        ) as service:
            random = service.random
            for subscription in map(service.get_subscription, INPUTS):
                subscription.max_delay_s = MAX_DELAY_S
                subscription.duplicate_rate = 0.02
                subscription.ack_deadline_s = random.choice([10, 600])
            for timed_input in self._inputs:
                service.publish(
                    [timed_input.record], at_s=timed_input.time_s + random.uniform(0, MAX_DELAY_S)
                )

            service.start()
            faults = list_faults(service)
            random.shuffle(faults)
            start_times_s = sorted(random.uniform(0, self._duration_s) for _ in faults)
            for start_s, inject_fault in zip(start_times_s, faults, strict=True):
                service.advance(start_s - service.now_s)
                inject_fault()
            service.advance(max(self._duration_s - service.now_s, MAX_OUTAGE_S) + DRAIN_S)
            service.stop()
            assert [service.get_subscription(name).count_unacked() for name in INPUTS] == [0] * len(INPUTS)
            return service.rows

    def replay(self):
        """Return the rows of `afterword replay` on the same records."""
        files = write_files(self._directory, [timed_input.record for timed_input in self._inputs])
        (config_file := self._directory / "replay.toml").write_text(CONFIG)
        as_of = str(to_epoch_ms(self._duration_s + DRAIN_S))
        return run_replay(files, self._directory / "out", "--as-of", as_of, config=config_file, **SETTINGS)[0]


def list_faults(service):
    """Return functions that each inject one fault into `service`. An outage overlaps the faults after it."""
    random = service.random

    def start_outage(target, attribute):
        setattr(target, attribute, False)
        service.loop.call_later(random.uniform(0, MAX_OUTAGE_S), setattr, target, attribute, True)

    def restart_after(terminate):
        terminate()
        service.advance(random.choice([0, 1, 60, HOUR_S]))
        service.start()

    def stop_cleanly():
        service.run_until(lambda _: service.broker.accepts_rows)
        service.stop()

    crashes = [
        partial(service.crash, phase, power_loss=power_loss)
        for phase, power_loss in itertools.product(Phase, (False, True))
    ]
    return [
        *(partial(restart_after, terminate) for terminate in 2 * [*crashes, stop_cleanly]),
        *(partial(start_outage, service.get_subscription(name), "is_reachable") for name in INPUTS),
        partial(start_outage, service.provider, "is_available"),
        partial(start_outage, service.broker, "accepts_rows"),
    ]


@pytest.fixture
def create_scenario(request, tmp_path):
    """Return a function that creates a `FaultScenario`, with its seed offset by `--seed`."""
    return lambda seed, duration_s: FaultScenario(
        tmp_path, request.config.getoption("--seed") + seed, duration_s
    )


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 24))]
)
def test_rows_match_replay_after_a_week_of_faults(create_scenario, seed):
    scenario = create_scenario(seed, 7 * DAY_S)
    expected_rows = scenario.replay()
    assert all(expected_rows[stream] for stream in expected_rows.keys() - {"judge_errors", "alerts"})
    assert len(expected_rows["joined"]) > 500
    assert_equivalent_rows(scenario.simulate(process_count=1 + seed % 3), expected_rows)


def test_the_same_seed_gives_the_same_rows_in_the_same_order(create_scenario):
    scenario = create_scenario(0, DAY_S)
    assert scenario.simulate(process_count=2) == scenario.simulate(process_count=2)


def test_comparison_detects_acks_before_the_commit(create_scenario, monkeypatch):
    scenario = create_scenario(0, DAY_S)
    correct_rows = scenario.simulate(process_count=1)
    monkeypatch.setattr(InMemorySubscriber, "poll", wrap_with_early_ack(InMemorySubscriber.poll))
    rows = scenario.simulate(process_count=1)
    with pytest.raises(AssertionError, match="joined differs"):
        assert_equivalent_rows(rows, correct_rows)


def test_comparison_detects_rows_before_the_commit(create_scenario, monkeypatch):
    process = OperatorRunner.process

    def process_and_release_rows(runner, envelopes):
        emission = process(runner, envelopes)
        output, runner._outbox = runner._outbox, OutputBatch()
        return replace(emission, output=output)

    monkeypatch.setattr(OperatorRunner, "process", process_and_release_rows)
    rows = create_scenario(0, DAY_S).simulate(process_count=1)
    # Rows can differ from themselves only if one `row_id` has two contents.
    with pytest.raises(AssertionError):
        assert_equivalent_rows(rows, rows)


def test_recovery_detects_writes_before_the_commit(create_scenario, monkeypatch):
    prepare_commit = StateStore.prepare_commit

    def prepare_and_write(store):
        store.commit(write_set := prepare_commit(store))
        return write_set

    monkeypatch.setattr(StateStore, "prepare_commit", prepare_and_write)
    with pytest.raises(AfterwordError, match="the database and the snapshots don't match"):
        create_scenario(0, DAY_S).simulate(process_count=1)


def test_recovery_detects_writes_that_were_never_synced(create_scenario, monkeypatch):
    monkeypatch.setattr(InMemoryDatabase, "sync", lambda _: None)
    with pytest.raises(AfterwordError, match="the database and the snapshots don't match"):
        create_scenario(0, DAY_S).simulate(process_count=1)
