"""Runs the checks on the join's output, samples it for the rubrics, and builds the resulting rows."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Final

from msgspec import Struct, field

from afterword.join.output import JoinOutput, OutcomeMatch
from afterword.logs import RateLimitedLogger
from afterword.model.activation import EvaluationContext
from afterword.model.envelopes import MsgpackPickleMixin
from afterword.model.outcome import Outcome
from afterword.model.output import OutputBatch, ScoreResult
from afterword.model.rows import FailureRow, JoinedRow
from afterword.model.series import Scorer, SeriesKey
from afterword.scoring.checks import Check
from afterword.scoring.counts import CountDelta, CountDeltaBuilder, TrafficCount
from afterword.scoring.outcome_labels import OutcomeLabelScorer
from afterword.scoring.rows import build_failure_row, build_joined_row
from afterword.scoring.rubric import Rubric
from afterword.scoring.sampling import Sampler
from afterword.scoring.scores import ScoreBatch, encode_results
from afterword.scoring.state import JudgeTask, SessionScore
from afterword.scoring.statistics import ScorerGroup
from afterword.scoring.tasks import create_task

_RESULTS_BY_RETURN_VALUE: Final[dict[bool | None, ScoreResult]] = {
    True: "passed",
    False: "failed",
    None: "not_applicable",
}


class Signal(Struct, frozen=True, forbid_unknown_fields=True):
    """Outcome labels that send their activation to `failures`, whatever its scores are."""

    labels: frozenset[str]
    scenario: str | None = None
    """By default, any."""
    judge: bool = False
    """Whether to judge such an outcome even if it was not sampled."""

    def matches(self, outcome: Outcome) -> bool:
        """Return whether `outcome` is this signal."""
        return outcome.label in self.labels and self.scenario in (None, outcome.scenario)


class ActivationScores(Struct, gc=False):
    """The check results and the judge tasks of one completed activation."""

    check_results: tuple[ScoreResult, ...]
    """In the order of `ActivationScorer.checks`."""
    rubric_results: tuple[ScoreResult | None, ...]
    """The result of each turn or session rubric. A session's is None, as it is sampled when it closes."""
    tasks: list[JudgeTask]


class ScoringOutput(MsgpackPickleMixin, kw_only=True):
    """The input of the judge operator."""

    tasks: list[JudgeTask] = []
    """To be queued for the judge."""
    session_turns: list[JudgeTask] = []
    """To be buffered until their session closes."""
    scores: ScoreBatch = field(default_factory=ScoreBatch)


