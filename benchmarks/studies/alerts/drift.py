"""False alarms and power of the drift test, for a single release whose true pass rate varies by day."""

from copy import deepcopy

from afterword.alerting.drift import DRIFT_HISTORY_MS, DriftDetector
from afterword.alerting.e_values import ALPHA
from afterword.clock import HOUR_MS
from benchmarks.report import print_row, print_table_header
from benchmarks.studies.alerts.figures import estimate_percentage
from benchmarks.studies.alerts.traffic import (
    COMPARISON_KEY,
    HOUR_COUNT,
    apply_daily_cycle,
    build_statistics,
    compute_relative_volume,
    sample_sessions,
)

_HISTORY_HOURS = DRIFT_HISTORY_MS // HOUR_MS
_END_HOUR = _HISTORY_HOURS + HOUR_COUNT


def report_drift(rng, run_count):
    """Print the probabilities of a false `drift` alert, and of detecting a drop."""
    print_table_header(
        "Drift in one slice of sessions, %, with daily noise of 1 point. The drop begins on day 14.",
        *("False alarms in 30 days", "89→82 caught"),
    )
    false_alarms, detections = zip(*(_simulate_month(rng) for _ in range(run_count)), strict=True)
    power = estimate_percentage(detected for detected in detections if detected is not None)
    print_row(
        estimate_percentage(false_alarms).format_with_target(maximum=2), power.format_with_target(minimum=88)
    )


def _simulate_month(rng):
    """Return whether the test fires without a drop, and whether it fires with one after the same history.

    The second result is None if the test fired before the drop's onset.
    """
    # Rounded, so that runs share their cached Poisson tables.
    daily_noise = [round(rng.gauss(0, 0.01), 3) for _ in range(_END_HOUR // 24)]
    onset_hour = _HISTORY_HOURS + 14 * 24 + rng.randrange(24)

    def run_until_firing(detector, hours, pass_rate):
        """Add traffic with `pass_rate` to `detector` for `hours`. Return True once it fires."""
        for hour in hours:
            hourly_pass_rate = apply_daily_cycle(pass_rate + daily_noise[hour // 24], hour)
            moments = sample_sessions(rng, 1000 / 24 / 5 * compute_relative_volume(hour), 5, hourly_pass_rate)
            detector.record_history(hour * HOUR_MS, moments)
            if hour >= _HISTORY_HOURS and list(
                detector.process_window(
                    hour * HOUR_MS, HOUR_MS, "r1", COMPARISON_KEY, build_statistics(moments), 1 / ALPHA
                )
            ):
                return True
        return False

    detector = DriftDetector()
    if run_until_firing(detector, range(onset_hour), 0.89):
        return True, None
    is_detected = run_until_firing(deepcopy(detector), range(onset_hour, _END_HOUR), 0.82)
    return run_until_firing(detector, range(onset_hour, _END_HOUR), 0.89), is_detected
