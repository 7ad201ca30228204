"""Simulates the corrected pass rate and the agreement warning: python -m benchmarks.studies.calibration

The judge passes 85% of good turns and fails 90% of bad ones, and the simulated labels are the truth.
"""

from statistics import fmean

import numpy as np

from afterword.analysis.calibration import ConfusionMatrix, compute_calibration, has_agreement_dropped

TRUE_RATE = 0.9
JUDGED_PER_DAY = 7000
RUN_COUNT = 40_000
MONTH_COUNT = 2000
MIN_COVERAGE = 0.94
MAX_WIDTH_AT_700 = 0.033


def compute_judge_rates(sensitivity=0.85):
    """Return the judge's pass rate, and the fraction of good turns among its passes and its failures."""
    rate = TRUE_RATE * sensitivity + (1 - TRUE_RATE) * 0.1
    return rate, TRUE_RATE * sensitivity / rate, TRUE_RATE * (1 - sensitivity) / (1 - rate)


def simulate_day(random, label_count, sensitivity=0.85):
    """Return the four confusion counts of `label_count` stratified labels, and the judge's pass count."""
    rate, confirm_rate, overturn_rate = compute_judge_rates(sensitivity)
    stratum_size = label_count // 2
    confirmed, overturned = random.binomial(stratum_size, [confirm_rate, overturn_rate])
    return np.array(
        [
            confirmed,
            stratum_size - confirmed,
            overturned,
            stratum_size - overturned,
            random.binomial(JUDGED_PER_DAY, rate),
        ]
    )


def calibrate_days(*samples):
    """Return the calibration of the pooled `samples` from `simulate_day`."""
    both_pass, judge_only_pass, human_only_pass, both_fail, pass_count = sum(samples).tolist()
    matrix = ConfusionMatrix(
        both_pass=both_pass,
        judge_only_pass=judge_only_pass,
        human_only_pass=human_only_pass,
        both_fail=both_fail,
    )
    return compute_calibration(
        matrix, pass_count / (JUDGED_PER_DAY * len(samples)), JUDGED_PER_DAY * len(samples)
    )


def simulate_warning(random, label_count, day_count, sensitivity=0.85):
    """Return True if the warning fires on any of `day_count` days, each compared with its previous week."""
    samples = [simulate_day(random, label_count) for _ in range(7)] + [
        simulate_day(random, label_count, sensitivity) for _ in range(day_count)
    ]
    return any(
        has_agreement_dropped(calibrate_days(*samples[day : day + 7]), calibrate_days(samples[day + 7]))
        for day in range(day_count)
    )


def main():
    """Print the coverage, interval widths and warning rates. Exits with an error if a target is missed."""
    random, missed_target = np.random.default_rng(0), False
    for label_count in (50, 100, 350, 700):
        runs = [calibrate_days(simulate_day(random, label_count)) for _ in range(RUN_COUNT)]
        coverage = fmean(run.corrected_low <= TRUE_RATE <= run.corrected_high for run in runs)
        width = fmean(run.corrected_high - run.corrected_low for run in runs)
        missed_target |= coverage < MIN_COVERAGE or (label_count == 700 and width > MAX_WIDTH_AT_700)
        print(f"{label_count} labels: coverage {coverage:.1%}, width {100 * width:.2f} points")
    for label_count in (50, 100):
        false_warning_rate = fmean(simulate_warning(random, label_count, 30) for _ in range(MONTH_COUNT))
        print(f"{label_count} labels a day: a false warning in {false_warning_rate:.1%} of months")
        for sensitivity in (0.7, 0.6):
            detection_rate = fmean(
                simulate_warning(random, label_count, 1, sensitivity) for _ in range(MONTH_COUNT)
            )
            print(f"  sensitivity drops to {sensitivity:.0%}: {detection_rate:.0%} on the first day")
    if missed_target:
        raise SystemExit("The corrected rate missed a target.")


if __name__ == "__main__":
    main()
