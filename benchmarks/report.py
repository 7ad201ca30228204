"""Prints the results and the targets, as Markdown tables that can be pasted into the docs.

Throughout, `cases` maps each case's name to its measurements, in increasing order of size.
"""

import os
import platform
import re
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.meter import compute_marginal_cpu_s, get_floor_rate_history

_MAX_GROWTH = 12
# Unless the middle size costs this multiple of the smallest, the time net of start-up is mostly noise.
_MIN_START_UP_MULTIPLE = 1.5
_MEASUREMENT_COLUMNS = {
    "CPU-s": "cpu_s",
    "Wall s": "wall_s",
    "Peak MB": "peak_mb",
    "State MB": "state_mb",
    "Times the floor": "floor_multiple",
}


def print_row(*cells):
    """Print `cells` as a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_table_header(title, *column_names):
    """Print `title`, and the header of a Markdown table with `column_names`."""
    print(f"\n{title}\n")
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def print_results(cases, seed, duration_s):
    """Print a description of the machine, and a row for each of `cases`."""
    model_match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor, floor_rates = model_match[1] if model_match else platform.machine(), get_floor_rate_history()
    print_table_header(
        f"## Results\n\nSeed {seed} took {duration_s / 60:.0f} minutes on {os.cpu_count()} cores of "
        f"{processor}, with CPython {platform.python_version()}.\n"
        f"The decode floor's median was {median(floor_rates):,.0f} events a CPU-second, "
        f"and it ranged from {min(floor_rates):,.0f} to {max(floor_rates):,.0f}.",
        *("Case", "Sizes", *_MEASUREMENT_COLUMNS, "Growth (net)", "At the largest size"),
    )
    for case_name, measurements in cases.items():
        largest = measurements[-1]
        sizes = " / ".join(_format_size(measurement.size) for measurement in measurements)
        cells = (_format_cell(measurements, attribute) for attribute in _MEASUREMENT_COLUMNS.values())
        growth = f"{_compute_growth(measurements):.1f}" if len(measurements) > 1 else ""
        if net_growth := _compute_net_growth(measurements):
            growth += f" ({net_growth:.1f})"
        print_row(case_name, f"{sizes} {largest.unit}" if largest.unit else "", *cells, growth, largest.note)


def print_targets(cases, scale):
    """Print whether each target is met, missed or not measured by `cases`."""
    caveat = f"\n\nThe sizes are {scale:g} times those for which the targets are set." if scale != 1 else ""
    print_table_header(f"## Targets{caveat}", "Target", "Result", "Measured")
    for description, check_target in _TARGETS.items():
        try:
            is_met, measured = check_target(dict(cases))
        except KeyError:
            print_row(description, "Not measured", "")
        else:
            print_row(description, "Met" if is_met else "**Missed**", measured)


def _check_replay_throughput(cases):
    """Check the CPU time per event of `replay` on the standard workload."""
    floor_multiple = cases["`replay`, traces"][1].floor_multiple
    return floor_multiple <= 8, f"1/{floor_multiple:.1f}"


def _check_run_throughput(cases):
    """Check the CPU time per event of `run` on the standard workload."""
    floor_multiple = cases["`run`, a backlog"][-1].floor_multiple
    return floor_multiple <= 16, f"1/{floor_multiple:.1f}"


def _check_speedup(cases):
    """Check the speedup of `replay` on two processes."""
    speedup = cases["`replay`, two processes"][-1].figures["speedup"]
    return speedup >= 1.6, f"{speedup:.2f} times"


def _check_judge_overhead(cases):
    """Check the marginal CPU time of a judge call against that of a bare SDK call."""
    judge_s, bare_s = (
        compute_marginal_cpu_s(cases[case_name][0], cases[case_name][-1])
        for case_name in ("Judge calls", "Bare SDK calls")
    )
    return (
        judge_s <= 1.5 * bare_s,
        f"{judge_s / bare_s:.2f} times, {1000 * judge_s:.2f} ms against {1000 * bare_s:.2f}",
    )


def _check_linear_growth(cases):
    """Check the growth of every case of Afterword's own that has several sizes."""
    case_names = [name for name in cases if len(cases[name]) > 1 and name != "Bare SDK calls"]
    if not case_names:
        raise KeyError("no case has several sizes")
    growths = {name: _compute_growth(cases[name]) for name in case_names}
    net_growths = {name: _compute_net_growth(cases[name]) for name in case_names}
    worst_name = max(growths, key=growths.get)
    measured = f"The maximum of {len(case_names)} cases is " + "; ".join(
        f"{growth:.1f} ({name})"
        for name, growth in growths.items()
        if name == worst_name or growth > _MAX_GROWTH
    )
    if excesses := [f"{growth:.1f} ({name})" for name, growth in net_growths.items() if growth > _MAX_GROWTH]:
        measured += f". Net of start-up, these exceed the target: {'; '.join(excesses)}"
    if unknown_count := sum(not growth for growth in net_growths.values()):
        measured += f". In {unknown_count}, fixed costs are too large a share to estimate net growth"
    return growths[worst_name] <= _MAX_GROWTH, measured


def _check_fixed_costs(cases):
    """Check the CPU usage of an idle service, and the latency of `--help`."""
    cores = max(measurement.figures["cores"] for measurement in cases["`run`, idle"])
    help_s = cases["`--help`"][0].wall_s
    return cores < 0.08 and help_s <= 0.3, f"{cores:.1%} and {help_s:.2f} s"


# A check returns whether its target is met, and the measured value. It raises KeyError if a case is missing.
_TARGETS = {
    "`replay` reaches 1/8 of the decode floor on the standard workload": _check_replay_throughput,
    "`run` reaches 1/16 of it": _check_run_throughput,
    "Two processes give `replay` 1.6 times the throughput of one": _check_speedup,
    "A judge call costs at most 1.5 times the CPU of a bare SDK call": _check_judge_overhead,
    "Ten times the input costs at most twelve times the time": _check_linear_growth,
    "An idle service uses under 8% of a core, and `--help` answers within 0.3 s": _check_fixed_costs,
}


def _compute_growth(measurements):
    """Return the largest size's time over the middle size's, by CPU or wall clock, whichever is higher."""
    _, middle, largest = measurements
    time_ratio = max(largest.cpu_s / middle.cpu_s, largest.wall_s / middle.wall_s)
    return time_ratio * largest.floor_rate / middle.floor_rate


def _compute_net_growth(measurements):
    """Return the growth in CPU time net of start-up, or 0 if `measurements` can't determine it."""
    if len(measurements) < 3:
        return 0
    smallest, middle, largest = (
        replace(measurement, cpu_s=measurement.cpu_s * measurement.floor_rate) for measurement in measurements
    )
    if middle.cpu_s < _MIN_START_UP_MULTIPLE * smallest.cpu_s:
        return 0
    start_up_cost = smallest.cpu_s - smallest.size * compute_marginal_cpu_s(smallest, middle)
    return (largest.cpu_s - start_up_cost) / (middle.cpu_s - start_up_cost)


def _format_cell(measurements, attribute):
    """Return the `attribute` of each of `measurements` as one cell, which is empty if all are 0."""
    values = [getattr(measurement, attribute) for measurement in measurements]
    return " / ".join(f"{value:,.{(value < 1) + (value < 20)}f}" for value in values) if any(values) else ""


def _format_size(size):
    """Return `size` with the suffix k or M, where one applies."""
    return f"{size / 1e6:g}M" if size >= 1e6 else f"{size / 1e3:g}k" if size >= 1e3 else str(size)
