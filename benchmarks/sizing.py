"""Estimates the resources of a deployment, from the `live`, `state` and `judge` benchmarks."""

from functools import partial

from benchmarks.meter import compute_marginal_cpu_s
from benchmarks.report import print_row, print_table_header

DAILY_ACTIVATION_COUNTS = 200_000, 10_000_000, 100_000_000

_DEADLINE_DAYS = 7


def print_sizing(cases):
    """Print the sizing table, unless `cases` lacks a measurement that it needs."""
    if not {"`run`, live", "`run`, idle", "Judge calls", "Bare SDK calls"} <= cases.keys():
        return
    live_runs, idle_run, judge_runs = cases["`run`, live"], cases["`run`, idle"][-1], cases["Judge calls"]
    activation_bytes, call_figures = idle_run.figures["bytes"], judge_runs[-1].figures
    call_cpu_s = compute_marginal_cpu_s(judge_runs[0], judge_runs[-1])
    estimate_cores = partial(_estimate_cores, idle_cores=live_runs[0].figures["cores"])
    marginal_cores = estimate_cores(live_runs[-1]) - estimate_cores(live_runs[0])
    activation_cpu_s = 86_400 * marginal_cores / (live_runs[-1].size - live_runs[0].size)

    print_table_header("## Sizing", "Activations a day", *(f"{run.size:,}" for run in live_runs), "How")
    print_row(
        "Cores, with the offline judge",
        *(f"{estimate_cores(run):.2f}{_format_caveat(run)}" for run in live_runs),
        "Measured",
    )
    print_row(
        "Memory, MB",
        *(f"{run.peak_mb:,.0f}" for run in live_runs),
        "Measured, with seconds of traffic waiting",
    )
    print_row(
        f"Disk for a deadline of {_DEADLINE_DAYS} days, GB",
        *(f"{run.size * _DEADLINE_DAYS * activation_bytes / 1e9:,.1f}" for run in live_runs),
        f"Extrapolated from {idle_run.size:,} waiting",
    )
    for sample_rate in (0.01, 1):
        print_row(
            f"More cores, to have Claude judge {sample_rate:.0%}",
            *(f"{run.size * sample_rate * call_cpu_s / 86_400:.3f}" for run in live_runs),
            f"Extrapolated from {judge_runs[-1].size:,} calls",
        )
        print_row(
            f"USD a day, to have Claude judge {sample_rate:.0%}",
            *(f"{run.size * sample_rate * call_figures['usd']:,.2f}" for run in live_runs),
            "Extrapolated from estimated tokens",
        )
    print(
        f"\nUnder `run`, one more activation takes {1e6 * activation_cpu_s:,.0f} µs of CPU, "
        f"and {activation_bytes:,.0f} bytes of disk while it waits.\n"
        f"To judge a turn of 2 KB takes {1000 * call_cpu_s:.1f} ms of CPU, and about "
        f"{call_figures['input_tokens']:,.0f} tokens in and {call_figures['output_tokens']} out.\n"
        f"That is ${call_figures['usd']:.5f} at the default model's list price."
    )


def _estimate_cores(live_run, idle_cores):
    """Return the cores that `live_run` used, extrapolated to the full input rate if it fell behind."""
    cores, rate_fraction = live_run.figures["cores"], live_run.figures["rate_fraction"]
    return idle_cores + (cores - idle_cores) / rate_fraction if 0 < rate_fraction < 1 else cores


def _format_caveat(live_run):
    """Return a note that the cores of `live_run` are extrapolated, or "" if they are measured."""
    rate_fraction = live_run.figures["rate_fraction"]
    return f" (extrapolated from {rate_fraction:.0%} of the rate)" if 0 < rate_fraction < 1 else ""
