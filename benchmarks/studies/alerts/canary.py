"""False alarms and detection delays of the regression test, and of z tests that are repeated hourly."""

from copy import deepcopy
from math import inf

from afterword.alerting.canary import TwoSampleTest
from afterword.alerting.e_values import ALPHA, Arms
from afterword.alerting.sequential import CusumState
from afterword.clock import HOUR_MS
from benchmarks.report import print_row, print_table_header
from benchmarks.studies.alerts.figures import estimate_any_slice, estimate_median, estimate_percentage
from benchmarks.studies.alerts.traffic import HOUR_COUNT, RAMP_SHARES, Rollout, build_statistics

Z_THRESHOLDS = (1.96, 2.5, 3)
SLICE_COUNT = 10
LATE_HOURS = range(14 * 24, HOUR_COUNT)

NULL_ROLLOUTS = {
    "50/50": Rollout(),
    "Ramp": Rollout(shares=RAMP_SHARES),
    "Ramp, and both fall 3 points": Rollout(shares=RAMP_SHARES, shared_drop=0.03),
    "Ramp, sessions": Rollout(shares=RAMP_SHARES, turns_per_session=5),
}
# Each rollout with its target for the median number of turns until detection.
REGRESSED_ROLLOUTS = {
    "89→82": (Rollout(0.89, 0.82), 800),
    "92→89": (Rollout(0.92, 0.89), 2900),
    "89→82, late": (Rollout(0.89, 0.82, LATE_HOURS), 1950),
    "89→82, sessions": (Rollout(0.89, 0.82, turns_per_session=5), 2600),
    "92→89, sessions": (Rollout(0.92, 0.89, turns_per_session=5), 8200),
    "89→82, late, sessions": (Rollout(0.89, 0.82, LATE_HOURS, turns_per_session=5), 4900),
}

_BRANCH_COUNT = 10
_Z_COLUMNS = [f"z > {threshold}" for threshold in Z_THRESHOLDS]


def is_significant(test, series_count=1):
    """Return True if `test` has reached the threshold for `series_count` series."""
    return test.sequential_test.get_next_state(series_count / ALPHA) == "firing"


def run_until_significant(test, hours, series_count=1):
    """Add each (hour, candidate, baseline) in `hours` to `test`. Return True once it is significant."""
    for hour, candidate, baseline in hours:
        test.add_window(hour * HOUR_MS, HOUR_MS, build_statistics(candidate), build_statistics(baseline))
        if is_significant(test, series_count):
            return True
    return False


def update_z_score(totals, candidate, baseline):
    """Add an hour to `totals`, and return their z statistic, or 0 until each arm has 100 turns."""
    totals.add_window(0, 0, Arms(candidate, baseline))
    has_enough_turns = min(totals.candidate.judged, totals.baseline.judged) >= 100
    return (totals.compute_z_score() or 0) if has_enough_turns else 0


def report_false_alarms(rng, run_count):
    """Print each test's probability of a false alarm in 30 days between equal releases."""
    print_table_header(
        f"False alarms in 30 days, %, with 1 / {SLICE_COUNT} slices. Slices are independent, so the second "
        f"figure is 1 - (1 - p)^{SLICE_COUNT}, with p from one slice at the threshold for K = {SLICE_COUNT}.",
        *("Traffic", "Afterword", *_Z_COLUMNS),
    )
    for name, rollout in NULL_ROLLOUTS.items():
        results = (_simulate_null_month(rng, rollout) for _ in range(run_count))
        fired, high_threshold_probabilities, max_z_scores = zip(*results, strict=True)
        figures = (
            estimate_percentage(fired),
            estimate_any_slice(SLICE_COUNT, estimate_percentage(high_threshold_probabilities)),
        )
        z_figures = [estimate_percentage(z > threshold for z in max_z_scores) for threshold in Z_THRESHOLDS]
        print_row(
            name,
            " / ".join(figure.format_with_target(maximum=5) for figure in figures),
            *(f"{figure} / {estimate_any_slice(SLICE_COUNT, figure)}" for figure in z_figures),
        )


def _simulate_null_month(rng, rollout):
    """Return whether the test fires at K = 1, the probability that it does at `SLICE_COUNT`, and the max z.

    The higher threshold is reached too rarely to count directly, so a run branches at the lower threshold.
    """
    test, totals = TwoSampleTest(), CusumState()
    has_fired, high_threshold_probability, max_z_score = False, 0.0, 0
    for hour, candidate, baseline in rollout.generate_hours(rng):
        max_z_score = max(max_z_score, update_z_score(totals, candidate, baseline))
        if not has_fired and (has_fired := run_until_significant(test, [(hour, candidate, baseline)])):
            branches = (
                is_significant(test, SLICE_COUNT)
                or run_until_significant(deepcopy(test), rollout.generate_hours(rng, hour + 1), SLICE_COUNT)
                for _ in range(_BRANCH_COUNT)
            )
            high_threshold_probability = sum(branches) / _BRANCH_COUNT
    return has_fired, high_threshold_probability, max_z_score


def report_detection_delays(rng, run_count):
    """Print each test's median number of judged turns from a drop to its alert."""
    print_table_header(
        "Median judged turns from a drop to its alarm, at 50/50 and K = 1. A late drop begins on day 14, "
        "and a rule that has fired before then is left out of that run.",
        *("Drop", "Afterword", *_Z_COLUMNS),
    )
    for name, (rollout, target) in REGRESSED_ROLLOUTS.items():
        delays_by_test = zip(*(_simulate_delays(rng, rollout) for _ in range(run_count)), strict=True)
        figure, *z_figures = (estimate_median(filter(None, delays)) for delays in delays_by_test)
        print_row(name, figure.format_with_target(maximum=target), *z_figures)


def _simulate_delays(rng, rollout):
    """Return the turns until the regression test and each z test fire, or 0 if one fired before the drop."""
    test, totals = TwoSampleTest(), CusumState()
    turn_count, delays = 0, [inf] * (1 + len(Z_THRESHOLDS))
    for hour, candidate, baseline in rollout.generate_hours(rng):
        turn_count += (candidate.judged + baseline.judged) * (hour in rollout.regressed_hours)
        z_score = update_z_score(totals, candidate, baseline)
        firing = (
            delays[0] == inf and run_until_significant(test, [(hour, candidate, baseline)]),
            *(z_score > threshold for threshold in Z_THRESHOLDS),
        )
        if any(firing):
            delays = [
                min(delay, turn_count) if is_firing else delay
                for delay, is_firing in zip(delays, firing, strict=True)
            ]
            if inf not in delays:
                break
    return delays
