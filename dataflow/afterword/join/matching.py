"""Lists the activations of one `trace_id` in time order, and finds the one that an outcome is about."""

from bisect import bisect_right
from itertools import pairwise
from operator import attrgetter
from typing import Final

from msgspec.structs import replace

from afterword.ingestion.beam_agents.assembly import assemble_activations
from afterword.join.state import JoinState
from afterword.model.activation import Activation
from afterword.model.outcome import Outcome

MAX_OUTCOME_LEAD_MS: Final = 60_000
"""How long before its activation an outcome may be timed, since two systems' clocks differ."""

_get_started_ms: Final = attrgetter("started_ms")


def build_timeline(trace_id: str, state: JoinState, outcome_timeout_ms: int) -> list[Activation]:
    """Return the trace's activations, one for each start time, in order. `state.events` must be sorted."""
    assembled = assemble_activations(trace_id, state.events, outcome_timeout_ms) if state.events else []
    if not state.activations:
        return assembled
    if not assembled and len(state.activations) == 1:
        return state.activations.copy()
    # Of different records with one start time, the digest picks one, so that their order can't matter.
    stored = sorted(state.activations, key=lambda activation: activation.transcript_id or 0)
    by_start_time = {activation.started_ms: activation for activation in (*assembled, *stored)}
    timeline = sorted(by_start_time.values(), key=_get_started_ms)
    return [
        timeline[0],
        *(
            replace(activation, is_retry=activation.started_ms < previous.get_deadline_ms(outcome_timeout_ms))
            for previous, activation in pairwise(timeline)
        ),
    ]


def match_outcome(
    outcome: Outcome, timeline: list[Activation], outcome_timeout_ms: int
) -> tuple[int, Activation | None]:
    """Return the watermark from which the match of `outcome` can't change, and the matched activation.

    The target time is `outcome.activation_time_ms`, or else its event time. The candidate is the last
    activation in `timeline` that started at or before the target time. If there is none, or both times are at
    or after its deadline, the candidate is the next activation, provided that it starts within
    `MAX_OUTCOME_LEAD_MS` of the target time. The match is None unless the event time is before the
    candidate's deadline, which is `outcome_timeout_ms` after its last activity.
    """
    time_ms = outcome.event_time_ms
    target_ms = outcome.activation_time_ms or time_ms
    started_count = bisect_right(timeline, target_ms, key=_get_started_ms)
    if started_count:
        latest = timeline[started_count - 1]
        deadline_ms = latest.get_deadline_ms(outcome_timeout_ms)
        if time_ms < deadline_ms or target_ms < deadline_ms:
            return max(time_ms, target_ms), latest if time_ms < deadline_ms else None
    if started_count < len(timeline):
        upcoming = timeline[started_count]
        is_near = upcoming.started_ms <= target_ms + MAX_OUTCOME_LEAD_MS
        if is_near and time_ms < upcoming.get_deadline_ms(outcome_timeout_ms):
            return max(time_ms, upcoming.started_ms), upcoming
    return max(time_ms, target_ms + MAX_OUTCOME_LEAD_MS), None


def is_ambiguous_match(
    outcome: Outcome, matched: Activation, timeline: list[Activation], outcome_timeout_ms: int
) -> bool:
    """Return whether an activation other than `matched` was also live, and `outcome` named neither."""
    if len(timeline) == 1 or outcome.activation_time_ms:
        return False
    time_ms = max(outcome.event_time_ms, matched.started_ms)
    return any(
        other.started_ms <= time_ms < other.get_deadline_ms(outcome_timeout_ms)
        for other in timeline
        if other is not matched
    )
