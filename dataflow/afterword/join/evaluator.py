"""Makes the decisions about a trace that the watermark allows. docs/results.md states the rules.

Nothing is decided on arrival. Decisions follow from the sorted records alone, so neither the order nor the
batching of messages can change a row.
"""

from bisect import bisect_right
from collections import Counter
from typing import Literal

from msgspec.structs import replace

from afterword.ingestion.beam_agents.assembly import rewind_activation
from afterword.ingestion.identity import compute_transcript_id
from afterword.ingestion.otlp.assembly import assemble_activation, get_completion_time_ms
from afterword.join.buffering import remove_duplicate_spans, remove_duplicates, update_waiting_count
from afterword.join.matching import MAX_OUTCOME_LEAD_MS, build_timeline, is_ambiguous_match, match_outcome
from afterword.join.output import (
    CompletedActivation,
    JoinOutput,
    JoinSettings,
    OutcomeMatch,
    build_no_outcome_row,
)
from afterword.join.state import Expiration, JoinState
from afterword.model.activation import Activation, EvaluationContext
from afterword.model.events import Event, EventKind
from afterword.model.limits import (
    MAX_ACTIVATION_EVENTS,
    MAX_ACTIVATION_SCENARIOS,
    MAX_TIMESTAMP_MS,
)
from afterword.model.outcome import Outcome
from afterword.model.transcript import Transcript


