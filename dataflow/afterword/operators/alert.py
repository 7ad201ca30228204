"""Buffers each window until it is complete, and passes the windows to the alert evaluator in order."""

from bisect import insort
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Final

from msgspec import Struct

from afterword.aggregation.window import WindowSummary
from afterword.alerting.evaluator import AlertEvaluator
from afterword.alerting.pending import PendingStatistics, PendingWindowIndex
from afterword.alerting.release_status import ReleaseStatus
from afterword.alerting.transitions import AlertTransition
from afterword.clock import Clock
from afterword.model.envelopes import Watermarks
from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.model.output import OutputBatch
from afterword.operators.base import OperatorResult
from afterword.scoring.statistics import ScorerGroup, StatisticsByWindow, WindowSchedule
from afterword.state import keys
from afterword.state.store import StateStore
from afterword.state.table import Table

_MAX_WINDOWS_PER_CALL: Final = 200


class AlertInput(Struct, kw_only=True):
    """The window operator's output for the alert operator."""

    summaries: list[tuple[int, WindowSummary]] = []
    """The start and the summary of each window that was published."""
    statistics: list[StatisticsByWindow] = []


class _PendingWindowQueue[V]:
    """A durable priority queue with one record for each window, ordered by the window's start.

    It stores windows in `records` under `<name>/<window start>`, and its index in `indexes` under `name`.
    """

    def __init__(
        self, name: str, records: Table[V], indexes: Table[PendingWindowIndex], create_record: Callable[[], V]
    ) -> None:
        self._name = name
        self._records = records
        self._indexes = indexes
        self._create_record = create_record
        self._index = indexes.get(name) or PendingWindowIndex()
        self._updated_ms: dict[int, int] = {}

    def __bool__(self) -> bool:
        """Return True if any window is buffered."""
        return bool(self._index.starts_ms)

    @property
    def first_start_ms(self) -> int:
        """The start of the earliest buffered window. The queue must not be empty."""
        return self._index.starts_ms[0]

    @property
    def first_updated_ms(self) -> int:
        """The processing time of the earliest window's last update, or 0 if that was before a restart."""
        return self._updated_ms.get(self.first_start_ms, 0)

    def was_processed(self, start_ms: int) -> bool:
        """Return True if the window at `start_ms`, or a later one, has been popped."""
        return start_ms <= self._index.last_processed_ms

    def get_for_update(self, start_ms: int, updated_ms: int) -> V:
        """Return the record of the window at `start_ms`, created if necessary, for modification in place."""
        name = f"{self._name}/{start_ms}"
        if (record := self._records.get(name)) is None:
            record = self._create_record()
            insort(self._index.starts_ms, start_ms)
            self._indexes.put(self._name, self._index)
        self._records.put(name, record)
        self._updated_ms[start_ms] = updated_ms
        return record

    def pop_first(self) -> tuple[int, V]:
        """Remove the earliest window, and return its start and its record."""
        start_ms = self._index.starts_ms.pop(0)
        self._index.last_processed_ms = max(self._index.last_processed_ms, start_ms)
        self._indexes.put(self._name, self._index)
        self._updated_ms.pop(start_ms, None)
        record = self._records.get(name := f"{self._name}/{start_ms}")
        self._records.delete(name)
        return start_ms, self._create_record() if record is None else record


