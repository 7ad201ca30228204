"""The summary that ends a replay, in which every input record is accounted for, and the progress line."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

from rich.console import Console
from rich.live import Live
from rich.table import Table

from afterword.clock import format_rfc3339
from afterword.ingestion.registry import ACTIVATION_FORMATS, INPUT_FORMATS, RecordType
from afterword.model.output import ScoreResult
from afterword.model.rows import DeadLetterRow
from afterword.telemetry.counters import ACTIVATION_COUNTS, RunSummary

# For each disposition: its description, and the stream that has its rows.
_DESCRIPTIONS: Final = {
    "used": ("in an activation", None),
    "repeated": ("repeats", None),
    "orphaned_result": ("orphaned results", None),
    "stray": ("of no activation", None),
    "late": ("after their trace was scored", None),
    "no_agent": ("in a trace with no agent or model", None),
    "own": ("of Afterword's own judge", None),
    "over_limit": ("over the limit", None),
    "pending": ("pending", None),
    "dead": ("unreadable", "dead_letters"),
    "answered": ("with an outcome", None),
    "unanswered": ("no outcome by the deadline", "no_outcome"),
    "unjoined": ("ended, with no outcomes to read", None),
    "joined": ("joined", "joined"),
    "duplicate": ("duplicates", "orphaned_outcomes"),
    "no_activation": ("with no activation", "orphaned_outcomes"),
    "span_pending": ("in a trace that has not ended", None),
    "outcome_over_limit": ("over the limit", "orphaned_outcomes"),
}
_RESULT_HEADINGS: Final[dict[ScoreResult, str]] = {
    "passed": "Passed",
    "failed": "Failed",
    "error": "Errors",
    "not_applicable": "Doesn't apply",
    "unsampled": "Not sampled",
}

_log = logging.getLogger(__name__)


def print_summary(summary: RunSummary, output_directory: Path, as_of_ms: int) -> None:
    """Print the dispositions, the results by scorer, the alerts and the first error of each kind."""
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(_build_disposition_table(summary))
    if summary.result_counts.total():
        console.print("", _build_result_table(summary), sep="\n")

    notes = [
        f"{alert.state.capitalize()}{', advisory' * alert.advisory}: {alert.message}"
        for alert in summary.first_alerts
    ]
    for status in summary.release_statuses.values():
        notes.append(f"The standing of {status.release} against {status.baseline} is {status.standing}.")
    if notes:
        notes.insert(0, "")
    notes.append(f"\nRows are in {output_directory}, as of {format_rfc3339(as_of_ms)}.")
    if triggered_count := summary.disposition_counts["outcome_triggered"]:
        notes.append(
            f"Bad signals sent {triggered_count:,} that were not sampled to the judge. They are in no rate."
        )
    if summary.unjudged_count:
        share = f"one process's share (1/{summary.process_count}) of " * (summary.process_count > 1)
        notes.append(
            f"Judging stopped at {share}the cap of ${summary.daily_budget_usd:g}, "
            f"with {summary.unjudged_count:,} "
            "pending: raise AFTERWORD_JUDGE_DAILY_BUDGET_USD, or lower AFTERWORD_JUDGE_SAMPLE_RATE."
        )
    for _, dead_letter in sorted(summary.first_dead_letters.items()):
        notes.append(f"First {dead_letter.reason} in {dead_letter.file}: {format_cause(dead_letter)}")
    for _, error in sorted(summary.first_judge_errors.items()):
        notes.append(f"First {error.judge_error} from the judge: {error.detail}")
    console.print("\n".join(notes), soft_wrap=True)


def format_cause(dead_letter: DeadLetterRow) -> str:
    """Return the detail of `dead_letter`, after its line number if it has one."""
    return f"line {dead_letter.line}, {dead_letter.detail}" if dead_letter.line else dead_letter.detail


@contextmanager
def show_progress(get_summary: Callable[[], RunSummary]) -> Iterator[None]:
    """Show the progress line: live on a terminal, and otherwise in the log once something has been read."""
    console = Console(stderr=True, highlight=False)
    if console.is_terminal:
        with Live(
            console=console, get_renderable=lambda: str(get_summary()), transient=True, redirect_stdout=False
        ):
            yield
    else:
        with log_progress(get_summary, interval_s=5, skip_while_empty=True):
            yield


@contextmanager
def log_progress(
    get_summary: Callable[[], RunSummary], interval_s: float, skip_while_empty: bool = False
) -> Iterator[None]:
    """Log the progress line every `interval_s`, from a background thread.

    With `skip_while_empty`, nothing is logged until something has been read.
    """
    stop_event = threading.Event()

    def log_periodically() -> None:
        while not stop_event.wait(interval_s):
            if (summary := get_summary()).disposition_counts or not skip_while_empty:
                _log.info("%s", summary)

    threading.Thread(target=log_periodically, name="progress", daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def _build_disposition_table(summary: RunSummary) -> Table:
    """Return the counts by record type.

    Each total is counted apart from its lines, so the table checks itself.
    """
    counts = summary.disposition_counts
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column()
    table.add_column(justify="right")
    table.add_column(style="dim")

    def add_section(record_type: RecordType, total: int) -> None:
        if total or record_type is ACTIVATION_COUNTS:
            table.add_row(record_type.title, f"{total:,}", style="bold")
        for disposition, name in zip(record_type.dispositions, record_type.counter_names, strict=True):
            if counts[name]:
                description, stream = _DESCRIPTIONS.get(name) or _DESCRIPTIONS[disposition]
                table.add_row(f"  {description}", f"{counts[name]:,}", stream and f"{stream}.jsonl")

    for input_format in ACTIVATION_FORMATS:
        for record_type in input_format.record_types:
            add_section(record_type, counts[f"{record_type.name}_read"])
    add_section(ACTIVATION_COUNTS, sum(counts[name] for name in ACTIVATION_COUNTS.counter_names))
    add_section(INPUT_FORMATS["outcomes"].message_type, counts["outcome_read"])
    for stream in ("verdicts", "judge_errors", "failures", "aggregates", "alerts"):
        if row_count := summary.row_counts[stream]:
            table.add_row(
                stream.replace("_", " ").capitalize(), f"{row_count:,}", f"{stream}.jsonl", style="bold"
            )
    return table


def _build_result_table(summary: RunSummary) -> Table:
    """Return a table with each scorer's counts by result."""
    table = Table("Scorer", box=None, pad_edge=False)
    for heading in _RESULT_HEADINGS.values():
        table.add_column(heading, justify="right")
    for scorer_name in dict.fromkeys(scorer_name for scorer_name, _ in summary.result_counts):
        table.add_row(
            scorer_name, *(f"{summary.result_counts[scorer_name, result]:,}" for result in _RESULT_HEADINGS)
        )
    return table
