"""Buffers each trace's records until its decisions are due, and then makes them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Final

from afterword.ingestion.base import TraceUpdate
from afterword.join.buffering import buffer_update, enforce_limits, merge_update
from afterword.join.evaluator import TraceEvaluator
from afterword.join.output import JoinOutput, JoinSettings
from afterword.join.state import JoinState, RescanState
from afterword.model.activation import Activation
from afterword.model.envelopes import Watermarks
from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.model.output import OutputBatch
from afterword.model.transcript import Transcript
from afterword.operators.base import OperatorResult
from afterword.operators.decode import TraceUpdates
from afterword.state import keys
from afterword.state.store import StateStore

# More would leave the CPU's cache, and fewer would share less of a call's fixed cost.
_MAX_TRACES_PER_CALL: Final = 2048
_MAX_SPILLED_BYTES_PER_CALL: Final = 4 << 20

type _Updates = list[tuple[str, TraceUpdate]]


class JoinOperator:
    """Joins activations with outcomes. Keyed by `trace_id`.

    Nothing can be decided without a watermark, as while a replay reads or a service starts, so updates are
    then only spilled. They return grouped by trace, so a trace that is over by then is never stored.
    Transcripts are stored once, apart from the trace's often rewritten record, and loaded for its decisions.
    """

    def __init__(
        self, store: StateStore, settings: JoinSettings, on_waiting_count: Callable[[int], None]
    ) -> None:
        self._settings = settings
        self._on_waiting_count = on_waiting_count
        self._traces = store.open_table(keys.TRACES)
        self._timers = store.open_timers(keys.TRACE_TIMERS)
        self._transcripts = store.open_table(keys.TRANSCRIPTS)
        self._spilled = store.open_spill_buffer(keys.SPILLED_UPDATES, keys.SPILL_SEQUENCE)
        self._waiting_count = store.open_counter(keys.WAITING_COUNT)
        self._new_transcripts: dict[str, Transcript] = {}
        """The transcripts that arrived in this call. They are stored at its end, unless evicted by then."""
        self._rescan = store.open_value(keys.RESCAN, RescanState(settings.outcome_timeout_ms))
        if settings.outcome_timeout_ms < self._rescan.value.outcome_timeout_ms:
            self._rescan.value.next_trace_id = ""
        self._rescan.value.outcome_timeout_ms = settings.outcome_timeout_ms
        self._rescan.save()

    def process(
        self, payloads: Sequence[TraceUpdates], watermarks: Watermarks, output: OutputBatch
    ) -> OperatorResult[JoinOutput]:
        """Buffer the arriving records, and emit the decisions that `watermarks` makes due."""
        result = JoinOutput(watermarks=watermarks, counters=output.counters)
        has_watermark = bool(watermarks.event_time_ms) or watermarks.is_final
        for payload in payloads:
            if has_watermark:
                self._buffer_updates(payload.updates, result)
            else:
                self._spilled.append(payload.updates)
        # No timer fires while there are spilled updates, since part of its trace may be among them.
        has_more_work = has_watermark and (self._process_spilled_updates(result) or self._fire_timers(result))

        self._resolve_transcripts(result)
        self._waiting_count.add(result.waiting_count_delta)
        self._on_waiting_count(self._waiting_count.value)
        output.add_rows("no_outcome", result.no_outcome_rows)
        output.add_rows("orphaned_outcomes", result.unmatched_rows)
        return OperatorResult(result if result.has_decisions() else None, watermarks, has_more_work)

    def _buffer_updates(self, updates: _Updates, result: JoinOutput) -> None:
        """Add `updates` to their stored traces, and bring those traces' timers forward."""
        states = self._prepare_states(updates)
        for trace_id, update in updates:
            state = states[trace_id]
            if (due_ms := buffer_update(trace_id, state, update, self._settings, result)) < state.due_ms:
                state.due_ms = due_ms
                self._timers.schedule(due_ms, trace_id)
            self._traces.put(trace_id, state)

    def _process_spilled_updates(self, result: JoinOutput) -> bool:
        """Evaluate one call's share of the spilled traces. Return whether any are left."""
        update_count = 0
        while self._spilled:
            if update_count >= _MAX_TRACES_PER_CALL:
                return True
            updates, is_whole_bucket = self._spilled.pop_bucket(_MAX_SPILLED_BYTES_PER_CALL)
            if not is_whole_bucket:
                self._buffer_updates(updates, result)
                return True
            states = self._prepare_states(updates)
            self._traces.delete_many(states)
            for trace_id, update in updates:
                merge_update(trace_id, states[trace_id], update, result)
            for state in states.values():
                enforce_limits(state, self._settings, result)
            self._evaluate_and_save(states, result)
            update_count += len(updates)
        return False

    def _fire_timers(self, result: JoinOutput) -> bool:
        """Evaluate one call's share of the traces that are due. Return whether more may be."""
        # At the end of the input every trace is evaluated, and what is not due is counted as pending.
        until_ms = MAX_TIMESTAMP_MS if result.watermarks.is_final else result.watermarks.event_time_ms
        trace_ids = self._timers.pop_due(until_ms, _MAX_TRACES_PER_CALL)
        self._evaluate_stored_traces(dict.fromkeys(trace_ids), until_ms, result)
        if (rescan := self._rescan.value).next_trace_id is not None:
            scanned_ids = self._traces.list_committed_names(rescan.next_trace_id, _MAX_TRACES_PER_CALL + 1)
            rescan.next_trace_id = scanned_ids.pop() if len(scanned_ids) > _MAX_TRACES_PER_CALL else None
            self._rescan.save()
            self._evaluate_stored_traces(scanned_ids, MAX_TIMESTAMP_MS, result)
        return len(trace_ids) == _MAX_TRACES_PER_CALL

    def _prepare_states(self, updates: _Updates) -> dict[str, JoinState]:
        """Take the transcripts of `updates`, and return their traces' states, with an empty default."""
        for _, update in updates:
            if update.activations:
                for activation, transcript in zip(update.activations, update.transcripts, strict=True):
                    self._new_transcripts[_get_transcript_name(activation)] = transcript
        return defaultdict(JoinState, self._traces.get_many(dict(updates)))

    def _evaluate_stored_traces(self, trace_ids: Collection[str], until_ms: int, result: JoinOutput) -> None:
        """Evaluate those of `trace_ids` that are still stored and are due by `until_ms`."""
        stored = self._traces.get_many(trace_ids)
        due_states = {trace_id: state for trace_id, state in stored.items() if state.due_ms <= until_ms}
        self._traces.delete_many(due_states)
        self._evaluate_and_save(due_states, result)

    def _evaluate_and_save(self, states: dict[str, JoinState], result: JoinOutput) -> None:
        """Evaluate `states`, and store those that have a later decision, with its timer."""
        evaluator = TraceEvaluator(self._settings, result)
        evaluator.evaluate_traces(states)
        for activation, transcript in evaluator.assembled_transcripts:
            self._new_transcripts[_get_transcript_name(activation)] = transcript
        for trace_id, state in states.items():
            if state.due_ms < MAX_TIMESTAMP_MS:
                self._timers.schedule(state.due_ms, trace_id)
                self._traces.put(trace_id, state)

    def _resolve_transcripts(self, result: JoinOutput) -> None:
        """Attach the transcripts to the decisions in `result`, and keep only those that are needed again."""
        new_transcripts, self._new_transcripts = self._new_transcripts, {}
        contexts = [completed.context for completed in result.completed]
        released = result.evicted
        if not self._settings.expects_outcomes:
            released = released + [context.activation for context in contexts]
        contexts += [match.context for match in result.matches if match.disposition != "rejected"]
        named_contexts = [
            (_get_transcript_name(context.activation), context)
            for context in contexts
            if context.activation.transcript_id is not None
        ]
        stored = self._transcripts.get_many(
            {name for name, _ in named_contexts if name not in new_transcripts}
        )
        for name, context in named_contexts:
            context.transcript = new_transcripts.get(name) or stored.get(name)

        released_names = {
            _get_transcript_name(record) for record in released if record.transcript_id is not None
        }
        self._transcripts.delete_many(released_names)
        for name, transcript in new_transcripts.items():
            if name not in released_names:
                self._transcripts.put(name, transcript)


def _get_transcript_name(activation: Activation) -> str:
    """Return the name under which the transcript of `activation` is stored."""
    return keys.format_transcript_name(activation.trace_id, activation.transcript_id or 0)
