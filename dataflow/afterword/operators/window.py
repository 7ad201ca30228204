"""Aggregates scores in tumbling windows, and publishes and revises their aggregate rows."""

from collections.abc import Sequence
from typing import Final

from afterword.aggregation.rows import WindowMetadata
from afterword.aggregation.window import WindowState
from afterword.clock import Clock
from afterword.model.envelopes import Watermarks
from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.model.output import OutputBatch
from afterword.operators.alert import AlertInput
from afterword.operators.base import OperatorResult
from afterword.operators.sessions import WindowInput
from afterword.scoring.counts import CountDelta
from afterword.state import keys
from afterword.state.store import StateStore

_MAX_TIMERS_PER_CALL: Final = 200


class WindowOperator:
    """Accumulates each window's counts, and emits its aggregate rows. One instance has all windows.

    A window is first published when the watermark passes its end. Later changes are published as revisions,
    at most once every `revision_interval_ms`. It is closed once it has no pending rows and the watermark is
    `allowed_lateness_ms` past its last publication. Revisions are numbered from `first_revision`.
    """

    def __init__(
        self,
        store: StateStore,
        clock: Clock,
        *,
        window_ms: int,
        allowed_lateness_ms: int,
        revision_interval_ms: int,
        first_revision: int,
    ) -> None:
        self._clock = clock
        self._window_ms = window_ms
        self._allowed_lateness_ms = allowed_lateness_ms
        self._revision_interval_ms = revision_interval_ms
        self._first_revision = first_revision
        self._windows = store.open_table(keys.WINDOWS)
        self._event_time_timers = store.open_timers(keys.WINDOW_TIMERS)
        # Revisions use processing time, so that verdicts are published even while an input is down.
        self._processing_time_timers = store.open_timers(keys.WINDOW_REVISION_TIMERS)

    def process(
        self, payloads: Sequence[WindowInput], watermarks: Watermarks, output: OutputBatch
    ) -> OperatorResult[AlertInput]:
        """Add `payloads` to their windows, and publish or close the windows whose timers are due.

        The result has a summary of each publication, and the statistics of `payloads` unchanged.
        """
        now_ms = self._clock.now_ms()
        for payload in payloads:
            self._add_payload(payload, now_ms)
        result = AlertInput(statistics=[payload.statistics for payload in payloads if payload.statistics])
        due_names = [
            name
            for timers, until_ms in (
                (self._event_time_timers, watermarks.event_time_ms),
                (self._processing_time_timers, now_ms),
            )
            for name in timers.pop_due(
                MAX_TIMESTAMP_MS if watermarks.is_final else until_ms, _MAX_TIMERS_PER_CALL
            )
        ]
        for name in due_names:
            self._handle_timer(int(name), watermarks, now_ms, output, result)
        # A publication schedules another timer, which is due immediately once the input has ended.
        has_more_work = len(due_names) >= _MAX_TIMERS_PER_CALL or (watermarks.is_final and bool(due_names))
        return OperatorResult(
            result if result.summaries or result.statistics else None, watermarks, has_more_work
        )

    def _add_payload(self, payload: WindowInput, now_ms: int) -> None:
        """Add the counts in `payload` to their windows. Closed windows ignore traffic and pair counts."""
        for delta in payload.count_deltas:
            self._apply_delta(delta, now_ms)
        # Traffic comes second, so that it never takes cardinality capacity from the same batch's scores.
        for traffic in payload.traffic_counts:
            if not (window := self._load_window(traffic.window_start_ms)).is_closed:
                window.add_traffic(traffic)
                self._save_and_schedule(traffic.window_start_ms, window)
        for pairs in payload.pair_counts:
            if not (window := self._load_window(pairs.window_start_ms)).is_closed:
                window.add_pair_counts(pairs)
                self._save_and_schedule(pairs.window_start_ms, window)

    def _apply_delta(self, delta: CountDelta, now_ms: int) -> None:
        """Apply `delta` to its window or, if that is closed, count it as late in the window of `now_ms`."""
        start_ms = delta.window_start_ms
        window = self._load_window(start_ms)
        if not window.is_closed:
            window.apply_delta(delta)
        elif delta.is_reclassification:
            return  # A window with pending rows stays open, so a closed one has no count to reclassify.
        else:
            start_ms = now_ms - now_ms % self._window_ms
            window = self._load_window(start_ms)
            window.add_late_rows(delta)
        self._save_and_schedule(start_ms, window)

    def _load_window(self, start_ms: int) -> WindowState:
        """Return the stored window at `start_ms`, or an empty one."""
        return self._windows.get(str(start_ms)) or WindowState()

    def _save_and_schedule(self, start_ms: int, window: WindowState) -> None:
        """Store the changed `window`, and schedule its publication unless that is already scheduled."""
        name = str(start_ms)
        if not window.is_scheduled:
            window.is_scheduled = True
            if window.published_ms:
                self._processing_time_timers.schedule(window.published_ms + self._revision_interval_ms, name)
            else:
                self._event_time_timers.schedule(start_ms + self._window_ms, name)
        self._windows.put(name, window)

    def _handle_timer(
        self, start_ms: int, watermarks: Watermarks, now_ms: int, output: OutputBatch, result: AlertInput
    ) -> None:
        """Publish the changes of the window at `start_ms` to `output` and `result`, or else expire it."""
        name = str(start_ms)
        window = self._windows.get(name)
        if window is None or window.is_closed:
            return
        if window.is_scheduled:
            end_ms = start_ms + self._window_ms
            is_partial = watermarks.is_final and end_ms > watermarks.event_time_ms
            rows = window.publish_changes(WindowMetadata(start_ms, end_ms, is_partial), self._first_revision)
            output.add_rows("aggregates", rows)
            if rows or window.traffic:
                result.summaries.append((start_ms, window.build_summary(rows)))
            window.is_scheduled, window.published_ms = False, now_ms
            self._windows.put(name, window)
            self._event_time_timers.schedule(now_ms + self._allowed_lateness_ms, name)
        elif (
            watermarks.event_time_ms >= window.published_ms + self._allowed_lateness_ms
            and not window.has_pending_rows()
        ):
            self._windows.put(name, WindowState(is_closed=True))
