"""Scores the gate's attempts with the service's checks, rubrics and judge executor, without a dataflow."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

from msgspec import Struct
from msgspec.structs import asdict, replace

from afterword.clock import now_ms
from afterword.config.file import Config
from afterword.config.settings import Settings
from afterword.errors import AfterwordError
from afterword.gate.attempts import Attempt
from afterword.gate.expected_behavior import ExpectedBehaviorProvider
from afterword.gate.results import CaseResult
from afterword.ingestion.sanitizer import InputSanitizer
from afterword.judge.executor import JudgeExecutor
from afterword.judge.factory import create_executor
from afterword.judge.provider import Provider
from afterword.model.activation import EvaluationContext
from afterword.model.transcript import build_transcript, truncate_text
from afterword.scoring.rubric import JudgeFailure, JudgeScore
from afterword.scoring.sampling import Sampler
from afterword.scoring.scorer import ActivationScorer
from afterword.scoring.state import JudgeTask
from afterword.scoring.tasks import merge_session_turns
from afterword.telemetry.counters import RunCounters

_POLL_INTERVAL_S: Final = 0.01
_DEFAULT_NO_VERDICT_REASON: Final = "no verdict came, as when the judge's daily budget is spent"


class _Scorecard(Struct):
    """The scorers that have not passed one attempt, by the name of a check or the key of a rubric."""

    failure_reasons: dict[str, str] = {}
    error_reasons: dict[str, str] = {}
    pending_rubric_keys: set[str] = set()
    """The applicable rubrics that have no result yet. A missing verdict must never count as a pass."""

    def record_judge_result(self, rubric_key: str, result: JudgeScore | JudgeFailure) -> None:
        """Record `result` for the pending rubric `rubric_key`."""
        self.pending_rubric_keys.remove(rubric_key)
        if isinstance(result, JudgeFailure):
            detail = f", {result.detail}" if result.detail else ""
            self.error_reasons[rubric_key] = f"judge error {result.reason}{detail}"
        elif not result.passed:
            self.failure_reasons[rubric_key] = result.rationale

    def build_result(self, attempt: Attempt, no_verdict_reason: str) -> CaseResult:
        """Return the result of `attempt`. Any failure makes it `regressed`, even if other scorers erred."""
        undecided_reasons = self.error_reasons | dict.fromkeys(self.pending_rubric_keys, no_verdict_reason)
        reasons = self.failure_reasons or undecided_reasons
        return CaseResult(
            case=attempt.case,
            status="regressed" if self.failure_reasons else "undecided" if undecided_reasons else "passed",
            reason="; ".join(f"{scorer_name}: {reason}" for scorer_name, reason in sorted(reasons.items())),
            transcript=attempt.transcript,
        )


def score_attempts(
    attempts: Sequence[Attempt], settings: Settings, config: Config, provider: Provider, counters: RunCounters
) -> list[CaseResult]:
    """Return a result for each of `attempts`, from every check and every rubric for turns or sessions.

    Nothing is sampled. It blocks until all tasks are judged, or until the budget or an account error stops
    the judge, which leaves the remaining cases undecided. Progress is written to `counters`.
    """
    rubrics = [rubric for rubric in config.rubrics.values() if rubric.subject != "outcome"]
    scorer = ActivationScorer(
        checks=config.checks,
        rubrics=rubrics,
        signals=(),
        label_scorer=config.label_scorer,
        sampler=Sampler(default_rate=1.0),
        window_ms=settings.window_s * 1000,
    )
    sanitizer = InputSanitizer(settings.get_attribute_keys(), config.redactor)
    scorecards: dict[str, _Scorecard] = {}
    expected_texts: dict[str, str] = {}
    tasks: list[JudgeTask] = []
    for index, attempt in enumerate(attempts):
        trace_id = f"case-{index}"
        context = _build_context(attempt, trace_id, sanitizer)
        scores = scorer.score_activation(context)
        scorecards[trace_id] = scorecard = _Scorecard(
            pending_rubric_keys={
                rubric.key for rubric in rubrics if rubric.applies_to(context.activation.slice)
            }
        )
        for check, result in zip(scorer.checks, scores.check_results, strict=True):
            if result == "failed":
                scorecard.failure_reasons[check.scorer.name] = "the check failed"
            elif result == "error":
                scorecard.error_reasons[check.scorer.name] = (
                    "the check raised, or gave none of True, False and None"
                )
        if not scores.tasks:
            reason = "the turn has no text to judge"
            scorecard.error_reasons |= dict.fromkeys(scorecard.pending_rubric_keys, reason)
            scorecard.pending_rubric_keys.clear()
        # A case is a session of one turn, which closes immediately.
        tasks += [
            merge_session_turns([task], task.event_time_ms, weight=1.0) if task.subject == "session" else task
            for task in scores.tasks
        ]
        expected_texts[trace_id] = truncate_text(config.redactor(attempt.case.expected))
        counters.disposition_counts["turn_read"] += 1

    no_verdict_reason = _DEFAULT_NO_VERDICT_REASON
    provider = ExpectedBehaviorProvider(provider, expected_texts)
    with _open_executor(settings, config, provider, counters) as executor:
        try:
            for task, judge_result in _judge_tasks(executor, tasks):
                scorecards[task.activation.trace_id].record_judge_result(task.rubric_key, judge_result)
                counters.row_counts[
                    "verdicts" if isinstance(judge_result, JudgeScore) else "judge_errors"
                ] += 1
        except AfterwordError as error:
            no_verdict_reason = str(error)
    return [
        scorecard.build_result(attempt, no_verdict_reason)
        for attempt, scorecard in zip(attempts, scorecards.values(), strict=True)
    ]


def _build_context(attempt: Attempt, trace_id: str, sanitizer: InputSanitizer) -> EvaluationContext:
    """Return `attempt` as a single-turn session with the id `trace_id`, in the slice of its case.

    If the turn recorded no `user_text`, the case's is used.
    """
    activation = replace(
        attempt.activation,
        trace_id=trace_id,
        turn_id=None,
        session_id=None,
        slice=sanitizer.resolve_dimension(attempt.case.slice, None),
    )
    transcript = attempt.transcript
    if not transcript.user_text:
        transcript = replace(transcript, user_text=sanitizer.redactor(attempt.case.user_text))
        transcript = build_transcript(**asdict(transcript))  # Applies the length limit.
    return EvaluationContext(
        activation=activation, event_time_ms=activation.started_ms, transcript=transcript
    )


@contextmanager
def _open_executor(
    settings: Settings, config: Config, provider: Provider, counters: RunCounters
) -> Iterator[JudgeExecutor]:
    """Yield a fail-fast online executor for the rubrics of `config`, with a full daily budget."""
    # A batch can take a day, and would bypass `ExpectedBehaviorProvider`.
    judge_settings = replace(settings.get_judge_settings(), use_batches=False)
    # Timed overrides control the running service. A build's result must not depend on the time of day.
    sampling = replace(config.judge, overrides=[]).resolve_sampling(settings, now_ms())
    # The spend file is temporary, because each run of the gate has its own budget.
    with TemporaryDirectory(prefix="afterword-") as directory:
        executor = create_executor(
            provider,
            judge_settings,
            concurrency=settings.judge_concurrency,
            fail_fast=True,
            spend_file=Path(directory, "spend.json"),
            journal_file=Path(directory, "batches.json"),
            usage=counters.judge_usage,
        )
        with closing(executor):
            executor.rubrics = config.rubrics
            if executor.budget:
                executor.budget.daily_usd = sampling.daily_budget_usd
            yield executor


def _judge_tasks(
    executor: JudgeExecutor, tasks: Sequence[JudgeTask]
) -> Iterator[tuple[JudgeTask, JudgeScore | JudgeFailure]]:
    """Submit `tasks` to `executor`, and yield each with its result until all are done or `executor` stops.

    If an error stopped it, that is raised after the results that preceded it.
    """
    results: deque[tuple[JudgeTask, JudgeScore | JudgeFailure]] = deque()
    executor.submit([(task, task) for task in tasks], results)
    for _ in tasks:
        try:
            while not (results or executor.has_stopped()):
                time.sleep(_POLL_INTERVAL_S)
        except AfterwordError:
            # A result can arrive between the two conditions. The next iteration raises the error again.
            if not results:
                raise
        if not results:
            return
        yield results.popleft()
