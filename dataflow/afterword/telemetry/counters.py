"""Counts what a run has read, and what became of it."""

from collections import Counter
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, field, fields
from itertools import chain
from typing import Final, Self, get_args

from afterword.alerting.release_status import ReleaseStatus
from afterword.ingestion.registry import ACTIVATION_FORMATS, RecordType
from afterword.model.output import OutputBatch, ScoreResult
from afterword.model.rows import AlertRow, DeadLetterRow, JudgeErrorRow

ACTIVATION_COUNTS: Final = RecordType(
    "activation", "Activations", ("answered", "unanswered", "unjoined", "pending")
)

_MAX_RETAINED_ALERTS: Final = 20
# The progress line mentions these only if they have occurred.
_RARE_DISPOSITIONS: Final = {
    "event_stray": "events of no activation",
    "event_orphaned_result": "orphaned results",
    "event_over_limit": "events over the limit",
    "turn_over_limit": "turns over the limit",
    "score_late": "scores too late for alerts",
    "span_late": "late spans",
    "span_over_limit": "spans over the limit",
    "redrive_read": "re-driven",
    "redrive_without_effect": "of them without effect",
}


@dataclass
class JudgeUsage:
    """The calls, tokens and cost of the judge since this process started."""

    calls: dict[str, int] = field(default_factory=lambda: {"answered": 0, "failed": 0})
    tokens: dict[str, int] = field(default_factory=lambda: {"input": 0, "output": 0})
    usd: float = 0.0


@dataclass
class RunSummary:
    """A snapshot of the counters of one process, or the total of several.

    As a string it is the progress line.
    """

    disposition_counts: Counter[str] = field(default_factory=Counter)
    result_counts: Counter[tuple[str, ScoreResult]] = field(default_factory=Counter)
    """By the scorer's name and its result."""
    row_counts: Counter[str] = field(default_factory=Counter)
    """By stream."""
    first_dead_letters: dict[tuple[str, str], DeadLetterRow] = field(default_factory=dict)
    """By input and reason: the first in the files, in whatever order they were read."""
    first_judge_errors: dict[str, JudgeErrorRow] = field(default_factory=dict)
    """By reason."""
    first_alerts: list[AlertRow] = field(default_factory=list)
    release_statuses: dict[str, ReleaseStatus] = field(default_factory=dict)
    verdict_cost_usd: float = 0.0
    process_count: int = 1
    daily_budget_usd: float = 0.0
    unjudged_count: int = 0
    """The tasks that were still queued, if judging stopped at that budget."""

    @classmethod
    def merge(cls, summaries: Iterable["RunSummary"]) -> Self:
        """Return the total of several processes' `summaries`."""
        total = cls(process_count=0)
        for summary in summaries:
            total.disposition_counts.update(summary.disposition_counts)
            total.result_counts.update(summary.result_counts)
            total.row_counts.update(summary.row_counts)
            for dead_letter in summary.first_dead_letters.values():
                total._update_first_dead_letter(dead_letter)
            total.first_judge_errors = summary.first_judge_errors | total.first_judge_errors
            total.first_alerts += summary.first_alerts
            total.release_statuses |= summary.release_statuses
            total.verdict_cost_usd += summary.verdict_cost_usd
            total.process_count += 1
            total.daily_budget_usd = summary.daily_budget_usd
            total.unjudged_count += summary.unjudged_count
        return total

    def _update_first_dead_letter(self, dead_letter: DeadLetterRow) -> None:
        """Keep `dead_letter` if it precedes, in the files, the one that is kept for its input and reason."""
        key = dead_letter.input, dead_letter.reason
        self.first_dead_letters[key] = min(
            self.first_dead_letters.get(key, dead_letter),
            dead_letter,
            key=lambda row: (row.file or "", row.line or 0, row.row_id),
        )

    def __str__(self) -> str:
        counts, rows = self.disposition_counts, self.row_counts
        read = ", ".join(
            f"{count:,} {record_type.title.lower()}"
            for record_type in (input_format.record_types[-1] for input_format in ACTIVATION_FORMATS)
            if (count := counts[f"{record_type.name}_read"])
        )
        return (
            f"read {read or 'no activations'} and {counts['outcome_read']:,} outcomes; "
            f"{rows['joined']:,} joined, {rows['no_outcome']:,} without outcome, "
            f"{rows['orphaned_outcomes']:,} orphans, {rows['verdicts']:,} verdicts, "
            f"{rows['judge_errors']:,} judge errors, {rows['failures']:,} failures, "
            f"{rows['dead_letters']:,} dead letters"
        ) + "".join(f", {counts[name]:,} {text}" for name, text in _RARE_DISPOSITIONS.items() if counts[name])


class RunCounters(RunSummary):
    """The live counters of this process. The dataflow's thread writes them, and any thread may read one."""

    def __init__(self) -> None:
        super().__init__()
        self.on_output: Callable[[OutputBatch], None] = lambda _: None
        """Called with each batch that goes to the sink."""
        self.judge_usage = JudgeUsage()

    def register_scorers(self, scorer_names: Iterable[str]) -> None:
        """Start the result counts of `scorer_names` at 0, so that their metrics exist from the start."""
        self.result_counts.update(
            {(name, result): 0 for name in scorer_names for result in get_args(ScoreResult)}
        )

    def add_output(self, output: OutputBatch) -> None:
        """Count a batch that goes to the sink, and keep the first of its alerts and errors."""
        self.disposition_counts.update(output.counters.dispositions)
        self.result_counts.update(output.counters.results)
        self.row_counts.update(output.row_counts)
        self.verdict_cost_usd += output.counters.verdict_cost_usd
        for row in chain.from_iterable(map(output.decode_rows, ("alerts", "dead_letters", "judge_errors"))):
            if isinstance(row, AlertRow) and len(self.first_alerts) < _MAX_RETAINED_ALERTS:
                self.first_alerts.append(row)
            elif isinstance(row, DeadLetterRow):
                self._update_first_dead_letter(row)
            elif isinstance(row, JudgeErrorRow):
                self.first_judge_errors.setdefault(row.judge_error, row)
        self.on_output(output)

    def take_snapshot(self) -> RunSummary:
        """Return a copy of the counters. Any thread may call it."""
        return RunSummary(
            **{counter.name: copy(getattr(self, counter.name)) for counter in fields(RunSummary)}
        )
