"""Assembles the events of one `trace_id` into activations. beam-agents reuses a `trace_id` for retries."""

from bisect import bisect_right
from collections.abc import Iterable
from operator import attrgetter
from typing import Final

from afterword.model.activation import Activation
from afterword.model.events import Event, EventKind
from afterword.model.limits import MAX_ACTIVATION_EVENTS

_get_time_ms: Final = attrgetter("time_ms")


def assemble_activations(trace_id: str, events: Iterable[Event], outcome_timeout_ms: int) -> list[Activation]:
    """Return the activations of distinct, sorted `events`. An event that belongs to none is skipped.

    An activation takes no event at or after its deadline, as if its state had been evicted on time. So a
    backlog, which holds all events at once, gives the same activations as a live stream.
    """
    activations: list[Activation] = []
    current: Activation | None = None
    is_in_progress = False  # Running or suspended.
    suspended_until_ms = deadline_ms = 0
    for event in events:
        time_ms, kind = event.time_ms, event.kind
        if time_ms >= deadline_ms:
            current, is_in_progress = None, False
        if (
            (metadata := event.metadata)
            and (kind is EventKind.START or (kind is EventKind.ERROR and not is_in_progress))
            and not (current and current.started_ms == time_ms)
        ):
            suspended_until_ms = 0
            current = Activation(
                record_type="event",
                agent_id=metadata.agent_id,
                trace_id=trace_id,
                started_ms=time_ms,
                release=metadata.release,
                slice=metadata.slice,
                session_id=metadata.session_id or None,
                entity_key=metadata.entity_key,
                seq=metadata.seq,
                is_retry=current is not None,
            )
            activations.append(current)
        if current is None or kind is EventKind.ORPHANED_RESULT:
            continue

        current.events.append(event)
        if len(current.events) > MAX_ACTIVATION_EVENTS:
            current.truncated = True
        if kind <= EventKind.RESUME:
            is_in_progress = True
        elif kind <= EventKind.OTHER:
            if kind is EventKind.BILLED_LLM_CALL and not current.truncated:
                current.input_tokens += event.input_tokens
                current.output_tokens += event.output_tokens
                current.billed_llm_calls += 1
        elif kind is EventKind.END_SUSPENDED:
            current.status, is_in_progress = "suspended", True
        elif kind is EventKind.SUSPENSION:
            suspended_until_ms = event.until_ms
        else:
            current.status = "completed" if kind is EventKind.END_COMPLETED else "error"
            current.ended_ms, is_in_progress = current.ended_ms or time_ms, False
        if suspended_until_ms > time_ms and current.status == "suspended":
            time_ms = suspended_until_ms
        current.last_active_ms, deadline_ms = time_ms, time_ms + outcome_timeout_ms
    return activations


def rewind_activation(activation: Activation, time_ms: int, outcome_timeout_ms: int) -> Activation:
    """Return `activation` as it was at `time_ms`, or at its start if that is later.

    An activation that arrived whole has no events, and is returned unchanged.
    """
    if not activation.events or activation.events[-1].time_ms <= time_ms:
        return activation
    event_count = bisect_right(activation.events, max(time_ms, activation.started_ms), key=_get_time_ms)
    earlier = assemble_activations(activation.trace_id, activation.events[:event_count], outcome_timeout_ms)[
        0
    ]
    earlier.is_retry = activation.is_retry
    return earlier


def limit_events(events: list[Event], outcome_timeout_ms: int, max_count: int) -> list[Event]:
    """Return at most `max_count` of sorted `events`, dropping calls before starts and ends, the latest first.

    The first to be dropped are the calls past an activation's own limit, which are in no sum. Two of those
    are kept: the first marks the activation as truncated, and the last determines its deadline.
    """
    excess_calls = {
        event
        for activation in assemble_activations("", events, outcome_timeout_ms)
        for event in activation.events[MAX_ACTIVATION_EVENTS + 1 : -1]
        if _is_call(event)
    }
    return sorted([event for event in events if event not in excess_calls], key=_is_call)[:max_count]


def _is_call(event: Event) -> bool:
    """Return whether `event` is a model or tool call, or another that doesn't change the status."""
    return EventKind.BILLED_LLM_CALL <= event.kind <= EventKind.OTHER
