"""Queues the sampled tasks for the judge, and turns its results into rows and scores."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Final

from msgspec.structs import replace

from afterword.clock import Clock
from afterword.judge.executor import JudgeExecutor
from afterword.model.envelopes import NO_WATERMARK, Watermarks
from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.model.output import OutputBatch
from afterword.operators.base import OperatorResult
from afterword.operators.decode import JudgeRetries
from afterword.scoring.counts import CountDeltaBuilder, count_score_results
from afterword.scoring.rows import build_failure_row, build_judge_error_row, build_verdict_row
from afterword.scoring.rubric import RUBRIC_SUPERSEDED, JudgeFailure, JudgeScore
from afterword.scoring.sampling import Sampler
from afterword.scoring.scorer import ScoringOutput
from afterword.scoring.scores import ScoreBatch
from afterword.scoring.state import JudgeTask
from afterword.scoring.statistics import WindowSchedule
from afterword.scoring.tasks import merge_session_turns, select_representative_turn
from afterword.state import keys
from afterword.state.judge_queue import JudgeQueue, QueuePosition
from afterword.state.session_turns import ClosedSession, SessionTurnBuffer
from afterword.state.store import StateStore

_MAX_TIMERS_PER_CALL: Final = 2000


class JudgeOperator:
    """Feeds a durable queue to the judge's executor, and never waits for it. Keyed by `session_id`.

    It adds the verdicts to the stream of scores, and sets the watermark `judged_ms`.
    """

    def __init__(
        self,
        store: StateStore,
        *,
        executor: JudgeExecutor,
        get_sampler: Callable[[], Sampler],
        schedule: WindowSchedule,
        allowed_lateness_ms: int,
        clock: Clock,
        on_queue_length: Callable[[int], None],
    ) -> None:
        self._executor = executor
        self._get_sampler = get_sampler
        self._window_ms = schedule.window_ms
        self._allowed_lateness_ms = allowed_lateness_ms
        self._clock = clock
        self._on_queue_length = on_queue_length
        self._deltas = CountDeltaBuilder(schedule.window_ms)
        self._queue = JudgeQueue(store, schedule.window_ms)
        self._results: deque[tuple[QueuePosition, JudgeScore | JudgeFailure]] = deque()
        """Appended to by the executor's thread."""
        self._session_turns = SessionTurnBuffer(store, schedule.idle_ms)
        # The task of each judge error is kept for as long as a re-drive could revise its window.
        self._failed_tasks = store.open_table(keys.FAILED_TASKS)
        self._failed_task_timers = store.open_timers(keys.FAILED_TASK_TIMERS)

    def process(
        self, payloads: Sequence[ScoringOutput | JudgeRetries], watermarks: Watermarks, output: OutputBatch
    ) -> OperatorResult[ScoreBatch]:
        """Queue and dispatch the new tasks, and add the verdicts that have arrived to the scores."""
        # Read before the results are collected: once the executor has stopped, none is still to come.
        has_stopped = self._executor.has_stopped()
        all_scores, judge_scores = ScoreBatch(), ScoreBatch()
        tasks: list[JudgeTask] = []
        closed_sessions: list[ClosedSession] = []
        for payload in payloads:
            if isinstance(payload, JudgeRetries):
                tasks += self._take_failed_tasks(payload, judge_scores, output)
            else:
                tasks += payload.tasks
                closed_sessions += self._session_turns.add_turns(payload.session_turns)
                all_scores.extend(payload.scores)
        idle_sessions, has_more_work = self._session_turns.pop_idle_sessions(watermarks.event_time_ms)
        for session in closed_sessions + idle_sessions:
            tasks += self._create_session_tasks(session, judge_scores)

        self._queue.append(tasks)
        self._collect_results(judge_scores, output)
        if dispatched := self._queue.dispatch(self._executor.max_in_flight):
            self._executor.submit(dispatched, self._results)
        # An open session that was sampled will need a call, which adaptive sampling must allow for.
        self._on_queue_length(len(self._queue) + self._session_turns.sampled_session_count)
        self._failed_tasks.delete_many(
            self._failed_task_timers.pop_due(watermarks.event_time_ms, _MAX_TIMERS_PER_CALL)
        )
        count_score_results(judge_scores.count_deltas, output.counters)
        all_scores.extend(judge_scores)

        judged_ms = MAX_TIMESTAMP_MS if has_stopped else self._queue.get_oldest_window_start_ms()
        if watermarks.is_final and judged_ms < MAX_TIMESTAMP_MS:
            watermarks = NO_WATERMARK  # A replay publishes each window once, after its last verdict.
        watermarks = replace(watermarks, judged_ms=min(watermarks.event_time_ms, judged_ms))
        return OperatorResult(all_scores or None, watermarks, has_more_work)

    def _create_session_tasks(self, session: ClosedSession, scores: ScoreBatch) -> list[JudgeTask]:
        """Return the task for a closed session, if it is sampled, and count it."""
        last_turn = session.turns[-1]
        if last_turn.subject == "turn":
            task, unselected = select_representative_turn(session.turns, session.closed_ms)
            self._reclassify_tasks(unselected, [replace(turn, weight=0.0) for turn in unselected], scores)
            return [task]
        task = merge_session_turns(
            session.turns, session.closed_ms, self._get_sampler().sample(last_turn.activation)
        )
        scores.count_deltas += self._deltas.count_tasks([task])
        return [task] if task.is_sampled else []

    def _take_failed_tasks(
        self, retries: JudgeRetries, scores: ScoreBatch, output: OutputBatch
    ) -> list[JudgeTask]:
        """Return the tasks of re-driven judge errors for another attempt, and count them as pending again."""
        names = [keys.format_failed_task_name(session_id, row_id) for row_id, session_id in retries.errors]
        tasks = self._failed_tasks.get_many(names)
        self._failed_tasks.delete_many(tasks)
        output.counters.add_disposition("redrive_without_effect", len(names) - len(tasks))
        retracted_errors = [(task, JudgeFailure("redriven")) for task in tasks.values()]
        scores.count_deltas += self._deltas.count_judged(retracted_errors, sign=-1)
        return [replace(task, retries=task.retries + 1) for task in tasks.values()]

    def _collect_results(self, scores: ScoreBatch, output: OutputBatch) -> None:
        """Remove the tasks that the executor has finished from the queue, and emit their rows and scores."""
        results = [self._results.popleft() for _ in range(len(self._results))]
        tasks = self._queue.complete([position for position, _ in results])
        judged, superseded = [], []
        verdict_rows, error_rows, failure_rows = [], [], []
        for task, (_, result) in zip(tasks, results, strict=True):
            if result is RUBRIC_SUPERSEDED:
                superseded.append(task)
                continue
            judged.append((task, result))
            if isinstance(result, JudgeFailure):
                error_rows.append(error_row := build_judge_error_row(task, result))
                name = keys.format_failed_task_name(error_row.session_id, error_row.row_id)
                self._failed_tasks.put(name, task)
                self._failed_task_timers.schedule(self._clock.now_ms() + self._allowed_lateness_ms, name)
                continue
            verdict_rows.append(verdict_row := build_verdict_row(task, result))
            output.counters.verdict_cost_usd += result.cost_usd
            if task.is_sampled:
                scores.add_verdict(task, result.passed, self._window_ms)
            if not result.passed:
                failure_rows.append(
                    build_failure_row(task.context, "rubric", [task.scorer.name], verdict_row)
                )
        self._reassign_tasks(superseded, scores)
        output.add_rows("verdicts", verdict_rows)
        output.add_rows("judge_errors", error_rows)
        output.add_rows("failures", failure_rows)
        scores.count_deltas += self._deltas.count_judged(judged)

    def _reassign_tasks(self, superseded: list[JudgeTask], scores: ScoreBatch) -> None:
        """Queue tasks again under their edited rubric. Those of a removed rubric are counted as unsampled."""
        reassigned, dropped = [], []
        for task in superseded:
            successor = self._executor.rubrics.get(task.rubric_key)
            if (
                successor
                and successor.subject == task.subject
                and successor.scorer.prompt_version not in task.sibling_versions
            ):
                reassigned.append(replace(task, scorer=successor.scorer))
            else:
                dropped.append(replace(task, weight=0.0))
        self._reclassify_tasks(superseded, reassigned + dropped, scores)
        self._queue.append(reassigned)

    def _reclassify_tasks(self, before: list[JudgeTask], after: list[JudgeTask], scores: ScoreBatch) -> None:
        """Retract the counts of the tasks `before`, and count the tasks `after` in their place."""
        scores.count_deltas += self._deltas.count_tasks(before, sign=-1, is_reclassification=True)
        scores.count_deltas += self._deltas.count_tasks(after, is_reclassification=True)