class AlertOperator:
    """Emits the alerts on quality and traffic. One instance has all windows.

    Window summaries wait in one queue, and each scorer group's statistics in a queue of their own. A window
    leaves its queue when the watermark passes its completion time and it has had no update for
    `debounce_ms`: a backfill is behind the watermark from the start, but arrives in many batches.

    `configured_baseline` is empty if the baseline is selected automatically. `on_release_statuses` is called
    with the status of every release during construction, and after each call that processed a window.
    """

    def __init__(
        self,
        store: StateStore,
        clock: Clock,
        *,
        agent_id: str,
        schedule: WindowSchedule,
        configured_baseline: str,
        debounce_ms: int,
        on_release_statuses: Callable[[Mapping[str, ReleaseStatus]], None],
    ) -> None:
        self._clock = clock
        self._agent_id = agent_id
        self._schedule = schedule
        self._configured_baseline = configured_baseline
        self._debounce_ms = debounce_ms
        self._on_release_statuses = on_release_statuses
        indexes = store.open_table(keys.PENDING_WINDOW_INDEXES)
        summaries, statistics = (
            store.open_table(keys.PENDING_SUMMARIES),
            store.open_table(keys.PENDING_STATISTICS),
        )
        self._summary_queue = _PendingWindowQueue("summaries", summaries, indexes, WindowSummary)
        self._statistics_queues = {
            group: _PendingWindowQueue(f"{group:d}", statistics, indexes, PendingStatistics)
            for group in ScorerGroup
        }
        self._evaluator = store.open_value(keys.ALERT_EVALUATOR, AlertEvaluator())
        self._last_traffic_start_ms = 0
        on_release_statuses(self._evaluator.value.compute_release_statuses())

    def process(
        self, payloads: Sequence[AlertInput], watermarks: Watermarks, output: OutputBatch
    ) -> OperatorResult[None]:
        """Buffer `payloads`, evaluate the windows that are ready, and add their alerts to `output`.

        Final watermarks end a replay, so they are passed on only by a call that found no window to evaluate.
        """
        now_ms = self._clock.now_ms()
        for payload in payloads:
            self._buffer_summaries(payload.summaries, now_ms)
            for statistics in payload.statistics:
                self._buffer_statistics(statistics, now_ms, output)
        window_count = 0
        while window_count < _MAX_WINDOWS_PER_CALL and self._evaluate_next_window(watermarks, now_ms, output):
            window_count += 1
        if window_count:
            self._evaluator.save()
            self._on_release_statuses(self._evaluator.value.compute_release_statuses())
        has_more_work = window_count == _MAX_WINDOWS_PER_CALL or (watermarks.is_final and window_count > 0)
        return OperatorResult(None, watermarks, has_more_work)

    def _buffer_summaries(self, summaries: Iterable[tuple[int, WindowSummary]], now_ms: int) -> None:
        """Merge each of `summaries` into the buffered summary of its window."""
        for start_ms, summary in summaries:
            self._summary_queue.get_for_update(start_ms, now_ms).merge(summary)
            if summary.traffic:
                self._last_traffic_start_ms = max(self._last_traffic_start_ms, start_ms)

    def _buffer_statistics(self, by_window: StatisticsByWindow, now_ms: int, output: OutputBatch) -> None:
        """Buffer the statistics in `by_window`. Those of a window that was already tested count as late."""
        for (group, start_ms, series), statistics in by_window.items():
            queue = self._statistics_queues[group]
            if queue.was_processed(start_ms):
                output.counters.add_disposition("score_late", round(statistics.sum_strata().judged))
            else:
                queue.get_for_update(start_ms, now_ms).add_statistics(series, statistics)

    def _evaluate_next_window(self, watermarks: Watermarks, now_ms: int, output: OutputBatch) -> bool:
        """Evaluate the ready window with the earliest completion time. Return False if none is ready."""
        max_updated_ms = MAX_TIMESTAMP_MS if watermarks.is_final else now_ms - self._debounce_ms
        summaries = self._summary_queue
        summary_end_ms = (
            summaries.first_start_ms + self._schedule.window_ms if summaries else MAX_TIMESTAMP_MS
        )

        # Tests need the releases that summaries introduce, so statistics never overtake an earlier or
        # simultaneous summary. They do overtake other groups, so that a slow judge delays no check.
        for completion_ms, group in sorted(
            (self._schedule.get_completion_ms(group, queue.first_start_ms), group)
            for group, queue in self._statistics_queues.items()
            if queue
        ):
            if (
                completion_ms < summary_end_ms
                and completion_ms <= watermarks.event_time_ms
                and (not group.is_judged or completion_ms <= watermarks.judged_ms)
                and self._statistics_queues[group].first_updated_ms <= max_updated_ms
            ):
                self._emit_alerts(self._evaluate_statistics(group), completion_ms, output)
                return True

        if not summaries or summary_end_ms > watermarks.event_time_ms:
            return False
        # A revision is not debounced, since more revisions follow for as long as the judge lags.
        if summaries.was_processed(summaries.first_start_ms) or summaries.first_updated_ms <= max_updated_ms:
            self._emit_alerts(self._evaluate_summary(watermarks.is_final), summary_end_ms, output)
            return True
        return False

    def _evaluate_statistics(self, group: ScorerGroup) -> Iterator[AlertTransition]:
        """Pop the earliest statistics of `group`, and return the transitions of the tests they update."""
        start_ms, pending = self._statistics_queues[group].pop_first()
        return self._evaluator.value.process_statistics(
            start_ms, self._schedule.window_ms, pending.by_series, self._configured_baseline
        )

    def _evaluate_summary(self, is_final: bool) -> Iterator[AlertTransition]:
        """Pop the earliest summary, and yield its transitions. A revision only updates judge errors.

        If the input `is_final`, the windows after its last traffic are not treated as idle slices.
        """
        evaluator, queue = self._evaluator.value, self._summary_queue
        is_revision = queue.was_processed(queue.first_start_ms)
        start_ms, summary = queue.pop_first()
        yield from evaluator.process_judge_errors(start_ms, summary)
        # The end of a replay's input is not an outage of its slices.
        if is_revision or (is_final and start_ms > self._last_traffic_start_ms):
            return
        end_ms = start_ms + self._schedule.window_ms
        yield from evaluator.process_traffic(start_ms, end_ms, summary)
        # A window without activations is never published, so the next one is enqueued here, undebounced.
        if evaluator.is_expecting_traffic():
            queue.get_for_update(end_ms, updated_ms=0)

    def _emit_alerts(self, transitions: Iterable[AlertTransition], time_ms: int, output: OutputBatch) -> None:
        """Add a row with the event time `time_ms` to `output` for each of `transitions`."""
        output.add_rows(
            "alerts", [transition.build_row(self._agent_id, time_ms) for transition in transitions]
        )
