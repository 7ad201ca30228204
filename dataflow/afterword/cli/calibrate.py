"""`afterword calibrate`: compares the judge's verdicts with human labels from a file."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec
from rich.console import Console
from rich.table import Column, Table

from afterword.analysis.calibration import (
    Calibration,
    ConfusionMatrix,
    compute_calibration,
    compute_subgroup_calibration,
)
from afterword.analysis.label_pairs import LabelPair, read_label_pairs
from afterword.errors import AfterwordError


def run_calibrate(
    path: Path,
    pass_mark: float | None,
    judge_pass_rate: float | None,
    judged_count: int | None,
    as_json: bool,
) -> None:
    """Print the calibration for the label pairs in `path`: overall, by slice and by judge version.

    `pass_mark` is the lowest score that passes. `judge_pass_rate` and `judged_count` are as in
    `compute_calibration`. Raises `AfterwordError` if an option or the file is invalid.
    """
    if judge_pass_rate is not None and not 0 <= judge_pass_rate <= 1:
        raise AfterwordError("--judge-pass-rate should be from 0 to 1, like 0.92")
    if judged_count and judge_pass_rate is None:
        raise AfterwordError("--judged is the sample size of --judge-pass-rate: give both")
    all_pairs = read_label_pairs(path, pass_mark)
    pairs = [pair for pair in all_pairs if None not in (pair.judge_passed, pair.human_passed)]
    if not pairs:
        raise AfterwordError(f"{path}: no row has a value for both judge and human")
    matrix, blank_count = _build_confusion_matrix(pairs), len(all_pairs) - len(pairs)
    overall = compute_calibration(matrix, judge_pass_rate, judged_count)
    subgroups_by_column = {
        column: {
            name: compute_subgroup_calibration(subgroup, matrix, judge_pass_rate, judged_count)
            for name, subgroup in _group_by_column(pairs, column).items()
        }
        for column in ("slice", "judge_version")
    }
    if as_json:
        result = msgspec.to_builtins(overall) | {"blank": blank_count, "labels": matrix}
        result |= {f"by_{column}": subgroups for column, subgroups in subgroups_by_column.items()}
        print(msgspec.json.encode(result).decode())
        return
    _print_table(overall, subgroups_by_column)
    print(
        f"\nThe judge passed {matrix.judge_only_pass:,} that people failed, "
        f"and failed {matrix.human_only_pass:,} that they passed."
    )
    if blank_count:
        print(f"Rows skipped for a blank value: {blank_count:,}.")
    if overall.agreement is None:
        print("To correct a pass rate, label some of the judge's passes and some of its failures.")
    elif judge_pass_rate is None:
        print("This assumes that the labels are a random sample. If they are not, give --judge-pass-rate.")


def _build_confusion_matrix(pairs: Sequence[LabelPair]) -> ConfusionMatrix:
    """Return the confusion matrix of `pairs`, which must have no blank value."""
    return ConfusionMatrix.from_counts(
        Counter((bool(pair.judge_passed), bool(pair.human_passed)) for pair in pairs)
    )


def _group_by_column(pairs: Sequence[LabelPair], column: str) -> dict[str, ConfusionMatrix]:
    """Return a confusion matrix for each value of `column` in `pairs`, or none if every value is blank."""
    groups = defaultdict(list)
    for pair in pairs:
        groups[getattr(pair, column)].append(pair)
    if not any(groups):
        return {}
    return {name or "(blank)": _build_confusion_matrix(groups[name]) for name in sorted(groups)}


def _print_table(overall: Calibration, subgroups_by_column: dict[str, dict[str, Calibration]]) -> None:
    """Print a table with one row for `overall`, and one for each subgroup of each column."""
    titles = "Labels", "Agreement, %", "Kappa", "Corrected pass rate, %"
    numeric_columns = (Column(title, justify="right", no_wrap=True) for title in titles)
    table = Table(Column(overflow="fold"), *numeric_columns, box=None, pad_edge=False)
    table.add_row("All", *_format_cells(overall))
    for column, subgroups in subgroups_by_column.items():
        if subgroups:
            table.add_row(f"By {column.replace('_', ' ')}")
        for name, calibration in subgroups.items():
            table.add_row(f"  {name}", *_format_cells(calibration))
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def _format_cells(calibration: Calibration) -> tuple[str, ...]:
    """Return the label count, agreement, kappa and corrected rate of `calibration` as table cells."""
    return (
        f"{calibration.label_count:,}",
        _format_estimate(calibration.agreement, calibration.agreement_low, calibration.agreement_high),
        "-" if calibration.kappa is None else f"{calibration.kappa:.2f}",
        _format_estimate(calibration.corrected_rate, calibration.corrected_low, calibration.corrected_high),
    )


def _format_estimate(rate: float | None, low: float | None, high: float | None) -> str:
    """Return `rate` and its interval from `low` to `high` in percent, or a dash if they are unknown."""
    if rate is None or low is None or high is None:
        return "-"
    return f"{100 * rate:.1f} ({100 * low:.1f} to {100 * high:.1f})"