class TraceEvaluator:
    """Evaluates one trace after another at `output.watermarks`, and adds the decisions to `output`."""

    _state: JoinState
    _timeline: list[Activation]
    _backfill_deadline_ms: int

    def __init__(self, settings: JoinSettings, output: JoinOutput) -> None:
        self._settings = settings
        self._timeout_ms = settings.outcome_timeout_ms
        self._output = output
        self._watermarks = output.watermarks
        self._watermark_ms = output.watermarks.event_time_ms
        self._dispositions: Counter[str] = Counter()
        self.assembled_transcripts: list[tuple[Activation, Transcript]] = []
        """Each activation that was assembled from spans, with its transcript, which the caller stores."""

    def evaluate_traces(self, states: dict[str, JoinState]) -> None:
        """Make every decision that is due.

        Sets each `due_ms`, to `MAX_TIMESTAMP_MS` if the state is not needed.
        """
        for trace_id, state in states.items():
            self._evaluate_trace(trace_id, state)
        for disposition, count in self._dispositions.items():
            self._output.counters.add_disposition(disposition, count)
        self._dispositions.clear()

    def _evaluate_trace(self, trace_id: str, state: JoinState) -> None:
        """Assemble the trace, and then complete, match, expire and evict whatever in it is due."""
        if self._watermark_ms < state.defer_until_ms:
            state.due_ms = state.defer_until_ms
            return
        self._state, state.due_ms = state, MAX_TIMESTAMP_MS
        self._backfill_deadline_ms = (
            state.backfill_published_ms
            and self._watermarks.get_backfill_deadline_ms(state.backfill_published_ms)
        )
        if state.spans:
            self._assemble_spans(trace_id)
        remove_duplicates(state, self._output.counters)
        self._timeline = build_timeline(trace_id, state, self._timeout_ms)
        if state.emitted_start_times or state.joined_scenarios:
            self._remap_start_times(trace_id)

        self._emit_completed_activations()
        if state.outcomes and not state.spans:  # Their activation may be among the spans.
            self._decide_due_outcomes()
        self._expire_activations()
        if self._watermarks.is_final:
            self._evict_at_end_of_input()
        else:
            update_waiting_count(state, self._timeline, self._output)
            self._evict_expired_state()

    def _check_due_or_schedule(self, due_ms: int, *, wait_for_backfill: bool = False) -> bool:
        """Return True if the watermark has reached `due_ms`. Otherwise schedule the trace's timer.

        With `wait_for_backfill`, a backfilled trace is not due while more of the backfill may arrive.
        """
        if wait_for_backfill and due_ms < self._backfill_deadline_ms:
            due_ms = self._backfill_deadline_ms
        if due_ms <= self._watermark_ms:
            return True
        if due_ms < self._state.due_ms:
            self._state.due_ms = due_ms
        return False

    def _assemble_spans(self, trace_id: str) -> None:
        """Replace the spans with their activation, if the trace is complete or has timed out."""
        state = self._state
        remove_duplicate_spans(state, self._output.counters)
        ended_ms = max(span.end_ms for span in state.spans)
        if (due_ms := get_completion_time_ms(state.spans)) is None:
            due_ms = ended_ms = ended_ms + self._settings.trace_timeout_ms
        elif self._watermarks.is_final:  # No straggler is left to wait for.
            due_ms = ended_ms
        if not self._check_due_or_schedule(due_ms, wait_for_backfill=True):
            return
        if assembled := assemble_activation(state.spans, trace_id, self._settings.agent_id):
            activation, transcript = assembled
            activation.ended_ms = max(activation.started_ms, ended_ms)
            activation.transcript_id = compute_transcript_id(activation, transcript)
            state.activations.append(activation)
            self.assembled_transcripts.append(assembled)
        self._dispositions["span_used" if assembled else "span_no_agent"] += len(state.spans)
        state.spans = []

    def _remap_start_times(self, trace_id: str) -> None:
        """Re-key the decisions about an activation that a late event has merged into an earlier one."""
        state, start_times = self._state, [activation.started_ms for activation in self._timeline]
        decided = state.emitted_start_times.union(state.joined_scenarios, state.expirations)
        for old_ms in sorted(decided.difference(start_times)) if start_times else ():
            new_ms = start_times[max(bisect_right(start_times, old_ms) - 1, 0)]
            if scenarios := state.joined_scenarios.pop(old_ms, None):
                state.joined_scenarios[new_ms] = list(
                    dict.fromkeys(scenarios + state.joined_scenarios.get(new_ms, []))
                )
            if old_ms in state.expirations:
                state.expirations[new_ms] = state.expirations.pop(old_ms)
            if old_ms in state.emitted_start_times:
                state.emitted_start_times = state.emitted_start_times - {old_ms} | {new_ms}
            self._output.remapped.append((trace_id, old_ms, new_ms))

    def _emit_completed_activations(self) -> None:
        """Emit each activation once: at its end, or at its deadline if it has none."""
        state = self._state
        for activation in self._timeline:
            if activation.started_ms in state.emitted_start_times:
                continue
            completed_ms = activation.ended_ms or activation.get_deadline_ms(self._timeout_ms)
            if self._check_due_or_schedule(completed_ms, wait_for_backfill=bool(activation.events)):
                state.emitted_start_times.add(activation.started_ms)
                context = EvaluationContext(
                    activation=rewind_activation(activation, completed_ms, self._timeout_ms),
                    event_time_ms=completed_ms,
                )
                self._output.completed.append(CompletedActivation(context, state.backfill_published_ms))

    def _decide_due_outcomes(self) -> None:
        """Decide the outcomes whose match can no longer change, in an order independent of arrival."""
        state = self._state
        outcomes, state.outcomes = state.outcomes, []
        if len(outcomes) > 1:
            outcomes.sort(
                key=lambda outcome: (
                    self._match_outcome(outcome)[0],
                    outcome.event_time_ms,
                    outcome.label,
                    repr(outcome),
                )
            )
        for outcome in outcomes:
            due_ms, activation = self._match_outcome(outcome)
            if self._check_due_or_schedule(due_ms, wait_for_backfill=not activation):
                self._decide_outcome(outcome, activation)
            else:
                state.outcomes.append(outcome)

    def _match_outcome(self, outcome: Outcome) -> tuple[int, Activation | None]:
        """Apply `match_outcome` to the current trace."""
        return match_outcome(outcome, self._timeline, self._timeout_ms)

    def _decide_outcome(self, outcome: Outcome, activation: Activation | None) -> None:
        """Join `outcome` to `activation`, or emit it as unmatched with the reason."""
        state, output, agent_id = self._state, self._output, self._settings.agent_id
        if is_redriven := outcome in state.redriven_outcomes:
            state.redriven_outcomes.remove(outcome)
        if activation is None:
            output.add_unmatched(agent_id, outcome, "no_activation")
            return
        scenarios = state.joined_scenarios.get(activation.started_ms, ())
        expiration = state.expirations.get(activation.started_ms)
        disposition: Literal["joined", "duplicate", "rejected"] = "rejected"
        if outcome.scenario in scenarios and is_redriven:
            self._dispositions["redrive_without_effect"] += 1
        elif outcome.scenario in scenarios:
            disposition = "duplicate"
            output.add_unmatched(agent_id, outcome, "duplicate")
        elif expiration and not is_redriven:
            output.add_unmatched(agent_id, outcome, "no_activation")
        elif len(scenarios) == MAX_ACTIVATION_SCENARIOS:
            output.add_unmatched(agent_id, outcome, "over_limit")
        else:
            disposition = "joined"
            state.joined_scenarios[activation.started_ms] = [*scenarios, outcome.scenario]
            self._dispositions["outcome_joined"] += 1
            if expiration and not scenarios and self._settings.expects_outcomes:
                output.retracted_no_outcome_rows.append(
                    build_no_outcome_row(activation, expiration.deadline_ms)
                )

        at_outcome = rewind_activation(activation, outcome.event_time_ms, self._timeout_ms)
        if at_outcome.truncated:
            at_outcome = replace(at_outcome, events=at_outcome.events[:MAX_ACTIVATION_EVENTS])
        output.matches.append(
            OutcomeMatch(
                context=EvaluationContext(
                    activation=at_outcome, event_time_ms=outcome.event_time_ms, outcome=outcome
                ),
                outcome=outcome,
                disposition=disposition,
                is_ambiguous=is_ambiguous_match(outcome, activation, self._timeline, self._timeout_ms),
            )
        )

    def _expire_activations(self) -> None:
        """Mark the activations whose deadline has passed, and emit `no_outcome` for those that had none."""
        state, expects_outcomes = self._state, self._settings.expects_outcomes
        # An undecided outcome may have matched one already, and its own timer will evaluate the trace again.
        matched = [self._match_outcome(outcome)[1] for outcome in state.outcomes]
        matched_start_times = {activation.started_ms for activation in matched if activation}
        for activation in self._timeline:
            if (started_ms := activation.started_ms) in state.expirations:
                continue
            deadline_ms = activation.get_deadline_ms(self._timeout_ms)
            lacks_outcome = expects_outcomes and started_ms not in state.joined_scenarios
            # For a minute, an outcome about it could be taken for an early outcome of its successor.
            # If it has no outcome, a re-drive gets another timeout to bring one.
            retention_ms = (
                max(self._timeout_ms, MAX_OUTCOME_LEAD_MS) if lacks_outcome else MAX_OUTCOME_LEAD_MS
            )
            evict_ms = max(deadline_ms + retention_ms, state.retain_until_ms)
            if deadline_ms > self._watermark_ms or self._backfill_deadline_ms > self._watermark_ms:
                # If the deadline emits no row, one timer serves both to expire and to evict.
                self._check_due_or_schedule(
                    deadline_ms if lacks_outcome else evict_ms, wait_for_backfill=True
                )
            elif started_ms not in matched_start_times:
                state.expirations[started_ms] = Expiration(deadline_ms, evict_ms)
                if lacks_outcome:
                    self._output.no_outcome_rows.append(build_no_outcome_row(activation, deadline_ms))
                    self._dispositions["activation_unanswered"] += 1
                else:
                    self._dispositions[
                        "activation_answered" if expects_outcomes else "activation_unjoined"
                    ] += 1

    def _evict_expired_state(self) -> None:
        """Evict expired activations, oldest first.

        Each waits until its successor has expired too, which would otherwise be matched with its outcomes.
        """
        state, timeline, evicted_count = self._state, self._timeline, 0
        for activation in timeline:
            expiration = state.expirations.get(activation.started_ms)
            is_last = evicted_count + 1 == len(timeline)
            if not (
                expiration
                and (is_last or timeline[evicted_count + 1].started_ms in state.expirations)
                and self._check_due_or_schedule(expiration.evict_ms)
            ):
                break
            del state.expirations[activation.started_ms]
            state.joined_scenarios.pop(activation.started_ms, None)
            state.emitted_start_times.discard(activation.started_ms)
            evicted_count += 1
        evicted = timeline[:evicted_count]
        events = self._pop_evictable_events(evicted, timeline[evicted_count:]) if state.events else []
        if evicted or events:
            self._evict_records(evicted, events)

    def _pop_evictable_events(self, evicted: list[Activation], retained: list[Activation]) -> list[Event]:
        """Remove and return the events that precede every retained activation and are no longer needed."""
        state = self._state
        first_retained = next((activation.events[0] for activation in retained if activation.events), None)
        deadlines_ms = [
            activation.get_deadline_ms(self._timeout_ms) for activation in evicted if activation.events
        ]
        evicted_until_ms = deadlines_ms[-1] if deadlines_ms else 0
        count = 0
        for event in state.events:
            # An event of no activation waits as long as an activation would, in case its start is only late.
            if event is first_retained or (
                event.time_ms >= evicted_until_ms
                and not self._check_due_or_schedule(
                    max(event.time_ms + self._timeout_ms, state.retain_until_ms)
                )
            ):
                break
            count += 1
        events, state.events[:count] = state.events[:count], []
        return events

    def _evict_at_end_of_input(self) -> None:
        """Count what is still undecided as pending, and evict the whole trace."""
        state, dispositions = self._state, self._dispositions
        if state.outcomes or state.spans:
            dispositions["outcome_pending"] += len(state.outcomes)
            dispositions["span_pending"] += len(state.spans)
        for activation in self._timeline:
            if (started_ms := activation.started_ms) in state.expirations:
                continue
            if started_ms in state.emitted_start_times and not self._settings.expects_outcomes:
                dispositions["activation_unjoined"] += 1
            else:
                has_outcome = started_ms in state.joined_scenarios
                dispositions["activation_answered" if has_outcome else "activation_pending"] += 1
        self._evict_records(self._timeline, state.events)
        self._output.waiting_count_delta -= state.waiting_count
        state.due_ms = MAX_TIMESTAMP_MS

    def _evict_records(self, evicted: list[Activation], events: list[Event]) -> None:
        """Emit the `evicted` prefix of the timeline, and count its records and `events` as used or stray."""
        state, dispositions, used_event_count = self._state, self._dispositions, 0
        for activation in evicted:
            if activation.events:
                used_event_count += len(activation.events)
                self._output.evicted.append(activation)
        if events:
            dispositions["event_used"] += used_event_count
        if used_event_count < len(events):
            orphaned_count = sum(event.kind is EventKind.ORPHANED_RESULT for event in events)
            dispositions["event_orphaned_result"] += orphaned_count
            dispositions["event_stray"] += len(events) - used_event_count - orphaned_count
        if evicted and state.activations:
            records, state.activations = state.activations, []
            for record in records:
                if record.started_ms > evicted[-1].started_ms:
                    state.activations.append(record)
                    continue
                self._output.evicted.append(record)
                if record.record_type != "span":  # Spans were counted when they were assembled.
                    dispositions[f"{record.record_type}_used"] += 1
