"""False alarms when the canary's share changes in mid-window, just as an incident affects both releases."""

from afterword.alerting.canary import TwoSampleTest
from afterword.clock import HOUR_MS
from afterword.scoring.statistics import SLOTS_PER_WINDOW, SeriesStatistics
from benchmarks.report import print_row, print_table_header
from benchmarks.studies.alerts.canary import is_significant, run_until_significant
from benchmarks.studies.alerts.figures import estimate_percentage
from benchmarks.studies.alerts.traffic import Rollout, build_statistics, sample_sessions

_WARM_UP_HOURS = 3
_SHARE_BEFORE, _PASS_RATE_BEFORE = 0.05, 0.89
_SHARE_AFTER, _PASS_RATE_AFTER = 0.5, 0.5


def report_false_alarms(rng, run_count):
    """Print the probability of a false alarm at a rollout step, with and without splitting the window."""
    print_table_header(
        "False alarms, %, in the window in which the canary's share goes from 5% to 50% and both releases "
        "fall from 89% to 50%. The step is in the middle of a slot, where it is hardest to split off.",
        *("Judged turns a day", "Afterword", "If the window were not split"),
    )
    for turns_per_day in (1000, 10_000, 100_000, 1_000_000):
        results = zip(*(_simulate_step(rng, turns_per_day) for _ in range(run_count)), strict=True)
        split, unsplit = map(estimate_percentage, results)
        print_row(f"{turns_per_day:,}", split.format_with_target(maximum=5), unsplit)


def _simulate_step(rng, turns_per_day):
    """Yield whether the window with the step fires the test, first with its slots and then without them."""
    arms = SeriesStatistics(), SeriesStatistics()
    sessions_per_half_slot = turns_per_day / 24 / SLOTS_PER_WINDOW / 2
    step_index = 2 * rng.randrange(SLOTS_PER_WINDOW) + 1
    for half_slot in range(2 * SLOTS_PER_WINDOW):
        share, pass_rate = (
            (_SHARE_BEFORE, _PASS_RATE_BEFORE) if half_slot < step_index else (_SHARE_AFTER, _PASS_RATE_AFTER)
        )
        for arm, arm_share in zip(arms, (share, 1 - share), strict=True):
            moments = sample_sessions(rng, sessions_per_half_slot * arm_share, 1, pass_rate)
            arm.add_moments(1.0, half_slot // 2, moments)
    rollout = Rollout(shares=((0, _SHARE_BEFORE),), turns_per_day=turns_per_day)
    warm_up_hours = list(rollout.generate_hours(rng, end_hour=_WARM_UP_HOURS))
    for candidate, baseline in (arms, [build_statistics(arm.sum_strata()) for arm in arms]):
        test = TwoSampleTest()
        fired_in_warm_up = run_until_significant(test, warm_up_hours)
        test.add_window(_WARM_UP_HOURS * HOUR_MS, HOUR_MS, candidate, baseline)
        yield not fired_in_warm_up and is_significant(test)
