"""The state changes that detectors emit, and their conversion to alert rows."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from afterword.alerting.sequential import AlertState, ComparisonKey, SequentialTest
from afterword.model.rows import AlertName, AlertRow, compute_row_id
from afterword.model.series import ALL_SLICES

TransitionKind = Literal["dropped", "recovered", "withdrawn"]
"""Why a test's alert changes state: the pass rate dropped or recovered, or its series has ended."""


class AlertTransition(Struct, kw_only=True):
    """An alert's change to firing or resolved. Except for `fired_ms`, its fields are those of `AlertRow`."""

    alert: AlertName
    state: AlertState
    message: str
    fired_ms: int
    """Identifies the occurrence, so that its firing row and its resolved row share an `alert_id`."""
    advisory: bool = False
    release: str = "*"
    baseline: str | None = None
    slice: str = ALL_SLICES
    scenario: str | None = None
    scorer: str | None = None
    judge_prompt_version: str | None = None
    judge_model: str | None = None
    since_ms: int | None = None
    pass_rate: float | None = None
    baseline_pass_rate: float | None = None
    sessions: int | None = None
    baseline_sessions: int | None = None
    evidence: float | None = None
    threshold: float | None = None
    z: float | None = None
    trace_ids: list[str] = []

    def build_row(self, agent_id: str, event_time_ms: int) -> AlertRow:
        """Return the alert row of this transition for `agent_id`, timed at `event_time_ms`."""
        subject = (
            self.release,
            self.baseline,
            self.slice,
            self.scenario,
            self.scorer,
            self.judge_prompt_version,
        )
        fields = asdict(self)
        alert_id = compute_row_id(agent_id, self.alert, subject, self.judge_model, fields.pop("fired_ms"))
        row = AlertRow(row_id="", agent_id=agent_id, event_time_ms=event_time_ms, alert_id=alert_id, **fields)
        row.row_id = compute_row_id(row)
        return row


def build_test_transition(
    *,
    alert: AlertName,
    kind: TransitionKind,
    test: SequentialTest,
    threshold: float,
    key: ComparisonKey,
    release: str,
    baseline: str | None,
    advisory: bool,
) -> AlertTransition:
    """Return the transition of the regression or drift alert that `test` decides, with its pass rates.

    `baseline` is None for drift, which compares `release` with the previous week.
    An `advisory` alert is outside the bound on false alarms.
    """
    cusum = test.recovery if kind == "recovered" else test.degradation
    rate, baseline_rate = (1 - arm.failed / arm.judged for arm in (cusum.candidate, cusum.baseline))
    scenario = key.scenario and f" for {key.scenario}"
    subject = f"The pass rate of {key.scorer.name}{scenario} in {key.slice}"
    reference = f"{baseline_rate:.1%} " + (f"on {baseline}" if baseline else "in the week before")
    # An alert's message is hashed into its `row_id`, so its wording must not change.
    messages = {
        "dropped": f"{subject} dropped from {reference} to {rate:.1%} on {release}.",
        "recovered": f"{subject} is {rate:.1%} on {release}, in line with {reference}.",
        "withdrawn": f"{subject} is no longer measured on {release}, where it had dropped to {rate:.1%}.",
    }
    return AlertTransition(
        alert=alert,
        state="firing" if kind == "dropped" else "resolved",
        message=messages[kind],
        fired_ms=test.fired_ms,
        advisory=advisory,
        release=release,
        baseline=baseline,
        slice=key.slice,
        scenario=key.scenario,
        scorer=key.scorer.name,
        judge_prompt_version=key.scorer.prompt_version,
        judge_model=key.scorer.model,
        since_ms=cusum.since_ms,
        pass_rate=rate,
        baseline_pass_rate=baseline_rate,
        sessions=round(cusum.candidate.session_count),
        baseline_sessions=round(cusum.baseline.session_count) if baseline else None,
        evidence=test.e_value,
        threshold=threshold,
        z=cusum.compute_z_score() if baseline else None,
        trace_ids=test.examples if kind == "dropped" else [],
    )
