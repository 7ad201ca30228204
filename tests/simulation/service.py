"""The test driver: `afterword run` in one thread, on simulated time, and determined by a seed.

It runs the product's job, operators, commit protocol, source, watermark estimator and judge executor. Only
the clock, the event loop, the broker, the database and Bytewax are replaced.

    with SimulatedService(tmp_path, deadline_s=60, process_count=2) as service:
        service.start()
        service.publish([build_turn(0)])
        service.publish([build_turn_outcome(20)], at_s=20)
        service.crash(Phase.AFTER_FLUSH)
        service.start()
        rows = service.run_until(lambda rows: rows["joined"])

Times are in seconds after `T0`, as in `tests.support.inputs`, and the clock starts there by default. An
epoch costs up to a millisecond of real time for each process, so to simulate days, set `epoch_s` to minutes.
A row is published one epoch after the one that produced it.

To inject faults, set the attributes of `service.get_subscription(name)` or `service.broker.accepts_rows`.
To re-drive, call `service.publish([data], topic=REDRIVE_SUBSCRIPTION)`.
"""

import itertools
import random

from afterword.config.settings import Settings
from afterword.judge.providers.registry import create_provider
from afterword.model.cluster import Cluster
from afterword.telemetry.counters import RunSummary
from tests.simulation.clock import SimulatedClock
from tests.simulation.database import InMemoryDatabase
from tests.simulation.engine import Phase, SimulatedEngine
from tests.simulation.event_loop import SimulatedEventLoop
from tests.simulation.process import ProcessState, SimulatedProcess
from tests.simulation.transport import Broker
from tests.support.inputs import T0, encode_input, get_format_name, to_epoch_ms

_DEFAULT_SETTINGS = {
    "traces_subscription": "traces",
    "turns_subscription": "turns",
    "otlp_subscription": "otlp",
    "outcomes_subscription": "outcomes",
    "settle_s": 1,
    "deadline_s": 3600,
    "judge_provider": "offline",
}
_DEFAULT_EPOCH_S = 0.5
_MAX_EPOCHS_TO_STOP = 100


