"""Builds the output rows about a scored activation, and their deterministic ids."""

from typing import Any, Final, Literal

from afterword.model.activation import EvaluationContext
from afterword.model.rows import (
    FailureRow,
    JoinedRow,
    JudgeErrorRow,
    VerdictRow,
    compute_row_id,
    get_activation_fields,
)
from afterword.scoring.prompts import is_prompt_truncated
from afterword.scoring.rubric import JudgeFailure, JudgeScore
from afterword.scoring.state import JudgeTask

# People label passes too, but need so few that a transcript on each would only enlarge the stream.
_PASSES_PER_TRANSCRIPT: Final = 10


def compute_subject_id(context: EvaluationContext) -> str:
    """Return the id of the activation, or with an outcome that of its joined row.

    Other ids derive from it.
    """
    activation = context.activation
    if outcome := context.outcome:
        return compute_row_id(
            "joined", activation.agent_id, activation.trace_id, activation.started_ms, outcome.scenario
        )
    return compute_row_id("finished", activation.agent_id, activation.trace_id, activation.started_ms)


def compute_verdict_id(task: JudgeTask) -> str:
    """Return the `row_id` of the verdict on `task`, which changes with its scorer and its transcripts."""
    return compute_row_id("verdict", task.subject_id, task.scorer, task.content_digest)


def get_context_fields(context: EvaluationContext) -> dict[str, Any]:
    """Return the fields of an `ActivationOutcomeRow` about `context`, except `row_id`."""
    fields, outcome = get_activation_fields(context.activation), context.outcome
    fields["event_time_ms"] = context.event_time_ms
    fields["scenario"], fields["outcome_label"] = (outcome.scenario, outcome.label) if outcome else ("", "")
    return fields


def build_joined_row(context: EvaluationContext, *, is_ambiguous: bool, is_sampled: bool) -> JoinedRow:
    """Return the row for an outcome that has joined its activation."""
    return JoinedRow(
        row_id=compute_subject_id(context),
        ambiguous=is_ambiguous,
        sampled=is_sampled,
        **get_context_fields(context),
    )


def build_failure_row(
    context: EvaluationContext,
    cause: Literal["check", "rubric", "signal"],
    failed: list[str],
    verdict: VerdictRow | None = None,
) -> FailureRow:
    """Return the row that reports the `failed` checks, rubric or signal.

    A rubric's comes with its `verdict`.
    """
    source_id = verdict.row_id if verdict else compute_subject_id(context)
    return FailureRow(
        row_id=compute_row_id("failure", source_id, context.event_time_ms, failed),
        cause=cause,
        failed=failed,
        score=verdict.score if verdict else None,
        rationale=verdict.rationale if verdict else None,
        transcript=context.get_transcript(),
        **get_context_fields(context),
    )


def build_verdict_row(task: JudgeTask, result: JudgeScore) -> VerdictRow:
    """Return the row for the judge's score. Failures and a tenth of the passes carry the transcript."""
    row_id = compute_verdict_id(task)
    has_transcript = task.history is None and not (result.passed and int(row_id, 16) % _PASSES_PER_TRANSCRIPT)
    return VerdictRow(
        row_id=row_id,
        score=result.score,
        passed=result.passed,
        rationale=result.rationale,
        cost_usd=result.cost_usd,
        transcript=task.transcript if has_transcript else None,
        **_get_judged_fields(task),
    )


def build_judge_error_row(task: JudgeTask, failure: JudgeFailure) -> JudgeErrorRow:
    """Return the row for a task that got no score. Each retry has its own `row_id`."""
    return JudgeErrorRow(
        row_id=compute_row_id("judge_error", task.subject_id, task.scorer, task.retries),
        judge_error=failure.reason,
        detail=failure.detail,
        **_get_judged_fields(task),
    )


def _get_judged_fields(task: JudgeTask) -> dict[str, Any]:
    """Return the fields of a `JudgedRow` about `task`, except `row_id`."""
    context = task.context
    return get_context_fields(context) | {
        "scorer": task.scorer.name,
        "judge_prompt_version": task.scorer.prompt_version,
        "judge_model": task.scorer.model,
        "weight": task.row_weight,
        "triggered": not task.is_sampled,
        "prompt_truncated": is_prompt_truncated(context),
    }