class ActivationScorer:
    """Applies one config's checks, rubrics and signals. It has no state, and calls no judge."""

    def __init__(
        self,
        *,
        checks: Sequence[Check],
        rubrics: Sequence[Rubric],
        signals: Sequence[Signal],
        label_scorer: OutcomeLabelScorer,
        sampler: Sampler,
        window_ms: int,
        judges_one_turn: bool = False,
    ) -> None:
        self.checks = checks
        self.label_scorer = label_scorer
        self.sampler = sampler
        self._activation_rubrics = [rubric for rubric in rubrics if rubric.subject != "outcome"]
        self._outcome_rubrics = [rubric for rubric in rubrics if rubric.subject == "outcome"]
        self._no_outcome_scorer = next(
            (rubric.scorer for rubric in rubrics if rubric.key == "outcome"), Scorer("outcome", "")
        )
        self._sibling_versions = {
            rubric.key: tuple(
                other.scorer.prompt_version
                for other in rubrics
                if other is not rubric and other.scorer.name == rubric.scorer.name
            )
            for rubric in rubrics
        }
        self._textless_results: tuple[ScoreResult, ...] = tuple(
            "not_applicable" for _ in self._activation_rubrics
        )
        self._signals = signals
        self._window_ms = window_ms
        self._judges_one_turn = judges_one_turn
        self._deltas = CountDeltaBuilder(window_ms)
        self._check_loggers = {
            check.scorer: RateLimitedLogger(logging.getLogger(__name__)) for check in checks
        }
        self._encode_check_results = lru_cache(maxsize=4096)(self._build_encoded_check_results)

    def score_activation(self, context: EvaluationContext) -> ActivationScores:
        """Run the checks on a completed activation, and create a judge task for each rubric that needs one.

        The turn rubrics that apply to its slice share one sampling decision. A session rubric that applies
        always gets a task, with weight 0, because a session is sampled when it closes. An activation with
        neither `user_text` nor `final_text` gets no tasks.
        """
        check_results = tuple([self._run_check(check, context) for check in self.checks])
        transcript = context.transcript
        if not (transcript and (transcript.user_text.strip() or transcript.final_text.strip())):
            return ActivationScores(check_results, self._textless_results, [])
        rubric_results: list[ScoreResult | None] = []
        tasks = []
        weight = None  # Sampled once, so that all rubrics judge the same sample.
        for rubric in self._activation_rubrics:
            if not rubric.applies_to(context.activation.slice):
                rubric_results.append("not_applicable")
            elif rubric.subject == "session":
                tasks.append(self._create_task(context, rubric, weight=0.0))
                rubric_results.append(None)
            else:
                if weight is None:
                    weight = self.sampler.sample(context.activation)
                if weight:
                    tasks.append(self._create_task(context, rubric, weight))
                rubric_results.append("drawn" if weight else "unsampled")
        return ActivationScores(check_results, tuple(rubric_results), tasks)

    def score_batch(self, joined: JoinOutput, result: ScoringOutput, output: OutputBatch) -> None:
        """Add the scores and tasks for the join's decisions to `result`, and their rows to `output`."""
        self._score_completed_activations(
            [completed.context for completed in joined.completed], result, output
        )
        self._score_matches(joined.matches, result, output)
        scorer = self._no_outcome_scorer
        result.scores.count_deltas += self._deltas.count_no_outcome(joined.no_outcome_rows, scorer)
        result.scores.count_deltas += self._deltas.count_no_outcome(
            joined.retracted_no_outcome_rows, scorer, sign=-1
        )

    def _score_completed_activations(
        self, contexts: list[EvaluationContext], result: ScoringOutput, output: OutputBatch
    ) -> None:
        """Score each of `contexts`, emit its failures, and count its results and traffic by window."""
        failure_rows, groups = [], []
        for context in contexts:
            activation, scores = context.activation, self.score_activation(context)
            session_id = None if activation.is_single_turn_session else activation.published_session_id
            for task in scores.tasks:
                waits_for_session = task.subject == "session" or (self._judges_one_turn and session_id)
                (result.session_turns if waits_for_session else result.tasks).append(task)
            if has_failed := "failed" in scores.check_results:
                results = zip(self.checks, scores.check_results, strict=True)
                failed = [check.scorer.name for check, check_result in results if check_result == "failed"]
                failure_rows.append(build_failure_row(context, "check", failed))
            window_start_ms = context.event_time_ms - context.event_time_ms % self._window_ms
            dimensions = activation.agent_id, activation.release, activation.slice
            session_score = SessionScore(
                session_time_ms=context.event_time_ms,
                window_start_ms=window_start_ms,
                encoded_results=self._encode_check_results(dimensions, scores.check_results),
                failed_trace_id=activation.published_trace_id if has_failed else None,
            )
            result.scores.add_session_score(ScorerGroup.CHECKS, session_id, session_score)
            groups.append((window_start_ms, dimensions, scores.check_results + scores.rubric_results))
        output.add_rows("failures", failure_rows)

        scorers = [check.scorer for check in self.checks] + [
            rubric.scorer for rubric in self._activation_rubrics
        ]
        for (window_start_ms, (agent_id, release, slice), group_results), count in Counter(groups).items():
            result.scores.traffic_counts.append(
                TrafficCount(
                    activation_count=count, window_start_ms=window_start_ms, release=release, slice=slice
                )
            )
            result.scores.count_deltas += [
                CountDelta(
                    row_count=count,
                    window_start_ms=window_start_ms,
                    series=SeriesKey(agent_id=agent_id, release=release, slice=slice, scorer=scorer),
                    result=score_result,
                    weight=1.0,
                    score=int(score_result == "passed"),
                )
                for scorer, score_result in zip(scorers, group_results, strict=True)
                if score_result
            ]

    def _score_matches(self, matches: list[OutcomeMatch], result: ScoringOutput, output: OutputBatch) -> None:
        """Sample the joined outcomes for the outcome rubrics, and report those that are signals."""
        joined_rows: list[JoinedRow] = []
        failure_rows: list[FailureRow] = []
        applicable: list[JudgeTask] = []
        inapplicable: list[JudgeTask] = []
        signal_labels = {label for signal in self._signals for label in signal.labels}
        for match in matches:
            context, outcome, is_triggered = match.context, match.outcome, False
            if (
                outcome.label in signal_labels
                and match.disposition != "rejected"
                and (signals := [signal for signal in self._signals if signal.matches(outcome)])
            ):
                failure_rows.append(build_failure_row(context, "signal", [outcome.label]))
                is_triggered = any(signal.judge for signal in signals)
            if match.disposition != "joined":
                continue
            activation = context.activation
            weight = self.sampler.sample(activation, outcome.scenario)
            joined_rows.append(
                build_joined_row(context, is_ambiguous=match.is_ambiguous, is_sampled=weight > 0)
            )
            is_within_horizon = outcome.event_time_ms <= activation.started_ms + self.label_scorer.horizon_ms
            for rubric in self._outcome_rubrics:
                task = self._create_task(context, rubric, weight)
                task.is_ambiguous = match.is_ambiguous
                task.session_time_ms = activation.started_ms if is_within_horizon else None
                if not rubric.applies_to(activation.slice):
                    inapplicable.append(task)
                    continue
                applicable.append(task)
                if weight or is_triggered:
                    result.tasks.append(task)
                if is_triggered and not weight:
                    output.counters.add_disposition("outcome_triggered")
        output.add_rows("joined", joined_rows)
        output.add_rows("failures", failure_rows)
        result.scores.count_deltas += self._deltas.count_tasks(applicable)
        result.scores.count_deltas += [
            CountDelta(
                row_count=delta.row_count,
                window_start_ms=delta.window_start_ms,
                series=delta.series,
                result="not_applicable",
            )
            for delta in self._deltas.count_tasks(inapplicable)
        ]

    def _create_task(self, context: EvaluationContext, rubric: Rubric, weight: float) -> JudgeTask:
        """Return a task for `rubric` that also lists the other active versions of its scorer."""
        task = create_task(context, rubric, weight)
        task.sibling_versions = self._sibling_versions[rubric.key]
        return task

    def _run_check(self, check: Check, context: EvaluationContext) -> ScoreResult:
        """Return the result of `check`, which is `error` if it raises or returns an unexpected value."""
        if check.slices is not None and context.activation.slice not in check.slices:
            return "not_applicable"
        try:
            return_value = check.function(context)
            # Looked up by equality, so that NumPy's booleans count.
            if result := _RESULTS_BY_RETURN_VALUE.get(return_value):
                return result
            problem, error = f"returned a {type(return_value).__name__}, not True, False or None", None
        except (Exception, SystemExit) as raised:
            problem, error = "raised", raised
        self._check_loggers[check.scorer].warning(f"the check {check.scorer.name} {problem}", error)
        return "error"

    def _build_encoded_check_results(
        self, dimensions: tuple[str, str, str], results: tuple[ScoreResult, ...]
    ) -> bytes:
        """Return `SessionScore.encoded_results` for the check `results` of an agent, release and slice."""
        agent_id, release, slice = dimensions
        passed_by_series = tuple(
            (
                SeriesKey(agent_id=agent_id, release=release, slice=slice, scorer=check.scorer),
                result == "passed",
            )
            for check, result in zip(self.checks, results, strict=True)
            if result in ("passed", "failed")
        )
        return encode_results(ScorerGroup.CHECKS, 1.0, passed_by_series)