class SimulatedService:
    """A cluster of `process_count` processes and its broker. Use it as a context manager, and `start` it.

    `directory` is for the config, spend and journal files. `config` is the text of the config file, and
    `settings` are fields of `Settings`.

    `provider` replaces the one that `judge_provider` selects, and is shared by all processes and restarts. It
    may use asyncio's sleeps and locks, but no socket or thread. `judge_provider` still decides whether there
    is a budget: "offline" has none. For `judge_batches`, patch `afterword.judge.factory.create_batch_client`.

    `states` has a `ProcessState` for each process, such as one with a restored RocksDB database, which the
    caller closes. By default each process has an empty `InMemoryDatabase`.
    """

    def __init__(
        self,
        directory,
        *,
        seed=0,
        start_ms=T0,
        epoch_s=_DEFAULT_EPOCH_S,
        process_count=1,
        states=None,
        provider=None,
        config=None,
        **settings,
    ):
        random.seed(seed)  # The product's backoff jitter uses the global generator.
        self.random = random.Random(seed)
        self.directory = directory
        self.clock = SimulatedClock(start_ms)
        self.loop = SimulatedEventLoop(self.clock)
        self.broker = Broker(self.clock, self.random)
        self.rows = self.broker.rows
        """Every row published so far, by stream, with the duplicates that a crash causes."""
        self.processes = []
        """Those of the current run, or of the last one while the service is down."""
        self._engine = None

        # A test may replace these while the service is down.
        self.settings = _DEFAULT_SETTINGS | settings
        self.provider = provider
        self.epoch_s = epoch_s
        self.states = states or [
            ProcessState(
                database=InMemoryDatabase(),
                spend_file=directory / f"spend-{index}.json",
                journal_file=directory / f"batches-{index}.json",
            )
            for index in range(process_count)
        ]
        directory.mkdir(parents=True, exist_ok=True)
        if config is not None:
            self.write_config(config)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._engine:
            self._kill_processes()

    @property
    def now_s(self):
        """The simulated time, in seconds after `T0`."""
        return (self.clock.now_ms() - T0) / 1000

    @property
    def status(self):
        """The `RuntimeStatus` of process 0, which has the gauges and `release_statuses`."""
        return self.processes[0].telemetry.status

    def get_counters(self):
        """Return the `RunSummary` of all processes since the last `start`."""
        return RunSummary.merge(process.telemetry.counters for process in self.processes)

    def get_subscription(self, name):
        """Return the broker's `Subscription` called `name`."""
        return self.broker.get_subscription(name)

    def write_config(self, text):
        """Replace the config file with `text`. A service that started with one reloads it within seconds."""
        path = self.settings.setdefault("config", self.directory / "afterword.toml")
        path.write_text(text)

    def publish(self, inputs, attributes=None, *, topic=None, at_s=None, delay_s=0):
        """Publish `inputs` now, or at the time `at_s`. The broker then withholds them for `delay_s`.

        Each goes to `topic`, or by default to the topic that is named after its format.
        """
        published_ms = None if at_s is None else to_epoch_ms(at_s)
        for record in inputs:
            self.get_subscription(topic or get_format_name(record)).publish(
                encode_input(record), attributes, published_ms=published_ms, delay_s=delay_s
            )

    def start(self, **settings):
        """Start a process on each of `states`, after updating the settings with `settings`. Return self."""
        assert not self._engine, "the service is already running"
        self.settings |= settings
        validated_settings = Settings(**self.settings)
        peers = tuple(f"process-{index}:1" for index in range(len(self.states)))
        self.processes = [
            SimulatedProcess(
                settings=validated_settings,
                cluster=Cluster(peers if len(peers) > 1 else (), index),
                state=state,
                provider=self.provider or create_provider(validated_settings.get_judge_settings()),
                broker=self.broker,
                loop=self.loop,
                epoch_s=self.epoch_s,
            )
            for index, state in enumerate(self.states)
        ]
        self._engine = SimulatedEngine(self.processes, self.loop, self.random)
        return self

    def advance(self, seconds):
        """Advance the time by `seconds`, running epochs unless the service is down. Return `rows`."""
        end_us = self.clock.elapsed_us + round(1e6 * seconds)
        while (remaining_s := (end_us - self.clock.elapsed_us) / 1e6) > 0:
            if self._engine:
                self._run_epoch(min(self.epoch_s, remaining_s))
            else:
                self.loop.advance(remaining_s)
        return self.rows

    def run_until(self, condition, timeout_s=None):
        """Run epochs until `condition(rows)` is truthy, and return `rows`.

        Raises `TimeoutError` after `timeout_s` simulated seconds, which by default is 10,000 epochs.
        """
        timeout_s = timeout_s or 10_000 * self.epoch_s
        deadline_s = self.now_s + timeout_s
        while not condition(self.rows):
            if self.now_s >= deadline_s:
                raise TimeoutError(f"the condition was still false after {timeout_s} simulated seconds")
            self.advance(self.epoch_s)
        return self.rows

    def stop(self):
        """Ask the last process to shut down, as SIGTERM does, and run until all have exited cleanly."""
        self.processes[-1].job.control.shutdown_event.set()
        epoch_numbers = itertools.count()
        while not self._engine.has_ended():
            assert next(epoch_numbers) < _MAX_EPOCHS_TO_STOP, "the service did not stop"
            self._run_epoch(min(self.epoch_s, _DEFAULT_EPOCH_S))
        for process in self.processes:
            process.finish()
        self._engine = None

    def crash(self, phase=Phase.AFTER_PROCESSING, *, power_loss=False):
        """Run the next epoch up to `phase`, and kill all processes. Bytewax's exit when one of them dies.

        With `power_loss`, each `InMemoryDatabase` also loses writes that were not synced. If a blocked sink
        keeps the epoch from reaching `phase`, the processes are killed while they wait for it.
        """
        for reached_phase in self._engine.run_epoch(self.epoch_s):
            if reached_phase is phase:
                break
        self._kill_processes()
        if power_loss:
            for state in self.states:
                state.database.lose_unsynced_writes(self.random)

    def _run_epoch(self, duration_s):
        for _ in self._engine.run_epoch(duration_s):
            pass

    def _kill_processes(self):
        for process in self.processes:
            process.kill(self.random)
        self._engine = None
