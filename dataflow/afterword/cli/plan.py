"""The `plan` command: prints the sampling rates that detect a drop in time, and their cost."""

import shlex
from math import ceil, inf, nan
from typing import Final

from msgspec import Struct
from msgspec.structs import replace
from rich.console import Console
from rich.table import Table

from afterword.aggregation.cardinality import MAX_TRACKED_KEYS
from afterword.alerting.e_values import ALPHA
from afterword.alerting.sample_size import POWER, DetectionGoal, SamplingPlan, plan_sampling
from afterword.errors import AfterwordError
from afterword.model.prices import get_list_price
from afterword.scoring.sessions import MAX_SESSION_ROWS

_MAX_TURNS_PER_DAY: Final = 1e12
_MAX_TOKENS: Final = 1_000_000
_MAX_PRINTED_DAYS: Final = 365
# Allows for traffic peaks, and for the `outcome` rubric, which is sampled at the same rates.
_BUDGET_HEADROOM: Final = 3

type _PlansBySlice = dict[str, SamplingPlan]


class PlanOptions(Struct, frozen=True):
    """The command-line options of `plan`."""

    traffic: str
    pass_rate: float
    drop: float
    """In percentage points."""
    days: float
    canary_share: float
    turns_per_session: float
    correlation: float
    scorers: int
    input_tokens: int
    output_tokens: int
    model: str

    def __post_init__(self) -> None:
        """Raise `AfterwordError` if a numeric option is out of range."""
        for name, minimum, maximum in (
            ("pass_rate", 0.01, 0.9999),
            ("drop", 0.01, round(100 * self.pass_rate, 6)),
            ("days", 0.05, 30),
            ("canary_share", 0.001, 0.98),
            ("turns_per_session", 1, MAX_SESSION_ROWS),
            ("correlation", 0, 1),
            ("scorers", 1, MAX_TRACKED_KEYS),
            ("input_tokens", 1, _MAX_TOKENS),
            ("output_tokens", 1, _MAX_TOKENS),
        ):
            if not minimum <= (value := getattr(self, name)) <= maximum:
                option = name.replace("_", "-")
                raise AfterwordError(f"--{option} must be from {minimum:,} to {maximum:,}, not {value:g}")


def print_sampling_plan(options: PlanOptions) -> None:
    """Print each slice's sampling rate and cost for `options`, and the settings that apply them.

    Raises `AfterwordError` if an option is invalid, or if no sample can detect the drop.
    """
    turns_by_slice, turns_per_session = _parse_traffic(options.traffic), options.turns_per_session
    if not (price := get_list_price(options.model)):
        raise AfterwordError(f"--model {options.model} has no list price: name a model with a similar price")
    call_cost_usd = price.compute_cost_usd(options.input_tokens, options.output_tokens)
    goal = DetectionGoal(
        pass_rate=options.pass_rate,
        drop=options.drop / 100,
        days=options.days,
        canary_share=options.canary_share,
        series_count=len(turns_by_slice) * options.scorers,
    )
    all_turns_goal = replace(goal, turns_per_session=turns_per_session, correlation=options.correlation)
    sessions_by_slice = {slice: turns / turns_per_session for slice, turns in turns_by_slice.items()}
    all_turns_plans = _plan_slices(all_turns_goal, sessions_by_slice)
    one_turn_plans = _plan_slices(goal, sessions_by_slice)
    if all(plan.days_to_detect == inf for plan in all_turns_plans.values()):
        raise AfterwordError(
            f"--drop {options.drop:g} is too small to detect at this pass rate: plan for a larger drop"
        )

    print(
        f"To see {100 * goal.pass_rate:g}% drop to {100 * goal.pass_rate - options.drop:g}% within "
        f"{_format_days(goal.days)}, {POWER:.0%} of the time, on a canary with "
        f"{100 * goal.canary_share:g}% of the traffic.\n"
        f"An alert fires at {goal.series_count / ALPHA:,.0f}, for K = {goal.series_count:,}. "
        f"A call to {options.model} costs ${call_cost_usd:.5f}."
    )
    _print_plan_table("Judging all turns", all_turns_plans, goal, call_cost_usd)
    use_one_turn = False
    if turns_per_session > 1:
        _print_plan_table("Judging one turn of each session", one_turn_plans, goal, call_cost_usd)
        use_one_turn, recommendation = _recommend_one_turn(all_turns_plans, one_turn_plans)
        print(f"\n{recommendation}")

    plans = one_turn_plans if use_one_turn else all_turns_plans
    rates = ",".join(f"{slice}={plan.rate:g}" for slice, plan in plans.items())
    print(f"\nAFTERWORD_JUDGE_SAMPLE_RATES={shlex.quote(rates)}")
    print(f"AFTERWORD_JUDGE_ONE_TURN={str(use_one_turn).lower()}")
    print(f"AFTERWORD_JUDGE_MODEL={shlex.quote(options.model)}")
    print(f"AFTERWORD_JUDGE_DAILY_BUDGET_USD={ceil(_BUDGET_HEADROOM * call_cost_usd * _sum_calls(plans))}")


