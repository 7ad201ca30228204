"""The composition root: one process's dataflow with its source, sink, state and judge."""

from collections.abc import Callable

from msgspec import Struct

from afterword.config.file import Config
from afterword.config.settings import Settings
from afterword.flow import build_flow
from afterword.ingestion.registry import INPUT_FORMATS
from afterword.judge.executor import JudgeExecutor
from afterword.model.cluster import SINGLE_PROCESS, Cluster
from afterword.model.output import OutputBatch
from afterword.operators.graph import StatefulNode
from afterword.runtime.checkpoint import OperatorRunner
from afterword.runtime.config_reloader import ConfigReloader
from afterword.runtime.operators import OperatorFactory
from afterword.state.database import Database
from afterword.telemetry.metrics import Telemetry
from afterword.transports.base import FlowControl, Sink, Source


class JobOptions(Struct, frozen=True, kw_only=True):
    """The inputs of a job that a CLI command sets."""

    settings: Settings
    config: Config
    source: Source
    sink: Sink
    control: FlowControl
    telemetry: Telemetry
    cluster: Cluster = SINGLE_PROCESS
    reload_config: Callable[[], Config] | None = None
    """Loads the config file again. Only the service has it.

    Without it a user is waiting, so the job fails fast and never adapts its rates.
    """


class Job:
    """One process's part of the dataflow.

    An engine polls `source`, runs the nodes of `flow` through `create_runner`, and passes their output to
    `write_output`. At the end of each epoch it snapshots the runners, flushes `sink` and calls the source's
    `prepare_commit`. When the source has ended and the last epoch is committed, it calls `finish`.
    """

    def __init__(
        self,
        options: JobOptions,
        *,
        database: Database,
        executor: JudgeExecutor,
        first_revision: int = 0,
        on_start: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_start` is called at the first input, by which time all processes are connected."""
        self.source, self.sink, self.control = options.source, options.sink, options.control
        self.has_started = False
        self._telemetry = options.telemetry
        self._database = database
        self._executor = executor
        self._on_start = on_start
        self._runners: list[OperatorRunner] = []
        format_names = options.source.formats_by_input.values()
        expects_outcomes = any(INPUT_FORMATS[name].content == "outcomes" for name in format_names)
        self._reloader = ConfigReloader(
            settings=options.settings,
            config=options.config,
            reload_config=options.reload_config,
            expects_outcomes=expects_outcomes,
            executor=executor,
            budget_fraction=options.cluster.local_shard_fraction,
            telemetry=options.telemetry,
            clock=options.control.clock,
        )
        operators = OperatorFactory(
            settings=options.settings,
            reloader=self._reloader,
            executor=executor,
            telemetry=options.telemetry,
            clock=options.control.clock,
            expects_outcomes=expects_outcomes,
            first_revision=first_revision,
        )
        self.flow = build_flow(operators, options.cluster, len(format_names))
        if executor.budget:
            options.telemetry.status.get_remaining_budget_usd = executor.budget.get_remaining_usd

    def create_runner(self, node: StatefulNode, resume_snapshot: bytes | None) -> OperatorRunner:
        """Return the runner of this process's instance of `node`, which resumes from `resume_snapshot`."""
        runner = OperatorRunner(node, self._database, self.control, self._record_commit, resume_snapshot)
        self._runners.append(runner)
        return runner

    def write_output(self, output: OutputBatch) -> None:
        """Count `output`, and send its rows to the sink."""
        self._telemetry.counters.add_output(output)
        self.sink.write(output)

    def finish(self) -> int | None:
        """Deal with the last epoch, which no input followed. Call it only after that epoch is committed.

        If the input was final, its rows are sent, and the result is None. Otherwise all state is left in
        the database, and the result is the watermark that the inputs had reached.
        """
        counters = self._telemetry.counters
        counters.daily_budget_usd = self._reloader.active.sampling.daily_budget_usd
        counters.unjudged_count = self._reloader.judge_queue_length if self._executor.has_stopped() else 0
        watermarks = [runner.get_input_watermarks() for runner in self._runners]
        if any(watermark.is_final for watermark in watermarks):
            for runner in self._runners:
                self.write_output(runner.get_unsent_output())
            self.sink.flush()
            return None
        for runner in self._runners:
            runner.persist_final_state()
        return max((watermark.event_time_ms for watermark in watermarks), default=0)

    def _record_commit(self) -> None:
        """Report a commit to telemetry, and at the first one call `on_start`."""
        self._telemetry.status.record_commit()
        if not self.has_started:
            self.has_started = True
            self._on_start()
