"""Adds arriving records to a trace's state, without duplicates and within the limits. It decides nothing."""

from collections.abc import Callable
from heapq import nsmallest
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Final

from msgspec.structs import replace

from afterword.ingestion.base import TraceUpdate
from afterword.ingestion.beam_agents.assembly import limit_events
from afterword.ingestion.otlp.spans import Span
from afterword.join.matching import build_timeline
from afterword.join.output import Deferral, JoinOutput, JoinSettings
from afterword.join.state import JoinState
from afterword.model.activation import Activation
from afterword.model.events import EventKind
from afterword.model.limits import MAX_TRACE_RECORDS
from afterword.model.output import CounterDeltas

# The question is near a trace's start, and the answer or the error near its end.
_MAX_SPANS_WITH_TEXT: Final = 16
_get_first: Final = itemgetter(0)


def merge_update(trace_id: str, state: JoinState, update: TraceUpdate, output: JoinOutput) -> None:
    """Append the records of `update` to `state`, extend its retention, and report any deferral."""
    state.events += update.events
    state.outcomes += update.outcomes
    if update.activations or update.spans or update.is_redriven:
        state.activations += update.activations
        state.spans += update.spans
        state.redriven_outcomes += update.outcomes if update.is_redriven else ()
    if update.retain_until_ms > state.retain_until_ms:
        state.retain_until_ms = update.retain_until_ms
    if update.defer_until_ms or update.backfill_published_ms:
        state.defer_until_ms = max(state.defer_until_ms, update.defer_until_ms)
        state.backfill_published_ms = max(state.backfill_published_ms, update.backfill_published_ms)
        if update.outcomes:
            output.deferrals += [
                Deferral(
                    trace_id=trace_id,
                    started_ms=started_ms,
                    defer_until_ms=state.defer_until_ms,
                    backfill_published_ms=state.backfill_published_ms,
                )
                for started_ms in state.emitted_start_times
            ]


def buffer_update(
    trace_id: str, state: JoinState, update: TraceUpdate, settings: JoinSettings, output: JoinOutput
) -> int:
    """Add `update` to a trace that is evaluated later. Return a cheap lower bound on when that is due."""
    was_empty = not (state.events or state.activations)
    merge_update(trace_id, state, update, output)
    enforce_limits(state, settings, output)
    opening_kinds = [event.kind for event in update.events if event.metadata]
    if was_empty and (len(update.activations) == 1 or opening_kinds == [EventKind.START]):
        output.waiting_count_delta += 1 - state.waiting_count
        state.waiting_count = 1
    elif update.activations or opening_kinds:
        remove_duplicates(state, output.counters)
        update_waiting_count(state, build_timeline(trace_id, state, settings.outcome_timeout_ms), output)
    return max(update.get_min_event_time_ms(), state.defer_until_ms)


def update_waiting_count(state: JoinState, timeline: list[Activation], output: JoinOutput) -> None:
    """Recount the activations that have neither an outcome nor expired, and report the change."""
    waiting_count = 0
    for activation in timeline:
        started_ms = activation.started_ms
        waiting_count += started_ms not in state.joined_scenarios and started_ms not in state.expirations
    output.waiting_count_delta += waiting_count - state.waiting_count
    state.waiting_count = waiting_count


def remove_duplicates(state: JoinState, counters: CounterDeltas) -> None:
    """Sort the events, and drop and count the events and activations that were delivered more than once."""
    if (event_count := len(state.events)) > 1:
        state.events = list(map(_get_first, groupby(sorted(state.events))))
        counters.add_disposition("event_repeated", event_count - len(state.events))
    if len(state.activations) > 1:
        by_digest: dict[int | None, Activation] = {}
        for activation in state.activations:
            if activation.transcript_id in by_digest:
                counters.add_disposition(f"{activation.record_type}_repeated")
            by_digest[activation.transcript_id] = activation
        state.activations = list(by_digest.values())


def remove_duplicate_spans(state: JoinState, counters: CounterDeltas) -> None:
    """Sort the spans, and drop and count those that were delivered more than once."""
    distinct_spans = sorted(set(state.spans))
    counters.add_disposition("span_repeated", len(state.spans) - len(distinct_spans))
    state.spans = distinct_spans


def enforce_limits(state: JoinState, settings: JoinSettings, output: JoinOutput) -> None:
    """Drop and count what a trace that has just grown holds beyond its limits."""
    counters = output.counters
    if state.spans:
        _limit_spans(state, counters)
    if len(state.events) > MAX_TRACE_RECORDS:
        remove_duplicates(state, counters)
        event_count = len(state.events)
        state.events = limit_events(state.events, settings.outcome_timeout_ms, MAX_TRACE_RECORDS)
        counters.add_disposition("event_over_limit", event_count - len(state.events))
    if len(state.activations) > MAX_TRACE_RECORDS:
        remove_duplicates(state, counters)
        state.activations.sort(key=attrgetter("started_ms", "transcript_id"))
        for activation in state.activations[MAX_TRACE_RECORDS:]:
            counters.add_disposition(f"{activation.record_type}_over_limit")
            output.evicted.append(activation)
        del state.activations[MAX_TRACE_RECORDS:]
    if len(state.outcomes) > MAX_TRACE_RECORDS:
        for outcome in state.outcomes[MAX_TRACE_RECORDS:]:
            output.add_unmatched(settings.agent_id, outcome, "over_limit")
        del state.outcomes[MAX_TRACE_RECORDS:]


def _limit_spans(state: JoinState, counters: CounterDeltas) -> None:
    """Drop spans that arrive after their trace was assembled, and bound the number and the text of others."""
    if any(activation.record_type == "span" for activation in state.activations):
        counters.add_disposition("span_late", len(state.spans))
        state.spans = []
    if len(state.spans) > _MAX_SPANS_WITH_TEXT:
        _limit_span_text(
            state.spans, "user_text", "", lambda span: (span.start_ms, span.offset_ns, span.span_id)
        )
        for field_name, placeholder in (("final_text", ""), ("error", "error")):
            _limit_span_text(
                state.spans,
                field_name,
                placeholder,
                lambda span: (-span.end_ms, -span.start_ms, span.span_id),
            )
    if len(state.spans) > MAX_TRACE_RECORDS:
        remove_duplicate_spans(state, counters)
        counters.add_disposition("span_over_limit", len(state.spans[MAX_TRACE_RECORDS:]))
        # The longest are kept, since the root and the agents are among them.
        state.spans = sorted(state.spans, key=lambda span: span.start_ms - span.end_ms)[:MAX_TRACE_RECORDS]


def _limit_span_text(
    spans: list[Span], field_name: str, placeholder: str, get_rank: Callable[[Span], tuple[int, int, bytes]]
) -> None:
    """Replace a text field with `placeholder` in all but the lowest-ranked spans that have it.

    A trace is rewritten as it grows, so it can't hold every text. Arrival order doesn't affect which stay.
    """
    ranks = {
        index: get_rank(span)
        for index, span in enumerate(spans)
        if getattr(span, field_name) not in ("", placeholder)
    }
    kept_ranks = nsmallest(_MAX_SPANS_WITH_TEXT, set(ranks.values()))
    for index, rank in ranks.items():
        if rank > kept_ranks[-1]:
            spans[index] = replace(spans[index], **{field_name: placeholder})
