"""Converts single records from state format 1 to format 2. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Final, get_args

import msgspec

from afterword.aggregation.window import ActivationCounts, SeriesSummary, WindowState, WindowSummary
from afterword.alerting.pending import PendingStatistics
from afterword.ingestion.base import TraceUpdate
from afterword.ingestion.identity import normalize_trace_id
from afterword.join.state import Expiration, JoinState
from afterword.model.activation import Activation, Status
from afterword.model.events import ActivationMetadata, Event, EventKind
from afterword.model.outcome import Outcome
from afterword.model.output import CounterDeltas, OutputBatch
from afterword.model.series import ALL_SLICES, Scorer, SeriesKey
from afterword.scoring.outcome_labels import OUTCOME_LABEL_SCORER_NAME
from afterword.scoring.scores import encode_results
from afterword.scoring.state import (
    JudgeTask,
    LabelScoreState,
    PendingLabelScore,
    SessionScore,
    SessionScoreState,
    Subject,
)
from afterword.state.migrations import format_1_records as v1

_STATUSES: Final[dict[str, Status]] = {status: status for status in get_args(Status)}
_UNRECORDED_BAD_LABEL: Final = ""
"""Represents a bad outcome whose label format 1 didn't record. No real outcome has an empty label."""


def convert_trace_update(update: v1.TraceUpdate, trace_id: str, agent_id: str) -> TraceUpdate:
    """Return `update` with its turns as activations. Raises `ValueError` if a turn is incomplete."""
    activations = _convert_whole_activations(update.events, trace_id, agent_id)
    digests = [activation.transcript_id or 0 for activation in activations]
    if not update.transcripts.keys() >= set(digests):
        raise ValueError("a turn has no transcript")
    return TraceUpdate(
        events=_convert_events(update.events, agent_id),
        outcomes=update.outcomes,
        activations=activations,
        transcripts=[update.transcripts[digest] for digest in digests],
        spans=update.spans,
        retain_until_ms=update.retain_until_ms,
        defer_until_ms=update.defer_until_ms,
        backfill_published_ms=update.backfill_published_ms,
        is_redriven=update.is_redriven,
    )


def convert_join_state(state: v1.JoinState, trace_id: str, agent_id: str) -> JoinState:
    """Return the part of `state` that the join keeps. `convert_label_scores` returns the rest."""
    return JoinState(
        due_ms=state.due_ms,
        activations=_convert_whole_activations(state.events, trace_id, agent_id),
        events=_convert_events(state.events, agent_id),
        outcomes=state.outcomes,
        retain_until_ms=state.retain_until_ms,
        waiting_count=state.waiting_count,
        emitted_start_times=state.emitted_start_times,
        joined_scenarios=state.joined_scenarios,
        expirations={
            started_ms: Expiration(deadline_ms=deadline_ms, evict_ms=evict_ms)
            for started_ms, (evict_ms, deadline_ms) in state.expirations.items()
        },
        spans=state.spans,
        defer_until_ms=state.defer_until_ms,
        backfill_published_ms=state.backfill_published_ms,
        redriven_outcomes=state.redriven_outcomes,
    )


def convert_label_scores(
    state: v1.JoinState, agent_id: str, bad_labels: frozenset[str]
) -> dict[int, LabelScoreState]:
    """Return the `no_bad_outcome` state of the activations in `state`, by `started_ms`.

    Format 1 has no label sets, so every score takes `bad_labels`. An activation that has had a bad outcome
    fails whatever they are.
    """
    retained_start_times = state.emitted_start_times.union(state.joined_scenarios, state.expirations)

    def resolve_start_time(started_ms: int) -> int:
        """Return the start of the activation that a late event merged this one into, or else `started_ms`.

        The join evicts the oldest first, so an evicted activation has no retained predecessor.
        """
        if started_ms in retained_start_times:
            return started_ms
        return max((time_ms for time_ms in retained_start_times if time_ms < started_ms), default=started_ms)

    failed_start_times = set(map(resolve_start_time, state.failed_start_times))
    label_states: dict[int, LabelScoreState] = defaultdict(LabelScoreState)
    for score in state.label_scores:
        label_state = label_states[started_ms := resolve_start_time(score.started_ms)]
        label_state.backfill_published_ms = state.backfill_published_ms
        label_state.defer_until_ms = state.defer_until_ms
        label_state.is_evicted = started_ms not in retained_start_times
        if has_bad_outcome := started_ms in failed_start_times:
            label_state.label_times_ms[_UNRECORDED_BAD_LABEL] = started_ms
        if score.failed is None or (has_bad_outcome and not score.failed):
            label_state.due_ms = min(label_state.due_ms, score.horizon_end_ms)
        scorer = Scorer(OUTCOME_LABEL_SCORER_NAME, score.version)
        label_state.scores.append(
            PendingLabelScore(
                series=SeriesKey(agent_id=agent_id, release=score.release, slice=score.slice, scorer=scorer),
                bad_labels=bad_labels | {_UNRECORDED_BAD_LABEL} if has_bad_outcome else bad_labels,
                started_ms=score.started_ms,
                horizon_end_ms=score.horizon_end_ms,
                trace_id=score.trace_id,
                session_id=score.session_id or None,
                completed_within_horizon=score.completed_within_horizon,
                passed=None if score.failed is None else not score.failed,
            )
        )
    # An activation that is still running gets its score, and so its label set, from a later config.
    for started_ms in (failed_start_times & retained_start_times) - state.emitted_start_times:
        label_states[started_ms].label_times_ms |= dict.fromkeys(bad_labels, started_ms)
    return label_states


