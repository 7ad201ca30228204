"""How often an alert resolves while its regression persists, and how soon it resolves after a fix."""

from dataclasses import replace
from itertools import islice
from math import inf

from afterword.alerting.canary import ReleaseComparison
from afterword.clock import HOUR_MS
from benchmarks.report import print_row, print_table_header
from benchmarks.studies.alerts.figures import estimate_median, estimate_percentage
from benchmarks.studies.alerts.traffic import COMPARISON_KEY, Rollout, build_statistics

REGRESSED_ROLLOUTS = {
    "89→82": Rollout(0.89, 0.82),
    "92→89": Rollout(0.92, 0.89),
    "89→82, sessions": Rollout(0.89, 0.82, turns_per_session=5),
}

_FIX_HOUR = 7 * 24


def report_resolution(rng, run_count):
    """Print the probability of a false resolution, and the median delay of a correct one."""
    print_table_header(
        "Alerts that resolve, at 50/50 and K = 1.",
        *("Drop", "Within 30 days while it persists, %", "Median hours after it is fixed on day 7"),
    )
    for name, rollout in REGRESSED_ROLLOUTS.items():
        false_resolutions = [_simulate_first_alert(rng, rollout)[1] < inf for _ in range(run_count)]
        fixed_rollout = replace(rollout, regressed_hours=range(_FIX_HOUR))
        alerts = [_simulate_first_alert(rng, fixed_rollout) for _ in range(run_count)]
        delays = [resolved - _FIX_HOUR for fired, resolved in alerts if fired < _FIX_HOUR <= resolved]
        print_row(name, estimate_percentage(false_resolutions), estimate_median(delays))


def _simulate_first_alert(rng, rollout):
    """Return the hours at which the first alert fires and resolves, each infinite if it never does."""
    comparison = ReleaseComparison("new", "old", frozenset([COMPARISON_KEY]))
    transition_hours = (
        hour + 1
        for hour, candidate, baseline in rollout.generate_hours(rng)
        for _ in comparison.process_window(
            (hour + 1) * HOUR_MS,
            HOUR_MS,
            {COMPARISON_KEY: build_statistics(candidate)},
            {COMPARISON_KEY: build_statistics(baseline)},
        )
    )
    return [*islice(transition_hours, 2), inf, inf][:2]
