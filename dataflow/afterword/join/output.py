"""The join's settings, and the decisions that it emits."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from afterword.model.activation import Activation, EvaluationContext
from afterword.model.envelopes import Watermarks
from afterword.model.outcome import Outcome
from afterword.model.output import CounterDeltas
from afterword.model.rows import (
    NoOutcomeRow,
    OrphanReason,
    UnmatchedOutcomeRow,
    compute_row_id,
    get_activation_fields,
)


class JoinSettings(Struct, frozen=True, kw_only=True):
    """The settings that the join's decisions depend on."""

    agent_id: str
    outcome_timeout_ms: int
    trace_timeout_ms: int
    expects_outcomes: bool = True
    """Without an outcomes input, an activation expires with no `no_outcome` row."""


class CompletedActivation(Struct, gc=False):
    """An activation that has ended, or has reached its deadline without an end. Each is emitted once."""

    context: EvaluationContext
    backfill_published_ms: int
    """The publish time of the trace's latest backfilled record, or 0. Its outcomes may be backfilled too."""


class Deferral(Struct, kw_only=True, gc=False):
    """A completed activation whose trace has received a late outcome, which the join has not decided yet."""

    trace_id: str
    started_ms: int
    defer_until_ms: int
    backfill_published_ms: int


class OutcomeMatch(Struct, kw_only=True, gc=False):
    """An outcome and the activation that it is about, as that was at the outcome's time."""

    context: EvaluationContext
    outcome: Outcome
    disposition: Literal["joined", "duplicate", "rejected"]
    """`rejected`: the activation had expired or was at its limit, or a re-drive had no effect."""
    is_ambiguous: bool


class JoinOutput(Struct, kw_only=True):
    """The decisions of one call of the join, over any number of traces."""

    watermarks: Watermarks
    """The watermarks of the decisions. For the traces in this output, nothing earlier is left to decide."""
    counters: CounterDeltas
    completed: list[CompletedActivation] = []
    matches: list[OutcomeMatch] = []
    deferrals: list[Deferral] = []
    unmatched_rows: list[UnmatchedOutcomeRow] = []
    no_outcome_rows: list[NoOutcomeRow] = []
    retracted_no_outcome_rows: list[NoOutcomeRow] = []
    """Emitted earlier, for an activation that a re-driven outcome has now joined."""
    remapped: list[tuple[str, int, int]] = []
    """The `trace_id` and the old and new `started_ms` of each activation that a late event has extended."""
    evicted: list[Activation] = []
    """The activations that no later decision will refer to."""
    waiting_count_delta: int = 0

    def has_decisions(self) -> bool:
        """Return whether it has anything for the next operator."""
        return bool(
            self.completed
            or self.matches
            or self.deferrals
            or self.no_outcome_rows
            or self.remapped
            or self.evicted
        )

    def add_unmatched(self, agent_id: str, outcome: Outcome, reason: OrphanReason) -> None:
        """Emit and count the row for an outcome that joined nothing."""
        row_id = compute_row_id("orphaned_outcome", agent_id, reason, outcome)
        self.unmatched_rows.append(
            UnmatchedOutcomeRow(row_id=row_id, agent_id=agent_id, reason=reason, **asdict(outcome))
        )
        self.counters.add_disposition(f"outcome_{reason}")


def build_no_outcome_row(activation: Activation, deadline_ms: int) -> NoOutcomeRow:
    """Return the row for an activation that had no outcome by `deadline_ms`."""
    return NoOutcomeRow(
        row_id=compute_row_id("no_outcome", activation.agent_id, activation.trace_id, activation.started_ms),
        event_time_ms=deadline_ms,
        **get_activation_fields(activation),
    )
