"""Wires the settings, the config, the judge and telemetry into the dataflow's operators."""

from collections.abc import Mapping
from typing import Final

from afterword.alerting.operational import OperationalConditions
from afterword.alerting.release_status import ReleaseStatus
from afterword.clock import DAY_MS, Clock
from afterword.config.settings import Settings
from afterword.ingestion.base import DecodeResult
from afterword.join.output import JoinSettings
from afterword.judge.executor import JudgeExecutor
from afterword.model.envelopes import NO_WATERMARK, SourceBatch
from afterword.operators.alert import AlertOperator
from afterword.operators.decode import DecodeOperator
from afterword.operators.graph import Emission
from afterword.operators.join import JoinOperator
from afterword.operators.judge import JudgeOperator
from afterword.operators.operational_alert import OperationalAlertOperator
from afterword.operators.score import ScoreOperator
from afterword.operators.sessions import SessionOperator
from afterword.operators.window import WindowOperator
from afterword.runtime.config_reloader import ConfigReloader
from afterword.scoring.statistics import WindowSchedule
from afterword.state.store import StateStore
from afterword.telemetry.metrics import Telemetry

_MIN_ALLOWED_LATENESS_MS: Final = 2 * DAY_MS


class OperatorFactory:
    """The `OperatorSet` of one process. A stateful operator is created when its state has been recovered."""

    def __init__(
        self,
        *,
        settings: Settings,
        reloader: ConfigReloader,
        executor: JudgeExecutor,
        telemetry: Telemetry,
        clock: Clock,
        expects_outcomes: bool,
        first_revision: int,
    ) -> None:
        self._settings = settings
        self._reloader = reloader
        self._executor = executor
        self._telemetry = telemetry
        self._clock = clock
        self._first_revision = first_revision
        self._join_settings = JoinSettings(
            agent_id=settings.agent_id,
            outcome_timeout_ms=settings.deadline_s * 1000,
            trace_timeout_ms=settings.trace_timeout_s * 1000,
            expects_outcomes=expects_outcomes,
        )
        self._schedule = WindowSchedule(
            window_ms=settings.window_s * 1000,
            idle_ms=round(settings.session_idle_s * 1000),
            horizon_ms=reloader.active.config.label_scorer.horizon_ms,
        )
        self._allowed_lateness_ms = max(self._join_settings.outcome_timeout_ms, _MIN_ALLOWED_LATENESS_MS)
        self._decode_operator = DecodeOperator(
            agent_id=settings.agent_id,
            get_sanitizer=lambda: reloader.active.sanitizer,
            outcome_timeout_ms=self._join_settings.outcome_timeout_ms,
            max_out_of_order_ms=settings.max_out_of_order_ms,
        )

    def decode(self, batch: SourceBatch) -> Emission[DecodeResult]:
        """Decode one batch of the source."""
        return self._decode_operator.process(batch)

    def poll_conditions(self, batch: SourceBatch) -> Emission[OperationalConditions]:
        """Reload the config if it has changed, and emit the conditions of operational alerts."""
        self._reloader.poll()
        return Emission(
            payload=self._reloader.get_operational_conditions(),
            watermarks=NO_WATERMARK,
            input_name=batch.input_name,
        )

    def create_join_operator(self, store: StateStore) -> JoinOperator:
        """Return the join operator on `store`."""
        return JoinOperator(store, self._join_settings, self._record_waiting_count)

    def create_score_operator(self, store: StateStore) -> ScoreOperator:
        """Return the score operator on `store`."""
        return ScoreOperator(store, lambda: self._reloader.active.scorer, self._schedule.window_ms)

    def create_judge_operator(self, store: StateStore) -> JudgeOperator:
        """Return the judge operator on `store`."""
        return JudgeOperator(
            store,
            executor=self._executor,
            get_sampler=lambda: self._reloader.active.scorer.sampler,
            schedule=self._schedule,
            allowed_lateness_ms=self._allowed_lateness_ms,
            clock=self._clock,
            on_queue_length=self._record_queue_length,
        )

    def create_session_operator(self, store: StateStore) -> SessionOperator:
        """Return the session operator on `store`."""
        return SessionOperator(store, self._schedule)

    def create_window_operator(self, store: StateStore) -> WindowOperator:
        """Return the window operator on `store`."""
        return WindowOperator(
            store,
            self._clock,
            window_ms=self._schedule.window_ms,
            allowed_lateness_ms=self._allowed_lateness_ms,
            revision_interval_ms=self._settings.max_out_of_order_ms,
            first_revision=self._first_revision,
        )

    def create_alert_operator(self, store: StateStore) -> AlertOperator:
        """Return the alert operator on `store`."""
        return AlertOperator(
            store,
            self._clock,
            agent_id=self._settings.agent_id,
            schedule=self._schedule,
            configured_baseline=self._settings.baseline_release,
            debounce_ms=self._settings.max_out_of_order_ms,
            on_release_statuses=self._record_release_statuses,
        )

    def create_operational_alert_operator(self, store: StateStore) -> OperationalAlertOperator:
        """Return the operational alert operator on `store`."""
        return OperationalAlertOperator(
            store,
            self._clock,
            agent_id=self._settings.agent_id,
            timeout_ms=self._settings.max_out_of_order_ms,
        )

    def _record_waiting_count(self, count: int) -> None:
        """Set the gauge of activations that are waiting for an outcome."""
        self._telemetry.status.waiting_count = count

    def _record_queue_length(self, length: int) -> None:
        """Give the length of the judge's queue to adaptive sampling and to its gauge."""
        self._reloader.judge_queue_length = self._telemetry.status.judge_queue_length = length

    def _record_release_statuses(self, statuses: Mapping[str, ReleaseStatus]) -> None:
        """Publish `statuses` for `/standing`, the metrics and a replay's summary."""
        self._telemetry.status.release_statuses = statuses
        self._telemetry.counters.release_statuses = dict(statuses)
