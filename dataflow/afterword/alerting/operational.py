"""Alerts about the evaluator itself. They use processing time, and fire while any process reports them."""

from collections.abc import Iterator, Mapping
from typing import Final, NamedTuple

from afterword.alerting.transitions import AlertTransition
from afterword.model.rows import AlertName
from afterword.model.stored import StoredRecord

OperationalConditions = Mapping[AlertName, str]
"""The conditions that currently hold in one process, each with its alert's message."""


class _Resolution(NamedTuple):
    """How an operational alert resolves."""

    message: str
    timeout_multiple: int
    """The time without a report after which it resolves, as a multiple of the base timeout."""


_RESOLUTIONS: Final[dict[AlertName, _Resolution]] = {
    # Adaptive sampling oscillates around the configured rates, so a short timeout would make this alert flap.
    "sampling_reduced": _Resolution("The judge is sampling at the configured rates again.", 20),
    "judge_paused": _Resolution("The judge is answering again.", 1),
    "config_refused": _Resolution("The config file is in force again.", 1),
}


class ActiveOperationalAlerts(StoredRecord):
    """The operational alerts that are firing."""

    fired_ms: dict[AlertName, int] = {}

    def fire_new_alerts(self, conditions: OperationalConditions, now_ms: int) -> Iterator[AlertTransition]:
        """Fire the alert of each of `conditions` that is not firing yet, and yield the transitions."""
        for alert, message in conditions.items():
            if alert not in self.fired_ms:
                self.fired_ms[alert] = now_ms
                yield AlertTransition(
                    alert=alert, state="firing", message=message, fired_ms=now_ms, since_ms=now_ms
                )

    def resolve_expired_alerts(
        self, last_reported_ms: Mapping[AlertName, int], now_ms: int, base_timeout_ms: int
    ) -> Iterator[AlertTransition]:
        """Resolve each alert whose time in `last_reported_ms` has timed out, and yield the transitions."""
        for alert, fired_ms in list(self.fired_ms.items()):
            message, timeout_multiple = _RESOLUTIONS[alert]
            if now_ms - last_reported_ms[alert] > timeout_multiple * base_timeout_ms:
                del self.fired_ms[alert]
                yield AlertTransition(
                    alert=alert, state="resolved", message=message, fired_ms=fired_ms, since_ms=fired_ms
                )
