"""Builders and harnesses that run synthetic windows through aggregation and alerting."""

from afterword.aggregation.rows import WindowMetadata
from afterword.aggregation.window import WindowState
from afterword.alerting.evaluator import AlertEvaluator
from afterword.clock import HOUR_MS
from afterword.model.output import OutputBatch
from afterword.model.series import Scorer, SeriesKey
from afterword.scoring.counts import CountDelta, TrafficCount
from afterword.scoring.statistics import SeriesStatistics, SessionMoments
from afterword.state.store import StateStore, WriteSet
from tests.support.inputs import T0

SCORER = Scorer("response", "v1", "model")


def build_moments(session_count, failed):
    """Return the moments of `session_count` single-turn sessions, of which `failed` failed."""
    return SessionMoments(
        session_count=session_count,
        rate_sum=failed,
        rate_square_sum=failed,
        judged=session_count,
        failed=failed,
    )


def build_series(release, slice="all", scenario="", scorer=SCORER):
    """Return a series key of the agent `agent`."""
    return SeriesKey(agent_id="agent", release=release, slice=slice, scenario=scenario, scorer=scorer)


def build_count_deltas(start_ms, series, verdict_count, error_count=0):
    """Return the deltas of sampled rows, of which `verdict_count` pass and `error_count` get no score."""
    row_counts = {"drawn": verdict_count + error_count, "passed": verdict_count, "error": error_count}
    return [
        CountDelta(
            row_count=row_count,
            window_start_ms=start_ms,
            series=series,
            result=result,
            is_reclassification=result != "drawn",
            weight=1,
        )
        for result, row_count in row_counts.items()
    ]


def build_traffic(start_ms, activation_count, release, slice="all"):
    """Return the count of `activation_count` activations in the window at `start_ms`."""
    return TrafficCount(
        activation_count=activation_count, window_start_ms=start_ms, release=release, slice=slice
    )


class EvaluatorHarness:
    """Passes consecutive one-hour windows to an `AlertEvaluator`, and collects its transitions."""

    def __init__(self, configured_baseline=""):
        self.evaluator = AlertEvaluator()
        self.transitions = []
        self.start_ms = T0
        self._configured_baseline = configured_baseline

    def run_hours(self, hour_count, arms, scorer=SCORER, error_count=0):
        """Run `hour_count` equal windows. `arms` maps a release, or a release and a slice, to its moments."""
        for _ in range(hour_count):
            start_ms, end_ms = self.start_ms, self.start_ms + HOUR_MS
            window, statistics = WindowState(), {}
            for arm, moments in arms.items():
                release, slice = arm if isinstance(arm, tuple) else (arm, "all")
                series = build_series(release, slice, scorer=scorer)
                statistics[series] = SeriesStatistics({(1.0, 0): moments}, ["trace"])
                for delta in build_count_deltas(start_ms, series, moments.judged, error_count):
                    window.apply_delta(delta)
                window.add_traffic(build_traffic(start_ms, moments.judged + error_count, release, slice))
            summary = window.build_summary(window.publish_changes(WindowMetadata(start_ms, end_ms, False), 0))
            self.transitions += self.evaluator.process_judge_errors(start_ms, summary)
            self.transitions += self.evaluator.process_traffic(start_ms, end_ms, summary)
            self.transitions += self.evaluator.process_statistics(
                start_ms, HOUR_MS, statistics, self._configured_baseline
            )
            self.start_ms = end_ms
        return self

    def list_states(self):
        """Return the alert name and the new state of each transition so far."""
        return [(transition.alert, transition.state) for transition in self.transitions]

    def get_status_code(self, release):
        """Return the current `standing` of `release`."""
        return self.evaluator.compute_release_statuses()[release].standing


class OperatorHarness:
    """Runs the operator that `create_operator(store, clock)` returns, and acts as its clock."""

    def __init__(self, database, operator_name, create_operator):
        self.time_ms = T0
        self._database = database
        self._operator_name = operator_name
        self._create_operator = create_operator
        self._write_set = WriteSet()
        self.restart()

    def now_ms(self):
        return self.time_ms

    def restart(self):
        """Replace the operator with one that has only the committed state."""
        self._store = StateStore(self._database, self._operator_name, self._write_set)
        self._operator = self._create_operator(self._store, self)

    def run_epoch(self, time_ms, payloads, watermarks):
        """Call the operator at the processing time `time_ms`, commit, and return its result and output."""
        self.time_ms, output = time_ms, OutputBatch()
        result = self._operator.process(payloads, watermarks, output)
        self._write_set = self._store.prepare_commit()
        self._store.commit(self._write_set)
        return result, output
