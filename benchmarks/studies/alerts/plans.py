"""The power of the regression test at the sample size that `afterword plan` recommends."""

from afterword.alerting.canary import TwoSampleTest
from afterword.alerting.sample_size import POWER, DetectionGoal, compute_required_sessions_per_day
from benchmarks.report import print_row, print_table_header
from benchmarks.studies.alerts.canary import run_until_significant
from benchmarks.studies.alerts.figures import estimate_percentage
from benchmarks.studies.alerts.traffic import Rollout

_CORRELATED_SESSIONS = {"turns_per_session": 5, "correlation": 0.3}

GOALS = {
    "89→82 in 1 day, 50%, K = 1": DetectionGoal(
        pass_rate=0.89, drop=0.07, days=1, canary_share=0.5, series_count=1
    ),
    "90→85 in 3 days, 10%, K = 10": DetectionGoal(
        pass_rate=0.9, drop=0.05, days=3, canary_share=0.1, series_count=10
    ),
    "92→89 in 7 days, 50%, K = 10": DetectionGoal(
        pass_rate=0.92, drop=0.03, days=7, canary_share=0.5, series_count=10
    ),
    "90→70 in 7 days, 5%, K = 40": DetectionGoal(
        pass_rate=0.9, drop=0.2, days=7, canary_share=0.05, series_count=40
    ),
    "99→98 in 2 days, 25%, K = 10": DetectionGoal(
        pass_rate=0.99, drop=0.01, days=2, canary_share=0.25, series_count=10
    ),
    "90→85 in 3 days, 50%, K = 10, sessions": DetectionGoal(
        pass_rate=0.9, drop=0.05, days=3, canary_share=0.5, series_count=10, **_CORRELATED_SESSIONS
    ),
    "89→79 in 7 days, 10%, K = 10, sessions": DetectionGoal(
        pass_rate=0.89, drop=0.1, days=7, canary_share=0.1, series_count=10, **_CORRELATED_SESSIONS
    ),
}


def estimate_power(rng, goal, run_count):
    """Return the percentage of `run_count` runs in which the planned sample meets `goal`."""
    rollout = Rollout(
        baseline_pass_rate=goal.pass_rate,
        canary_pass_rate=goal.pass_rate - goal.drop,
        shares=((0, goal.canary_share),),
        turns_per_session=goal.turns_per_session,
        turns_per_day=compute_required_sessions_per_day(goal) * goal.turns_per_session,
    )
    end_hour = round(24 * goal.days)
    return estimate_percentage(
        run_until_significant(TwoSampleTest(), rollout.generate_hours(rng, 0, end_hour), goal.series_count)
        for _ in range(run_count)
    )


def report_power(rng, run_count):
    """Print the planned judge calls and the simulated power for each of `GOALS`."""
    print_table_header(
        "Drops seen in time at the planned sample, %.", "Drop, canary's share", "Calls a day", "Seen"
    )
    for name, goal in GOALS.items():
        calls_per_day = compute_required_sessions_per_day(goal) * goal.turns_per_session
        power = estimate_power(rng, goal, run_count)
        print_row(name, f"{calls_per_day:,.0f}", power.format_with_target(minimum=round(100 * POWER)))