def convert_judge_task(task: v1.JudgeTask) -> JudgeTask:
    """Return a task that gives the same prompt, verdict row and `row_id` as `task`."""
    row, outcome = task.row, None
    subject: Subject
    if row.scenario:
        subject = "outcome"
        outcome = Outcome(scenario=row.scenario, label=row.outcome_label, event_time_ms=row.event_time_ms)
    else:
        # A turn that is buffered for a session rubric has no history yet, and is not sampled.
        subject = "turn" if task.history is None and task.weight else "session"
    trace_id = normalize_trace_id(row.trace_id)
    activation = Activation(
        record_type="span" if row.span_id else "turn" if task.content_digest else "event",
        agent_id=row.agent_id,
        trace_id=trace_id,
        turn_id=None if row.trace_id == trace_id else row.trace_id,
        started_ms=row.started_ms,
        release=row.release,
        slice=row.slice,
        status=row.activation_status,
        session_id=None if task.covers_session and row.session_id == row.trace_id else row.session_id,
        input_tokens=row.input_tokens,
        output_tokens=row.output_tokens,
        billed_llm_calls=row.billed_llm_calls,
        versions=row.versions,
        span_id=row.span_id,
        entity_key=row.entity_key,
        seq=row.seq,
        events=_convert_events(task.events, row.agent_id),
        truncated=row.truncated,
    )
    return JudgeTask(
        subject=subject,
        subject_id=row.row_id,
        content_digest=task.content_digest,
        rubric_key=task.rubric_key,
        scorer=task.scorer,
        weight=task.weight,
        session_time_ms=task.session_time_ms or None,
        activation=activation,
        event_time_ms=row.event_time_ms,
        transcript=task.transcript,
        outcome=outcome,
        history=task.history,
        is_ambiguous=row.ambiguous,
        session_started_ms=task.session_started_ms or None,
        represented_turn_count=task.represented_turn_count,
        sibling_versions=task.sibling_versions,
        retries=task.retries,
    )


def convert_session_scores(state: v1.SessionScoreState, agent_id: str) -> SessionScoreState:
    """Return `state` with its results keyed by the series of `agent_id`."""
    scores = [
        SessionScore(
            session_time_ms=score.session_time_ms or None,
            window_start_ms=score.window_start_ms,
            encoded_results=_convert_encoded_results(score.encoded_results, agent_id),
            failed_trace_id=score.failed_trace_id or None,
            session_started_ms=score.session_started_ms or None,
        )
        for score in state.scores
    ]
    return SessionScoreState(scores, state.due_ms)


def convert_window(window: v1.WindowState, agent_id: str) -> WindowState:
    """Return `window` keyed by the series of `agent_id`, with the traffic that its counts imply."""
    counts_by_series = {_convert_series(series, agent_id): counts for series, counts in window.series.items()}
    return WindowState(
        series=counts_by_series,
        limiter=window.limiter,
        changed_series={_convert_series(series, agent_id) for series in window.changed_series},
        next_revisions={
            _convert_series(series, agent_id): revision for series, revision in window.next_revisions.items()
        },
        is_scheduled=window.is_scheduled,
        published_ms=window.published_ms,
        is_closed=window.is_closed,
        traffic=_infer_traffic(
            (series, counts.joined + counts.not_applicable + counts.check_errors)
            for series, counts in counts_by_series.items()
        ),
    )


def convert_pending_statistics(window: v1.PendingWindow, agent_id: str) -> PendingStatistics:
    """Return the statistics in `window`, keyed by the series of `agent_id`."""
    by_series = {_convert_series(series, agent_id): value for series, value in window.by_series.items()}
    return PendingStatistics(by_series, window.limiter)


