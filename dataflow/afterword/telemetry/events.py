"""Exports each judge result as the OpenTelemetry event `gen_ai.evaluation.result`, on the judged trace."""

from typing import Final
from uuid import UUID

from opentelemetry._logs import Logger, LogRecord
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, SpanContext, set_span_in_context

from afterword.model.output import OutputBatch
from afterword.model.rows import JudgeErrorRow, VerdictRow

_EXPORTED_ROW_FIELDS: Final = (
    "row_id",
    "trace_id",
    "release",
    "slice",
    "weight",
    "judge_prompt_version",
    "judge_model",
)


def emit_evaluation_events(logger: Logger, batch: OutputBatch) -> None:
    """Emit one evaluation event to `logger` for each verdict and judge error in `batch`."""
    for row in batch.decode_rows("verdicts") + batch.decode_rows("judge_errors"):
        if isinstance(row, VerdictRow | JudgeErrorRow):
            record = LogRecord(
                timestamp=row.event_time_ms * 1_000_000,
                context=_build_trace_context(row),
                event_name="gen_ai.evaluation.result",
                attributes=_build_event_attributes(row),
            )
            logger.emit(record)


def _build_trace_context(row: VerdictRow | JudgeErrorRow) -> Context:
    """Return a context that links an event to the span that `row` judges.

    The context is empty if `row.trace_id` is not a valid trace id, which a turn's id need not be. Only the
    attribute `afterword.trace_id` then identifies the turn.
    """
    try:
        trace_id = UUID(row.trace_id).int
    except ValueError:
        return Context()
    span_context = SpanContext(trace_id, int(row.span_id or "0", 16), is_remote=True)
    return set_span_in_context(NonRecordingSpan(span_context), Context())


def _build_event_attributes(row: VerdictRow | JudgeErrorRow) -> dict[str, str | float]:
    """Return the semantic convention attributes of `row`, and its exported fields under `afterword.`."""
    attributes = {"gen_ai.evaluation.name": row.scorer} | {
        f"afterword.{field}": getattr(row, field) for field in _EXPORTED_ROW_FIELDS
    }
    if isinstance(row, JudgeErrorRow):
        return attributes | {"error.type": row.judge_error}
    return attributes | {
        "gen_ai.evaluation.score.value": float(row.score),
        "gen_ai.evaluation.score.label": "pass" if row.passed else "fail",
        "gen_ai.evaluation.explanation": row.rationale,
    }
