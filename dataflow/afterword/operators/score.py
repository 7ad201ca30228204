"""Scores the join's decisions as far as that needs no judge."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Final

from afterword.join.output import JoinOutput
from afterword.model.activation import Activation
from afterword.model.cluster import Cluster
from afterword.model.envelopes import Watermarks
from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.model.output import OutputBatch
from afterword.operators.base import OperatorResult
from afterword.scoring.counts import count_score_results
from afterword.scoring.outcome_labels import LabelScoreCollector, OutcomeLabelScorer, merge_label_states
from afterword.scoring.scorer import ActivationScorer, ScoringOutput
from afterword.scoring.scores import ScoreBatch
from afterword.scoring.state import JudgeTask, LabelScoreState
from afterword.state import keys
from afterword.state.store import StateStore

_MAX_TIMERS_PER_CALL: Final = 2048


class ScoreOperator:
    """Runs the checks, samples for the rubrics, and holds each `no_bad_outcome` score until its horizon.

    It shares the join's process and key, `trace_id`.
    """

    def __init__(self, store: StateStore, get_scorer: Callable[[], ActivationScorer], window_ms: int) -> None:
        self._get_scorer = get_scorer
        self._window_ms = window_ms
        self._label_states = store.open_table(keys.LABEL_SCORES)
        self._label_timers = store.open_timers(keys.LABEL_SCORE_TIMERS)

    def process(
        self, payloads: Sequence[JoinOutput], watermarks: Watermarks, output: OutputBatch
    ) -> OperatorResult[ScoringOutput]:
        """Score the join's decisions, and finalize the label scores whose horizon has passed."""
        scorer, result = self._get_scorer(), ScoringOutput()
        label_scores = LabelScoreCollector(result.scores, self._window_ms)
        for joined in payloads:
            scorer.score_batch(joined, result, output)
            if scorer.label_scorer.bad_labels or not self._label_states.is_unused:
                self._update_label_states(joined, scorer.label_scorer, label_scores)

        due_names = self._label_timers.pop_due(watermarks.event_time_ms, _MAX_TIMERS_PER_CALL)
        for name, state in self._label_states.get_many(dict.fromkeys(due_names)).items():
            if state.due_ms <= watermarks.event_time_ms:
                self._label_states.delete(name)
                self._finalize_and_save(name, state, watermarks, label_scores)
        label_scores.flush()

        count_score_results(result.scores.count_deltas, output.counters)
        is_empty = not (result.tasks or result.session_turns or result.scores)
        return OperatorResult(
            None if is_empty else result, watermarks, len(due_names) == _MAX_TIMERS_PER_CALL
        )

    def _update_label_states(
        self, joined: JoinOutput, scorer: OutcomeLabelScorer, label_scores: LabelScoreCollector
    ) -> None:
        """Apply the join's decisions to the label state of the activations that they are about."""
        remapped = [
            (keys.format_activation_name(trace_id, old_ms), keys.format_activation_name(trace_id, new_ms))
            for trace_id, old_ms, new_ms in joined.remapped
        ]
        completed = [
            (_get_label_state_name(item.context.activation), item)
            for item in joined.completed
            if scorer.bad_labels
        ]
        matches = [(_get_label_state_name(match.context.activation), match) for match in joined.matches]
        deferrals = {
            keys.format_activation_name(deferral.trace_id, deferral.started_ms): deferral
            for deferral in joined.deferrals
        }
        evicted_names = [_get_label_state_name(activation) for activation in joined.evicted]
        names = {
            *dict(remapped),
            *dict(remapped).values(),
            *dict(completed),
            *dict(matches),
            *deferrals,
            *evicted_names,
        }
        states = defaultdict(LabelScoreState, self._label_states.get_many(names))
        self._label_states.delete_many(states)

        for name, deferral in deferrals.items():
            if name in states:
                states[name].defer_until_ms = deferral.defer_until_ms
                states[name].backfill_published_ms = deferral.backfill_published_ms
        for old_name, new_name in remapped:
            if old_name in states:
                merge_label_states(states[new_name], states.pop(old_name))
        for name, activation in completed:
            state, score = states[name], scorer.create_score(activation.context)
            state.scores.append(score)
            state.backfill_published_ms, state.is_evicted = activation.backfill_published_ms, False
            label_scores.add_pending(score)
        for name, match in matches:
            if scorer.bad_labels or name in states:
                scorer.record_outcome(states[name], match.outcome)
        for name in evicted_names:
            if name in states:
                states[name].is_evicted = True
        for name, state in states.items():
            # The join has decided all that is due for these traces, even if it is behind on others.
            self._finalize_and_save(name, state, joined.watermarks, label_scores)

    def _finalize_and_save(
        self, name: str, state: LabelScoreState, watermarks: Watermarks, label_scores: LabelScoreCollector
    ) -> None:
        """Decide the scores that are due, and store `state` if a later input can still change one."""
        due_ms = label_scores.finalize_scores(state, watermarks)
        is_decided = due_ms == MAX_TIMESTAMP_MS
        if watermarks.is_final or (is_decided and state.is_evicted):
            return
        if not is_decided and due_ms != state.due_ms:
            self._label_timers.schedule(due_ms, name)
        state.due_ms = due_ms
        self._label_states.put(name, state)


def partition_by_session(scored: ScoringOutput, cluster: Cluster) -> dict[int, ScoringOutput]:
    """Split `scored` by the process that owns each session. What needs no session state stays local."""
    if cluster.size == 1:
        return {0: scored}
    parts: dict[int, ScoringOutput] = defaultdict(ScoringOutput)
    parts[cluster.index].scores = ScoreBatch(
        count_deltas=scored.scores.count_deltas,
        traffic_counts=scored.scores.traffic_counts,
        single_turn_scores=scored.scores.single_turn_scores,
    )
    for index, tasks in cluster.partition_by_owner(scored.tasks, _get_session_id).items():
        parts[index].tasks = tasks
    for index, turns in cluster.partition_by_owner(scored.session_turns, _get_session_id).items():
        parts[index].session_turns = turns
    for name, scores in scored.scores.scores_by_session.items():
        parts[cluster.get_owner(name.partition("/")[2])].scores.scores_by_session[name] = scores
    return parts


def _get_label_state_name(activation: Activation) -> str:
    """Return the name under which the label state of `activation` is stored."""
    return keys.format_activation_name(activation.trace_id, activation.started_ms)


def _get_session_id(task: JudgeTask) -> str:
    """Return the routing key of `task`."""
    return task.activation.published_session_id
