"""Looks up the stored rows of a trace or session id, and explains why an activation has no score."""

from typing import Final

from msgspec import Struct

from afterword.console.ingest import decode_row
from afterword.console.store import Store, get_id_variants, hash_session_id
from afterword.model.rows import (
    ActivationRow,
    AnyRow,
    FailureRow,
    JoinedRow,
    JudgeErrorRow,
    NoOutcomeRow,
    UnmatchedOutcomeRow,
    VerdictRow,
)
from afterword.model.transcript import Transcript
from afterword.scoring.sampling import compute_sample_hash

_MAX_ROWS: Final = 200
_UNMATCHED_REASON_TEXTS: Final = {
    "no_activation": "matched no activation: none was sent, or its deadline had passed",
    "duplicate": "was not the first of its scenario, and only the first is joined",
    "over_limit": "arrived after the activation had reached its limit of scenarios",
}


class Diagnostic(Struct, frozen=True):
    """A message on the trace page about a failure, a judge error or the state of an outcome."""

    title: str
    text: str
    is_failure: bool = False


class ActivationDetails(Struct, frozen=True, kw_only=True):
    """The data that the trace page shows for one activation."""

    summary: ActivationRow
    """The activation's latest row."""
    transcript: Transcript | None
    verdicts: list[VerdictRow]
    diagnostics: list[Diagnostic]
    first_failure: FailureRow | None
    sample_hash: float
    """The activation's session is sampled at any sampling rate above this value."""


class LookupResult(Struct, frozen=True, kw_only=True):
    """The stored data for one id, which may be a trace id, a session id or both."""

    activations: list[ActivationDetails]
    """Newest first. There are several if the trace id was reused."""
    unmatched_outcomes: list[Diagnostic]
    session_trace_ids: list[str]
    """If the id is a session id, the session's traces, oldest first."""
    is_erased: bool
    sample_hash: float
    """A session with this id is sampled at any sampling rate above this value."""


def look_up_id(store: Store, raw_id: str, sample_salt: str) -> LookupResult:
    """Return the stored data for `raw_id`, a trace or session id that a user entered.

    `sample_salt` must equal the service's `JUDGE_SAMPLE_SALT`, or the sample hashes are wrong.
    """
    stored_id = _resolve_stored_id(store, raw_id)
    cursor = store.execute(
        "SELECT body FROM rows WHERE trace_id IN (?, ?) ORDER BY time_ms, id LIMIT ?",
        [stored_id, stored_id.lower().replace("-", ""), _MAX_ROWS],
    )
    rows = [decode_row(body) for [body] in cursor]
    start_times_ms = sorted({row.started_ms for row in _filter_rows(ActivationRow, rows)}, reverse=True)
    activations = [
        _build_activation_details(
            [row for row in rows if isinstance(row, ActivationRow) and row.started_ms == started_ms],
            sample_salt,
        )
        for started_ms in start_times_ms
    ]
    unmatched_outcomes = [
        Diagnostic(
            "Orphaned outcome", f"“{row.label}” for {row.scenario} {_UNMATCHED_REASON_TEXTS[row.reason]}."
        )
        for row in _filter_rows(UnmatchedOutcomeRow, rows)
    ]
    session_hash = hash_session_id(stored_id)
    session_traces = store.execute(
        """SELECT trace_id FROM rows WHERE session_hash = ? AND trace_id != ?
           GROUP BY 1 ORDER BY min(started_ms) LIMIT ?""",
        [session_hash, stored_id, _MAX_ROWS],
    ).fetchall()
    erasure = store.execute("SELECT 1 FROM erased_sessions WHERE session_hash = ?", [session_hash]).fetchone()
    return LookupResult(
        activations=activations,
        unmatched_outcomes=unmatched_outcomes,
        session_trace_ids=[trace_id for [trace_id] in session_traces],
        is_erased=bool(erasure),
        sample_hash=compute_sample_hash(sample_salt, stored_id),
    )


def _resolve_stored_id(store: Store, raw_id: str) -> str:
    """Return the variant of `raw_id` that a stored row has as its trace or session id, or else `raw_id`."""
    query = "SELECT 1 FROM rows WHERE trace_id = ? OR session_hash = ?"
    for variant in get_id_variants(raw_id):
        if store.execute(query, [variant, hash_session_id(variant)]).fetchone():
            return variant
    return raw_id


def _build_activation_details(rows: list[AnyRow], sample_salt: str) -> ActivationDetails:
    """Return the details of one activation from its `rows`, which are in time order."""
    verdicts, failures = _filter_rows(VerdictRow, rows), _filter_rows(FailureRow, rows)
    summary = _filter_rows(ActivationRow, rows)[-1]
    transcripts = [row.transcript for row in failures] + [row.transcript for row in verdicts]
    return ActivationDetails(
        summary=summary,
        transcript=next(filter(None, transcripts), None),
        verdicts=verdicts,
        diagnostics=_build_diagnostics(rows),
        first_failure=next(iter(failures), None),
        sample_hash=compute_sample_hash(sample_salt, summary.session_id),
    )


def _build_diagnostics(rows: list[AnyRow]) -> list[Diagnostic]:
    """Return messages for failed checks, signals, judge errors and outcomes in one activation's `rows`."""
    diagnostics = [
        Diagnostic(
            "Failed check" if row.cause == "check" else "Bad signal", ", ".join(row.failed), is_failure=True
        )
        for row in _filter_rows(FailureRow, rows)
        if row.cause != "rubric"
    ]
    # A verdict from a re-drive supersedes the judge error of the same scorer and scenario.
    scored_keys = {(row.scorer, row.scenario) for row in _filter_rows(VerdictRow, rows)}
    unresolved_errors = {
        key: row
        for row in _filter_rows(JudgeErrorRow, rows)
        if (key := (row.scorer, row.scenario)) not in scored_keys
    }
    diagnostics += [
        Diagnostic("Judge error", f"{error.scorer} gave no score: {error.judge_error}. {error.detail}")
        for error in unresolved_errors.values()
    ]
    judged_scenarios = {scenario for _, scenario in scored_keys | unresolved_errors.keys()}
    joined_rows = _filter_rows(JoinedRow, rows)
    for row in joined_rows:
        if not row.sampled:
            title, status = "Not sampled", "joined, but the session was not sampled."
        elif row.scenario in judged_scenarios:
            title, status = "Outcome", "joined, and sampled for the judge."
        else:
            title, status = (
                "Pending",
                "joined and sampled. The judge has not responded, or no rubric applies.",
            )
        diagnostics.append(Diagnostic(title, f"“{row.outcome_label}” for {row.scenario} was {status}"))
    if not joined_rows and _filter_rows(NoOutcomeRow, rows):
        diagnostics.append(Diagnostic("No outcome", "None arrived by the deadline, so none was judged."))
    elif not joined_rows:
        diagnostics.append(
            Diagnostic("No outcome yet", "None has been joined, and no deadline has been reported.")
        )
    return diagnostics


def _filter_rows[R](row_type: type[R], rows: list[AnyRow]) -> list[R]:
    """Return the `rows` that are instances of `row_type`."""
    return [row for row in rows if isinstance(row, row_type)]
