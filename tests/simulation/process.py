"""One simulated process: the product's `Job`, wired as `afterword run` wires it, and its durable state."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from opentelemetry.metrics import NoOpMeter
from opentelemetry.trace import NoOpTracer

from afterword.config.file import load_config
from afterword.judge.factory import create_executor
from afterword.judge.instrumentation import InstrumentedProvider
from afterword.runtime.job import Job, JobOptions
from afterword.state.database import Database
from afterword.telemetry.metrics import Telemetry
from afterword.telemetry.status import RuntimeStatus
from afterword.transports.base import FlowControl
from afterword.transports.subscriptions import InputSubscription, SubscriptionSource
from tests.simulation.transport import InMemorySink, InMemorySubscriber

REDRIVE_SUBSCRIPTION = "redrive"


@dataclass(kw_only=True)
class ProcessState:
    """What outlives a process: the equivalent of its state directory."""

    database: Database
    spend_file: Path
    journal_file: Path
    first_revision: int = 0
    snapshots: dict[str, bytes] = field(default_factory=dict)
    """By operator, the last committed snapshot. It is empty after a restore or a migration."""


class SimulatedProcess:
    """One run of one process of the cluster, from its start to its stop or crash."""

    def __init__(self, *, settings, cluster, state, provider, broker, loop, epoch_s):
        self.state = state
        self.telemetry = Telemetry(status=RuntimeStatus(loop.clock))
        self.has_ended = False
        """Whether its source has ended."""
        self.runners = {}
        """By name, the runner of each operator that has had input."""
        subscribers = {
            subscription: InMemorySubscriber(
                subscription.name,
                broker.get_subscription(subscription.name),
                clock=loop.clock,
                max_out_of_order_ms=settings.max_out_of_order_ms,
                pull_interval_s=epoch_s,
            )
            for subscription in _list_subscriptions(settings)
        }
        self.subscribers = list(subscribers.values())
        control, usage = FlowControl(loop.clock), self.telemetry.counters.judge_usage
        reload_config = partial(load_config, settings, provider.model)
        options = JobOptions(
            settings=settings,
            config=reload_config(),
            source=SubscriptionSource(
                subscribers, control, self.telemetry.status, settings.max_out_of_order_ms
            ),
            sink=InMemorySink(broker),
            control=control,
            telemetry=self.telemetry,
            cluster=cluster,
            reload_config=reload_config,
        )
        self.executor = create_executor(
            InstrumentedProvider(provider, usage, NoOpMeter("simulation"), NoOpTracer(), loop.clock),
            settings.get_judge_settings(),
            concurrency=cluster.get_local_share(settings.judge_concurrency),
            fail_fast=False,
            spend_file=state.spend_file,
            journal_file=state.journal_file,
            usage=usage,
            clock=loop.clock,
            runner=loop,
        )
        self.job = Job(
            options, database=state.database, executor=self.executor, first_revision=state.first_revision
        )
        self.job.source.start()

    def get_runner(self, node):
        """Return the runner of `node`, which resumes from its committed snapshot on first use."""
        if node.name not in self.runners:
            self.runners[node.name] = self.job.create_runner(node, self.state.snapshots.get(node.name))
        return self.runners[node.name]

    def finish(self):
        """Exit cleanly, after the last epoch has been committed."""
        self.job.finish()
        self.state.database.sync()
        self._close()

    def kill(self, random):
        """Exit without writing anything more. Unacked messages are redelivered, and some rows are lost."""
        self.job.sink.deliver_random_subset(random)
        # The executor's tasks must be cancelled, but what they write in response is discarded.
        paths = (self.state.spend_file, self.state.journal_file)
        contents = {path: path.read_bytes() for path in paths if path.exists()}
        self._close()
        for path in paths:
            path.unlink(missing_ok=True)
        for path, content in contents.items():
            path.write_bytes(content)

    def _close(self):
        """Stop the judge's executor, and release the unacked messages."""
        self.executor.close()
        for subscriber in self.subscribers:
            subscriber.abandon_leases()


def _list_subscriptions(settings):
    """Return the input subscriptions that `settings` names, and the one for re-drives."""
    subscriptions = [
        InputSubscription(format_name, name, release)
        for format_name, releases_by_name in settings.get_subscriptions().items()
        for name, release in releases_by_name.items()
    ]
    return [*subscriptions, InputSubscription("redrive", REDRIVE_SUBSCRIPTION)]
