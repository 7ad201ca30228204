"""Runs the alert studies, and prints each one's results as a Markdown table."""

import argparse
from random import Random

from benchmarks.studies.alerts import canary, drift, intervals, plans, resolution, rollout_steps

# Each study's function, and its multiple of --runs, which is lower if a run is expensive.
STUDIES = {
    "false-alarms": (canary.report_false_alarms, 1),
    "delays": (canary.report_detection_delays, 1),
    "steps": (rollout_steps.report_false_alarms, 1),
    "resolving": (resolution.report_resolution, 0.2),
    "drift": (drift.report_drift, 0.5),
    "coverage": (intervals.report_coverage, 10),
    "calls": (intervals.report_calls_saved, 10),
    "plans": (plans.report_power, 0.5),
}


def main():
    """Run the studies that the command line selects."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.studies.alerts")
    parser.add_argument("--runs", type=int, default=1000, help="some studies use a multiple of it")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=STUDIES)
    args = parser.parse_args()
    if args.runs < 50:
        parser.error("--runs must be 50 or more")
    print("Each figure is followed by its standard error, and by its target if it has one.")
    for name in args.only:
        run_study, multiple = STUDIES[name]
        run_count = round(args.runs * multiple)
        run_study(Random(f"{args.seed}/{name}"), run_count)
        print(f"\n{run_count:,} runs each.")


if __name__ == "__main__":
    main()
