"""Creates the judge's tasks: for an activation or an outcome, and for a session that has closed."""

from operator import attrgetter

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from afterword.model.activation import EvaluationContext
from afterword.model.rows import compute_row_id
from afterword.scoring.prompts import limit_history
from afterword.scoring.rows import compute_subject_id
from afterword.scoring.rubric import Rubric
from afterword.scoring.state import JudgeTask


def create_task(context: EvaluationContext, rubric: Rubric, weight: float) -> JudgeTask:
    """Return the task of applying `rubric` to `context`, which was sampled with `weight`."""
    return JudgeTask(
        subject=rubric.subject,
        subject_id=compute_subject_id(context),
        content_digest=context.activation.transcript_id or 0,
        rubric_key=rubric.key,
        scorer=rubric.scorer,
        weight=weight,
        session_time_ms=context.event_time_ms,
        activation=context.activation,
        event_time_ms=context.event_time_ms,
        transcript=context.transcript,
        outcome=context.outcome,
    )


def select_representative_turn(turns: list[JudgeTask], closed_ms: int) -> tuple[JudgeTask, list[JudgeTask]]:
    """Return a task in which one turn represents all of a session's `turns`, and the other turns.

    Subject ids are hashes, so the lowest is a uniform choice.
    """
    selected, *unselected = sorted(turns, key=attrgetter("subject_id"))
    task = replace(
        selected,
        represented_turn_count=len(turns),
        session_time_ms=closed_ms,
        session_started_ms=turns[0].event_time_ms,
    )
    return task, unselected


def merge_session_turns(turns: list[JudgeTask], closed_ms: int, weight: float) -> JudgeTask:
    """Return the task that judges `turns` as one session.

    It has the last turn's activation and is timed at the close.
    """
    *earlier, last = turns
    return replace(
        last,
        subject_id=compute_row_id("session", last.subject_id),
        content_digest=xxh3_64_intdigest(compute_row_id(*(turn.content_digest for turn in turns)).encode()),
        weight=weight,
        event_time_ms=closed_ms,
        session_time_ms=closed_ms,
        session_started_ms=turns[0].event_time_ms,
        history=limit_history([turn.transcript for turn in earlier if turn.transcript]) if weight else [],
    )
