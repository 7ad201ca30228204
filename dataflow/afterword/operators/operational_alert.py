"""Turns the conditions that each process reports about the evaluator itself into alerts."""

from collections.abc import Sequence

from afterword.alerting.operational import ActiveOperationalAlerts, OperationalConditions
from afterword.clock import Clock
from afterword.model.envelopes import Watermarks
from afterword.model.output import OutputBatch
from afterword.operators.base import OperatorResult
from afterword.state import keys
from afterword.state.store import StateStore


class OperationalAlertOperator:
    """Emits `judge_paused`, `sampling_reduced` and `config_refused`. One instance serves all processes.

    An alert fires when any process reports its condition. It resolves when none has for `timeout_ms` of
    processing time, or for a multiple of that, so each process must repeat its conditions on every tick.
    """

    def __init__(self, store: StateStore, clock: Clock, *, agent_id: str, timeout_ms: int) -> None:
        self._clock = clock
        self._agent_id = agent_id
        self._timeout_ms = timeout_ms
        self._active = store.open_value(keys.ACTIVE_OPERATIONAL_ALERTS, ActiveOperationalAlerts())
        # After a restart, the processes get one more timeout to detect their conditions again.
        self._last_reported_ms = dict.fromkeys(self._active.value.fired_ms, clock.now_ms() + timeout_ms)

    def process(
        self, payloads: Sequence[OperationalConditions], watermarks: Watermarks, output: OutputBatch
    ) -> OperatorResult[None]:
        """Fire the alerts of new conditions in `payloads`, and resolve those that have timed out."""
        now_ms, active = self._clock.now_ms(), self._active.value
        conditions = {alert: message for payload in payloads for alert, message in payload.items()}
        self._last_reported_ms |= dict.fromkeys(conditions, now_ms)
        transitions = [
            *active.fire_new_alerts(conditions, now_ms),
            *active.resolve_expired_alerts(self._last_reported_ms, now_ms, self._timeout_ms),
        ]
        if transitions:
            output.add_rows(
                "alerts", [transition.build_row(self._agent_id, now_ms) for transition in transitions]
            )
            self._active.save()
        return OperatorResult(None, watermarks)
