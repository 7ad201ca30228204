"""Lists the verdicts or failures behind a chart point, an alert or a slice, with keyset pagination."""

from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from afterword.console.store import Store
from afterword.model.limits import MAX_TIME_MS
from afterword.model.rows import FailureRow, VerdictRow
from afterword.model.series import ALL_SLICES
from afterword.scoring.outcome_labels import OUTCOME_LABEL_SCORER_NAME

_PAGE_SIZE: Final = 50
_MAX_ROWID: Final = 2**63 - 1

_TimeMs = Annotated[int, Meta(ge=0, le=MAX_TIME_MS)]


class RowFilter(Struct, frozen=True, omit_defaults=True):
    """The query parameters of `GET /rows`. An empty value matches every row."""

    scorer: str = ""
    slice: str = ""
    release: str = ""
    scenario: str = ""
    version: str = ""
    failed: bool = False
    since: _TimeMs = 0
    until: _TimeMs = MAX_TIME_MS
    after: tuple[_TimeMs, Annotated[int, Meta(ge=0, le=_MAX_ROWID)]] | None = None
    """The pagination cursor: the `time_ms` and `id` of the previous page's last row."""


class RowPage(Struct, frozen=True):
    """One page of rows, newest first: verdicts if `is_rubric`, and otherwise failures."""

    is_rubric: bool
    rows: list[VerdictRow | FailureRow]
    next_page_filter: RowFilter | None


def list_rows(store: Store, row_filter: RowFilter) -> RowPage:
    """Return the page of rows that match `row_filter`.

    It lists verdicts if the filter's scorer is a rubric. Other scorers publish no verdicts, so for them it
    lists failures.
    """
    has_verdicts = """SELECT 1 FROM rows INDEXED BY verdicts_by_scorer
                      WHERE kind = 'verdict' AND scorer = ? LIMIT 1"""
    is_rubric = bool(store.execute(has_verdicts, [row_filter.scorer]).fetchone())
    # The outcome scorer counts an activation at its start time, and the failure can come at any later time.
    filters_by_start = row_filter.scorer == OUTCOME_LABEL_SCORER_NAME
    first_page_cursor = MAX_TIME_MS if filters_by_start else row_filter.until - 1, _MAX_ROWID
    cursor_ms, cursor_id = row_filter.after or first_page_cursor
    parameters = {
        "scorer": row_filter.scorer,
        "scorer_json": msgspec.json.encode(row_filter.scorer).decode(),
        "scorer_version": row_filter.version,
        # Aggregates use `*` for the total, and escape a slice with that name as `(*)`.
        "slice": {ALL_SLICES: "", "(*)": ALL_SLICES}.get(row_filter.slice, row_filter.slice),
        "release": row_filter.release,
        "scenario": row_filter.scenario,
        "since_ms": row_filter.since,
        "until_ms": row_filter.until,
        "cursor_ms": cursor_ms,
        "cursor_id": cursor_id,
    }

    columns, conditions = ["slice", "release"], []
    kind, index_name = "failure", "failures_by_time"
    if is_rubric:
        kind, index_name = "verdict", "verdicts_by_slice" if parameters["slice"] else "verdicts_by_scorer"
        columns += ["scorer", "scenario", "scorer_version"]
        if row_filter.failed:
            conditions.append("NOT passed")
    elif filters_by_start:
        conditions += ["started_ms >= :since_ms", "started_ms < :until_ms"]
    elif row_filter.scorer:
        conditions.append("instr(failed, :scorer_json)")
    conditions += [f"{column} = :{column}" for column in columns if parameters[column]]
    conditions += ["time_ms BETWEEN :since_ms AND :cursor_ms", "(time_ms < :cursor_ms OR id < :cursor_id)"]

    records = store.execute(
        f"""SELECT time_ms, id, body FROM rows WHERE id IN (
                SELECT id FROM rows INDEXED BY {index_name}
                WHERE kind = '{kind}' AND {" AND ".join(conditions)}
                ORDER BY time_ms DESC, id DESC LIMIT {_PAGE_SIZE + 1})
            ORDER BY time_ms DESC, id DESC""",
        parameters,
    ).fetchall()
    rows = [msgspec.json.decode(body, type=VerdictRow | FailureRow) for *_, body in records[:_PAGE_SIZE]]
    has_next_page = len(records) > _PAGE_SIZE
    next_page_filter = replace(row_filter, after=records[_PAGE_SIZE - 1][:2]) if has_next_page else None
    return RowPage(is_rubric, rows, next_page_filter)