def convert_pending_summary(window: v1.PendingWindow, agent_id: str) -> WindowSummary:
    """Return the summary of the aggregate rows in `window`."""
    rows_by_series = {
        SeriesKey(
            agent_id=agent_id,
            release=row.release,
            slice=row.slice,
            scenario=row.scenario,
            scorer=Scorer(row.scorer, row.judge_prompt_version, row.judge_model),
        ): row
        for row in window.rows.values()
    }
    return WindowSummary(
        series={
            series: SeriesSummary(
                joined=row.joined, unsampled=row.unsampled, judged=row.judged, judge_errors=row.judge_errors
            )
            for series, row in rows_by_series.items()
        },
        traffic=_infer_traffic(
            (series, row.joined + row.not_applicable + row.check_errors)
            for series, row in rows_by_series.items()
            if series.slice != ALL_SLICES
        ),
    )


def convert_outbox(outbox: v1.OutputBatch) -> OutputBatch:
    """Return the rows and counter increments of `outbox`."""
    counters = CounterDeltas(outbox.dispositions, outbox.results, outbox.verdict_cost_usd)
    return OutputBatch(outbox.encoded_rows, outbox.row_counts, counters)


def _convert_events(events: list[v1.Event], agent_id: str) -> list[Event]:
    """Return those of `events` that came from beam-agents."""
    return [
        Event(
            time_ms=event.time_ms,
            kind=EventKind(event.kind),
            digest=event.digest,
            name=event.name,
            input_tokens=event.input_tokens,
            output_tokens=event.output_tokens,
            metadata=_convert_metadata(event.metadata, agent_id) if event.metadata else None,
            until_ms=event.until_ms,
        )
        for event in events
        if event.kind < v1.TURN_KIND
    ]


def _convert_metadata(metadata: v1.ActivationMetadata, agent_id: str) -> ActivationMetadata:
    return ActivationMetadata(
        entity_key=metadata.entity_key,
        seq=metadata.seq,
        session_id=metadata.session_id,
        release=metadata.release,
        slice=metadata.slice,
        agent_id=agent_id,
    )


def _convert_whole_activations(events: list[v1.Event], trace_id: str, agent_id: str) -> list[Activation]:
    """Return an activation for each of `events` that is a turn or was assembled from spans."""
    activations = []
    for event in events:
        if event.kind < v1.TURN_KIND:
            continue
        if (metadata := event.metadata) is None or event.name not in _STATUSES:
            raise ValueError("a turn has no metadata or no status")
        activations.append(
            Activation(
                record_type="turn" if event.kind == v1.TURN_KIND else "span",
                agent_id=agent_id,
                trace_id=trace_id,
                started_ms=event.time_ms,
                release=metadata.release,
                slice=metadata.slice,
                status=_STATUSES[event.name],
                ended_ms=max(event.time_ms, event.until_ms),
                transcript_id=event.digest,
                session_id=metadata.session_id or None,
                input_tokens=event.input_tokens,
                output_tokens=event.output_tokens,
                billed_llm_calls=event.billed_llm_calls,
                versions=metadata.versions,
                turn_id=metadata.turn_id or None,
                span_id=metadata.span_id or None,
                entity_key=metadata.entity_key,
                seq=metadata.seq,
            )
        )
    return activations


@lru_cache(maxsize=4096)
def _convert_encoded_results(encoded_results: bytes, agent_id: str) -> bytes:
    """Re-encode a session score's results with series keys of `agent_id`."""
    results = msgspec.msgpack.decode(encoded_results, type=v1.ScorerResults)
    passed_by_series = tuple(
        (
            SeriesKey(
                agent_id=agent_id,
                release=results.release,
                slice=results.slice,
                scenario=results.scenario,
                scorer=scorer,
            ),
            passed,
        )
        for scorer, passed in results.passed_by_scorer
    )
    return encode_results(results.group, results.weight, passed_by_series)


def _convert_series(series: v1.SeriesKey, agent_id: str) -> SeriesKey:
    return SeriesKey(
        agent_id=agent_id,
        release=series.release,
        slice=series.slice,
        scenario=series.scenario,
        scorer=series.scorer,
    )


def _infer_traffic(row_counts: Iterable[tuple[SeriesKey, int]]) -> ActivationCounts:
    """Return the activations by release and slice: the most rows that any scorer of activations counted."""
    traffic: ActivationCounts = {}
    for series, row_count in row_counts:
        if row_count and not series.scenario and series.scorer.name != OUTCOME_LABEL_SCORER_NAME:
            dimensions = series.release, series.slice
            traffic[dimensions] = max(row_count, traffic.get(dimensions, 0))
    return traffic