def _parse_traffic(text: str) -> dict[str, float]:
    """Parse the value of `--traffic` into turns per day by slice, or raise `AfterwordError`."""
    turns_by_slice: dict[str, float] = {}
    for entry in text.split(","):
        slice, _, number = map(str.strip, entry.rpartition("="))
        try:
            turns = float(number)
        except ValueError:
            turns = nan
        if not slice or not 1 <= turns <= _MAX_TURNS_PER_DAY:
            raise AfterwordError(f"--traffic must give turns per day, like billing=2000, not {entry!r}")
        if slice in turns_by_slice:
            raise AfterwordError(f"--traffic names {slice} twice: list each slice once")
        turns_by_slice[slice] = turns
    return turns_by_slice


def _plan_slices(goal: DetectionGoal, sessions_by_slice: dict[str, float]) -> _PlansBySlice:
    """Return the plan for `goal` in each slice, given its sessions per day in `sessions_by_slice`."""
    return {slice: plan_sampling(goal, sessions) for slice, sessions in sessions_by_slice.items()}


def _recommend_one_turn(all_turns_plans: _PlansBySlice, one_turn_plans: _PlansBySlice) -> tuple[bool, str]:
    """Return whether judging one turn per session is cheaper and no slower, and a sentence explaining it."""
    slower_slices = [
        slice
        for slice, plan in all_turns_plans.items()
        if one_turn_plans[slice].days_to_detect > plan.days_to_detect
    ]
    if slower_slices:
        return False, f"Judge all turns: one is slower in {', '.join(slower_slices)}."
    all_turns_calls, one_turn_calls = _sum_calls(all_turns_plans), _sum_calls(one_turn_plans)
    if one_turn_calls < all_turns_calls:
        return True, f"Judge one turn: it takes {all_turns_calls / one_turn_calls:.1f} times fewer calls."
    return False, "Judge all turns: one saves nothing."


def _print_plan_table(title: str, plans: _PlansBySlice, goal: DetectionGoal, call_cost_usd: float) -> None:
    """Print `plans` as a table, followed by a warning for each slice that cannot meet `goal`."""
    table = Table(box=None, pad_edge=False)
    table.add_column(title, overflow="fold")
    for column in ("Rate", "Calls a day", "USD a day"):
        table.add_column(column, justify="right")
    for slice, plan in plans.items():
        calls = plan.calls_per_day
        table.add_row(slice, f"{100 * plan.rate:g}%", f"{calls:,.0f}", f"{call_cost_usd * calls:,.2f}")
    total_calls = _sum_calls(plans)
    table.add_row("Total", "", f"{total_calls:,.0f}", f"{call_cost_usd * total_calls:,.2f}")
    print()
    Console(markup=False, emoji=False, highlight=False).print(table)
    for slice, plan in plans.items():
        if (days := plan.days_to_detect) > goal.days:
            duration = _format_days(ceil(days * 10) / 10) if days <= _MAX_PRINTED_DAYS else "over a year"
            print(
                f"Even 100% of {slice} can't see that drop in {_format_days(goal.days)}: "
                f"it would take {duration}."
            )


def _sum_calls(plans: _PlansBySlice) -> float:
    """Return the judge calls per day over all `plans`."""
    return sum(plan.calls_per_day for plan in plans.values())


def _format_days(days: float) -> str:
    """Return `days` with its unit, such as "1 day" or "2.5 days"."""
    return "1 day" if days == 1 else f"{days:g} days"
