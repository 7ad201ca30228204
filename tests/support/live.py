"""Publishes synthetic traffic to a `Service` in real time, and compares the rows with those of a replay."""

import threading
import time
from collections import Counter
from random import Random

from afterword.clock import now_ms
from afterword.demo.traffic import SyntheticTraffic
from tests.support.command import run_replay
from tests.support.inputs import T0, build_start, get_now_s, write_files
from tests.support.judges import RANDOM_SLICE
from tests.support.rows import filter_outcome_aggregates, get_final_aggregates, index_by_row_id

SETTINGS = {
    "deadline_s": 3,
    "window_s": 2,
    "judge_provider": "tests.support.judges:FlakyProvider",
    "judge_sample_rate": 0.8,
}
_PUBLISH_INTERVAL_S = 0.05
_MAX_OUTCOME_DELAY_MS = 2000
_SENTINEL_RELEASE = "sentinel"
_SCORE_FIELDS = (
    *("score", "passed", "mean_score", "pass_rate", "pass_rate_low", "pass_rate_high"),
    *("status", "effective_n", "weighted_passed", "weighted_score", "sum_my", "sum_yy"),
)


class LiveTraffic:
    """A thread that publishes about 40 activations a second, and their outcomes up to 2 seconds later."""

    def __init__(self, service, seed):
        self.service = service
        self._published_inputs = []
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._publish_until_stopped, args=(seed,), daemon=True)
        self._thread.start()

    def close(self):
        """Stop publishing, and wait for the thread to exit."""
        self._stop_event.set()
        self._thread.join()

    def finish(self):
        """Stop the traffic, wait until every window is final, stop the service and return its rows."""
        self.close()
        self._publish_inputs([build_start(get_now_s(), release=_SENTINEL_RELEASE)])
        self.service.restart_exited()
        self.service.wait_until(_has_final_windows, 120)
        time.sleep(2 * self.service.settings["settle_s"])
        self.service.stop()
        return self.service.read_rows()

    def replay_inputs(self):
        """Return the rows of `afterword replay` on everything that has been published."""
        files = write_files(self.service.directory, self._published_inputs)
        as_of = str(now_ms() + 60_000)
        return run_replay(files, self.service.directory / "out", "--as-of", as_of, **SETTINGS)[0]

    def _publish_until_stopped(self, seed):
        """Publish two activations and the outcomes that are due, every `_PUBLISH_INTERVAL_S`."""
        random = Random(seed)
        activations = SyntheticTraffic(10**7, T0, 1, anomaly_rate=0.05, seed=seed).generate_activations()
        scheduled_outcomes = []
        while not self._stop_event.wait(_PUBLISH_INTERVAL_S):
            time_ms, batch = now_ms(), []
            for events, outcomes in (next(activations), next(activations)):
                for event in events:
                    event.start_ms = time_ms
                batch += events
                scheduled_outcomes += [
                    (time_ms + random.randrange(_MAX_OUTCOME_DELAY_MS), outcome) for outcome in outcomes
                ]
            batch += [
                outcome | {"event_time_ms": time_ms}
                for due_ms, outcome in scheduled_outcomes
                if due_ms <= time_ms
            ]
            scheduled_outcomes = [entry for entry in scheduled_outcomes if entry[0] > time_ms]
            self._publish_inputs(batch)

    def _publish_inputs(self, inputs):
        self._published_inputs += inputs
        self.service.publish(inputs)


def assert_rows_match_replay(rows, replay_rows):
    """Assert that `rows` equal `replay_rows`, apart from duplicates and the random scores of `RANDOM_SLICE`.

    The random scores that were published must be the ones that the aggregates count.
    """
    assert len(replay_rows["joined"]) > 100
    for stream in ("joined", "no_outcome", "verdicts", "judge_errors"):
        actual = _mask_random_scores(index_by_row_id(rows[stream]))
        assert actual == _mask_random_scores(index_by_row_id(replay_rows[stream])), stream
    windows = get_final_aggregates(rows["aggregates"])
    expected_windows = get_final_aggregates(replay_rows["aggregates"])
    assert _mask_random_scores(windows) == _mask_random_scores(expected_windows)

    window_ms = 1000 * SETTINGS["window_s"]
    published_totals, aggregated_totals = Counter(), Counter()
    for verdict in index_by_row_id(rows["verdicts"]).values():
        published_totals[verdict["event_time_ms"] // window_ms * window_ms] += verdict["score"]
    for window in filter_outcome_aggregates(windows.values()):
        aggregated_totals[window["window_start_ms"]] += round(window["judged"] * (window["mean_score"] or 0))
    assert +aggregated_totals == published_totals


def _mask_random_scores(rows_by_key):
    """Return `rows_by_key` with None in every field that depends on a random score."""
    return {
        key: row | dict.fromkeys(_SCORE_FIELDS if row["slice"] in (RANDOM_SLICE, "*") else ())
        for key, row in rows_by_key.items()
    }


def _has_final_windows(rows):
    """Return True if the sentinel activation has expired, and no window has a task pending."""
    if not any(row["release"] == _SENTINEL_RELEASE and row["no_outcome"] for row in rows["aggregates"]):
        return False
    return not any(window["pending"] for window in get_final_aggregates(rows["aggregates"]).values())
